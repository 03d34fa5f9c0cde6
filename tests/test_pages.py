"""The chat page, in Chromium."""

import json
import re
import shutil
from contextlib import ExitStack

import httpx
import psutil
import pytest
from consumers import memorize, with_template
from parrot import ANSWERS, HTML, reply, user
from playwright.sync_api import expect
from runs import wait_until, weights
from serving import Relay, Server, browser, fits_its_width, save_endless, visit
from support import mindling, tiny_model, write_jsonl

from mindling.model.folder import save_model
from mindling.tokenizer.chat import ChatFormat

expect.set_options(timeout=60_000)
CAT, FIRST_EVENT = ANSWERS["cat?"], '"role": "assistant"'
CODE = "So:\n```py\nif a:\n  <b>\n```\nend"
CLIPBOARD = {"permissions": ["clipboard-read", "clipboard-write"]}


@pytest.fixture(scope="module")
def chromium():
    with browser() as running:
        yield running


@pytest.fixture(scope="module")
def server(parrot):
    with Server(parrot, "--temperature", 0, "--max_context", 200) as running:
        yield running


@pytest.fixture
def relay(server):
    with Relay(server.port) as running:
        yield running


@pytest.fixture
def open_page(chromium):
    """No page may ask anything of another place, or have an error in its scripts."""
    faults = []
    with ExitStack() as contexts:

        def open_page(url, width=1100, **settings):
            page, strays = visit(chromium, url, width, **settings)
            contexts.callback(page.context.close)
            page.set_default_timeout(60_000)
            page.on("pageerror", strays.append)
            page.on("console", lambda line: "Content Security Policy" in line.text and strays.append(line.text))
            faults.append(strays)
            return page

        yield open_page
    assert not any(faults)


@pytest.fixture
def page(open_page, relay):
    return open_page(relay.url, **CLIPBOARD)


def button(page, name):
    return page.get_by_role("button", name=name)


def press(page, name):
    button(page, name).click()


def box(page):
    return page.get_by_role("textbox", name=re.compile("Message|Your text"))


def setting(page, name):
    if not page.get_by_label(name).first.is_visible():
        page.get_by_text("Settings 设置").click()
    return page.get_by_label(name).first


def say(page, text):
    box(page).fill(text)
    box(page).press("Enter")


def expect_chat(page, *texts):
    """Every bubble, once no reply is under way."""
    expect(page.locator(".said:visible, .words:visible")).to_have_text(list(texts))
    expect(button(page, "Stop")).to_be_disabled()


def last(page, part):
    return page.locator(".exchange").last.locator(part)


def posts_of(page):
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request.post_data_json))
    return sent


def system(text):
    return {"role": "system", "content": text}


def saved(page):
    """The messages of each row in the file that Save writes."""
    with page.expect_download() as download:
        press(page, "Save")
    return [json.loads(line)["messages"] for line in download.value.path().read_bytes().splitlines()]


def answer_with(route, text, reason="stop"):
    """The server's own stream, with other words in it."""
    first = json.loads(route.fetch().text().partition("\n")[0].removeprefix("data: "))
    choices = [{"delta": {"content": letter}} for letter in text] + [{"finish_reason": reason}]
    events = [*(json.dumps(first | {"choices": [each]}) for each in choices), "[DONE]"]
    route.fulfill(body="".join(f"data: {each}\n\n" for each in events), content_type="text/event-stream")


