import json
import os
import shlex
import shutil
import signal

import pytest
from runs import ENDLESS, Process, assert_same_run, column, events, saved_steps, start_launcher, wait_until
from support import corpus, mindling, write_jsonl

from mindling.tokenizer.bpe import Tokenizer


def train_again_and_again(tmp_path, command, kills, **options):
    options |= {"epochs": 2, "save_interval": 3, "log_interval": 2}
    mindling(*command(tmp_path / "whole", **options))
    words = command(tmp_path / "broken", resume=True, **options)
    said = [Process(words, **kill).wait(code=-9).err for kill in kills]
    mindling(*words)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert not list((tmp_path / "broken").rglob("*.partial"))
    return said


def test_a_run_that_is_killed_again_and_again_equals_an_unbroken_one(tmp_path, command):
    kills = [{"kill_in_save": 1}, {"kill_at": 2}, {"kill_at": 8}, {"kill_in_save": 2}, {"kill_at": 5}]
    first, *_ = train_again_and_again(tmp_path, command, kills, tokenizer=None, vocab_size=300, batch_size=24)
    assert "no checkpoint" in first
    assert events(tmp_path / "broken").count("resume") == 4


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float16", "loss_scale": 2**20, "loss_scale_interval": 3, "batch_size": 12},
        {"optimizer": "muon", "batch_size": 16},
        {"optimizer": "lion", "batch_size": 16},
        {"optimizer": "adafactor", "batch_size": 16},
        {"stage": "sft", "lora_rank": 2, "batch_size": 16},
        {"stage": "dpo", "batch_size": 8},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_each_kind_of_state_is_resumed_from_step_0_and_from_a_later_one(tmp_path, command, options):
    train_again_and_again(tmp_path, command, [{"kill_at": 2}, {"kill_at": 8}], **options)
    assert events(tmp_path / "broken").count("resume") == 2


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, command):
    folder = tmp_path_factory.mktemp("stopped")
    mindling(*command(folder / "whole", max_steps=10, save_interval=3))
    Process(command(folder / "stopped", max_steps=10, save_interval=3), kill_at=8).wait(code=-9)
    return folder


@pytest.fixture
def run(stopped, tmp_path):
    return shutil.copytree(stopped / "stopped", tmp_path / "run")


def resume(run, *flags, code=0):
    return mindling("pretrain", "--out_dir", run, "--resume", *flags, code=code)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model.safetensors", lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]),
        ("training_state.safetensors", lambda content: content[:1000]),
        ("training_state.json", None),
        ("checkpoint.json", lambda content: b""),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(run, stopped, file, damage):
    path = run / "checkpoints/step-000006" / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 8, "lo')
    assert "damaged checkpoint" in resume(run).err
    assert column(run, "event") == [(3, "resume")]
    assert_same_run(run, stopped / "whole")


def test_with_no_whole_checkpoint_nothing_is_overwritten(run):
    for path in run.glob("checkpoints/*/model.safetensors"):
        path.write_bytes(b"")
    assert "No checkpoint" in resume(run, code=2).err
    assert saved_steps(run) == [0, 3, 6]


def test_moved_data_is_fine(run, stopped, text_file, tmp_path):
    resume(run, "--data_path", shutil.copy(text_file, tmp_path / "moved.jsonl"))
    assert_same_run(run, stopped / "whole")


def test_changes_are_refused_by_name(run, text_file, tmp_path):
    edited = tmp_path / "edited.jsonl"
    edited.write_bytes(text_file.read_bytes().replace(b"cat", b"bat", 1))
    Tokenizer.train(corpus(400, seed=9), 400).save(tmp_path / "other")
    before = {path: path.read_bytes() for path in run.rglob("*.*") if path.name != ".lock"}
    for flags, message in [
        (["--data_path", edited], "edited.jsonl has changed"),
        (["--data_path", edited, text_file], "was 1 file, and is now 2"),
        (["--tokenizer", tmp_path / "other"], "tokenizer"),
        (["--hidden_size", 64], "--hidden_size was 32, and is now 64"),
        (["--preset", "64m"], "--preset was not set, and is now 64m"),
        (["--batch_size", 2], "--batch_size was 4"),
    ]:
        assert message in resume(run, *flags, code=2).err
    assert "belongs to a pretrain run" in mindling("sft", "--out_dir", run, "--resume", code=2).err
    assert before == {path: path.read_bytes() for path in before}


