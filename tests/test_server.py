"""The real `openai` client against a real `mindling serve`."""

import asyncio
import http.client
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import httpx
import openai
import psutil
import pytest
import torch
import transformers
from parrot import ANSWERS, CALL, TOOL, reply, user
from runs import wait_until
from serving import Server, save_endless
from support import ROOT, corpus, mindling

from mindling.model.conversation import Conversation
from mindling.model.folder import load_model
from mindling.model.sampling import Sampling
from mindling.serve.engine import BusyError, Engine
from mindling.serve.schema import ChatBody
from mindling.tokenizer.turns import turns_of

CAT = {"model": "any", "messages": [user("cat?")], "temperature": 0}
CONTINUE = {"continue_final_message": True}
LONG = "cat " * 3000


def client_of(server, key="unused"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=100)


@pytest.fixture(scope="module")
def server(parrot):
    with Server(parrot) as running:
        yield running


@pytest.fixture
def create(server):
    return client_of(server).chat.completions.create


@pytest.fixture
def endless(tmp_path, tokenizer):
    return save_endless(tmp_path, tokenizer)


def streamed(chunks, key="content"):
    return "".join(getattr(choice.delta, key, None) or "" for chunk in chunks for choice in chunk.choices)


def test_models(server):
    assert [model.id for model in client_of(server).models.list()] == ["parrot"]
    assert client_of(server).models.retrieve("parrot").id == "parrot"


def test_a_reply_whole_and_streamed_with_its_usage(create, tokenizer):
    whole, chunks = create(**CAT), list(create(**CAT, stream=True, stream_options={"include_usage": True}))
    assert whole.choices[0].message.content == streamed(chunks) == ANSWERS["cat?"]
    assert (whole.choices[0].finish_reason, chunks[-2].choices[0].finish_reason) == ("stop", "stop")
    assert chunks[0].choices[0].delta.role == "assistant" and len(chunks) > 6
    assert whole.usage == chunks[-1].usage
    assert (
        whole.usage.completion_tokens
        == len(tokenizer.encode(ANSWERS["cat?"]))
        == whole.usage.total_tokens - whole.usage.prompt_tokens
    )


def test_a_reply_cut_at_any_token_has_only_whole_characters(create, tokenizer):
    for limit in range(1, len(tokenizer.encode(ANSWERS["cat?"]))):
        (choice,) = create(**CAT, max_completion_tokens=limit).choices
        assert choice.finish_reason == "length" and ANSWERS["cat?"].startswith(choice.message.content)
        assert streamed(create(**CAT, max_tokens=limit, stream=True)) == choice.message.content


def test_stop_strings_seeds_and_several_choices(create):
    (stopped,) = create(**CAT, stop=["es 龘", "river"]).choices
    assert (stopped.message.content, stopped.finish_reason) == ("the cat se", "stop")
    assert streamed(create(**CAT, stop="es 龘", stream=True)) == "the cat se"
    first, again, other = (create(**CAT | {"temperature": 5}, max_tokens=12, n=3, seed=seed) for seed in (1, 1, 2))
    assert first.choices == again.choices != other.choices
    assert len({choice.message.content for choice in first.choices}) == 3


@pytest.mark.parametrize("switch", [{"open_thinking": True}, {"chat_template_kwargs": {"enable_thinking": True}}])
def test_thoughts_come_apart(create, switch):
    message, chunks = (
        create(**CAT, extra_body=switch).choices[0].message,
        list(create(**CAT, extra_body=switch, stream=True)),
    )
    expected = "<i>old</i> bird", "a dog"
    assert (
        (message.reasoning_content, message.content)
        == (streamed(chunks, "reasoning_content"), streamed(chunks))
        == expected
    )


def test_results_reach_the_model_in_the_order_of_their_calls():
    row = json.loads((ROOT / "tests" / "cases" / "tool_results_out_of_order.jsonl").read_text())
    row["messages"][1]["tool_calls"][0]["function"]["arguments"] = json.dumps({"bay": "榆湾"})
    row["messages"][2]["content"] = "<tool_response>9 metres</tool_response>"
    turns = []
    prompter = SimpleNamespace(context=64, prepare=lambda chat, *_, **__: turns.extend(turns_of(chat)) or [])
    ChatBody(messages=row["messages"][:-1]).prepare(prompter, Sampling())
    _, calls, results = (turn.body for turn in turns)
    assert re.findall(r'"bay": "(\w+)"', calls) == ["榆湾", "Ash"]
    assert results == "<tool_response>\n4 metres\n</tool_response>\n<tool_response>\n9 metres\n</tool_response>"