def test_chatting_thinking_and_the_settings(page):
    say(page, "cat?")
    expect_chat(page, "cat?", CAT)
    say(page, "and?")
    expect_chat(page, "cat?", CAT, "and?", "the end")
    press(page, "Clear")
    expect_chat(page)
    press(page, "Undo")
    expect_chat(page, "cat?", CAT, "and?", "the end")
    press(page, "Clear")

    page.get_by_label("Think first").check()
    say(page, "cat?")
    expect_chat(page, "cat?", "a dog")
    expect(page.get_by_text("<i>old</i> bird")).to_be_hidden()
    page.get_by_text("Thoughts").click()
    expect(page.get_by_text("<i>old</i> bird")).to_be_visible()

    page.get_by_label("Think first").uncheck()
    sent = posts_of(page)
    for name, value in (("System prompt", "dog"), ("Top-p", "7"), ("Repetition penalty", "1.01")):
        setting(page, name).fill(value)
    page.get_by_role("slider", name="Longest reply").fill("50")
    press(page, "Retry")
    expect_chat(page, "cat?", "woof")
    assert [sent[0][key] for key in ("top_p", "repetition_penalty", "max_tokens")] == [1, 1.01, 50]
    press(page, "Use the defaults")
    press(page, "Retry")
    expect_chat(page, "cat?", CAT)


def test_text_stays_text(page):
    say(page, "html?")
    expect_chat(page, "html?", HTML)
    say(page, HTML)
    expect(last(page, ".said")).to_have_text(HTML)
    assert (page.locator("img, b").count(), page.title()) == (0, "Mindling")


def test_a_reload_brings_everything_back_and_a_second_tab_keeps_up(page):
    setting(page, "System prompt").fill("dog")
    setting(page, "Temperature").fill("0.05")
    say(page, "cat?")
    expect_chat(page, "cat?", "woof")
    box(page).fill("half a 草稿")
    page.reload()
    expect_chat(page, "cat?", "woof")
    expect(box(page)).to_have_value("half a 草稿")
    expect(setting(page, "System prompt")).to_have_value("dog")
    expect(setting(page, "Temperature")).to_have_value("0.05")

    other = page.context.new_page()
    other.goto(page.url)
    expect_chat(other, "cat?", "woof")
    press(other, "Clear")
    expect_chat(page)


def test_a_reload_during_a_reply_keeps_what_was_written(page, relay):
    relay.hold_after(" cat")
    say(page, "cat?")
    expect(last(page, ".words")).to_have_text("the cat")
    page.reload()
    expect_chat(page, "cat?", "the cat")
    expect(last(page, ".mark")).to_contain_text("Interrupted")
    expect(last(page, ".error")).to_be_hidden()


def test_a_browser_that_keeps_nothing_still_chats(page):
    page.add_init_script("Object.defineProperty(window, 'localStorage', {get() { throw new Error('forbidden') }})")
    page.reload()
    say(page, "cat?")
    expect_chat(page, "cat?", CAT)
    expect(page.get_by_role("status")).to_contain_text("cannot keep this chat")


def test_a_chat_is_copied_and_saved_as_training_data(page, tmp_path, parrot):
    say(page, "小猫？")
    expect_chat(page, "小猫？", ANSWERS["小猫？"])
    press(page, "Copy chat")
    expect(page.get_by_role("status")).to_contain_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "You 你: 小猫？\n\nparrot: 小猫喜欢河边"
    with page.expect_download() as download:
        press(page, "Save")
    download.value.save_as(file := tmp_path / download.value.suggested_filename)
    assert json.loads(file.read_bytes()) == {"messages": [user("小猫？"), reply("小猫喜欢河边")]}
    assert "小猫喜欢河边" in mindling("inspect", "--data_path", file, "--tokenizer", parrot, "--show", 1).out


def test_a_dropped_connection_keeps_the_chat_and_retry_works(page, relay):
    say(page, "cat?")
    expect_chat(page, "cat?", CAT)
    relay.hold_after('"content": "th')
    say(page, "and?")
    expect(last(page, ".words")).to_have_text("the")
    relay.drop()
    expect(last(page, ".error")).to_contain_text("connection")
    with page.expect_event("requestfailed"):
        press(page, "Retry")
    expect_chat(page, "cat?", CAT, "and?", "the")
    relay.restore()
    press(page, "Retry")
    expect_chat(page, "cat?", CAT, "and?", "the end")
    expect(last(page, ".error")).to_be_hidden()


