"""Checkpoints are written while training goes on, and no more often than a run can afford."""

import os
import threading
from types import SimpleNamespace

import psutil
import pytest
from runs import ENDLESS, Process, assert_same_run, column, plotted, rows, run_ranks, saved_steps
from safetensors.torch import load_file
from support import mindling

from mindling.train import progress as run_progress
from mindling.train.checkpoint import checkpointer, files
from mindling.train.report.evaluation import HeldOutBatches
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
def timed_run(tmp_path, command, monkeypatch):
    """A run on a made-up clock, on which all held-out rows take 1 s. Returns the steps at which all were measured."""

    def run(update_seconds, save_seconds=0.1, **options):
        clock, spent = SimpleNamespace(now=0.0), {"training": 0.0, "other": 0.0}

        def advance(kind, seconds):
            clock.now += seconds
            spent[kind] += seconds

        for module in (run_progress,):
            monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
        monkeypatch.setattr(checkpointer, "time", SimpleNamespace(perf_counter=lambda: 0.0))
        monkeypatch.setattr(run_progress, "USUAL_INTERVAL", 3)
        measure, take = HeldOutBatches.measure, checkpointer.Snapshots.take
        monkeypatch.setattr(HeldOutBatches, "measure", lambda *args: advance("other", 1) or measure(*args))
        monkeypatch.setattr(checkpointer.Snapshots, "take", lambda *args: advance("other", save_seconds) or take(*args))
        after_each_update(monkeypatch, lambda _: advance("training", update_seconds))
        small = {"max_steps": 100, "batch_size": 1, "accumulation_steps": 1, "keep_checkpoints": 999}
        mindling(*command(tmp_path, **BY_DEFAULT | small | options))
        return spent["other"] / clock.now, [step for step, _ in column(tmp_path, "val_loss")]

    return run


def test_a_fast_run_has_a_whole_curve_although_it_can_afford_nothing(timed_run):
    assert timed_run(0.001)[1] == list(range(0, 101, 10))


def test_a_fast_run_saves_early_and_whenever_its_steps_have_doubled(timed_run, tmp_path):
    timed_run(0.001, val_fraction=0)
    assert saved_steps(tmp_path) == [0, 10, 20, 40, 80, 100]


@pytest.mark.parametrize(("update_seconds", "evaluations"), [(10, range(12, 20)), (200, range(41, 42))])
def test_a_slow_run_evaluates_more_often_within_3_percent(timed_run, tmp_path, update_seconds, evaluations):
    share, evaluated = timed_run(update_seconds)
    assert share < 0.03
    assert len(evaluated) in evaluations
    assert len(saved_steps(tmp_path)) >= 30


def test_evaluating_does_not_wait_for_a_slow_disk(timed_run):
    assert {3, 6, 9} <= set(timed_run(200, save_seconds=1000, max_steps=20)[1])


def test_intervals_that_the_user_sets_are_kept_whatever_they_cost(timed_run, tmp_path):
    share, evaluated = timed_run(0.01, eval_interval=25, save_interval=20)
    assert share > 0.5
    assert evaluated == [0, 25, 50, 75, 100]
    assert set(saved_steps(tmp_path)) >= {0, 20, 40, 60, 80, 100}


def test_a_slow_machine_saves_every_ten_minutes_without_waiting_for_the_interval(timed_run, tmp_path):
    timed_run(601, max_steps=40, val_fraction=0, save_seconds=10**6)
    assert saved_steps(tmp_path) == list(range(41))


@pytest.mark.parametrize(
    "length", [{"epochs": 1}, {"max_steps": 25}, {"max_steps": 25, "patience": 2}], ids=["epoch", "steps", "patience"]
)
def test_many_held_out_rows_give_a_curve_on_a_sample_and_a_result_on_all(tmp_path, command, length):
    options = length | {"val_fraction": 0.2, "learning_rate": 0.01}
    mindling(*command(tmp_path / "ends", **options))
    mindling(*command(tmp_path / "curve", **BY_DEFAULT | options))
    first, *points, last = rows(tmp_path / "curve", "val_loss")
    assert [first, last] == rows(tmp_path / "ends", "val_loss")
    assert len(points) == 9 and len({row["val_share"] for row in points}) == 1 and points[0]["val_share"] < 0.2
    assert points[-1]["val_loss"] == pytest.approx(last["val_loss"], rel=0.1)
    assert "(line: a sample)" in plotted(tmp_path / "curve")


def test_the_curve_is_the_same_after_a_kill_and_on_two_processes(tmp_path, command):
    options = {"eval_interval": None, "save_interval": 5, "max_steps": 20, "val_fraction": 0.2, "resume": True}
    mindling(*command(tmp_path / "whole", **options))
    Process(command(tmp_path / "killed", **options), kill_at=13).wait(code=-9)
    mindling(*command(tmp_path / "killed", **options))
    run_ranks(command(tmp_path / "two", accumulation_steps=1, **options))
    assert len(column(tmp_path / "whole", "val_share")) == 9
    assert_same_run(tmp_path / "killed", tmp_path / "whole")
    assert_same_run(tmp_path / "two", tmp_path / "whole", tolerance=1e-4)


def test_grpo_has_a_curve_beside_the_evaluations_that_its_guard_judges(tmp_path, command):
    _, *words = command(tmp_path, "sft", max_steps=30, max_new_tokens=4, **BY_DEFAULT)
    mindling("grpo", *words, "--reward", "length")
    assert [row["step"] for row in rows(tmp_path, "val_reward") if "val_share" not in row] == [0, 25, 30]
    assert [step for step, _ in column(tmp_path, "val_share")] == list(range(3, 30, 3))
