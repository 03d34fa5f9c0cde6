"""Only evidence about the weights ends in a rollback, a rollback costs little, and a run that gave up can go on."""

import faults
import pytest
from runs import Process, assert_same_run, column, events, saved_steps, train_with_faults
from support import contents, corpus, log_file, mindling, write_jsonl

from mindling.train.guard.rules import Divergence, Guard
from mindling.train.options import PretrainOptions
from mindling.train.options.settings import saved_settings
from mindling.train.run import data


@pytest.fixture
def easy_stretch(tmp_path, command, monkeypatch):
    """Uncut, the log fills one pool nearly alone, and its low loss sets the level that the prose then exceeds."""
    monkeypatch.setattr(data, "piece_size", lambda *_: None)
    rows = [{"text": text} for text in corpus(1500, longest=40)]
    file = write_jsonl(tmp_path / "d.jsonl", [*rows, {"text": log_file(3000)}])
    return command(
        tmp_path / "run",
        data_path=file,
        batch_size=8,
        accumulation_steps=1,
        learning_rate=0.02,
        val_fraction=0,
        epochs=1,
    )


def test_data_that_gets_harder_is_no_blow_up(tmp_path, easy_stretch, monkeypatch):
    acquit, acquittals = Guard.acquit, []
    monkeypatch.setattr(Guard, "acquit", lambda *args: acquittals.append(acquit(*args)))
    mindling(*easy_stretch)
    assert acquittals
    assert not events(tmp_path / "run")


def test_a_blow_up_in_such_data_is_still_caught_within_the_patience(tmp_path, easy_stretch, monkeypatch):
    faults.inject(monkeypatch, blow_up_at=150)
    said = mindling(*easy_stretch, "--save_interval", 20, "--max_steps", 200).err
    assert "step 154: rollback: the loss spiked" in said
    assert "on a fixed sample of rows" in said
    assert events(tmp_path / "run") == ["rollback"]


def test_a_blow_up_in_the_very_last_update_is_not_the_result(tmp_path, command, monkeypatch):
    faults.inject(monkeypatch, blow_up_at=20)
    mindling(*command(tmp_path, max_steps=20, learning_rate=0.01, val_fraction=0, save_interval=5))
    assert events(tmp_path) == ["rollback"]


def test_a_checkpoint_that_was_saved_after_the_damage_is_passed_by(tmp_path, command, monkeypatch):
    faults.inject(monkeypatch, blow_up_at=17)
    monkeypatch.setattr(Guard, "judge", lambda *_: None)  # As if noise had hidden the spike.
    said = mindling(*command(tmp_path, max_steps=24, learning_rate=0.01, save_interval=3)).err
    assert "step 21: rollback: the loss spiked (on a fixed sample of rows" in said
    assert "back to step 15" in said


def test_a_blow_up_cannot_hide_in_the_noise_of_very_mixed_data():
    guard = Guard(PretrainOptions(), 0.3)
    guard.judge_probe(0, 3.0)
    verdicts = [
        guard.judge(step, step, loss, 100) for step, loss in enumerate([6.0, 0.5] * 50 + [7.0, 3.0, 6.2, 2.0], 1)
    ]
    assert [bool(verdict) for verdict in verdicts] == [False] * 103 + [True]


def test_trouble_that_returns_goes_back_only_so_far():
    guard, divergence = Guard(PretrainOptions(), 0.3), Divergence("spike", 610, range(0))
    targets = [guard.plan_rollback(divergence, 615, [32, 400, 500, 600], "float32", False) for _ in range(5)]
    assert targets == [600, 500, 500, 500, 500]


@pytest.fixture
def finished(tmp_path, command):
    """Its best checkpoint is an early one, since the held-out text is unlike the rest."""
    unlike = write_jsonl(tmp_path / "val.jsonl", [{"text": "QWERTY ZXCVB"}])
    words = command(
        tmp_path / "run", max_steps=40, save_interval=5, eval_interval=4, val_path=unlike, learning_rate=0.01
    )
    mindling(*words)
    assert saved_steps(tmp_path / "run")[0] < 10
    return tmp_path / "run"


