"""A plan calls a step finished only if it would make the same result now. The steps run in the test's own process."""

import json
import shutil
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import tomli_w
from hub_server import loopback_hub
from runs import SHAPE, SMALL, column
from support import ROOT, contents, corpus, mindling, tiny_model, write_jsonl

from mindling.model.folder import save_model
from mindling.model.record import read_stages
from mindling.plan import launching, report
from mindling.train.data.files import sources
from mindling.train.progress import Deadline, RunProgress
from mindling.train.run.folder import held

PRETRAIN = SHAPE | {"data_path": "text.jsonl", "vocab_size": 300, "max_steps": 2}
SFT = {"data_path": "chats.jsonl", "max_steps": 2}
WHOLE = {"pretrain": PRETRAIN, "sft": SFT, "export": {"format": "gguf"}}


def work_in(folder, patch):
    """Returns the list to which each step that is started adds its name."""
    started = []

    def run_here(words, step, *_):
        started.append(step.name)
        first = words.index("--config") if step.trains else words.index(step.command) + 1
        return mindling(step.command, *words[first:], code=None).code

    patch.chdir(folder)
    patch.setattr(launching, "subprocess", SimpleNamespace(Popen=lambda words, **_: words))
    patch.setattr(launching, "_wait_for", run_here)
    patch.setattr(report, "_replies_after_each_stage", lambda plan: {})
    return started


def run(plan, *flags, code=0):
    Path("plan.toml").write_text(tomli_w.dumps(SMALL | {"max_seq_len": 96} | plan), encoding="utf-8")
    return mindling("run", "plan.toml", *flags, code=code).err


def edit(name, old="cat", new="dog"):
    text = Path(name).read_text(encoding="utf-8")
    assert old in text
    Path(name).write_text(text.replace(old, new, 1), encoding="utf-8")


def edit_ledger(change):
    ledger = json.loads(Path("out/plan.json").read_text())
    change(ledger["steps"])
    Path("out/plan.json").write_text(json.dumps(ledger))


def steps_of(stage):
    return read_stages(Path("out", stage, "model"))[-1]["steps"]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("template"), corpus(60, longest=5)
    write_jsonl(folder / "text.jsonl", [{"text": text} for text in texts])
    write_jsonl(folder / "chats.jsonl", [{"prompt": text[:9], "completion": text} for text in texts])
    with pytest.MonkeyPatch.context() as patch:
        work_in(folder, patch)
        run(WHOLE)
    return folder


@pytest.fixture
def started(template, tmp_path, monkeypatch):
    """In a project whose plan WHOLE has finished."""
    return work_in(shutil.copytree(template, tmp_path / "project"), monkeypatch)


@pytest.mark.parametrize("sft_had", ["finished", "stopped", "lost its checkpoints"])
def test_steps_that_are_put_back_do_not_pass_off_their_old_results(started, sft_had):
    if sft_had == "stopped":
        shutil.rmtree("out/sft/model")
        edit_ledger(lambda steps: (steps["sft"].update(finished=False), steps["sft"].pop("digest", None)))
    elif sft_had == "lost its checkpoints":
        shutil.rmtree("out/sft/checkpoints")
    edit("text.jsonl")
    run({"pretrain": PRETRAIN}, "--redo", "pretrain")
    said = run(WHOLE, code=2)
    assert "[sft] has changed since it ran: its starting model has changed" in said and "--redo sft" in said
    run({"pretrain": PRETRAIN, "sft": SFT}, "--redo", "sft")
    assert "[export] has changed since it ran: its starting model has changed" in run(WHOLE, code=2)
    run(WHOLE, "--redo", "export")
    assert Path("out/model.gguf").read_bytes() != Path("out/earlier/model.gguf").read_bytes()
    assert started == ["pretrain", "sft", "export"]


def test_a_result_that_was_replaced_or_edited_is_noticed(started):
    Path("out/sft/model/README.md").write_text("mine")
    run(WHOLE)
    edit("out/sft/model/chat_template.jinja", "default_system = none", 'default_system = "Be brief."')
    assert "[export] has changed since it ran: its starting model's config or chat" in run(WHOLE, code=2)
    shutil.copy("out/pretrain/model/model.safetensors", "out/sft/model")
    assert "model.safetensors is not the one that it made" in run(WHOLE, code=2)
    shutil.rmtree("out/sft/model")
    assert "model.safetensors is gone" in run(WHOLE, code=2) and not started


