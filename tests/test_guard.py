import itertools

import faults
import numpy as np
import pytest
from runs import ROUNDING, Process, assert_same_run, column, events, plotted, rows, saved_steps
from safetensors.torch import load_file
from support import mindling

from mindling.train import progress as run_progress
from mindling.train.checkpoint.files import read_state
from mindling.train.guard.rules import Divergence, Guard
from mindling.train.objectives import NextToken, Preference
from mindling.train.options import PretrainOptions
from mindling.train.report.reporter import Symptoms


def first_trouble(losses, margin=NextToken.spike_margin):
    guard = Guard(PretrainOptions(), margin)
    return next((step for step, loss in enumerate(losses, 1) if guard.judge(step, step, loss, 100)), None)


def test_the_spike_rule():
    noise = np.random.RandomState(0).normal(size=3000)
    falling = list(3 + 5 * np.exp(-np.arange(3000) / 100) + 0.05 * noise)
    assert first_trouble(falling) is None
    assert first_trouble(list(3 + 0.8 * noise)) is None
    assert first_trouble([*falling, 9, *falling[-20:]]) is None
    assert first_trouble(falling + [3.5] * 10) is None
    assert first_trouble(falling + [3.7] * 10) == 3004
    assert first_trouble(falling + list(np.linspace(3, 9, 200))) < 3040
    assert first_trouble([8.7, 8.6, 20, 30, 40, 50]) == 6


def test_an_update_of_a_few_tokens_is_not_judged():
    guard = Guard(PretrainOptions(), 0.3)
    updates = [(3.0, 100)] * 20 + [(9.0, 10)] * 10
    assert not any(guard.judge(step, step, *update) for step, update in enumerate(updates, 1))


def test_high_losses_count_only_in_a_row():
    assert first_trouble([3.0] * 50 + [9, 9, 9, 3] * 5) is None


def test_trouble_long_after_the_last_has_all_the_retries_again():
    guard = Guard(PretrainOptions(max_retries=1), 0.3)
    for step in (50, 151, 252):
        assert (
            guard.plan_rollback(Divergence("spike", step - 1, range(0)), step, [0, step - 9], "float32", False)
            == step - 9
        )


def test_a_dpo_loss_near_zero_may_wobble():
    assert first_trouble([0.001] * 100 + [0.3] * 10, Preference.spike_margin) is None
    assert first_trouble([0.001] * 100 + [3.0] * 10, Preference.spike_margin) == 104


@pytest.mark.parametrize(
    ("seen", "advice"),
    [((11, None, 0), "over 10"), ((1e-9, None, 0), "collapsed"), ((1, 512, 0), "under 1,000"), ((1, None, 0.9), "80%")],
)
def test_a_lasting_symptom_is_warned_of_once(seen, advice):
    symptoms = Symptoms()
    assert not [warning for _ in range(200) for warning in symptoms.observe(1, 65536, 0.5)]
    (warning,) = [warning for _ in range(200) for warning in symptoms.observe(*seen)]
    assert advice in warning


def test_a_passing_symptom_is_not_warned_of():
    symptoms, norms = Symptoms(), ([11] * 49 + [1]) * 3 + [11] * 50
    assert [step for step, norm in enumerate(norms, 1) if symptoms.observe(norm, None, 0)] == [200]


@pytest.fixture
def train(tmp_path, command, monkeypatch):
    def run(plan, code=0, **options):
        faults.inject(monkeypatch, **plan)
        return mindling(*command(tmp_path, **{"max_steps": 12, "save_interval": 3} | options), code=code).err

    return run


def all_finite(run):
    files = list(run.rglob("*.safetensors"))
    return files and all(tensor.isfinite().all() for file in files for tensor in load_file(file).values())


def test_an_overflow_is_routine(tmp_path, train):
    assert "step 3: overflow" in train({"overflow_at": [3]}, dtype="float16", loss_scale=1024, max_steps=5)
    assert events(tmp_path) == ["overflow"]
    assert column(tmp_path, "loss_scale") == [(1, 1024), (2, 1024), (3, 512), (4, 512), (5, 512)]
    assert "Loss scale" in plotted(tmp_path)
    assert read_state(tmp_path / "checkpoints/step-000005")["run"]["window"] == 6  # Five steps took six batches.


@pytest.mark.parametrize(
    ("stage", "at", "back_to"), [("pretrain", 2, 0), ("pretrain", 8, 6), ("sft", 5, 3), ("dpo", 5, 3)]
)
def test_a_nan_rolls_back_skips_its_data_and_lowers_the_rate(tmp_path, train, command, stage, at, back_to):
    healthy = tmp_path / "healthy"
    mindling(*command(healthy, stage, max_steps=12))
    assert f"step {at}: rollback: the loss is nan; back to step {back_to}" in train({"nan_at": [at]}, stage=stage)
    assert events(tmp_path) == ["rollback"]
    rates = [
        ours / theirs for (_, ours), (_, theirs) in zip(column(tmp_path, "lr"), column(healthy, "lr"), strict=True)
    ]
    assert rates == pytest.approx([1] * back_to + [0.9] * (12 - back_to))
    ours, theirs = (list(np.diff([0, *dict(column(run, "tokens")).values()])) for run in (tmp_path, healthy))
    assert ours[:11] == theirs[: at - 1] + theirs[at:]
    assert all_finite(tmp_path)


