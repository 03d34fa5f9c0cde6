"""Starting very small training runs, in this process or as real ones, and reading what they leave."""

import faulthandler
import gc
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import faults
import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, Result, mindling

from mindling.cli import main
from mindling.train.report import curves, metrics

SMALL = {"max_seq_len": 48, "batch_size": 4, "accumulation_steps": 2, "log_interval": 1, "num_threads": 1}
SMALL |= {"eval_interval": 100, "save_interval": 100}  # Or a run of ten steps would evaluate and save at each.
SMALL |= {"no_fit_to_data": True}
SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 64,
}
PATIENCE = 180
# Children are forked from a server that has torch imported, so a real process starts in a moment.
FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(["mindling.train.run.main", "torch._dynamo", "matplotlib.figure", "pytest", "typeguard"])


def leave_curves_blank():
    """Painting curves.png is half of a tiny run's time. A launched run and `mindling plot` still paint it."""
    metrics.draw_curves = patch("matplotlib.figure.Figure.draw", lambda *_: None)(curves.draw_curves)


def flags(**options):
    words = []
    for name, value in options.items():
        if value is not None:
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += [f"--{name}", *map(str, values)]
    return words


def rows(run, key):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if key in row]


def column(run, key):
    return [(row["step"], row[key]) for row in rows(run, key)]


def events(run):
    return [row["event"] for row in rows(run, "event")]


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in (run / "checkpoints").glob("step-*"))


def plotted(run):
    """The run's curves as SVG, whose source holds their labels."""
    with tempfile.TemporaryDirectory() as folder:
        mindling("plot", run, "--out", picture := Path(folder, "curves.svg"))
        return picture.read_text(encoding="utf-8")


def weights(run):
    return load_file(run / "model" / "model.safetensors")


def assert_same_run(run, other, tolerance=0.0):
    torch.testing.assert_close(weights(run), weights(other), atol=tolerance, rtol=0)
    assert column(run, "tokens") == column(other, "tokens")
    for key in ("loss", "val_loss", "lr"):
        ours, theirs = dict(column(run, key)), dict(column(other, key))
        assert len(ours) == len(column(run, key))
        assert ours == pytest.approx(theirs, abs=tolerance if key != "lr" else 1e-15, rel=0)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_with_faults(args, plan, environment, log):
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    faulthandler.dump_traceback_later(PATIENCE - 5)
    gc.freeze()
    leave_curves_blank()
    faults.inject(pytest.MonkeyPatch(), **plan)
    main(args)


class Process:
    """A `mindling` command in a process of its own, with faults injected."""

    def __init__(self, args, environment=None, **plan):
        descriptor, self.log = tempfile.mkstemp()
        os.close(descriptor)
        environment = dict(os.environ) | (environment or {})
        self.process = FORK.Process(
            target=run_with_faults, args=([str(arg) for arg in args], plan, environment, self.log)
        )
        self.process.start()

    def send(self, signal_number):
        os.kill(self.process.pid, signal_number)

    def wait(self, code=0, seconds=PATIENCE):
        self.process.join(seconds)
        hung = self.process.is_alive()
        self.process.kill()
        output = Path(self.log).read_text(errors="replace")
        Path(self.log).unlink()
        assert not hung, output
        assert code is None or self.process.exitcode == code, output
        return Result(self.process.exitcode, "", output)


def run_ranks(args, count=2, code=0, **plan):
    return [rank.wait(code) for rank in start_ranks(args, count, **plan)]


def start_ranks(args, count, **plan):
    """Real gloo processes, with the environment that a launcher gives them."""
    shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    environments = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]
    environments = environments if count > 1 else [{}]
    return [Process(args, {name: str(value) for name, value in each.items()}, **plan) for each in environments]


def start_launcher(config, args, launcher_flags=(), script=ROOT / "train" / "pretrain.py", **popen):
    file = ["--config_file", ROOT / "accelerate_configs" / f"{config}.yaml"] if config else []
    command = [Path(sys.executable).with_name("accelerate"), "launch", *file, *launcher_flags, script, *args]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([str(word) for word in command], **output | popen)


def launch(config, args, launcher_flags=(), succeeds=True, **popen):
    launcher = start_launcher(config, args, launcher_flags, **popen)
    output, _ = launcher.communicate(timeout=300)
    assert (launcher.returncode == 0) == succeeds, output
    return output