def test_a_finished_run_that_is_extended_too_boldly_stops_and_the_advice_works(finished):
    before = contents(finished / "model")
    extend = ["pretrain", "--out_dir", finished, "--resume", "--max_steps", 80, "--spike_patience", 2]
    said = mindling(*extend, "--learning_rate", 50, code=3).err
    assert "--resume with a lower --learning_rate" in said
    assert contents(finished / "model") == before
    assert saved_steps(finished)[-1] == 40
    assert "back to step 3" not in said

    rollbacks = events(finished).count("rollback")
    mindling(*extend, "--learning_rate", 0.002)
    assert events(finished).count("rollback") == rollbacks
    assert column(finished, "lr")[-1] == (80, pytest.approx(0.02 * 0.002))
    assert contents(finished / "model-step-000040") == before


@pytest.mark.parametrize("change", [[], ["--learning_rate", 5e-4]], ids=["as it was", "lower rate"])
def test_after_giving_up_a_run_has_its_retries_again(tmp_path, command, monkeypatch, change):
    words = command(tmp_path, max_steps=12, save_interval=1, max_retries=2, resume=True)
    train_with_faults(words, nan_at=[5, 9, 13], code=3)
    if change:  # An earlier release left no note that it had given up.
        (tmp_path / "checkpoints/rollback.json").unlink()
    faults.inject(monkeypatch, nan_at=[2])
    mindling(*words, *change)
    assert column(tmp_path, "loss")[-1][0] == 12


@pytest.fixture(scope="module")
def rolled_back(tmp_path_factory, command):
    """A run that rolls back twice, with its options and its faults."""
    folder = tmp_path_factory.mktemp("rolled back")
    options = {"max_steps": 16, "save_interval": 2, "keep_checkpoints": 2, "resume": True}
    options["packing"] = False  # So that a batch can be told by its number of targets.
    mindling(*command(folder / "healthy", **options))
    tokens = dict(column(folder / "healthy", "tokens"))
    # The faults follow the data and not the process, so they also strike a run that has been resumed.
    plan = {"nan_on_targets": [tokens[step] - tokens[step - 1] for step in (10, 12)]}
    train_with_faults(command(folder / "whole", **options), **plan)
    assert events(folder / "whole").count("rollback") >= 2
    return folder / "whole", options, plan


@pytest.mark.parametrize("moment", [["discard_after", 1], ["discard_after", 2], ["prune", 5], ["prune", 7]])
def test_a_kill_around_a_rollback_changes_nothing(tmp_path, command, rolled_back, moment):
    whole, options, plan = rolled_back
    Process(command(tmp_path, **options), kill_before=moment, **plan).wait(code=-9)
    train_with_faults(command(tmp_path, **options), **plan)
    assert_same_run(tmp_path, whole)


def test_a_rollback_that_a_kill_interrupts_is_still_taken(tmp_path, command):
    words = command(tmp_path, max_steps=12, save_interval=3, resume=True)
    Process(words, nan_at=[8, 10], kill_before=["discard_after", 2]).wait(code=-9)
    assert saved_steps(tmp_path) == [0, 3, 6]
    mindling(*words)
    assert column(tmp_path, "event")[-1] == (3, "resume")
    assert column(tmp_path, "lr")[-1][1] == pytest.approx(0.9 * 0.9 * 0.02 * saved_settings(tmp_path)["learning_rate"])


def test_pruning_that_a_kill_interrupts_is_still_done(tmp_path, command):
    words = command(tmp_path, max_steps=20, save_interval=2, keep_checkpoints=2, val_fraction=0, resume=True)
    Process(words, kill_before=["prune", 4]).wait(code=-9)
    assert saved_steps(tmp_path) == [2, 4, 6]
    Process(words, kill_at=1).wait(code=-9)
    assert saved_steps(tmp_path) == [4, 6]
