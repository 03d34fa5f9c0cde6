"""Pretraining as a user runs it."""

import json
import math
import os
import pty
import re
import shutil
import socket
import termios
import tomllib
from itertools import count

import pytest
import torch
from runs import Process, assert_same_run, column, launch, rows, saved_steps, start_launcher
from support import corpus, mindling, write_jsonl
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer
from updates import recipe_of
from wandb.proto.wandb_internal_pb2 import Record

from mindling.train import progress as run_progress
from mindling.train.hardware.cpu import cores_per_process
from mindling.train.options import PretrainOptions
from mindling.train.options.settings import parse_options, saved_settings


@pytest.fixture(scope="module")
def launched(tmp_path_factory, command):
    run = tmp_path_factory.mktemp("launched") / "run"
    options = {"tokenizer": None, "vocab_size": 350, "num_threads": None, "learning_rate": 0.01, "val_fraction": 0.1}
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    return run, launch(None, command(run, epochs=1, eval_interval=20, **options)[1:], env=environment)


def test_one_command_gives_a_model_that_has_learned(launched):
    run, output = launched
    losses = [loss for _, loss in column(run, "val_loss")]
    assert losses[-1] < 0.6 * losses[0]
    keys = {"loss", "lr", "grad_norm", "tokens", "tokens_per_s", "pad_fraction", "data_wait_fraction", "memory_gb"}
    assert all(keys <= row.keys() for row in rows(run, "loss"))
    assert rows(run, "lr")[-1]["lr"] == pytest.approx(0.02 * 0.01)
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert {path.suffix for path in (run / "checkpoints").rglob("*.*")} <= {".json", ".safetensors", ".jinja"}
    assert f"CPU, threads: {cores_per_process()}" in output
    assert "sample:" in output
    assert "\r" not in output
    planned = int(re.search(r"about (\d+) steps", output)[1])
    assert planned == pytest.approx(column(run, "loss")[-1][0], rel=0.1)