def test_a_wrong_key_is_asked_for_again_and_a_restart_keeps_the_chat(open_page, parrot):
    def enter(key):
        page.get_by_label("Key").fill(key)
        press(page, "Connect")

    with Relay(None) as relay:
        with Server(parrot, "--temperature", 0, MINDLING_API_KEY="密钥 k") as server:
            relay.port = server.port
            page = open_page(relay.url)
            expect(page.get_by_label("Key")).to_be_focused()
            expect(page.get_by_role("alert")).to_have_text("")
            enter("wrong")
            expect(page.get_by_role("alert")).to_contain_text("密钥不对")
            enter("密钥 k")
            expect(box(page)).to_be_visible()
            page.reload()
            say(page, "cat?")
            expect_chat(page, "cat?", CAT)
        say(page, "and?")
        expect(last(page, ".error")).to_contain_text("connection")

        with Server(parrot, "--temperature", 0, "--host", "0.0.0.0") as server:
            relay.port, link_end = server.port, re.search(r"/#key=\w+", server.said())[0]
            press(page, "Retry")
            expect(page.get_by_label("Key")).to_be_visible()
            page.goto(relay.url + link_end)
            press(page, "Retry")
            expect_chat(page, "cat?", CAT, "and?", "the end")
            friend = open_page(server.url + link_end)
            expect(box(friend)).to_be_visible()
            assert (page.url, friend.url) == (f"{relay.url}/", f"{server.url}/")


def test_an_empty_box_a_second_tap_and_an_input_methods_enter_send_nothing(page):
    sent = posts_of(page)
    box(page).fill("cat?")
    box(page).dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    box(page).press("Shift+Enter")
    expect(box(page)).to_have_value("cat?\n")
    button(page, "Send").dblclick()
    expect_chat(page, "cat?", CAT)
    press(page, "Send")
    say(page, " \n")
    say(page, "and?")
    expect_chat(page, "cat?", CAT, "and?", "the end")
    assert len(sent) == 2


def test_a_message_that_is_too_long_has_the_cause_beside_it_and_spoils_nothing(page):
    say(page, "cat?")
    expect_chat(page, "cat?", CAT)
    say(page, text := "cat " * 300 + "dog")
    expect(last(page, ".error")).to_contain_text(re.compile("message is too long.*context of 200.*太长"))
    expect(last(page, ".error")).to_be_in_viewport()
    press(page, "Edit")
    expect(box(page)).to_have_value(text)
    press(page, "Send")
    expect(last(page, ".error")).to_be_visible()
    say(page, "and?")
    expect_chat(page, "cat?", CAT, text, "and?", "the end")


def test_a_request_over_the_size_limit_is_explained_too(page):
    expect(box(page)).to_be_visible()
    # In the closed settings, a megabyte does not have to be drawn.
    page.locator("#system").evaluate("box => { box.value = '猫'.repeat(400_000) }")
    page.locator("#system").dispatch_event("input")
    say(page, "cat?")
    expect(last(page, ".error")).to_contain_text(re.compile("1 MiB.*太长"))


def test_a_slow_first_token_shows_work_keeps_the_typing_and_allows_no_second_reply(page, relay):
    sent = posts_of(page)
    relay.hold_after(FIRST_EVENT)
    say(page, "cat?")
    expect(last(page, ".said")).to_have_text("cat?")
    expect(last(page, ".mark")).to_contain_text("Writing")
    box(page).press_sequentially("and?")
    box(page).press("Enter")
    for name in ("Retry", "Send"):
        button(page, name).click(force=True)
    relay.restore()
    expect_chat(page, "cat?", CAT)
    expect(last(page, ".mark")).to_be_hidden()
    expect(box(page)).to_have_value("and?")
    assert len(sent) == 1


