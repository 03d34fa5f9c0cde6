"""Several real processes, over gloo."""

import json
import shutil
from pathlib import Path

import pytest
import runs
import torch
from runs import (
    ENDLESS,
    ROUNDING,
    Process,
    assert_same_run,
    column,
    events,
    fork_launcher,
    free_port,
    launch,
    run_ranks,
    weights,
)
from safetensors.torch import load_file
from support import corpus, mindling, write_jsonl

FAULTS = Path(__file__).with_name("faults.py")
# Clipping is active at this norm, and the run passes the uneven end of an epoch.
SETTINGS = {"epochs": 1.5, "batch_size": 8, "save_interval": 3, "grad_clip": 0.3, "accumulation_steps": 4}
ON_TWO = SETTINGS | {"accumulation_steps": 2}


@pytest.fixture(scope="module")
def alone(tmp_path_factory, command):
    run = tmp_path_factory.mktemp("alone")
    mindling(*command(run, **SETTINGS))
    return run


@pytest.mark.slow
def test_two_processes_make_the_updates_of_one(tmp_path, command, alone):
    """Not forked, since a process can also hang as Python shuts down."""
    output = launch("multi_cpu", command(tmp_path, **ON_TWO)[1:])
    assert output.count("Processes   2") == 1
    assert "2 accumulation steps" in output
    assert_same_run(tmp_path, alone, tolerance=ROUNDING)


def test_two_machines_make_the_updates_of_one(tmp_path, command, alone):
    words, port = command(tmp_path, dtype="float32", **ON_TWO)[1:], ["--main_process_port", free_port()]
    for launcher in [fork_launcher("multi_node", words, [*port, "--machine_rank", rank]) for rank in (0, 1)]:
        launcher.wait()
    assert_same_run(tmp_path, alone, tolerance=ROUNDING)


@pytest.mark.parametrize(
    "options",
    [{"stage": "sft", "lora_rank": 2}, {"stage": "dpo"}, {"optimizer": "muon", "tokenizer": None, "vocab_size": 300}],
    ids=["sft", "dpo", "muon"],
)
def test_every_stage_runs_alike_on_two_processes(tmp_path, command, options):
    mindling(*command(tmp_path / "one", epochs=1, batch_size=16, accumulation_steps=2, **options))
    run_ranks(command(tmp_path / "two", epochs=1, batch_size=16, accumulation_steps=1, **options))
    assert_same_run(tmp_path / "two", tmp_path / "one", tolerance=1e-4 if "stage" in options else ROUNDING)


def test_a_run_moves_between_one_two_and_three_processes(tmp_path, command, alone):
    words = command(tmp_path, resume=True, **SETTINGS)
    Process(words, kill_at=4).wait(code=-9)
    run_ranks(words, count=2, code=-9, kill_at=4)
    run_ranks(words, count=3, code=-9, kill_at=4)
    mindling(*words)
    assert column(tmp_path, "event") == [(3, "resume"), (6, "resume"), (9, "resume")]
    assert_same_run(tmp_path, alone, tolerance=ROUNDING)


def test_fewer_rows_than_processes(tmp_path, command, tokenizer):
    text = corpus(1, longest=5)[0]
    data = write_jsonl(tmp_path / "d.jsonl", [{"text": text}])
    first, *_ = run_ranks(command(tmp_path / "run", data_path=data, epochs=2, accumulation_steps=None), count=3)
    targets = len(tokenizer.encode(text)) + 1
    assert column(tmp_path / "run", "tokens") == [(1, targets), (2, 2 * targets)]
    assert "Processes   3" in first.err


def test_gradients_are_exchanged_once_an_update(tmp_path, command):
    results = run_ranks(command(tmp_path, max_steps=3, accumulation_steps=4), count_exchanges=True)
    assert [result.err.count("gradients exchanged") for result in results] == [3, 3]


def test_all_ranks_follow_one_that_overflows_or_sees_a_nan(tmp_path, command):
    options, plan = {"max_steps": 8, "save_interval": 2, "dtype": "float16"}, {"overflow_at": [2], "nan_at": [7]}
    run_ranks(command(tmp_path / "one", loss_scale=1024, **options), rank=1, **plan)
    run_ranks(command(tmp_path / "both", loss_scale=1024, **options), **plan)
    assert events(tmp_path / "one") == ["overflow", "rollback"]
    assert_same_run(tmp_path / "one", tmp_path / "both")