def test_eval_agrees_with_transformers_at_any_batch_size(launched, tmp_path):
    folder, texts = launched[0] / "model", corpus(12, seed=5, longest=10)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    sequences = [torch.tensor([[*tokenizer(text).input_ids, 2]]) for text in texts]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in sequences)
    count, size = sum(ids.numel() - 1 for ids in sequences), len("".join(texts).encode())
    expected = {"loss": total / count, "perplexity": math.exp(total / count), "tokens": count}
    expected["bits_per_byte"] = total / size / math.log(2)
    data = write_jsonl(tmp_path / "d.jsonl", [{"text": text} for text in texts])
    for batch_size in (1, 64):
        found = mindling("eval", "--model", launched[0], "--data_path", data, "--batch_size", batch_size, "--json")
        assert found.json().keys() == {*expected, "rows", "intervals", "files"}
        assert {name: found.json()[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_held_out_loss_does_not_depend_on_the_batch_size(tmp_path, command):
    for size in (1, 16):
        mindling(*command(tmp_path / str(size), batch_size=size, max_steps=1))
    assert rows(tmp_path / "1", "val_loss")[0] == pytest.approx(rows(tmp_path / "16", "val_loss")[0], rel=1e-6)


def test_each_epoch_trains_on_every_token_once_and_ends_in_an_evaluation(tmp_path, command, text_file, base_model):
    mindling(*command(tmp_path, epochs=2, val_path=text_file, batch_size=32))
    seen = mindling(
        "inspect", "--data_path", text_file, "--tokenizer", base_model, "--max_seq_len", 48, "--json"
    ).json()
    tokens = dict(column(tmp_path, "tokens"))
    at_evaluations = [tokens.get(step, 0) for step, _ in column(tmp_path, "val_loss")]
    assert at_evaluations == [0, seen["target_tokens"], 2 * seen["target_tokens"]]


def test_config_toml_repeats_the_run_with_any_workers_and_no_network(tmp_path, command, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *args: pytest.fail(f"connected to {args}"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **_: pytest.fail(f"looked up {args}"))
    mindling(*command(tmp_path / "a", max_steps=4, seed=7))
    monkeypatch.undo()
    Process(
        ["pretrain", "--config", tmp_path / "a/config.toml", "--out-dir", tmp_path / "b", "--num_workers", 3]
    ).wait()
    assert_same_run(tmp_path / "a", tmp_path / "b")
    saved = tomllib.loads((tmp_path / "a/config.toml").read_text())
    assert (saved["optimizer"], saved["dtype"], saved["seed"]) == ("muon", "float32", 7)


def test_flags_override_the_config_even_with_a_default_value(tmp_path):
    (tmp_path / "c.toml").write_text('data_path = "x"\nbatch-size = 3\nseed = 1\nstrict = true\n')
    options = parse_options(
        PretrainOptions, ["--config", str(tmp_path / "c.toml"), "--batch_size", "16", "--no-strict"]
    )
    assert (options.data_path, options.batch_size, options.seed, options.strict) == (("x",), 16, 1, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_path": "missing.jsonl"}, "missing.jsonl does not exist"),
        ({"data_path": "empty.jsonl"}, "empty.jsonl is empty"),
        ({"data_path": "blank.jsonl"}, "blank.jsonl is empty"),
        ({"val_path": "missing.jsonl"}, "missing.jsonl does not exist"),
        ({"learning_rat": 1}, "--learning_rate"),
        ({"hidden_size": 33}, "--hidden_size 33"),
        ({"num_key_value_heads": 3}, "--num_key_value_heads 3"),
        ({"batch_size": 0}, "--batch_size must be at least 1"),
        ({"val_fraction": 1}, "--val_fraction must be from 0 to below 1"),
        ({"max_minutes": "inf"}, "--max_minutes must be above 0"),
        ({"learning_rate": "nan"}, "--learning_rate must be above 0"),
        ({"vocab_size": 100, "tokenizer": None}, "at least 265"),
        ({"tokenizer": "runs/typo"}, "does not exist"),
        ({"config": "typo.toml"}, "Did you mean batch_size?"),
        ({"config": "type.toml"}, "must be a whole number"),
        ({"config": "slow"}, "built-in recipe"),
        ({"out_dir": "taken"}, "--resume"),
        ({"encoding": "klingon"}, "--encoding klingon"),
    ],
)
def test_mistakes_exit_2_before_any_work(tmp_path, command, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").mkdir()
    files = {"empty.jsonl": "", "blank.jsonl": "\n \n", "typo.toml": "bach_size = 1", "type.toml": "seed = 1.5"}
    for name, content in (files | {"taken/metrics.jsonl": "{}"}).items():
        (tmp_path / name).write_text(content)
    before = set(tmp_path.rglob("*"))
    assert message in mindling(*command(**{"out_dir": "run"} | options), code=2).err
    assert set(tmp_path.rglob("*")) == before


def test_max_minutes_anneals_and_resumes_with_the_time_left(tmp_path, command, monkeypatch):
    monkeypatch.setattr(run_progress, "waking_seconds", count().__next__)  # An update takes 1 s.
    words = command(tmp_path, max_minutes=0.5, save_interval=2, keep_checkpoints=99)
    mindling(*words)
    whole = column(tmp_path, "lr")
    for folder in [tmp_path / "model", *sorted(tmp_path.glob("checkpoints/step-*"))[5:]]:
        shutil.rmtree(folder)
    mindling(*words, "--resume")
    assert column(tmp_path, "train_seconds") == [(step, step) for step in range(1, 31)]
    assert column(tmp_path, "lr")[9:] == whole[9:]
    assert whole[-1][1] == pytest.approx(0.02 * saved_settings(tmp_path)["learning_rate"])
    assert column(tmp_path, "event") == [(8, "resume")]


def test_the_newest_checkpoints_and_the_best_are_kept(tmp_path, command):
    unlike = write_jsonl(tmp_path / "val.jsonl", [{"text": "QWERTY ZXCVB"}])
    options = {"max_steps": 12, "save_interval": 2, "eval_interval": 2, "keep_checkpoints": 2, "learning_rate": 0.02}
    mindling(*command(tmp_path / "run", val_path=unlike, **options))
    best = min(column(tmp_path / "run", "val_loss"), key=lambda pair: pair[1])[0]
    assert best < 10
    assert saved_steps(tmp_path / "run") == [best, 10, 12]


@pytest.mark.slow
def test_a_terminal_gets_a_bar_even_through_the_launcher(tmp_path, command):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    launcher = start_launcher("single_gpu", command(tmp_path, max_steps=3)[1:], stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = b""
    with pytest.raises(OSError, match="Input/output"):  # How Linux ends a terminal's output.
        while True:
            screen += os.read(ours, 4096) or pytest.skip("This system ends a terminal's output otherwise.")
    assert launcher.wait() == 0, screen
    assert re.search(r"\r *\d+%\|.*\| step \d+, loss [\d.]+, [\d,]+ tokens/s, [\d:]+ left", screen.decode())
    assert column(tmp_path, "loss_scale")[0] == (1, 65536)


def wandb_records(path):
    """The records of wandb's own log file, which has LevelDB's format after a header of 7 bytes."""
    data, position, payload = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (room := -position % 32768) and room < 7:
            position += room
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        payload += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield Record.FromString(payload)
            payload = b""


def test_trackers_get_every_row_through_a_rollback_and_a_resume(tmp_path, command):
    run, no_key = tmp_path / "run", {"HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    words = command(run, use_wandb=True, use_tensorboard=True, save_interval=4, epochs=1)
    assert "offline" in Process([*words, "--max_steps", 8], no_key, nan_at=[7]).wait().err
    Process([*words, "--max_steps", 10, "--resume"], no_key).wait()

    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2
    assert len({file.name for file in files}) == 1
    history = [record.history.item for file in files for record in wandb_records(file) if record.HasField("history")]
    sent = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items} for items in history]
    assert [row["step"] for row in sent if "loss" in row] == [1, 2, 3, 4, 5, 6, 5, 6, 7, 8, 9, 10]
    assert [row["event"] for row in sent if "event" in row] == ["rollback", "resume"]
    scalars = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert {scalar.step: scalar.value for scalar in scalars} == pytest.approx(dict(column(run, "loss")))


def test_plot_draws_several_runs(launched, tmp_path, command):
    mindling(*command(tmp_path / "第二", max_steps=2))
    mindling("plot", launched[0], tmp_path / "第二", "--out", tmp_path / "both.svg")
    assert "第二" in (tmp_path / "both.svg").read_text(encoding="utf-8")
    assert "no metrics.jsonl" in mindling("plot", tmp_path, code=2).err


def test_without_data_a_fitted_model_trains_on_the_sample(tmp_path):
    result = mindling("pretrain", "--max_steps", 2, "--out_dir", tmp_path)
    assert "generated" in result.err
    assert "The recipe." in result.err
    assert column(tmp_path, "loss")[-1][0] == 2


def test_a_run_uses_the_beta2_that_it_records(tmp_path, command):
    for name, options in {"default": {}, "same": {"beta2": 0.999}, "usual": {"beta2": 0.95}}.items():
        mindling(*command(tmp_path / name, optimizer="adamw", batch_size=1, max_steps=4, **options))
    assert "beta2 = 0.999\n" in (tmp_path / "default" / "config.toml").read_text()
    assert (
        column(tmp_path / "same", "loss") == column(tmp_path / "default", "loss") != column(tmp_path / "usual", "loss")
    )


def test_a_held_out_file_inside_the_data_folder_is_not_trained_on(tmp_path, command, tokenizer):
    write_jsonl(tmp_path / "train.jsonl", [{"text": "the cat"}])
    val = write_jsonl(tmp_path / "val.jsonl", [{"text": "the dog"}])
    mindling(*command(tmp_path / ".run", data_path=tmp_path, val_path=val, epochs=1))
    assert column(tmp_path / ".run", "tokens") == [(1, len(tokenizer.encode("the cat")) + 1)]


def test_one_long_document_gets_the_whole_schedule(tmp_path, command):
    book = write_jsonl(tmp_path / "book.jsonl", [{"text": " ".join(corpus(200))}])
    mindling(*command(tmp_path / "run", data_path=book, accumulation_steps=4, batch_size=1, epochs=1))
    rates = [rate for _, rate in column(tmp_path / "run", "lr")]
    assert 10 * rates[-1] < max(rates) == pytest.approx(saved_settings(tmp_path / "run")["learning_rate"], rel=0.05)


def test_a_preset_flag_replaces_the_shape_in_a_saved_config(launched):
    options = parse_options(PretrainOptions, ["--config", str(launched[0] / "config.toml"), "--preset", "104m"])
    assert recipe_of(options).shape.hidden_size == 768
