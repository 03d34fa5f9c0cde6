"""A run delivers the weights that are worth using, and tells the truth about them."""

import bz2
import lzma
import math
import shutil
from random import Random

import pytest
import torch
from runs import Process, assert_same_run, column, events, plotted, run_ranks, weights
from safetensors.torch import load_file
from support import contents, corpus, mindling, write_jsonl

from mindling.model.folder import load_model
from mindling.model.lora import TOKEN_LAYERS
from mindling.model.record import read_stages
from mindling.train.checkpoint.files import checkpoint_path
from mindling.train.checkpoint.tensors import read_average
from mindling.train.report.baselines import compress
from mindling.train.report.verdict import read_verdict


def texts(path, rows):
    return write_jsonl(path, [{"text": text} for text in rows])


def resume(run, *flags):
    return mindling("pretrain", "--out_dir", run, "--resume", *flags).err


def measured(model, data):
    return mindling("eval", "--model", model, "--data_path", data, "--json").json()["loss"]


@pytest.fixture(scope="module")
def val(tmp_path_factory):
    return texts(tmp_path_factory.mktemp("val") / "val.jsonl", corpus(30, seed=4))


@pytest.fixture(scope="module")
def overfitting(tmp_path_factory, command, val):
    data = texts(tmp_path_factory.mktemp("little") / "d.jsonl", corpus(8, seed=3))
    usual = {"data_path": data, "val_path": val, "max_steps": 60, "learning_rate": 0.02, "eval_interval": 10}
    return lambda run, **options: command(run, **usual | options)


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory, overfitting):
    run = tmp_path_factory.mktemp("overfitted") / "run"
    return run, mindling(*overfitting(run)).err


def test_an_overfitted_run_delivers_earlier_weights_and_asks_for_more_text(overfitted, val):
    (run, said), record = overfitted, read_stages(overfitted[0] / "model")[-1]
    step, best = min(column(run, "val_loss"), key=lambda pair: pair[1])
    assert record["steps"] == step < record["last_step"] == 60
    assert measured(run, val) == pytest.approx(record["held_out"]["val_loss"], abs=1e-4)
    assert record["held_out"]["val_loss"] <= best < measured(checkpoint_path(run, 60), val)
    assert f"at step {step} of 60, which did best on 3" in said and not (run / "best").exists() and not events(run)
    assert "What would help most is more text." in said and "Warning" not in said
    assert "already finished" in resume(run)


def test_a_finished_run_goes_on_from_its_last_weights(overfitted, tmp_path):
    run = shutil.copytree(overfitted[0], tmp_path / "run")
    shutil.copytree(run / "model", run / "best")  # As an earlier release left it.
    before = contents(run / "model")
    resume(run, "--max_steps", 61)
    losses = dict(column(run, "loss"))
    assert losses[61] < min(losses[step] for step in range(1, 30))
    assert contents(run / "model-step-000060") == contents(run / "best-step-000060") == before

    # A loss on other rows cannot be compared with the earlier ones.
    said = resume(run, "--max_steps", 62, "--val_path", texts(tmp_path / "other.jsonl", corpus(30, seed=5)))
    assert "held-out rows have changed" in said and read_stages(run / "model")[-1]["steps"] == 62