@pytest.mark.parametrize("mark", ["length limit", "Stopped"])
def test_a_reply_that_is_cut_off_or_stopped_is_marked_and_continued(page, relay, mark):
    if mark == "Stopped":
        relay.hold_after(" cat")
    else:
        setting(page, "Longest reply").fill("2")
    say(page, "cat?")
    expect(last(page, ".words")).to_have_text("the cat")
    if mark == "Stopped":
        press(page, "Stop")
    expect(last(page, ".mark")).to_contain_text(mark)
    setting(page, "Longest reply").fill("99")
    with page.expect_request("**/completions") as asked:
        press(page, "Continue")
    expect_chat(page, "cat?", CAT)
    assert asked.value.post_data_json["messages"] == [user("cat?"), reply("the cat")]
    expect(last(page, ".mark")).to_be_hidden()
    expect(button(page, "Continue")).to_be_hidden()


def test_sending_scrolls_to_the_message_and_old_turns_are_forgotten(page):
    setting(page, "Longest reply").fill("40")
    for _ in range(2):
        say(page, "cat\n" * 40 + "dog")
        expect(button(page, "Retry")).to_be_enabled()
    expect(last(page, ".dropped")).to_contain_text("no longer fits")
    page.locator("#scroller").evaluate("node => node.scrollTo(0, 0)")
    expect(last(page, ".dropped")).not_to_be_in_viewport()
    say(page, "cat?")
    expect(last(page, ".said")).to_be_in_viewport()
    expect(page.locator(".exchange")).to_have_count(3)
    expect(button(page, "Retry")).to_be_enabled()
    box(page).fill("a tall draft\n" * 20)
    expect(page.locator(".exchange").last.locator(">:visible").last).to_be_in_viewport()


@pytest.mark.parametrize(("stage", "how"), [("sft", "Clear"), ("pretrain", "Stop")])
def test_a_reply_streams_and_ending_it_frees_the_model(open_page, tmp_path, tokenizer, stage, how):
    limits = ["--max_context", 500_000, "--max_new_tokens", 400_000, "--max_batch", 1, "--temperature", 0]
    with Server(save_endless(tmp_path, tokenizer, stage), *limits) as server:
        page = open_page(server.url)
        box(page).fill("cat")
        box(page).press("Control+Enter")
        expect(last(page, ".words")).to_have_text(re.compile(".{20}", re.DOTALL))
        press(page, how)
        # The only row of the batch has to be free for this to be answered.
        assert httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 1}, timeout=100).is_success


def test_a_base_model_continues_alike_after_a_space_and_goes_on_past_its_context(open_page, tmp_path, tokenizer):
    with Server(save_endless(tmp_path, tokenizer, "pretrain", context=32), "--temperature", 0) as server:
        page, written = open_page(server.url, 320), []
        expect(page.get_by_text("This is a base model")).to_be_visible()
        for text in ("the cat", "the cat ", "the dog"):
            box(page).fill(text)
            press(page, "Continue")
            expect(last(page, ".mark")).to_contain_text("length limit")
            written.append(last(page, ".words").text_content())
        assert written[0] == written[1] != written[2]
        assert_accessible(page)
        press(page, "Write more")
        expect(last(page, ".dropped")).to_be_visible()
        expect(last(page, ".mark")).to_contain_text("length limit")
        longer = last(page, ".words").text_content()
        assert longer.startswith(written[2]) and longer != written[2]


def test_an_empty_chat_describes_the_model_and_offers_its_runs_prompts(open_page, tmp_path, command):
    run = tmp_path / "<b>run"
    mindling(*command(run, "sft", max_steps=1, sample_prompts=["<b>cat", "小猫"]))
    with Server(run, "--max_new_tokens", 2) as server:
        page = open_page(server.url)
        expect(page.get_by_role("heading")).to_have_text("<b>run")
        thousands = round(sum(each.numel() for each in weights(run).values()) / 1000)
        expect(page.locator("#facts")).to_contain_text(re.compile(f"{thousands}K parameters.* Stages: sft.*万个参数"))
        expect(page.get_by_role("group", name="Sample prompts").get_by_role("button")).to_have_text(["<b>cat", "小猫"])
        expect(page.get_by_label("Think first")).to_be_hidden()
        press(page, "小猫")
        expect(last(page, ".said")).to_have_text("小猫")
        expect(page.locator("#facts")).to_be_hidden()


