"""Checkpoints are written while training goes on, and no more often than a run can afford."""

import os
import shutil
import threading

import psutil
import pytest
from runs import ENDLESS, Process, assert_same_run, column, plotted, rows, run_ranks, saved_steps
from safetensors.torch import load_file
from support import corpus, mindling, write_jsonl

from mindling.train.checkpoint import checkpointer, files
from mindling.train.report import evaluation
from mindling.train.update import WeightUpdater


def after_each_update(monkeypatch, action):
    update, done = WeightUpdater.update, []

    def counted(self, *args):
        done.append(update(self, *args))
        action(len(done))
        return done[-1]

    monkeypatch.setattr(WeightUpdater, "update", counted)


@pytest.mark.parametrize("options", [{}, {"stage": "sft", "lora_rank": 2}], ids=["pretrain", "lora"])
def test_a_checkpoint_holds_its_own_step_although_training_has_gone_on(tmp_path, command, monkeypatch, options):
    options = options | {"max_steps": 9, "save_interval": 4, "log_interval": 2, "keep_checkpoints": 9}
    mindling(*command(tmp_path / "prompt", **options))
    write, trained_on = files.write_checkpoint, threading.Event()

    def late_write(folder, *args):
        assert folder.name != "step-000004" or trained_on.wait(60)
        write(folder, *args)

    monkeypatch.setattr(files, "write_checkpoint", late_write)
    after_each_update(monkeypatch, lambda count: count == 7 and trained_on.set())
    mindling(*command(tmp_path / "late", **options))
    late, prompt = (tmp_path / name / "checkpoints/step-000004" for name in ("late", "prompt"))
    for path in prompt.rglob("*.safetensors"):
        assert (late / path.relative_to(prompt)).read_bytes() == path.read_bytes(), path.name
    assert load_file(late / "training_state.safetensors").keys() > {"random/cpu"}
    for folder in saved_steps(tmp_path / "late")[2:]:
        files.checkpoint_path(tmp_path / "late", folder).rename(tmp_path / f"later-{folder}")
    mindling(*command(tmp_path / "late", resume=True, **options))
    assert_same_run(tmp_path / "late", tmp_path / "prompt")


def test_a_checkpoint_is_flushed_to_the_disk_before_it_gets_its_name(tmp_path, command, monkeypatch):
    flushed = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.update(open_paths(descriptor)))
    mindling(*command(tmp_path, max_steps=1))
    for file in (tmp_path / "checkpoints/step-000001").iterdir():
        assert str(tmp_path / "checkpoints/.step-000001.partial" / file.name) in flushed


def open_paths(descriptor):
    return [file.path for file in psutil.Process().open_files() if file.fd == descriptor]


def test_a_failed_write_ends_every_process_long_before_the_next_save(tmp_path, command):
    words = command(tmp_path, save_interval=100, val_fraction=0, batch_size=1, **ENDLESS)
    first, _ = run_ranks(words, code=2, disk_full_at=99, rank=0)
    assert "free some space" in first.err
    assert "Traceback" not in first.err
    assert saved_steps(tmp_path) == [0]
    assert 100 <= column(tmp_path, "loss")[-1][0] < 200


BY_DEFAULT = {"eval_interval": None, "save_interval": None}


@pytest.fixture
def paced_run(tmp_path, command, monkeypatch):
    """A run of 100 small steps, where `usual` stands for 100. Returns the steps at which it was evaluated."""

    def run(usual=3, **options):
        for module in (evaluation, checkpointer):
            monkeypatch.setattr(module, "USUAL_INTERVAL", usual)
        small = {"max_steps": 100, "batch_size": 1, "accumulation_steps": 1, "keep_checkpoints": 999}
        mindling(*command(tmp_path, **BY_DEFAULT | small | options))
        return [step for step, _ in column(tmp_path, "val_loss")]

    return run


def test_a_short_run_has_a_whole_curve_although_it_can_afford_nothing_more(paced_run):
    assert paced_run() == list(range(0, 101, 10))


