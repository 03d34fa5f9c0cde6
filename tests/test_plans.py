"""`mindling run`. Each stage here really goes through `accelerate launch`, in forked processes."""

import json
import shutil
import signal
import tomllib
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import gguf
import psutil
import pytest
import tomli_w
from hub_server import Repository, loopback_hub
from modelscope_server import loopback_modelscope
from runs import ENDLESS, SHAPE, SMALL, Process, assert_same_run, column, events, flags, saved_steps
from serving import browser
from support import contents, mindling

from mindling.commands.run import read_plan
from mindling.model.record import read_stages
from mindling.plan import running
from mindling.plan.budget import seconds_for
from mindling.train import progress as run_progress
from mindling.train.options.settings import saved_settings
from mindling.train.report.verdict import read_verdict

PROMPTS = ["--help", "<img src=x>猫"]
PRETRAIN = SHAPE | {"data_path": "text.jsonl", "vocab_size": 400, "max_steps": 80, "save_interval": 5}


def data_of(command, stage):
    words = command("unused", stage)
    return words[words.index("--data_path") + 1]


def write_plan(folder, command, **changes):
    """Returns the plan's file, which has its data beside it."""
    folder.mkdir(exist_ok=True)
    for stage, name in (("pretrain", "text.jsonl"), ("sft", "chats.jsonl")):
        shutil.copy(data_of(command, stage), folder / name)
    plan = SMALL | {"sample_prompts": PROMPTS, "pretrain": PRETRAIN}
    plan |= {"sft": {"data_path": ["chats.jsonl"], "max_steps": 3, "val_fraction": 0.02}, "export": {"format": "gguf"}}
    for key, value in changes.items():
        plan[key] = plan.get(key, {}) | value if isinstance(value, dict) else value
    (folder / "plan.toml").write_text(tomli_w.dumps(plan), encoding="utf-8")
    return folder / "plan.toml"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, command):
    """A plan that was killed in its first stage, with all its processes, and then run again."""
    plan = write_plan(tmp_path_factory.mktemp("plan") / "my 计划", command)
    first = Process(["run", plan])
    first.wait_until(lambda: max(saved_steps(plan.parent / "out/pretrain"), default=0) >= 5)
    for process in [root := psutil.Process(first.process.pid), *root.children(recursive=True)][::-1]:
        process.kill()
    first.wait(code=None)
    said = Process(["run", plan]).wait(seconds=600).err
    verdict, ending = read_verdict(plan.parent / "out/sft"), said.partition("The plan has finished")[2]
    assert str(plan.parent / "out/report.html") in said and verdict.finding in ending
    assert ("browser" in ending) != verdict.is_poor
    return plan


@pytest.fixture
def launched(monkeypatch):
    """Stands in for the processes, where only the decisions are tested."""
    steps = []

    def run_step(step, more, heartbeat):
        steps.append((step.name, more))
        return 3, ""

    monkeypatch.setattr(running, "run_step", run_step)
    return steps


def test_a_killed_plan_goes_on_to_the_result_of_the_plain_commands(finished, tmp_path):
    out, text = finished.parent / "out", finished.parent / "text.jsonl"
    mindling("pretrain", *flags(**SMALL | PRETRAIN | {"data_path": text, "out_dir": tmp_path}))
    assert_same_run(out / "pretrain", tmp_path)
    assert events(out / "pretrain") == ["resume"]
    assert [stage["steps"] for stage in read_stages(out / "sft/model")] == [80, 3]
    assert gguf.GGUFReader(out / "model.gguf").get_field("tokenizer.chat_template")


def test_the_report_stands_alone_and_keeps_text_as_text(finished, tmp_path):
    page_file, asked = shutil.copy(finished.parent / "out/report.html", tmp_path / "report.html"), []
    with browser() as chromium:
        page = chromium.new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.goto(page_file.as_uri())
        assert page.locator("h3").all_inner_texts() == PROMPTS and page.locator(".side-by-side > div").count() == 4
        assert page.locator("svg").count() == page.locator("svg:has(polyline, circle)").count() >= 10
        opening = read_verdict(finished.parent / "out/sft").sentences[0][:40]
        assert page.locator(".verdict").first.inner_text().startswith(f"After sft. {opening}")
        text, record = page.inner_text("body"), read_stages(finished.parent / "out/sft/model")
    assert [url for url in asked if not url.startswith("data:")] == [page_file.as_uri()] and "CPU core" in text
    assert "ended early" not in text
    assert all(f"{each['tokens']:,}" in text and f"{each['held_out']['val_loss']:.3f}" in text for each in record)