def test_a_base_model_is_offered_beginnings_and_no_model_a_row_of_its_data(open_page, tmp_path, command):
    def offered(run):
        with Server(run) as server:
            page = open_page(server.url)
            expect(box(page)).to_be_visible()
            return page.get_by_role("group", name="Sample prompts").get_by_role("button").all_text_contents()

    mindling(*command(tmp_path / "base", max_steps=1, sample_prompts=["Who is the cat?", "小猫是谁？", "The cat"]))
    assert offered(tmp_path / "base") == ["The cat"]
    mindling(*command(tmp_path / "chat", "sft", max_steps=1))
    assert {"Hello!", "你好！", "Who are you?", "你是谁？"} >= set(offered(tmp_path / "chat")) != set()


def serve_instead(relay, server):
    relay.port = server.port
    relay.drop()
    relay.restore()


def test_the_page_follows_the_weights_that_are_served_whatever_their_name(open_page, tmp_path, tokenizer, parrot):
    first = shutil.copytree(parrot, tmp_path / "a" / "sft")
    second = save_endless(tmp_path / "b" / "sft", tokenizer, context=64)
    with Server(first, "--temperature", 0) as one, Server(second) as other, Relay(one.port) as relay:
        page = open_page(relay.url)
        page.clock.install()
        page.reload()
        setting(page, "System prompt").fill("dog")
        setting(page, "Temperature").fill("0.05")
        say(page, "cat?")
        expect_chat(page, "cat?", "woof")

        # With its clock standing still, the page learns of the change only from the reply.
        with page.expect_request_finished(lambda request: request.url.endswith("/models")):
            page.clock.pause_at(page.evaluate("Date.now() / 1000") + 600)
        serve_instead(relay, other)
        say(page, "and?")
        expect(page.get_by_role("status")).to_contain_text("another model")
        expect_chat(page)
        expect(box(page)).to_have_value("and?")
        expect(setting(page, "System prompt")).to_have_value("")
        expect(setting(page, "Temperature")).to_have_value("0.8")

        serve_instead(relay, one)
        page.clock.resume()
        expect_chat(page, "cat?", "woof")
        expect(setting(page, "System prompt")).to_have_value("dog")
        expect(box(page)).to_have_value("and?")


def test_the_page_changes_over_to_a_base_model_under_its_own_name(page, relay, tmp_path, tokenizer):
    say(page, "cat?")
    expect_chat(page, "cat?", CAT)
    with Server(save_endless(tmp_path / "base", tokenizer, "pretrain", context=32)) as other:
        serve_instead(relay, other)
        expect(page.get_by_role("heading")).to_have_text("base")
        expect(page.get_by_role("status")).to_contain_text("another model, base")
        expect(page.get_by_text("This is a base model")).to_be_visible()
        expect(page.get_by_role("group", name="Sample prompts")).to_contain_text("One day")


def test_a_chat_that_an_earlier_version_kept_is_still_there(page):
    expect(box(page)).to_be_visible()
    woof = {"content": "woof", "reasoning": "", "calls": [], "end": "stop", "dropped": False}
    earlier = {"exchanges": [{"said": "cat?", "reply": woof}], "changed": {"system": "dog"}, "draft": "and"}
    page.evaluate("text => localStorage.setItem('mindling / chat parrot', text)", json.dumps(earlier))
    for _ in range(2):
        page.reload()
        expect_chat(page, "cat?", "woof")
        expect(box(page)).to_have_value("and")
    assert saved(page) == [[system("dog"), user("cat?"), reply("woof")]]


def test_a_second_tab_sends_while_the_first_writes_and_nothing_is_lost(page, relay):
    other = page.context.new_page()
    other.goto(page.url)
    relay.hold_after(" cat")
    say(page, "cat?")
    expect(last(other, ".mark")).to_contain_text("Writing in another tab")
    expect(last(other, ".words")).to_have_text("the cat")
    expect(button(other, "Retry")).to_be_disabled()
    say(other, "小猫？")
    expect_chat(other, "cat?", "the cat", "小猫？", ANSWERS["小猫？"])
    box(other).fill("second draft")
    box(page).fill("first draft")
    relay.restore()
    for _ in range(2):
        for tab, draft in ((page, "first draft"), (other, "second draft")):
            expect_chat(tab, "cat?", CAT, "小猫？", ANSWERS["小猫？"])
            expect(box(tab)).to_have_value(draft)
            tab.reload()
    # The second reply was written without the first.
    assert saved(page) == [[user(question), reply(ANSWERS[question])] for question in ("cat?", "小猫？")]


