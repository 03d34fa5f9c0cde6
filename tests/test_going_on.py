"""Training further: with more time, on the rest of a text, on a second one, or from a model that is not ours."""

import shutil

import pytest
from runs import Process, assert_same_run, column
from support import corpus, mindling, write_jsonl

from mindling.train.hardware import speed
from mindling.train.options.settings import saved_settings
from mindling.train.update import WeightUpdater


def pretrain(run, data, *flags):
    """Returns what the run said, and the rows that it was trained on."""
    trained, update = [], WeightUpdater.update

    def noted_update(self, micro_batches, count):
        trained.extend(row.ids.tobytes() for batch in micro_batches for (row,) in batch.examples)
        return update(self, micro_batches, count)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WeightUpdater, "update", noted_update)
        return mindling("pretrain", "--data_path", data, "--out_dir", run, *flags).err, trained


@pytest.fixture(scope="module")
def begun(tmp_path_factory, text_file):
    run = tmp_path_factory.mktemp("begun")
    return run, pretrain(run, text_file, "--epochs", 0.4, "--seed", 7, "--max_seq_len", 96)[1]


def test_the_next_run_keeps_the_recipe_and_begins_with_the_unread_text(begun, text_file, tmp_path):
    run, first = begun
    said, second = pretrain(tmp_path / "next", text_file, "--model", run, "--epochs", 0.5)
    assert len(second) > 30 and not set(first) & set(second)
    assert "so the run begins with the rest" in said
    before, after = saved_settings(run), saved_settings(tmp_path / "next")
    for name in ("optimizer", "schedule", "max_seq_len", "batch_size", "accumulation_steps", "learning_rate"):
        assert after[name] == before[name], name
    assert column(tmp_path / "next", "val_loss")[0][1] == pytest.approx(column(run, "val_loss")[-1][1], abs=0.05)

    third = pretrain(tmp_path / "last", text_file, "--model", tmp_path / "next", "--epochs", 0.05)[1]
    assert third and not {*first, *second} & set(third)


def test_a_run_with_a_head_start_resumes_exactly_into_the_next_epoch(begun, text_file, tmp_path):
    words = ["pretrain", "--data_path", text_file, "--model", begun[0], "--epochs", 0.8, "--out_dir"]
    mindling(*words, tmp_path / "whole")
    Process([*words, tmp_path / "broken"], kill_at=20).wait(-9)
    mindling("pretrain", "--out_dir", tmp_path / "broken", "--resume")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert column(tmp_path / "whole", "epoch")[-1][1] == pytest.approx(0.8, abs=0.03)


def test_with_another_batch_size_a_larger_text_is_still_mostly_new(tmp_path, command):
    data = write_jsonl(tmp_path / "text.jsonl", [{"text": text} for text in corpus(12_000, longest=20)])
    sizes = {"data_path": data, "epochs": 0.4, "accumulation_steps": 1, "max_seq_len": 32}
    sizes["packing"] = False  # Packed rows would differ even where the text is the same.
    small = command(None, **sizes | {"batch_size": 16})[1:]
    first = pretrain(tmp_path / "a", data, *small)[1]
    second = pretrain(tmp_path / "b", data, *small, "--model", tmp_path / "a", "--batch_size", 15)[1]
    assert len(set(first) & set(second)) < 0.12 * len(second)  # From the start again, all would be repeats.


def test_a_second_text_gets_a_word_on_forgetting(begun, text_file, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", [{"text": text} for text in corpus(100, seed=9)])
    flags = ["--model", begun[0], "--max_steps", 2]
    assert "give both texts to --data_path" in pretrain(tmp_path / "other", other, *flags)[0]
    both = mindling("pretrain", "--data_path", text_file, other, "--out_dir", tmp_path / "both", *flags).err
    assert "will forget" not in both


def test_a_model_with_no_record_gets_a_tuning_rate(base_model, text_file, tmp_path):
    for model, run in ((base_model, tmp_path / "first"), (tmp_path / "first", tmp_path / "second")):
        said, _ = pretrain(run, text_file, "--model", model, "--max_steps", 1)
        assert "would wipe out" in said and saved_settings(run)["optimizer"] == "adamw"


def test_more_time_goes_on_beyond_the_passes_that_the_run_had_chosen(tmp_path):
    data = write_jsonl(tmp_path / "text.jsonl", [{"text": text} for text in corpus(3, longest=5)])
    mindling("pretrain", "--data_path", data, "--out_dir", run := tmp_path / "run")
    steps = column(run, "loss")[-1][0]
    mindling("pretrain", "--out_dir", run, "--resume", "--max_steps", steps + 5)
    assert column(run, "loss")[-1][0] == steps + 5


def test_a_night_on_a_tiny_model_begins_with_a_word_that_a_new_run_would_be_far_better(tmp_path, monkeypatch):
    data = write_jsonl(tmp_path / "text.jsonl", [{"text": text} for text in corpus(6000)])
    monkeypatch.setattr(speed, "products_per_second", lambda *_: 1e11)
    mindling("pretrain", "--data_path", data, "--out_dir", run := tmp_path / "run", "--max_minutes", 0.002)
    assert saved_settings(run)["hidden_size"] == 96

    def said_with(minutes):
        copy = shutil.copytree(run, tmp_path / str(minutes))
        words = ["pretrain", "--out_dir", copy, "--resume", "--max_minutes", minutes]
        return Process(words, kill_at=1).wait(-9).err

    assert "A new run would be far better. This model has 2 layers of width 96" in said_with(480)
    assert "far better" not in said_with(0.1)