def test_a_tool_round_trip(server, create):
    asked = CAT | {"messages": [user("sky?")], "tools": [TOOL]}
    with client_of(server).chat.completions.stream(**asked) as stream:
        assert not any(event.delta for event in stream if event.type == "content.delta")
        choices = [
            stream.get_final_completion().choices[0],
            create(**asked).choices[0],
            create(**asked, tool_choice="required").choices[0],
        ]
    for choice in choices:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name, json.loads(call.function.arguments)) == (
            "tool_calls",
            *CALL.values(),
        )
    asked["messages"] += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "green"}]
    assert create(**asked).choices[0].message.content == "it is green"


def test_the_logprobs_of_a_chat_are_those_of_transformers(create, parrot):
    # Replies of different lengths share the batch, so their rows move when one ends.
    asked = CAT | {"temperature": 3, "seed": 1, "n": 6, "max_tokens": 25, "stop": "e", "frequency_penalty": 1}
    asked |= {"logprobs": True, "top_logprobs": 3}
    choices, chunks = create(**asked).choices, [chunk.choices[0] for chunk in create(**asked, stream=True)]
    assert len({len(choice.logprobs.content) for choice in choices}) > 2
    model, ours = transformers.AutoModelForCausalLM.from_pretrained(parrot), load_model(parrot).tokenizer
    template = transformers.AutoTokenizer.from_pretrained(parrot).apply_chat_template
    prompt = template(CAT["messages"], add_generation_prompt=True)["input_ids"]
    ids_by_bytes = {ours.bytes_of(index): index for index in range(ours.vocab_size)}
    for choice in choices:
        entries = choice.logprobs.content
        ids = [ids_by_bytes[bytes(entry.bytes)] for entry in entries]
        expected = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(dim=-1)
        for entry, index, row in zip(entries, ids, expected, strict=True):
            assert entry.logprob == pytest.approx(row[index].item(), abs=1e-3)
            assert [top.logprob for top in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
        parts = [each.logprobs.content for each in chunks if each.index == choice.index and each.logprobs]
        assert [entry.token for part in parts for entry in part] == [entry.token for entry in entries]


def test_the_bytes_of_the_logprobs_spell_the_reply(create):
    entries = create(**CAT, logprobs=True).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == ANSWERS["cat?"]
    assert "\\xe9" in [entry.token for entry in entries] and not entries[0].top_logprobs
    assert create(**CAT).choices[0].logprobs is None


def test_the_logprobs_of_a_text(server):
    complete = client_of(server).completions.create
    asked = {"model": "any", "prompt": "the cat", "temperature": 0, "max_tokens": 3}
    (choice,) = complete(**asked, logprobs=2).choices
    found = choice.logprobs
    assert "".join(found.tokens) == choice.text
    assert [max(top.values()) for top in found.top_logprobs] == found.token_logprobs
    assert {len(top) for top in found.top_logprobs} == {2}
    assert all(choice.text[at:].startswith(token) for at, token in zip(found.text_offset, found.tokens, strict=True))
    parts = [chunk.choices[0].logprobs for chunk in complete(**asked, logprobs=0, stream=True)]
    assert [at for part in parts if part for at in part.text_offset] == found.text_offset
    assert complete(**asked, logprobs=False).choices[0].logprobs is None


def test_text_completions(server, parrot):
    settings = {"model": "any", "temperature": 0, "max_tokens": 9}
    flags = ["--model", parrot, "--temperature", 0, "--max_new_tokens", 9]
    expected = [mindling("generate", *flags, "--prompt", text).out[:-1] for text in ("the cat", "小猫")]
    completions = client_of(server).completions
    assert [choice.text for choice in completions.create(prompt=["the cat", "小猫"], **settings).choices] == expected
    assert (
        "".join(chunk.choices[0].text for chunk in completions.create(prompt="小猫", stream=True, **settings))
        == expected[1]
    )


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, 400, "messages.0.role"),
        ({"messages": [user([{"type": "image_url"}])]}, 400, "only text"),
        ({"messages": [user(LONG)]}, 400, "context of 2,048"),
        ({"messages": [user("cat?"), reply("dog"), user(LONG)]}, 400, "The message is too long"),
        ({"messages": [user(LONG)], "extra_body": {"truncation": "auto"}}, 400, "The message is too long"),
        ({"messages": [user(LONG), reply("dog"), user("cat?")]}, 400, "The history is too long"),
        ({"messages": [{"role": "system", "content": LONG}, user("cat?")]}, 400, "The system prompt is too long"),
        ({"tools": [TOOL] * 200}, 400, "The list of tools"),
        ({"messages": [user("cat?"), reply(LONG)], "extra_body": CONTINUE}, 400, "The reply has filled"),
        ({"extra_body": CONTINUE}, 400, "from the assistant"),
        ({"tools": [TOOL], "tool_choice": "required", "extra_body": CONTINUE}, 400, "Leave one out"),
        ({"extra_body": {"add_generation_prompt": False}}, 400, "only with continue_final_message"),
        ({"max_tokens": 0}, 400, "-1 for no limit"),
        ({"max_tokens": -2}, 400, "max_tokens"),
        ({"presence_penalty": 3}, 400, "presence_penalty"),
        ({"messages": [user("a" * 2**20)]}, 413, "1 MiB"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_completion_tokens": "x"}, 400, "max_completion_tokens"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "sea"}}}, 400, "not among"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, 400, "top_logprobs"),
        ({"tool_choice": "required"}, 400, "no tools"),
    ],
)
def test_errors_have_openais_form(create, change, status, words):
    with pytest.raises(openai.APIStatusError) as refused:
        create(**CAT | change)
    assert (refused.value.status_code, refused.value.type) == (status, "invalid_request_error")
    assert words in refused.value.body["message"]