@pytest.mark.parametrize("how", ["Stop", "Stop in a thought", "reload"])
def test_a_retry_that_ends_before_its_first_word_costs_nothing(page, relay, how):
    say(page, "cat?")
    expect_chat(page, "cat?", CAT)
    page.get_by_label("Think first").set_checked("thought" in how)
    relay.hold_after("reasoning_content" if "thought" in how else FIRST_EVENT)
    with page.expect_response("**/completions"):
        press(page, "Retry")
    expect(last(page, ".words")).to_be_hidden()
    if "thought" in how:
        expect(page.get_by_text("Thoughts")).to_be_visible()
    if how == "reload":
        page.reload()
    else:
        press(page, "Stop")
    expect_chat(page, "cat?", CAT)
    expect(last(page, ".mark")).to_be_hidden()


def test_stop_while_a_long_prompt_is_read_frees_the_server(open_page, tmp_path, tokenizer):
    with Server(save_endless(tmp_path, tokenizer), "--max_context", 600_000, "--max_batch", 1) as server:
        page, cpu_times = open_page(server.url), psutil.Process(server.process.process.pid).cpu_times
        expect(box(page)).to_be_visible()
        # Reading all of this would take far longer than the test waits.
        page.locator("#system").evaluate("box => { box.value = '@'.repeat(500_000) }")
        page.locator("#system").dispatch_event("input")
        with page.expect_response("**/completions") as accepted:
            say(page, "cat?")
        assert accepted.value.ok
        before = cpu_times().user
        wait_until(lambda: cpu_times().user > before + 0.2)
        press(page, "Stop")
        assert httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 1}, timeout=100).is_success


def test_a_saved_file_teaches_only_whole_replies_each_after_what_it_was_written_from(page, tmp_path, parrot):
    setting(page, "Longest reply").fill("2")
    say(page, "cat?")
    expect_chat(page, "cat?", "the cat")
    press(page, "Save")
    expect(page.get_by_role("status")).to_contain_text("no whole reply")
    press(page, "Copy chat")
    expect(page.get_by_role("status")).to_contain_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()").endswith("the cat […]")

    setting(page, "Longest reply").fill("30")
    setting(page, "System prompt").fill("dog")
    press(page, "Continue")  # The reply goes on as it began, with no system prompt.
    expect_chat(page, "cat?", CAT)
    assert saved(page) == [first := [user("cat?"), reply(CAT)]]

    # The parrot has not learned the rest of this chat, so its replies are given.
    sent, given = posts_of(page), iter([("a do", "length"), ("the end", "stop")])
    page.route("**/completions", lambda route: answer_with(route, *next(given)))
    say(page, "dog?")
    expect(last(page, ".mark")).to_contain_text("length limit")
    assert saved(page) == [first]
    expect(page.get_by_role("status")).to_contain_text("only the replies that are whole")
    say(page, "and?")
    expect_chat(page, "cat?", CAT, "dog?", "a do", "and?", "the end")
    shown = [each | {"weight": 0} if each["role"] == "assistant" else each for each in sent[-1]["messages"]]
    assert len(shown) == 6 and shown[0] == system("dog")
    chats = saved(page)
    assert chats == [first, [*shown, reply("the end")]]
    file = write_jsonl(tmp_path / "chat.jsonl", [{"messages": each} for each in chats])
    assert "Warning" not in mindling("inspect", "--data_path", file, "--tokenizer", parrot).err


