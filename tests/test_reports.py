"""The reports of runs, plans and comparisons, in Chromium and in every state."""

import json
import re
import shlex
import shutil
import signal
import tomllib
from pathlib import Path

import pytest
import tomli_w
from consumers import memorize
from parrot import ANSWERS, HTML, reply, user
from playwright.sync_api import expect
from runs import ENDLESS, Process, column, plotted, rows, train_with_faults
from serving import browser, fits_its_width
from support import CHINESE, ENGLISH, contents, corpus, mindling, tiny_model, write_jsonl
from test_plans import write_plan

from mindling.model.folder import LoadedModel
from mindling.plan import running
from mindling.train.report import evaluation
from mindling.train.report.charts import labels_of, round_ticks
from mindling.train.report.prompts import usual_prompts
from mindling.train.report.run_report import write_run_report
from mindling.train.report.status import read_status

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def chromium():
    with browser() as started:
        yield started


@pytest.fixture
def page(chromium):
    """It has a phone's width, and a clock that can be put forward. It may load nothing but files."""
    with chromium.new_page(viewport={"width": 360, "height": 800}) as page:
        faults = []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.route(re.compile("^https?:"), lambda route: (faults.append(route.request.url), route.abort()))
        page.set_default_timeout(60_000)
        page.clock.install()
        yield page
    assert not faults


def show(page, folder):
    page.goto((folder / "report.html").as_uri())
    return page.inner_text("body")


def wait_for_its_reload(page, seconds=16):
    with page.expect_event("load"):
        page.clock.fast_forward(1000 * seconds)
    return page.inner_text("body")


def table_of(page):
    return [row.locator("th, td").all_inner_texts() for row in page.locator("table").first.locator("tr").all()]


def command_on(page):
    """The folder and the words of the command that the page offers."""
    change, command = map(shlex.split, page.locator("pre:visible").inner_text().splitlines())
    assert (change[0], command[0]) == ("cd", "mindling")
    return Path(change[1]), command[1:]


def test_in_the_middle_of_a_run_the_figures_are_the_latest(page, tmp_path, command, monkeypatch):
    run, copy, add_point = tmp_path / "run", tmp_path / "at 70%", evaluation.Evaluator.add_point

    def add_point_and_copy(self):
        add_point(self)
        if self.progress.step == 14:
            shutil.copytree(run, copy, ignore=shutil.ignore_patterns("checkpoints", "*.partial"))

    monkeypatch.setattr(evaluation.Evaluator, "add_point", add_point_and_copy)
    monkeypatch.setattr(evaluation, "LARGEST_POINT", 1000)  # So that a short run measures samples, as a long one does.
    held_out = write_jsonl(tmp_path / "held-out.jsonl", [{"text": text} for text in corpus(1000, seed=5)])
    mindling(*command(run, max_steps=20, eval_interval=None, val_path=held_out))
    write_run_report(copy)  # As the run would have within ten seconds.
    page.clock.set_system_time(read_status(copy).written_at)
    text, latest = show(page, copy), rows(copy, "val_share")[-1]
    heading, loss, *_ = table_of(page)
    assert heading[2] == "At step 14, on a sample" and loss[2] == f"{latest['val_loss']:.3f}"
    assert float(loss[1]) == pytest.approx(column(copy, "val_loss")[0][1], abs=0.05)
    assert f"latest training loss is {column(copy, 'loss')[-1][1]:.3f}" in text and "under way" in text