def test_finished_steps_stay_and_changed_ones_are_named(finished, command, tmp_path, launched):
    folder = shutil.copytree(finished.parent, tmp_path / "moved")
    before = contents(folder / "out")
    assert mindling("run", write_plan(folder, command, num_threads=2)).err.count("has finished already") == 3
    said = mindling("run", write_plan(folder, command, sft={"max_steps": 4}), code=2).err
    assert "[sft] has changed since it ran: max_steps was 3, and is now 4" in said and "--redo sft" in said
    plan = write_plan(folder, command)
    (folder / "chats.jsonl").write_text((folder / "chats.jsonl").read_text().replace("cat", "dog"))
    assert "[sft] has changed since it ran: its data has changed" in mindling("run", plan, code=2).err
    moved = write_plan(tmp_path / "moved", command, export={"out": "text.jsonl"})
    assert "text.jsonl already exists" in mindling("run", moved, "--redo", "export", code=2).err
    write_plan(folder, command)
    after = contents(folder / "out")
    # Only the report changes, since it names the folder.
    assert {str(name) for name in before | after if before.get(name) != after.get(name)} == {
        "report.html",
        ".status.json",
    }
    assert not launched

    assert "[sft] has failed" in mindling("run", plan, "--redo", "sft", code=3).err and launched == [("sft", {})]
    assert contents(folder / "out/earlier/sft") == contents(finished.parent / "out/sft")
    assert (folder / "out/earlier/model.gguf").exists() and (folder / "out/pretrain/model").exists()
    said = mindling("run", write_plan(folder, command, sft={"learning_rate": 1e-5}), code=3).err
    assert "[sft] has changed since it stopped: learning_rate was not set, and is now 1e-05" in said


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"sft": {"max_step": 3}},
            "[sft] in plan.toml sets max_step, which sft does not have. Did you mean max_steps?",
        ),
        ({"sft": {"max_steps": "3"}}, "must be a whole number"),
        ({"sft": {"learning_rate": -1.0}}, "[sft]: --learning_rate must be above 0"),
        ({"sft": {"data_path": "chat.jsonl"}}, "chat.jsonl"),
        ({"sft": {"data_path": "text.jsonl"}}, "[sft]: text.jsonl is mostly unusable"),
        ({"sft": {"data_path": "."}}, "would be read as data"),
        ({"sft": {"model": "runs/none"}}, "does not exist"),
        ({"sft": {"launch_config": "gpus"}}, "nor one of cpu, deepspeed_zero2"),
        ({"sft": {"config": "quick"}}, "built-in recipe"),
        ({"sft": {"out_dir": "out/pretrain"}}, "Two steps"),
        ({"pretrain": {"num_attention_heads": 3}}, "[pretrain]: --hidden_size"),
        ({"more": {"command": "pretrain", "preset": "tiny"}}, 'add model = ""'),
        ({"export": {"dtype": "bf16"}}, "[export]: --format gguf has no --dtype bf16"),
        ({"export": {"out": "text.jsonl"}}, "already exists"),
        ({"grpo": {"reward": "absent.py:f"}}, "[grpo]: --reward absent.py:f names no Python file"),
        ({"distill": {}}, "[distill]: distill needs a model to learn from"),
        ({"push": {}}, "[push]: It needs repo_id"),
        ({"chat": {}}, "not a command that a plan can run"),
        ({"sead": 1}, "Did you mean seed?"),
        ({"max_minutes": 0}, "above 0"),
        ({"keep_checkpoints": 10**12}, "[pretrain].\nChecking [sft].\nChecking [export].\nError: The plan needs about"),
    ],
)
def test_a_mistake_anywhere_is_reported_before_anything_runs(tmp_path, command, launched, changes, cause):
    assert cause in mindling("run", write_plan(tmp_path, command, **changes), code=2).err
    assert not launched and not (tmp_path / "out").exists()