def test_continue_is_offered_only_while_the_context_has_room(open_page, tmp_path, tokenizer):
    with Server(save_endless(tmp_path, tokenizer, context=48), "--temperature", 0) as server:
        page = open_page(server.url)
        say(page, "cat")
        expect(last(page, ".mark")).to_contain_text("context is full")
        expect(button(page, "Continue")).to_be_hidden()
        setting(page, "Longest reply").fill("9")
        say(page, "dog")
        expect(button(page, "Continue")).to_be_visible()


MARKDOWN = {
    "**bold**, *slanted*, _too_, ***both*** and `a*b*`": "<p><strong>bold</strong>, <em>slanted</em>, <em>too</em>, "
    "<strong><em>both</em></strong> and <code>a*b*</code></p>",
    "**注意：**小猫**很*小*的**猫": "<p><strong>注意：</strong>小猫<strong>很<em>小</em>的</strong>猫</p>",
    "2*3*4, 2 * 3 * 4, 2**3**4, a_b_c, **open": "<p>2*3*4, 2 * 3 * 4, 2**3**4, a_b_c, **open</p>",
    "## Cats\n- a\n  * **b**\n\n- c\nend": "<p><strong>Cats</strong></p><ul><li><p>a</p>"
    "<ul><li><p><strong>b</strong></p></li></ul></li><li><p>c</p></li></ul><p>end</p>",
    "3. a\n3) b\n   more\n-5 and 1.5": '<ol><li value="3"><p>a</p></li><li value="3"><p>b</p><p>more</p></li></ol>'
    "<p>-5 and 1.5</p>",
    "- **<img src=x>** [a](b)": "<ul><li><p><strong>&lt;img src=x&gt;</strong> [a](b)</p></li></ul>",
}


def test_bold_italics_and_lists_are_drawn_and_html_is_not(page):
    given = iter(MARKDOWN)
    page.route("**/completions", lambda route: answer_with(route, next(given)))
    setting(page, "Longest reply").fill("1")
    for html in MARKDOWN.values():
        say(page, "cat?")
        expect(last(page, ".prose")).to_have_js_property("innerHTML", html)
        expect(button(page, "Retry")).to_be_enabled()


@pytest.fixture(scope="module")
def coder(tmp_path_factory, tokenizer):
    model, folder = tiny_model(tokenizer.vocab_size, hidden_size=64), tmp_path_factory.mktemp("coder")
    asked = ChatFormat.of(tokenizer).prompt_ids([user("code?")])
    memorize(model, [[*asked, *tokenizer.encode(CODE), tokenizer.end_id]])
    save_model(folder, model, with_template(tokenizer), [{"stage": "sft"}])
    with Server(folder, "--temperature", 0, "--api_key", "k") as running:
        yield running


def test_fenced_code_has_a_fixed_font_and_is_copied_even_over_plain_http(open_page, coder):
    page = open_page(f"http://chat.test:{coder.port}/#key=k")
    say(page, "code?")
    expect(last(page, ".prose")).to_have_text(["So:", "end"])
    expect(last(page, "code")).to_have_css("font-family", re.compile("monospace"))
    assert page.evaluate("navigator.clipboard") is None
    press(page, "Copy code")
    expect(page.get_by_role("status")).to_contain_text("Copied")
    box(page).press("ControlOrMeta+v")
    expect(box(page)).to_have_value("if a:\n  <b>")


def test_a_link_with_an_old_key_leaves_the_working_one(open_page, coder):
    page = open_page(f"{coder.url}/#key=k")
    expect(box(page)).to_be_visible()
    other = page.context.new_page()
    other.goto(f"{coder.url}/#key=old")
    say(other, "code?")
    expect(last(other, ".prose")).to_have_text(["So:", "end"])
    page.reload()
    expect(box(page)).to_be_visible()


def test_a_page_that_hides_its_address_is_still_refused(chromium, server, coder):
    """The server lets in a post that has no Origin, so it relies on the browser to send one."""
    post = """(url) => fetch(url + "/v1/completions", {method: "POST", mode: "no-cors", referrerPolicy: "no-referrer"})
        .catch(() => {})"""
    with chromium.new_page() as app:
        app.goto(f"{coder.url}/v1/models")
        with app.expect_response("**/completions") as answer:
            app.evaluate(post, server.url)
        assert answer.value.status == 403