@pytest.mark.parametrize(("plan", "message"), [({"kill_at": 3}, "SIGKILL"), ({"most_rows": 0}, "--batch_size")])
def test_when_one_rank_fails_all_stop(tmp_path, command, plan, message):
    words = [json.dumps(plan | {"rank": 1}), *command(tmp_path, **ENDLESS)]
    assert message in fork_launcher("multi_cpu", words, script=FAULTS).wait(code=1).err


def test_zero2_trains_and_clips_as_ddp_does(tmp_path, command, alone):
    # With so large an eps AdamW follows the gradient's size, so a missing clip or a wrong weight would show.
    options = SETTINGS | {"dtype": "float32", "eps": 0.01, "learning_rate": 0.02}
    options |= {"fit_to_data": False, "accumulation_steps": None}  # The standard update suits any number of processes.
    mindling(*command(tmp_path / "ddp", **options))
    fork_launcher("deepspeed_zero2", command(tmp_path / "zero", **options)[1:]).wait()
    assert min(norm for _, norm in column(tmp_path / "zero", "grad_norm")) > SETTINGS["grad_clip"]
    assert_same_run(tmp_path / "zero", tmp_path / "ddp", tolerance=1e-4)
    assert {path.name for path in (tmp_path / "zero/model").iterdir()} == {p.name for p in (alone / "model").iterdir()}
    for name in ("zero", "ddp"):  # The optimizer's state passes to a run without DeepSpeed.
        mindling("pretrain", "--out_dir", tmp_path / name, "--resume", "--epochs", 2)
    assert_same_run(tmp_path / "zero", tmp_path / "ddp", tolerance=1e-4)


def run_with_fp16(*args, run=runs.run_with_faults):
    """DeepSpeed refuses fp16 on a CPU that has to emulate it."""
    from deepspeed.accelerator import get_accelerator

    get_accelerator().is_fp16_supported = lambda: True
    run(*args)


@pytest.mark.slow
def test_zero2_resumes_exactly_in_half_precision(tmp_path, command, monkeypatch):
    monkeypatch.setattr(runs, "run_with_faults", run_with_fp16)
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    options = {"dtype": "float16", "max_steps": 8, "save_interval": 4, "loss_scale": 256, "loss_scale_interval": 2}
    run_ranks(command(whole := tmp_path / "whole", **options))
    stopped = shutil.copytree(whole, tmp_path / "stopped", ignore=shutil.ignore_patterns("model", "step-000008"))
    run_ranks(command(stopped, resume=True, **options))
    assert_same_run(stopped, whole)
    assert column(stopped, "loss_scale") == column(whole, "loss_scale") and column(whole, "loss_scale")[-1][1] > 1024
    assert not any(torch.equal(weight, weight.half().float()) for weight in weights(whole).values())


@pytest.mark.slow
def test_zero2_leaves_frozen_weights_unrounded(tmp_path, command, base_model, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    run_ranks(command(tmp_path, "sft", dtype="bfloat16", lora_rank=2, lora_targets="q_proj", max_steps=2))
    base, tuned = load_file(base_model / "model.safetensors"), weights(tmp_path)
    changed = {name.split(".")[-2]: (base[name] != tuned[name]) for name in base if not base[name].equal(tuned[name])}
    assert changed.keys() == {"q_proj", "embed_tokens"}
    assert changed["embed_tokens"].any(dim=1).sum() <= 10  # Only the rows of the chat format's tokens are trained.


@pytest.mark.parametrize(
    ("environment", "options", "name"),
    [
        ({"ACCELERATE_USE_FSDP": "true"}, {}, "FSDP"),
        ({"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}, {}, "ZeRO-3"),
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, {"optimizer": "muon"}, "--optimizer muon"),
    ],
)
def test_what_does_not_work_is_refused_by_name(tmp_path, command, monkeypatch, environment, options, name):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    assert name in mindling(*command(tmp_path, **options), code=2).err