def test_nothing_of_the_users_is_in_the_way(tmp_path, command, launched):
    plan = write_plan(tmp_path, command)
    for name in ("sft/notes.txt", "report.html", "plan.json"):
        (mine := tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        mine.write_text("{}")
        assert name.partition("/")[0] in mindling("run", plan, code=2).err and mine.read_text() == "{}"
        mine.unlink()
    assert "3 steps to run" in mindling("run", plan, "--dry_run").err and not launched


def test_results_reach_later_steps_by_order_or_by_name():
    steps = {"tokenizer": {}, "big": {"command": "pretrain"}, "distill": {"teacher": "big"}, "sft": {}}
    steps |= {"small": {"command": "pretrain", "model": ""}, "export": {"model": "sft"}}
    found = [
        {key: step.values[key] for key in ("model", "teacher", "tokenizer") if key in step.values}
        for step in read_plan("plan.toml", steps).steps
    ]
    new = {"tokenizer": "out/tokenizer"}
    assert found == [{}, new, {"teacher": "out/big"}, {"model": "out/distill"}, new, {"model": "out/sft"}]


def test_the_budget_is_shared_and_time_spent_stays_spent(tmp_path, command, launched):
    steps = read_plan("plan.toml", {"pretrain": {}, "sft": {}, "dpo": {"max_minutes": 1}, "export": {}}).steps
    assert [seconds_for(steps[index:], left) for index, left in ((0, 1010), (1, 400), (3, 30))] == [460, 310, 10]
    plan, shares = write_plan(tmp_path, command, max_minutes=60), []
    for spent in (0, 1200):
        if spent:
            ledger = json.loads((tmp_path / "out/plan.json").read_text())
            ledger["steps"]["pretrain"]["seconds"] = spent
            (tmp_path / "out/plan.json").write_text(json.dumps(ledger))
        mindling("run", plan, code=3)
        shares.append(launched[-1][1]["within_minutes"])
    assert shares == pytest.approx([30, 10], abs=2)


def test_a_stage_with_more_data_gets_more_of_the_budget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.jsonl").write_text('{"text": "The river runs by the old mill."}\n' * 30_000)
    Path("chats.jsonl").write_text('{"prompt": "Where?", "response": "By it."}\n' * 60_000)
    tables = {"pretrain": {"data_path": "text.jsonl"}, "sft": {"data_path": "chats.jsonl"}}
    assert seconds_for(read_plan("plan.toml", tables).steps, 3030) == pytest.approx(1000, rel=0.05)


@pytest.mark.parametrize(("seconds", "steps"), [(3000, range(12, 30)), (-5, [1])])
def test_end_by_anneals_in_time_and_a_late_run_still_has_a_result(tmp_path, command, monkeypatch, seconds, steps):
    now, clock = datetime(2030, 1, 31), [0]

    def tick():
        clock[0] += 50
        return clock[0]

    # Each update takes 50 s by this clock, and what comes between two updates another 50.
    monkeypatch.setattr(run_progress, "time", SimpleNamespace(time=lambda: now.timestamp() + clock[0]))
    monkeypatch.setattr(run_progress, "waking_seconds", tick)
    end = (now + timedelta(seconds=seconds)).isoformat()
    said = mindling(*command(tmp_path, max_steps=1000, end_by=end, dtype="float16", loss_scale=2**21)).err
    assert "The time limit ended the run early" in said
    assert "It ended early" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert clock[0] <= 3000 and "end_by" not in saved_settings(tmp_path)
    last, rate = column(tmp_path, "lr")[-1]
    assert last in steps and "overflow" in events(tmp_path)
    assert rate < 0.15 * saved_settings(tmp_path)["learning_rate"] and (tmp_path / "model").is_dir()


def test_an_end_by_long_past_is_refused_before_anything_is_written(tmp_path, command):
    said = mindling(*command(tmp_path / "run", end_by="2020-01-31T07:00"), code=2).err
    assert "2020-01-31T07:00 has passed" in said and not (tmp_path / "run").exists()


def test_a_stop_request_saves_the_stage_and_two_processes_can_be_asked_for(tmp_path, command):
    plan = write_plan(tmp_path, command, pretrain=ENDLESS | {"launch_config": "multi_cpu"})
    process = Process(["run", plan])
    process.wait_until(lambda: max(saved_steps(tmp_path / "out/pretrain"), default=0) >= 5)
    process.send(signal.SIGTERM)
    said = process.wait(128 + signal.SIGTERM).err
    assert "Processes   2" in said and "The plan has stopped in [pretrain]" in said
    assert saved_steps(tmp_path / "out/pretrain")[-1] >= column(tmp_path / "out/pretrain", "loss")[-1][0]


def minimind_files(command):
    names = {"pretrain": "pretrain_t2t_mini.jsonl", "sft": "sft_t2t_mini.jsonl", "dpo": "dpo.jsonl"}
    return Repository(files={name: Path(data_of(command, stage)).read_bytes() for stage, name in names.items()})


def small_copy(name, folder, **more):
    plan = {"max_steps": 2, "batch_size": 1} | tomllib.loads(mindling("run", name, "--show").out) | more
    plan["pretrain"] |= SHAPE
    (folder / "plan.toml").write_text(tomli_w.dumps(plan), encoding="utf-8")
    return folder / "plan.toml"


def test_miniminds_whole_path_from_modelscope_to_a_push(tmp_path, command):
    with loopback_modelscope(tmp_path) as server:
        server.repositories["gongjy/minimind_dataset"] = minimind_files(command)
        plan = small_copy("minimind-modelscope", tmp_path, push={"repo_id": "ms://ada/chat"}, max_minutes=60)
        assert "[push]" in server.run("run", plan, code=2, token="wrong") and not (tmp_path / "runs").exists()
        server.run("run", plan)
        record = json.loads(server.repositories["ada/chat"].files["training_record.json"])
    out = tmp_path / "runs/minimind"
    assert [each["stage"] for each in record["stages"]] == ["pretrain", "sft", "dpo"]
    assert record["stages"][0]["optimizer"] == "muon" and (out / "model.gguf").exists()
    assert saved_settings(out / "pretrain")["tokenizer"] == str(out / "tokenizer")


def test_the_same_plan_finds_its_files_on_the_hub(tmp_path, command):
    with loopback_hub(tmp_path) as hub:
        hub.repositories["jingyaogong/minimind_dataset"] = minimind_files(command)
        assert "6 steps to run" in mindling("run", small_copy("minimind", tmp_path), "--dry_run").err