def test_only_a_web_app_that_is_named_can_call_the_api(chromium, parrot, server):
    call = """async (url) => {
        const headers = {"Content-Type": "application/json", Authorization: "Bearer k"};
        const body = JSON.stringify({messages: [{role: "user", content: "cat?"}], temperature: 0});
        return fetch(url + "/v1/chat/completions", {method: "POST", headers, body})
            .then((answer) => answer.json()).then((answer) => answer.choices[0].message.content, (error) => error.name);
    }"""
    with Server(parrot, "--api_key", "k", "--allow_origin", server.url) as other, chromium.new_page() as app:
        app.goto(f"{server.url}/v1/models")  # Any document from that address will do, but for the chat page's.
        assert app.evaluate(call, other.url) == CAT
        app.goto(f"{other.url}/v1/models")
        assert app.evaluate(call, server.url) == "TypeError"


# For each piece of text and each field's outline, its colour and that of what lies behind it.
COLOURS = """() => {
    const behind = (node) => {
        const colour = getComputedStyle(node).backgroundColor;
        return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
    };
    const shown = [...document.querySelectorAll("main *")].filter((node) => node.checkVisibility());
    const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
    const fields = shown.filter((node) => node.matches("textarea, [type=number], [type=password]"));
    return [
        ...shown.filter(hasText).map((node) => [4.5, getComputedStyle(node).color, behind(node)]),
        ...fields.map((node) => [4.5, getComputedStyle(node, "::placeholder").color, behind(node)]),
        ...fields.map((node) => [3, getComputedStyle(node).borderTopColor, behind(node)]),
    ];
}"""


def contrast(*colours):
    """WCAG's ratio."""

    def luminance(colour):
        shares = [int(part) / 255 for part in re.findall(r"\d+", colour)]
        red, green, blue = (x / 12.92 if x <= 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in shares)
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    return max(map(luminance, colours)) / min(map(luminance, colours))


def assert_accessible(page):
    assert fits_its_width(page) and page.locator("#scroller").evaluate("node => node.scrollWidth <= node.clientWidth")
    assert [each for each in page.evaluate(COLOURS) if contrast(*each[1:]) < each[0]] == []
    targets = page.locator(":is(button, input, textarea, summary):visible")
    sizes = targets.evaluate_all("nodes => nodes.map((node) => Math.min(node.offsetWidth, node.offsetHeight))")
    assert min(sizes) >= 24
    tree = page.context.new_cdp_session(page).send("Accessibility.getFullAXTree")["nodes"]
    roles = {"button", "textbox", "slider", "spinbutton", "checkbox", "DisclosureTriangle"}
    names = [node["name"]["value"] for node in tree if node.get("role", {}).get("value") in roles]
    labels = set(names) - set(page.locator("#prompts button").all_text_contents())
    assert len(names) == len(sizes) and all(re.search("[a-z].*[\u4e00-\u9fff]", each) for each in labels), names


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_contrast_targets_and_labels_at_320_pixels(open_page, coder, scheme):
    page = open_page(f"{coder.url}/#key=wrong", 320, color_scheme=scheme)
    expect(page.get_by_role("alert")).to_contain_text("wrong")
    assert_accessible(page)
    page.goto(f"{coder.url}/#key=k")
    expect(box(page)).to_be_visible()
    assert_accessible(page)
    say(page, "code?")
    expect(button(page, "Retry")).to_be_enabled()
    setting(page, "Longest reply").fill("3")
    say(page, "cat")
    expect(button(page, "Retry")).to_be_enabled()
    say(page, "1" * 9000)
    expect(last(page, ".error")).to_be_visible()
    assert_accessible(page)
    assert (contrast("0 0 0", page.evaluate("getComputedStyle(document.body).backgroundColor")) < 2) == (
        scheme == "dark"
    )