def test_a_blow_up_returns_to_before_it_however_few_checkpoints_are_kept(tmp_path, train):
    output = train({"blow_up_at": 20}, max_steps=30, save_interval=1, keep_checkpoints=1, learning_rate=0.01)
    assert "step 24: rollback: the loss spiked" in output
    assert "back to step 19" in output
    assert events(tmp_path) == ["rollback"]
    assert max(loss for _, loss in column(tmp_path, "loss")) == column(tmp_path, "loss")[0][1]


@pytest.mark.parametrize("after", [7, 12])
def test_weights_that_are_not_finite_are_never_saved(tmp_path, train, after):
    said = train({"nan_weights_after": after}, val_fraction=0, keep_checkpoints=99, save_interval=1)
    assert "rollback: the weights are not finite" in said
    assert events(tmp_path) == ["rollback"]
    assert all_finite(tmp_path)


def test_trouble_that_returns_goes_further_back_and_down_the_ladder(tmp_path, train):
    train({"nan_in_fp16_from": 8}, dtype="float16", loss_scale=4096)
    assert events(tmp_path) == ["rollback", "rollback", "precision_fallback", "rollback", "precision_fallback"]
    expected = ["back to step 6", "back to step 3", "fixed at 1024", "back to step 0", "float32"]
    assert all(text in row["detail"] for text, row in zip(expected, rows(tmp_path, "event"), strict=True))
    assert "loss_scale" not in rows(tmp_path, "loss")[-1]
    assert "Loss scale" not in plotted(tmp_path)  # Every step was run again in float32.


def test_the_remedies_survive_a_kill(tmp_path, command):
    options, plan = {"max_steps": 12, "save_interval": 3, "dtype": "float16"}, {"nan_in_fp16_from": 2}
    Process(command(tmp_path / "whole", **options), **plan).wait()
    Process(command(tmp_path / "broken", **options), kill_at=12, **plan).wait(code=-9)
    mindling(*command(tmp_path / "broken", resume=True, **options))
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_overflows_without_end_roll_back(tmp_path, train):
    train({"overflow_at": [5, 6, 7, 8]}, dtype="float16", loss_scale=16)
    assert events(tmp_path) == ["overflow"] * 3 + ["rollback"]
    assert {scale for _, scale in column(tmp_path, "loss_scale")} == {16}


def test_spent_retries_exit_3_with_a_good_checkpoint(tmp_path, train):
    output = train({"nan_at": range(8, 999)}, code=3)
    assert "the loss is nan" in output.splitlines()[-1]
    assert "--learning_rate" in output
    assert events(tmp_path) == ["rollback"] * 5
    assert saved_steps(tmp_path)
    assert all_finite(tmp_path)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("stage", ["pretrain", "dpo"])
def test_out_of_memory_gives_the_same_result_in_pieces(tmp_path, train, command, stage):
    mindling(*command(tmp_path / "roomy", stage, max_steps=4))
    output = train({"most_rows": 2, "needs_checkpointing": True}, stage=stage, max_steps=4)
    assert output.index("2 pieces") < output.index("gradient checkpointing")
    assert set(events(tmp_path)) == {"out_of_memory"}
    assert_same_run(tmp_path, tmp_path / "roomy", tolerance=ROUNDING)


def test_out_of_memory_in_mid_update_starts_the_update_afresh(tmp_path, train, command):
    mindling(*command(tmp_path / "roomy", max_steps=12, packing=False))
    train({"most_rows": 4}, packing=False)  # Only some micro-batches then have more rows than that.
    assert events(tmp_path)
    assert_same_run(tmp_path, tmp_path / "roomy", tolerance=ROUNDING)


def test_when_one_sequence_does_not_fit_the_setting_is_named(train):
    assert "Lower --max_seq_len" in train({"most_rows": 0}, code=2)


def test_a_blow_up_in_the_last_updates_is_not_the_result(tmp_path, train):
    train({"blow_up_at": 18}, max_steps=20, learning_rate=0.01)
    assert events(tmp_path) == ["rollback"]
    assert column(tmp_path, "val_loss")[-1][1] < column(tmp_path, "val_loss")[0][1]


def test_giving_up_leaves_no_damaged_checkpoint(tmp_path, train):
    train({"blow_up_at": 20}, code=3, max_steps=30, max_retries=0, learning_rate=0.01)
    assert saved_steps(tmp_path)[-1] == 18


def test_a_rollback_after_the_clock_has_run_out_still_gives_a_model(tmp_path, train, monkeypatch):
    monkeypatch.setattr(run_progress, "waking_seconds", itertools.count().__next__)
    train({"nan_at": [5]}, max_steps=None, max_minutes=4.5 / 60)  # Each update takes one tick.
    assert events(tmp_path) == ["rollback"]
    assert saved_steps(tmp_path)[-1] == 3
    assert (tmp_path / "model").is_dir()
