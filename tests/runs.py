"""Starting very small training runs, in this process or as real ones, and reading what they leave."""

import faulthandler
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import faults
import pytest
import torch
from forking import FORK, PATCHES, fork_python_programs, run_python, start_server
from safetensors.torch import load_file
from support import ROOT, Result, mindling

from mindling.cli import main
from mindling.train.report import metrics

SMALL = {"max_seq_len": 48, "batch_size": 4, "accumulation_steps": 2, "log_interval": 1, "num_threads": 1}
SMALL |= {"eval_interval": 100, "save_interval": 100}  # Or a run of ten steps would evaluate and save at each.
SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 64,
}
ENDLESS = {"max_steps": 10**6, "compile": False}  # Left to itself, so long a run would first compile.
PATIENCE = 180
# How far the default recipe's weights drift when sums are taken in another order. Other data moves them by 0.3.
ROUNDING = 3e-3
PRETRAIN_SCRIPT = ROOT / "train" / "pretrain.py"


def leave_curves_blank():
    """Painting curves.png would be half of a tiny run's time. A launched run and `mindling plot` still paint it."""
    PATCHES.setattr(metrics, "draw_curves", lambda runs, target, *_: target.write_bytes(b"\x89PNG, left blank"))


def flags(**options):
    words = []
    for name, value in options.items():
        if value is False:
            words.append(f"--no_{name}")
        elif value is not None:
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


def train_with_faults(words, code=0, **plan):
    """In this process, which is quicker than a `Process`. So the faults cannot include a kill."""
    with pytest.MonkeyPatch.context() as patch:
        faults.inject(patch, **plan)
        return mindling(*words, code=code)


def in_child(environment, log, function, *args):
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    faulthandler.dump_traceback_later(PATIENCE - 5)
    function(*args)


def run_with_faults(args, plan, cold_steps=False):
    leave_curves_blank()
    faults.inject(PATCHES, **plan)
    if args[0] == "run" and not cold_steps:
        fork_python_programs()
    main(args)


class Forked:
    """A function in a process of its own. A variable that `environment` sets to None is left out there."""

    def __init__(self, function, *args, environment=None):
        descriptor, self.log = tempfile.mkstemp()
        os.close(descriptor)
        changed = os.environ | (environment or {})
        environment = {name: value for name, value in changed.items() if value is not None}
        start_server()
        self.process = FORK.Process(target=in_child, args=(environment, self.log, function, *args))
        self.process.start()

    def wait_until(self, condition):
        """A process that ends first fails at once, with its output."""
        wait_until(lambda: condition() or not self.process.is_alive())
        assert condition(), self.wait(code=None).err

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


class Process(Forked):
    """A `mindling` command, with faults injected. With `cold_steps`, a plan starts a new Python for each step."""

    def __init__(self, args, environment=None, cold_steps=False, **plan):
        super().__init__(run_with_faults, [str(arg) for arg in args], plan, cold_steps, environment=environment)


def run_ranks(args, count=2, code=0, **plan):
    return [rank.wait(code) for rank in start_ranks(args, count, **plan)]


def start_ranks(args, count, **plan):
    """Real gloo processes, with the environment that a launcher gives them."""
    shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    environments = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]
    environments = environments if count > 1 else [{}]
    return [Process(args, {name: str(value) for name, value in each.items()}, **plan) for each in environments]


def launcher_words(config, args, launcher_flags=(), script=PRETRAIN_SCRIPT):
    file = ["--config_file", ROOT / "accelerate_configs" / f"{config}.yaml"] if config else []
    return [str(word) for word in (*file, *launcher_flags, script, *args)]


def fork_launcher(*args, environment=None, **kwargs):
    """`accelerate launch`, with the launcher and its processes all forked."""
    words = ["-m", "accelerate.commands.launch", *launcher_words(*args, **kwargs)]
    return Forked(run_python, words, environment=environment)


def start_launcher(config, args, script=PRETRAIN_SCRIPT, **popen):
    """`accelerate launch`, just as a user starts it. Each of its processes takes seconds to begin."""
    command = [str(Path(sys.executable).with_name("accelerate")), "launch", *launcher_words(config, args, (), script)]
    return subprocess.Popen(command, **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | popen)


def launch(config, args, **popen):
    launcher = start_launcher(config, args, **popen)
    output, _ = launcher.communicate(timeout=300)
    assert launcher.returncode == 0, output
    return output