def test_broken_bodies_and_routes(server):
    def post(path, content):
        answer = httpx.post(server.url + path, content=content, headers={"content-type": "application/json"})
        return answer.status_code, set(answer.json()["error"])

    form = {"message", "type", "param", "code"}
    for content in (b"{", b"\xff", b"[]", b'{"prompt": "\\ud83d"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 99999):
        assert post("/v1/completions", content) == (400, form)
    assert post("/v1/completions", iter([b" " * 2**19] * 3)) == (413, form)
    assert post("/v1/embeddings", b"{}") == post("/gradio_api/queue/join", b"{}") == (404, form)
    assert post("/", b"{}") == post("/v1/models", b"{}") == (405, form)
    assert post("/%2e%2e/app.py", b"") == (404, form) and httpx.get(f"{server.url}/%2e%2e/app.py").status_code == 404
    as_a_form = httpx.post(f"{server.url}/v1/chat/completions", content=json.dumps(CAT))
    assert as_a_form.status_code == 400 and "Content-Type" in as_a_form.text


def test_a_client_that_leaves_in_the_middle_of_its_body_is_no_error(parrot):
    with Server(parrot) as server:  # Which looks for a traceback when it ends.
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n")
            client.sendall(b"Content-Length: 99\r\n\r\n{")
        assert client_of(server).chat.completions.create(**CAT).choices[0].message.content == ANSWERS["cat?"]


def test_requests_that_other_clients_send(tmp_path, tokenizer):
    with Server(save_endless(tmp_path, tokenizer, context=128), "--max_new_tokens", 3) as server:

        def post(name, **changes):
            body = json.loads((ROOT / "tests" / "cases" / f"api_{name}.json").read_text()) | changes
            return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=100)

        assert post("max_tokens_minus_one").text.endswith("data: [DONE]\n\n")
        assert post("max_tokens_minus_one", stream=False).json()["usage"]["total_tokens"] == 128
        assert post("frequency_penalty").json()["usage"]["completion_tokens"] == 3
        refused = post("long_history").json()["error"]
        assert refused["code"] == "context_length_exceeded" and refused["message"].startswith("The history")
        anew = post("prefill", continue_final_message=False, add_generation_prompt=True).json()["usage"]
        between_turns = 2 + len(tokenizer.encode("\n") + tokenizer.encode("assistant\n"))
        assert post("prefill").json()["usage"]["prompt_tokens"] == anew["prompt_tokens"] - between_turns


def test_minus_one_and_the_penalties_override_the_servers_flags(endless):
    with Server(endless, "--top_k", 1, "--seed", 1, "--max_new_tokens", 60) as server:

        def text(**settings):
            created = client_of(server).chat.completions.create(**CAT, extra_body=settings)
            return created.choices[0].message.content

        hot = {"temperature": 3}
        assert text(**hot) == text() != text(**hot, top_k=-1) == text(**hot, top_k=0)
        assert text(**hot, top_k=0, seed=-1) == text(**hot, top_k=0) != text(**hot, top_k=0, seed=2)
        assert len({text(), text(presence_penalty=-1), text(frequency_penalty=-1)}) == 3
        assert text(presence_penalty=0, frequency_penalty=0) == text()