@pytest.mark.parametrize("flag", ["model", "teacher"])
def test_a_model_of_the_users_is_known_by_its_weights(started, tokenizer, flag):
    plan = {"out_dir": "other", "distill": {"data_path": "text.jsonl", "max_steps": 1, "model": "a", "teacher": "b"}}
    for name in "ab":
        save_model(Path(name), tiny_model(), tokenizer, [{"stage": "pretrain"}])
    run(plan)
    Path(plan["distill"][flag]).rename("renamed")
    plan["distill"][flag] = "renamed"
    run(plan)
    save_model(Path("renamed"), tiny_model(seed=1), tokenizer, [{"stage": "pretrain"}])
    assert f"{flag} has changed" in run(plan, code=2) and started == ["distill"]


@pytest.mark.parametrize(("file", "cause"), [("val.jsonl", "held-out data"), ("pay.py", "code"), ("rules.py", "code")])
def test_held_out_data_and_reward_code_count(started, monkeypatch, file, cause):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("rules.py").write_text("WORD = 'cat'")
    Path("pay.py").write_text("import rules\ndef cat(completions): return [len(str(each)) for each in completions]")
    write_jsonl(Path("prompts.jsonl"), [{"prompt": f"bird {number}"} for number in range(8)])
    write_jsonl(Path("val.jsonl"), [{"prompt": "cat"}])
    grpo = {"data_path": "prompts.jsonl", "val_path": "val.jsonl", "reward": "pay.py:cat", "max_steps": 1}
    plan = WHOLE | {"grpo": grpo | {"num_generations": 4, "max_new_tokens": 6}}
    run(plan)
    run(plan)
    edit(file, "cat" if file != "pay.py" else "len(", "dog" if file != "pay.py" else "-len(")
    assert cause in run(plan, code=2).partition("[grpo] has changed since it ran")[2] and started == ["grpo"]