def test_a_newer_format_is_refused(run):
    manifest = run / "checkpoints/step-000006/checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    assert "Upgrade Mindling" in resume(run, code=2).err


def test_a_finished_run_says_so_and_can_be_extended(stopped, tmp_path):
    run = shutil.copytree(stopped / "whole", tmp_path / "run")
    assert "already finished" in resume(run).err
    assert (run / "metrics.jsonl").read_text() == (stopped / "whole/metrics.jsonl").read_text()
    resume(run, "--max_steps", 12)
    assert [step for step, _ in column(run, "loss")] == list(range(1, 13))


def has_trained(run):
    return (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text().count('"loss"') > 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_command_that_resumes(tmp_path, command, number):
    run, options = tmp_path / "my run", {"max_steps": 90, "save_interval": 1000}
    process = Process(command(run, **options))
    process.wait_until(lambda: has_trained(run))
    process.send(signal.SIGSTOP)
    assert "Another run is writing" in resume(run, code=2).err
    process.send(number)
    process.send(signal.SIGCONT)
    output = process.wait(code=128 + number).err
    assert 0 < saved_steps(run)[-1] == column(run, "loss")[-1][0] < 90
    mindling(*shlex.split(output.split("To resume:\n")[1].splitlines()[0])[1:])
    mindling(*command(tmp_path / "whole", **options))
    assert_same_run(run, tmp_path / "whole")


@pytest.mark.slow
def test_sigterm_to_the_launcher_saves_too(tmp_path, command):
    launcher = start_launcher("multi_cpu", command(tmp_path, save_interval=10**6, eval_interval=10**6, **ENDLESS)[1:])
    wait_until(lambda: has_trained(tmp_path))
    launcher.terminate()
    output, _ = launcher.communicate(timeout=60)
    assert saved_steps(tmp_path)[-1] == column(tmp_path, "loss")[-1][0]
    assert f"multi_cpu.yaml {launcher.args[4]} --out_dir {tmp_path} --resume" in output


def test_a_full_disk_leaves_the_earlier_checkpoints_whole(tmp_path, command, stopped):
    output = Process(command(tmp_path, max_steps=10, save_interval=3), disk_full_at=5).wait(code=2).err
    assert "free some space" in output
    assert "Traceback" not in output
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-000000", "step-000003"]
    resume(tmp_path)
    assert_same_run(tmp_path, stopped / "whole")


def test_bad_rows_are_counted_once_through_epochs_and_resumes(tmp_path, command):
    rows = [{"text": None if index % 50 == 0 else text} for index, text in enumerate(corpus(150))]
    words = command(tmp_path / "run", data_path=write_jsonl(tmp_path / "d.jsonl", rows), epochs=2, save_interval=2)
    assert "d.jsonl line 51: 'text' is null" in Process(words, kill_at=6).wait(code=-9).err
    assert "bad rows skipped: 3" in mindling(*words, "--resume").err


def test_a_finished_run_without_checkpoints_is_not_started_again(stopped, tmp_path):
    run = shutil.copytree(stopped / "whole", tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    assert "--model" in resume(run, code=2).err
    assert_same_run(run, stopped / "whole")


def test_a_file_name_in_another_encoding_is_remembered(tmp_path, command, text_file):
    data = shutil.copy(text_file, tmp_path / os.fsdecode("数据.jsonl".encode("gbk")))
    mindling(*command(tmp_path / "run", data_path=data, max_steps=1))
    resume(tmp_path / "run", "--max_steps", 2)
    assert saved_steps(tmp_path / "run")[-1] == 2