def test_a_killed_run_is_noticed_and_so_is_its_resumption(page, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    process, run = Process(command("my run", **ENDLESS)), tmp_path / "my run"
    process.wait_until(lambda: (status := read_status(run)) and "left" in status.said[0])
    process.wait_until(lambda: "left" in (run / "report.html").read_text(encoding="utf-8").partition("<body>")[2])
    page.clock.set_system_time(read_status(run).written_at)
    assert re.search(r"under way.*0% done: step \d+, loss", show(page, run), re.DOTALL)
    process.send(signal.SIGHUP)  # Its terminal is closed.
    process.wait(-signal.SIGHUP)
    text = wait_for_its_reload(page, seconds=600)
    assert "no sign of life" in text and "under way" not in text and " left" not in text and fits_its_width(page)

    folder, words = command_on(page)
    monkeypatch.chdir(folder)
    process = Process(words)
    process.wait_until(lambda: rows(run, "event"))
    page.clock.set_system_time(read_status(run).written_at)
    text = wait_for_its_reload(page)
    assert "under way" in text and "no sign of life" not in text
    process.send(signal.SIGINT)
    stopped = process.wait(128 + signal.SIGINT).err.splitlines()[-1]
    text = wait_for_its_reload(page, seconds=600)
    assert "stopped before its end" in text and stopped in text and "It was resumed from step" in text
    assert command_on(page) == (folder, words)


def test_a_run_that_diverges_shows_the_terminals_cause_and_cure(page, tmp_path, command):
    said = train_with_faults(command(tmp_path, max_steps=30), code=3, nan_at=range(3, 1000)).err
    assert said.rpartition("Error: ")[2].strip() in show(page, tmp_path) and "lower --learning_rate" in said
    assert page.locator("pre").count() == 0


@pytest.fixture(scope="module")
def finished(tmp_path_factory, command):
    folder = tmp_path_factory.mktemp("finished")
    for name, words in (("$_小说$.jsonl", CHINESE), ("_news.jsonl", ENGLISH)):
        write_jsonl(folder / name, [{"text": f"{' '.join(words)} {number % 7} {number}"} for number in range(200)])
    data = [folder / "$_小说$.jsonl", folder / "_news.jsonl"]
    settings = {"data_path": data, "data_weights": [1, 1], "val_fraction": 0.2, "max_steps": 20}
    return folder / "run", mindling(*command(folder / "run", **settings)).err


def test_a_finished_run_says_what_the_terminal_does(page, finished):
    run, said = finished
    text = show(page, run)
    closing = [line.strip() for line in said[said.rindex("\n\n", 0, said.rindex("\n\nFinished: ")) :].splitlines()]
    assert [line for line in closing if line not in text] == []
    assert re.search(r"Finished: 20 steps .* in \d\d:\d\d", text) and str(run / "model") in text


def test_legends_name_the_files_and_no_label_is_cut_off(page, finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    lines = [row | {"tokens_per_s": 1_234_567 + row["step"] / 100} for row in rows(run, "step")]
    write_jsonl(run / "metrics.jsonl", lines)
    write_run_report(run)
    show(page, run)
    expect(page.locator("figcaption", has_text="Tokens by source")).to_contain_text(re.compile("小说.*_news.jsonl"))
    assert page.evaluate("""[...document.querySelectorAll("svg text")].every((label) => {
        const [inner, outer] = [label, label.parentElement].map((node) => node.getBoundingClientRect());
        return inner.left >= outer.left && inner.right <= outer.right;
    })""")
    for chart in page.locator("svg").all():
        labels = chart.locator("text").all_text_contents()[:-2]
        assert len(set(labels)) == len(labels) > 1
    assert "_news.jsonl" in (picture := plotted(run)) and "source 1" not in picture


@pytest.mark.parametrize(
    ("low", "high", "labels"),
    [
        (4.57, 7.712, ["4", "5", "6", "7", "8"]),
        (7.7101, 7.7128, ["7.710", "7.711", "7.712", "7.713"]),
        (0, 2.9e-5, ["0.00000", "0.00001", "0.00002", "0.00003"]),
        (65536, 65536, ["55,000", "60,000", "65,000", "70,000", "75,000"]),
        (-0.4, 0.3, ["-0.4", "-0.2", "0.0", "0.2", "0.4"]),
        (1, 3e30, ["0", "1e+30", "2e+30", "3e+30"]),
    ],
)
def test_axes_have_round_labels(low, high, labels):
    assert labels_of(round_ticks(low, high)) == labels


def test_a_run_that_goes_on_after_its_end_no_longer_shows_its_verdict(page, finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    assert "bits for each byte" in show(page, run)
    Process(["pretrain", "--out_dir", run, "--resume", "--max_steps", 40], kill_at=3).wait(-signal.SIGKILL)
    text = wait_for_its_reload(page, seconds=600)
    assert "bits for each byte" not in text and "Finished" not in text


def test_a_report_that_a_kill_has_left_behind_is_brought_to_its_end(page, finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    (run / ".status.json").write_text('{"state": "running"}')
    write_run_report(run)
    assert "no sign of life" in show(page, run)
    assert "already finished" in mindling("pretrain", "--out_dir", run, "--resume").err
    assert "Finished: 20 steps" in show(page, run)


@pytest.fixture(scope="module")
def plan(tmp_path_factory, command):
    evals = {
        "before": {"command": "eval", "model": "pretrain", "data_path": "text.jsonl"},
        "after": {"command": "eval", "data_path": ["cats.jsonl", "dogs.jsonl"], "max_new_tokens": 3},
    }
    file = write_plan(tmp_path_factory.mktemp("plan") / "my 计划 #1", command, pretrain={"max_steps": 3}, **evals)
    for animal in ("cat", "dog"):
        write_jsonl(file.with_name(f"{animal}s.jsonl"), [{"messages": [user(f"{animal}?"), reply(f"a {animal}")]}])
    Process(["run", file]).wait(seconds=600)
    return file


def test_a_plans_report_names_each_model_and_file_and_links_each_step(page, plan):
    out = plan.parent / "out"
    text, after = show(page, out), json.loads((out / "after.json").read_text())
    boxes = page.locator(".verdict").all_inner_texts()
    assert boxes[0].startswith("[before]: the model from [pretrain] on text.jsonl.")
    for box, own in zip(boxes[1:3], after["files"], strict=True):
        assert box.startswith(f"[after]: the model from [sft] on {own['file']}.") and f"{own['loss']:.4f}" in box
    assert "on cats.jsonl: the worst answers\ncat?" in text and "The plan has finished" in text
    assert fits_its_width(page)
    assert page.evaluate(
        "[...document.querySelectorAll('table')].every((each) => each.scrollWidth <= each.clientWidth)"
    )
    links = page.locator("a").evaluate_all("links => links.map((each) => each.href)")
    results = ["pretrain/report.html", "sft/report.html", "model.gguf", "before.json", "after.json"]
    assert links == [(out / each).as_uri() for each in results]


def test_a_plan_that_is_redone_and_stopped_shows_where_and_no_old_scores(page, plan, tmp_path, command):
    folder = shutil.copytree(plan.parent, tmp_path / "copy")
    file, out = folder / "plan.toml", folder / "out"
    content = tomllib.loads(file.read_text(encoding="utf-8"))
    content["sft"] |= ENDLESS
    file.write_text(tomli_w.dumps(content), encoding="utf-8")
    assert "After sft." in show(page, out)
    process = Process(["run", file, "--redo", "sft"])
    process.wait_until(lambda: (out / "earlier/sft").exists() and (out / "sft/metrics.jsonl").exists())
    page.clock.set_system_time(read_status(out).written_at - 61)
    text = wait_for_its_reload(page, seconds=61)
    assert "The plan is under way" in text and "After sft." not in text
    page.get_by_role("link", name="sft").click()
    expect(page.get_by_role("heading", name="Report of sft")).to_be_visible()
    process.send(signal.SIGINT)
    process.wait(128 + signal.SIGINT)

    text = show(page, out)
    assert "The plan has stopped in [sft]" in text and "After pretrain." in text
    assert "After sft" not in text and "[after]" not in text
    assert [state.split("\n")[0] for _, state, _ in table_of(page)[1:]] == ["Finished", "Stopped", *["Not begun"] * 3]
    assert command_on(page) == (Path.cwd(), ["run", str(file)])


def test_a_plan_has_a_report_before_its_first_step_has_done_anything(page, tmp_path, command, monkeypatch):
    out, seen = tmp_path / "out", []

    def look_and_fail(*_):
        page.clock.set_system_time(read_status(out).written_at)
        seen.extend([show(page, out), table_of(page)])
        return 2, "The disk is full."

    monkeypatch.setattr(running, "run_step", look_and_fail)
    mindling("run", write_plan(tmp_path, command), code=2)
    assert "It is at step 1 of 3, [pretrain]." in seen[0]
    assert [state.split("\n")[0] for _, state, _ in seen[1][1:]] == ["Under way", "Not begun", "Not begun"]
    assert re.search("has failed.*The disk is full", wait_for_its_reload(page), re.DOTALL)


def test_a_plans_report_says_why_a_step_has_diverged(page, tmp_path, command):
    file, out = write_plan(tmp_path, command, pretrain={"max_steps": 30, "learning_rate": 1e30}), tmp_path / "out"
    said = Process(["run", file]).wait(3).err
    text, cause = show(page, out), re.search("Error: (Training stopped.*)", said)[1]
    assert text.index(cause) < text.index("[pretrain] has failed, and the lines above say why")


def test_a_comparison_does_not_replace_the_report_of_a_run_or_a_plan(finished, plan, base_model, parrot):
    for kind, folder in (("run", finished[0]), ("plan", plan.parent / "out")):
        before = contents(folder)
        said = mindling("compare", "--model", base_model, parrot, "--out", folder / "report.html", code=2).err
        assert f"is the report of a {kind}" in said and contents(folder) == before


@pytest.mark.parametrize("width", [360, 1200])
def test_the_comparison_page_says_which_is_better_beside_the_right_answers(page, tmp_path, parrot, base_model, width):
    chats = [{"messages": [user(question), reply(answer)]} for question, answer in [*ANSWERS.items(), (HTML, "a")]]
    data = write_jsonl(tmp_path / "<b>chats.jsonl", [chat for chat in chats for _ in range(6)])
    flags = ["--data_path", data, "--answers", "--max_new_tokens", 90, "--out", tmp_path / "report.html"]
    printed = mindling("compare", "--model", base_model, parrot, *flags).out
    page.set_viewport_size({"width": width, "height": 800})
    show(page, tmp_path)
    conclusion = page.locator(".verdict").inner_text()
    assert conclusion in printed
    assert f"<b>chats.jsonl, {parrot} is the better model: exact match 75.0%, against 0.0%." in conclusion
    shown = zip(page.locator("h3.text").all_inner_texts(), page.locator(".right .text").all_inner_texts(), strict=True)
    assert sorted(shown) == sorted([*ANSWERS.items(), (HTML, "a")])
    assert (page.locator("img, b, script").count(), fits_its_width(page)) == (0, True)


def test_a_comparison_names_no_winner_among_equals(parrot, base_model, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": [user(q), reply(a)]} for q, a in ANSWERS.items()] * 4)
    twin = shutil.copytree(parrot, tmp_path / "twin")

    def conclusion(*models):
        words = ["compare", "--json", "--max_new_tokens", 2, "--data_path", data, "--model", *models]
        return mindling(*words).json()["conclusions"][0]

    assert "no model is clearly better" in conclusion(parrot, twin)
    assert f"{parrot} and {twin} are the best models" in conclusion(base_model, parrot, twin)


@pytest.mark.parametrize(
    ("languages", "prompts"),
    [([ENGLISH], ["One day"]), ([CHINESE], ["有一天"]), ([ENGLISH, CHINESE], ["One day", "有一天"])],
)
def test_a_model_is_asked_in_the_languages_that_it_writes_whatever_its_tokenizer(tokenizer, languages, prompts):
    texts = [[tokenizer.start_id, *tokenizer.encode(" ".join(words))] for words in languages]
    model = memorize(tiny_model(tokenizer.vocab_size), texts, steps=60)
    assert usual_prompts(LoadedModel(model, tokenizer, [{"stage": "pretrain"}], Path()))[::2] == prompts