def test_an_edit_that_keeps_the_size_of_a_large_file_is_noticed(started, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_BYTES", 8)
    plan = {"out_dir": "other", "tokenizer": {"data_path": "text.jsonl", "vocab_size": 300}}
    plan["sft"] = SFT | {"model": "out/pretrain"}
    run(plan)
    edit("text.jsonl")
    assert "[tokenizer] has changed since it ran: its data has changed" in run(plan, code=2)


@pytest.mark.parametrize("pattern", ["**/*.jsonl", "**/*.[jh]*"])
def test_what_a_plan_writes_is_not_its_data(started, pattern):
    shutil.rmtree("out")
    Path("chats.jsonl").unlink()
    plan = {"pretrain": PRETRAIN | {"data_path": pattern}, "export": {}}
    run(plan)
    Path("out/report.html").write_text('<meta name="generator" content="Mindling">\n' * 9)
    run(plan)
    assert started == ["pretrain", "export"]


def test_names_and_logging_flags_are_no_change(started):
    results = contents(Path("out/sft"))
    run(WHOLE | {"out_dir": str(Path("out").absolute())})
    run(WHOLE, "--out_dir", "../project/out/")
    Path("out").rename("results")
    Path("chats.jsonl").rename("faq.jsonl")
    plan = WHOLE | {"out_dir": "results", "sft": SFT | {"data_path": "faq.jsonl"}, "keep_checkpoints": 1}
    run(plan)
    Path("text.jsonl").unlink()  # To free the disk.
    run(plan)
    assert not started and contents(Path("results/sft")) == results


def test_redoing_a_copy_leaves_the_original_alone(started):
    before = contents(shutil.copytree("out", Path("copy")))
    run(WHOLE, "--out_dir", "copy", "--redo", "export")
    assert contents(Path("out")) == before and Path("copy/earlier/model.gguf").exists()


def test_redo_moves_nothing_while_a_stage_is_running(started):
    before = contents(Path("out"))
    with held(Path("out/sft")):
        assert "Another run is writing to" in run(WHOLE, "--redo", "pretrain", code=2)
    assert contents(Path("out")) == before and not started


def test_a_push_that_failed_is_made_by_the_next_start(started, tmp_path):
    plan = WHOLE | {"more": SFT | {"command": "sft", "push_to_hub": "ada/chat"}}
    with loopback_hub(tmp_path) as hub:
        hub.faults["/commit/"] = 403
        run(plan, code=2)
        assert not hub.repositories["ada/chat"].files
        assert "1 step to run" in run(plan, "--dry_run")
        hub.faults.clear()
        run(plan)
        uploaded = hub.repositories["ada/chat"].files["model.safetensors"]
        hub.requests.clear()
        run(plan)
        assert not hub.requests and started == ["more"]
    assert uploaded == Path("out/more/model/model.safetensors").read_bytes()


def test_a_stage_that_ended_unnoted_does_not_take_new_flags(started):
    edit_ledger(lambda steps: (steps["sft"].update(finished=False), steps["sft"].pop("digest", None)))
    assert "learning_rate was not set" in run(WHOLE | {"sft": SFT | {"learning_rate": 0.1}}, code=2)
    run(WHOLE)
    assert not started


def test_a_step_with_no_time_waits_for_a_higher_budget(started):
    edit_ledger(lambda steps: steps["pretrain"].update(seconds=3600))
    plan = WHOLE | {"more": SFT | {"command": "sft", "max_steps": 5}}
    assert "no time for [more]" in run(plan, "--max_minutes", 60, code=2) and not started
    run(plan, "--max_minutes", 90)
    assert steps_of("more") == 5 and started == ["more"]


@pytest.fixture
def time_runs_out(monkeypatch):
    """Once it is called, the deadline of the next stage passes as that stage begins its update of this number."""

    def at(update):
        updates, clock = count(1), RunProgress.clock

        def late_clock(self):
            if next(updates) == update:
                self.deadline = Deadline(0, 0)
            return clock(self)

        monkeypatch.setattr(RunProgress, "clock", late_clock)

    return at


@pytest.mark.parametrize("raised", [["--max_minutes", 120], []], ids=["raised", "left out"])
def test_a_stage_that_the_budget_cut_short_goes_on_with_more(started, time_runs_out, raised):
    plan = WHOLE | {"pretrain": PRETRAIN | {"max_steps": 8}}
    time_runs_out(3)
    assert "The budget ended [pretrain] early" in run(plan, "--max_minutes", 60, "--redo", "pretrain")
    run(plan, "--max_minutes", 60)
    assert steps_of("pretrain") == 3 and len(started) == 3
    run(plan, *raised)
    run(plan, *raised)
    assert [step for step, _ in column(Path("out/pretrain"), "loss")] == list(range(1, 9))
    assert [stage["steps"] for stage in read_stages(Path("out/sft/model"))] == [8, 2]
    assert started == 2 * list(WHOLE)


def test_a_single_update_is_no_result(started, time_runs_out):
    time_runs_out(1)
    assert "no time for [sft]" in run(WHOLE, "--max_minutes", 60, "--redo", "sft", code=2)
    run(WHOLE, "--max_minutes", 90)
    assert steps_of("sft") == 2 and started == ["sft", "sft", "export"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The plan that commit e1dcdfc stored, with the paths that it had in /project."""
    return work_in(shutil.copytree(ROOT / "tests/format_2_e1dcdfc", tmp_path / "stored"), monkeypatch)


def test_a_stored_plan_goes_on_in_a_renamed_folder(stored):
    Path("out").rename("results")
    mindling("run", "plan.toml", "--out_dir", "results")
    assert stored == ["sft", "export"] and column(Path("results/sft"), "event") == [(4, "resume")]


def test_a_flag_that_a_stopped_stage_refused_can_be_taken_out_again(stored):
    edit("plan.toml", "[sft]", "[sft]\nseed = 7")
    assert "[sft] has failed" in mindling("run", "plan.toml", code=2).err
    edit("plan.toml", "seed = 7", "")
    edit("plan.toml", "eval_interval = 5\n\n[pretrain]", "[pretrain]\neval_interval = 5")
    assert "ran: eval_interval was 5, and is now not set." in mindling("run", "plan.toml", code=2).err
    edit("plan.toml", "[sft]", "[sft]\neval_interval = 5")
    mindling("run", "plan.toml")
    assert steps_of("sft") == 10


@pytest.mark.parametrize(("file", "step"), [("text.jsonl", "pretrain"), ("faq.csv", "sft")])
def test_a_stored_plan_knows_its_data(stored, file, step):
    edit(file)
    assert f"[{step}] has changed since it ran: its data has changed" in mindling("run", "plan.toml", code=2).err


def test_a_stored_export_that_is_older_than_its_model_is_noticed(stored):
    def export_first(steps):
        settings = {"command": "export", "format": "gguf", "model": "out/pretrain", "out": "out/model.gguf"}
        steps["export"] = steps.pop("sft") | {"settings": settings, "data": None, "finished": True}
        steps["pretrain"] = steps.pop("pretrain")

    edit_ledger(export_first)
    edit("plan.toml", '[sft]\ndata_path = "faq.csv"\nmax_steps = 10\n', "")
    Path("out/model.gguf").write_bytes(b"GGUF")
    assert "[export] has changed since it ran: its starting model" in mindling("run", "plan.toml", code=2).err