@pytest.mark.parametrize(
    ("so_far", "rest"),
    [
        (reply("the cat"), (None, " sees 龘𠀀 the river")),
        (reply("the cat "), (None, "sees 龘𠀀 the river")),
        (reply(""), (None, ANSWERS["cat?"])),
        (reply("", reasoning_content="<i>old"), ("</i> bird", "a dog")),
        (reply("a", reasoning_content="<i>old</i> bird"), (None, " dog")),
    ],
)
def test_the_final_message_is_continued(create, so_far, rest):
    message = create(**CAT | {"messages": [user("cat?"), so_far]}, extra_body=CONTINUE).choices[0].message
    assert (getattr(message, "reasoning_content", None), message.content) == rest


def test_truncation_drops_the_oldest_exchanges_or_the_start_of_a_text(server, create):
    asked = CAT | {"messages": [user(LONG), reply("dog"), user("cat?"), reply(ANSWERS["cat?"]), user("and?")]}
    answer = create(**asked, extra_body={"truncation": "auto"})
    assert (answer.choices[0].message.content, answer.dropped_messages) == ("the end", 2)
    text = client_of(server).completions.create(model="a", prompt=LONG, max_tokens=8, extra_body={"truncation": "auto"})
    assert 2030 < text.usage.prompt_tokens <= 2040 and 0 < text.dropped_characters < len(LONG)


def test_a_space_at_the_end_of_a_text_changes_nothing(server):
    create = client_of(server).completions.create
    without, spaced = (create(model="a", prompt=text, temperature=0, max_tokens=9) for text in ("the cat", "the cat "))
    assert spaced.usage == without.usage and spaced.choices[0].text == without.choices[0].text.removeprefix(" ")


def test_prompts_that_cannot_fit_cost_little_memory(parrot):
    huge = [
        ("completions", {"prompt": "1" * 10**6}),
        ("chat/completions", {"messages": [user("1" * 10**6)]}),
        ("chat/completions", {"messages": [user("1")] * 30_000}),
        ("chat/completions", {"messages": [1] * 300_000}),
    ]
    with Server(parrot) as server, ThreadPoolExecutor(12) as threads:
        client_of(server).chat.completions.create(**CAT)
        memory = psutil.Process(server.process.process.pid).memory_info
        sizes = [memory().rss]
        sent = [threads.submit(httpx.post, f"{server.url}/v1/{at}", json=body, timeout=100) for at, body in huge * 3]
        wait_until(lambda: sizes.append(memory().rss) or all(each.done() for each in sent))
    assert [each.result().status_code for each in sent] == [400] * 12
    assert max(sizes) - sizes[0] < 150 << 20


def test_requests_count_against_the_queue_while_they_are_prepared(parrot):
    async def three_at_once(engine):
        may_end = threading.Event()
        tasks = [asyncio.create_task(engine.prepare(may_end.wait)) for _ in range(3)]
        await asyncio.sleep(0)
        may_end.set()
        return [*await asyncio.gather(*tasks, return_exceptions=True), await engine.prepare(may_end.wait)]

    with Engine(load_model(parrot), 64, max_batch=1, max_queue=1) as engine:
        assert list(map(type, asyncio.run(three_at_once(engine)))) == [bool, bool, BusyError, bool]


def test_32_requests_at_once_each_get_their_own_greedy_text(endless):
    loaded, texts = load_model(endless), corpus(32)
    lengths = [10 + 3 * index for index in range(32)]
    alone = [Conversation(loaded.model, loaded.tokenizer, Sampling(temperature=0, max_new_tokens=n)) for n in lengths]
    expected = ["".join(added.content for added in each.respond(text)) for each, text in zip(alone, texts, strict=True)]
    with Server(endless) as server, ThreadPoolExecutor(32) as threads:
        create = client_of(server).chat.completions.create

        def ask(text, length):
            return streamed(create(**CAT | {"messages": [user(text)]}, max_tokens=length, stream=True))

        assert list(threads.map(ask, texts, lengths)) == expected
    assert len(set(expected)) == 32


@pytest.mark.parametrize("stream", [True, False])
def test_requests_share_the_batch_a_full_queue_refuses_and_leaving_frees_a_place(endless, stream):
    def start():
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        body = json.dumps(CAT | {"max_tokens": 999_000, "stream": stream})
        connection.request("POST", "/v1/chat/completions", body, {"content-type": "application/json"})
        return connection

    def is_served():
        with suppress(openai.RateLimitError):
            return client_of(server).chat.completions.create(**CAT, max_tokens=2).usage.completion_tokens == 2

    with Server(endless, "--max_batch", 2, "--max_queue", 0, "--max_context", 999_999) as server:
        first = start()
        wait_until(is_served)  # Beside a reply that would go on for hours.
        others = []
        # One of these may itself be refused, if it arrives while the short one is being served.
        wait_until(lambda: others.append(start()) or not is_served())
        for connection in others:
            connection.close()
        wait_until(is_served)
        first.close()