@pytest.mark.slow
def test_deepspeed_delivers_earlier_weights_and_keeps_its_last(overfitting, tmp_path, val, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    run_ranks(overfitting(tmp_path, accumulation_steps=1, max_steps=40, fit_to_data=False))
    monkeypatch.undo()
    losses = dict(column(tmp_path, "val_loss"))
    found = [measured(each, val) for each in (tmp_path, checkpoint_path(tmp_path, 40))]
    assert found == pytest.approx([min(losses.values()), losses[40]], abs=1e-4) and found[0] < found[1]


def test_a_few_held_out_rows_decide_nothing(overfitting, tmp_path):
    run = tmp_path / "run"
    said = mindling(*overfitting(run, val_path=texts(tmp_path / "few.jsonl", corpus(3, seed=4)), max_steps=40)).err
    losses = [loss for _, loss in column(run, "val_loss")]
    assert min(losses) < losses[-1]
    assert "the last weights, since 3 held-out rows with" in said and "rough guide" in said
    torch.testing.assert_close(weights(run), load_file(checkpoint_path(run, 40) / "model.safetensors"), atol=0, rtol=0)


def test_patience_ends_a_run_that_no_longer_improves(tmp_path, overfitting, command):
    run = tmp_path / "run"
    assert "needs held-out" in mindling(*command(run, patience=2, val_fraction=0), code=2).err
    assert "--patience ended" in mindling(*overfitting(run, patience=3, max_steps=120)).err
    steps, losses = zip(*column(run, "val_loss"), strict=True)
    assert losses.index(min(losses)) == len(losses) - 4
    assert steps[-1] == load_model(run).stages[-1]["last_step"] < 120
    assert "--patience" in resume(run)


NOISY = {"max_steps": 24, "learning_rate": 0.08, "final_lr_fraction": 1, "val_fraction": 0.1, "batch_size": 2}


@pytest.fixture(scope="module")
def averaged(tmp_path_factory, command):
    run = tmp_path_factory.mktemp("averaged") / "run"
    mindling(*command(run, save_interval=1, keep_checkpoints=99, **NOISY))
    return run


def average_of(run, steps, file="model.safetensors"):
    """Each twelfth of the run weighs e times as much as the one before."""
    shares = {step: math.exp(12 * step / steps) for step in range(1, steps + 1)}
    saved = {step: load_file(checkpoint_path(run, step) / file) for step in shares}
    return {name: sum(shares[s] * saved[s][name] for s in shares) / sum(shares.values()) for name in saved[1]}


def test_the_average_is_the_result_where_it_does_better(averaged):
    torch.testing.assert_close(weights(averaged), average_of(averaged, 24), atol=1e-5, rtol=0)
    record = read_stages(averaged / "model")[-1]
    assert record["averaged"] and record["held_out"]["val_loss"] < column(averaged, "val_loss")[-1][1]


def test_the_average_is_the_same_after_a_kill_and_on_two_processes(averaged, tmp_path, command):
    words = command(tmp_path / "killed", save_interval=3, resume=True, **NOISY)
    Process(words, kill_at=23).wait(code=-9)
    mindling(*words)
    assert_same_run(tmp_path / "killed", averaged)
    run_ranks(command(tmp_path / "two", accumulation_steps=1, **NOISY))
    assert_same_run(tmp_path / "two", averaged, tolerance=5e-3)


def test_a_rollback_takes_the_damage_out_of_the_average(tmp_path, command):
    options = {"max_steps": 8, "save_interval": 1, "keep_checkpoints": 99, "val_fraction": 0.1}
    Process(command(tmp_path, dtype="float16", loss_scale=64, **options), nan_weights_after=7).wait()
    assert events(tmp_path) == ["rollback"]
    expected = {name.removeprefix("model."): mean for name, mean in average_of(tmp_path, 8).items()}
    torch.testing.assert_close(read_average(checkpoint_path(tmp_path, 8)), expected, atol=2e-6, rtol=0)


def test_with_lora_only_the_adapter_is_averaged(tmp_path, command):
    options = {"max_steps": 8, "save_interval": 1, "keep_checkpoints": 99, "val_fraction": 0.2}
    mindling(*command(tmp_path, "sft", lora_rank=2, learning_rate=0.05, **options))
    saved = read_average(checkpoint_path(tmp_path, 8))
    average = {f"base_model.model.model.{name}.weight": mean for name, mean in saved.items()}
    average[TOKEN_LAYERS["embed_tokens"]] = average.pop("base_model.model.model.embed_tokens.lora_rows.weight")
    torch.testing.assert_close(average, average_of(tmp_path, 8, "adapter/adapter_model.safetensors"), atol=1e-6, rtol=0)
    torch.testing.assert_close(*(load_model(each).model.state_dict() for each in (tmp_path, tmp_path / "adapter")))


def test_the_compressor_is_the_better_one_and_has_read_the_training_text():
    old, new = corpus(3000), corpus(300, seed=1)
    read, both = "\n".join(old).encode(), ("\n".join(old) + "\n".join(new)).encode()
    bits = 8 * (len(bz2.compress(both)) - len(bz2.compress(read))) / (len(both) - len(read))
    assert compress(old, new) == ("bzip2", pytest.approx(bits))
    noise = Random(0).randbytes(5000).hex()
    name, bits = compress([noise], [noise])
    assert name == "xz" and bits < len(lzma.compress(noise.encode())) / len(noise)


def test_a_short_run_is_poor_and_needs_time(tmp_path, command, val):
    said = mindling(*command(tmp_path, max_steps=5, val_path=val)).err
    summary = said.partition("\n\n")[2]
    assert summary.startswith("The model is poor. It predicts held-out text worse than the file compressor")
    assert f"{column(tmp_path, 'val_bits_per_byte')[-1][1]:.3f} bits" in summary
    assert "with a higher --max_steps" in summary and "Try it" not in summary


@pytest.mark.parametrize("swapped", [False, True])
def test_dpo_is_held_against_chance(tmp_path, command, swapped):
    sides = ("old old", "the cat") if swapped else ("the cat", "old old")
    data, val = (
        write_jsonl(tmp_path / name, [{"prompt": text, "chosen": a, "rejected": b} for text in corpus(40, seed, 4)])
        for name, seed, (a, b) in (("d.jsonl", 1, ("the cat", "old old")), ("val.jsonl", 2, sides))
    )
    mindling(*command(tmp_path / "run", "dpo", data_path=data, val_path=val, max_steps=3, learning_rate=0.01))
    verdict = read_verdict(tmp_path / "run")
    assert verdict.is_poor == swapped and f" {0 if swapped else 100}% of 40 held-out pairs" in verdict.finding


def test_the_report_keeps_text_as_text_and_spares_another_file(tmp_path, command):
    (run := tmp_path / "<b>run").mkdir()
    (run / "report.html").write_text("mine")
    mindling(*command(run, max_steps=3, val_fraction=0, sample_prompts=["<img src=x>猫"]))
    final = (run / "report.html").read_text(encoding="utf-8")
    assert final.index("3 updates, too few to learn much") < final.index("&lt;img src=x&gt;猫") < final.index("<svg")
    assert "<img" not in final and "<b>" not in final and (run / "report-earlier.html").read_text() == "mine"
    for panels in (final, plotted(run)):
        assert "Training loss" in panels and "Held-out" not in panels and "Loss scale" not in panels