def test_a_short_run_saves_early_and_whenever_its_steps_have_doubled(paced_run, tmp_path):
    paced_run(val_fraction=0, usual=100)
    assert saved_steps(tmp_path) == [0, 10, 20, 40, 80, 100]


def test_a_long_run_evaluates_more_often_and_saves_ever_more_rarely(paced_run, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "EVALUATED_SHARE", 100)
    assert paced_run(val_fraction=0.02) == sorted({*range(0, 101, 10), *range(0, 101, 3)})
    shutil.rmtree(tmp_path)
    paced_run(val_fraction=0)
    assert saved_steps(tmp_path) == [*range(0, 49, 3), *range(54, 97, 6), 100]


def test_intervals_that_the_user_sets_are_kept_whatever_they_cost(paced_run, tmp_path):
    assert paced_run(eval_interval=25, save_interval=20) == [0, 25, 50, 75, 100]
    assert set(saved_steps(tmp_path)) >= {0, 20, 40, 60, 80, 100}


def test_a_slow_machine_has_an_extra_checkpoint_to_resume_from(tmp_path, command, monkeypatch):
    monkeypatch.setattr(checkpointer, "LONGEST_UNSAVED_SECONDS", 0)

    def stop(done):
        if done == 8:
            raise KeyboardInterrupt

    after_each_update(monkeypatch, stop)
    mindling(*command(tmp_path, max_steps=1000, val_fraction=0, **BY_DEFAULT), code=130)
    assert saved_steps(tmp_path) == [0, 7]


@pytest.fixture(scope="module")
def many_rows(tmp_path_factory):
    """Enough held-out text for the curve to take a sample of it, and updates that can afford its points."""
    folder = tmp_path_factory.mktemp("many")
    val = write_jsonl(folder / "val.jsonl", [{"text": text} for text in corpus(650, seed=4)])
    return {"val_path": val, "batch_size": 72, "accumulation_steps": 2, "max_steps": 20}


@pytest.mark.parametrize("more", [{}, {"patience": 2}], ids=["steps", "patience"])
def test_many_held_out_rows_give_a_curve_on_a_sample_and_a_result_on_all(tmp_path, command, many_rows, more):
    mindling(*command(tmp_path / "ends", **many_rows | more))
    mindling(*command(tmp_path / "curve", **BY_DEFAULT | many_rows | more))
    whole = [row for row in rows(tmp_path / "curve", "val_loss") if "val_share" not in row]
    points = rows(tmp_path / "curve", "val_share")
    assert whole == rows(tmp_path / "ends", "val_loss")
    assert len(points) == 9 and len({row["val_share"] for row in points}) == 1 and points[0]["val_share"] < 0.5
    assert points[-1]["val_loss"] == pytest.approx(whole[-1]["val_loss"], rel=0.1)
    assert "(line: a sample)" in plotted(tmp_path / "curve")


def test_the_curve_is_the_same_after_a_kill_and_on_two_processes(tmp_path, command, many_rows):
    options = many_rows | {"eval_interval": None, "save_interval": 5, "resume": True}
    mindling(*command(tmp_path / "whole", **options))
    Process(command(tmp_path / "killed", **options), kill_at=13).wait(code=-9)
    mindling(*command(tmp_path / "killed", **options))
    run_ranks(command(tmp_path / "two", **options | {"accumulation_steps": 1}))
    whole, killed, two = (rows(tmp_path / name, "val_share") for name in ("whole", "killed", "two"))
    assert len(whole) == 9 and killed == whole
    assert [row["val_loss"] for row in two] == pytest.approx([row["val_loss"] for row in whole], abs=1e-3)


def test_grpo_has_a_curve_beside_the_evaluations_that_its_guard_judges(tmp_path, command):
    _, *words = command(tmp_path, "sft", max_steps=30, max_new_tokens=4, **BY_DEFAULT)
    mindling("grpo", *words, "--reward", "length")
    assert [row["step"] for row in rows(tmp_path, "val_reward") if "val_share" not in row] == [0, 25, 30]
    assert [step for step, _ in column(tmp_path, "val_share")] == list(range(3, 30, 3))