@pytest.mark.parametrize(("flags", "variable"), [(["--api_key", "s3cret"], "wrong"), ([], "s3cret")])
def test_a_key_guards_the_api_under_any_name(parrot, flags, variable):
    with Server(parrot, *flags, MINDLING_API_KEY=variable) as server:
        with pytest.raises(openai.AuthenticationError):
            client_of(server, "wrong").models.list()
        create = client_of(server, "s3cret").chat.completions.create
        assert create(**CAT, extra_headers={"Host": "chat.test"}).choices[0].message.content == ANSWERS["cat?"]
        for path in ("/v1/models", "/v1/models/parrot", "/v1/chat/completions", "/v1/completions"):
            assert httpx.get(server.url + path).status_code == httpx.post(server.url + path).status_code == 401
        assert "parrot" not in httpx.get(server.url).text and "s3cret" not in server.said()


def test_beyond_loopback_a_key_is_made_and_printed(parrot):
    keys = []
    for _ in range(2):
        with Server(parrot, "--host", "0.0.0.0") as server:
            keys.append(re.search(rf"http://localhost:{server.port}/#key=(\w{{32}}) ", server.said())[1])
            assert httpx.get(f"{server.url}/v1/models").status_code == 401
            assert client_of(server, keys[-1]).models.retrieve("parrot").id == "parrot"
    assert keys[0] != keys[1]


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "localhost:9"}, None),
        ({"Host": "[::1]:9"}, None),
        ({"Host": "chat.test"}, "foreign_host"),
        ({"Host": "127.0.0.1.chat.test:9"}, "foreign_host"),
        ({"Host": "localhost.chat.test"}, "foreign_host"),
        ({"Host": "["}, "foreign_host"),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, None),
        ({"Host": "localhost:9", "Origin": "http://localhost:3000"}, "foreign_origin"),
        ({"Origin": "null"}, "foreign_origin"),
        ({"Origin": "http://localhost:3000", "Sec-Fetch-Site": "same-site"}, "foreign_origin"),
        ({"Origin": "null", "Sec-Fetch-Site": "cross-site"}, "foreign_origin"),
        # A desktop app that is built on Chromium, such as Cherry Studio.
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "cors"}, None),
        # The page, behind a proxy that puts the server's own address in Host.
        ({"Origin": "https://chat.test", "Sec-Fetch-Site": "same-origin"}, None),
    ],
)
def test_foreign_names_and_other_sites_are_refused(server, headers, code):
    answer = httpx.post(f"{server.url}/v1/chat/completions", json=CAT, headers=headers, timeout=100)
    assert (answer.status_code, answer.json().get("error", {}).get("code")) == (403 if code else 200, code)
    assert not code or "--allow_origin" in answer.text
    assert httpx.get(server.url, headers=headers).status_code == (403 if code == "foreign_host" else 200)


def test_allow_origin_lets_in_a_proxy_or_an_app_and_no_other(parrot):
    with Server(parrot, "--allow_origin", "https://Chat.test:443/bot/", "http://localhost:3000") as server:
        url = f"{server.url}/v1/chat/completions"
        for origin, preflight, status in (("https://chat.test", 200, 200), ("http://localhost:3001", 400, 403)):
            asked = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            assert httpx.options(url, headers=asked).status_code == preflight
            answer = httpx.post(url, json=CAT, headers={"Origin": origin, "Host": "chat.test"}, timeout=100)
            assert answer.status_code == status
            assert answer.headers.get("access-control-allow-origin") == (origin if status == 200 else None)
        assert httpx.get(server.url, headers={"Host": "other.test"}).status_code == 403


@pytest.mark.parametrize("given", ["*", "localhost:3000", "https://*.chat.test", "http://a; script-src *"])
def test_an_origin_that_is_not_one_sites_address_is_refused(parrot, given):
    assert "Write it as http" in mindling("serve", "--model", parrot, "--allow_origin", given, code=2).err


def test_it_listens_on_loopback_and_names_a_port_that_is_taken(server, parrot):
    sockets = psutil.Process(server.process.process.pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    assert "Warning" not in server.said()
    assert "another --port" in mindling("serve", "--model", parrot, "--port", server.port, code=2).err
