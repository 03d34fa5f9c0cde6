"""Logging in to wandb, and logging to SwanLab."""

import os

import pytest
from runs import Forked, Process, column
from swanlab.proto.swanlab.record.v1.record_pb2 import Record
from swanlab.sdk.internal.core_python.store import DataStoreReader


def python(script, home):
    """The lines that it prints with a mode. The trackers read their settings once, so it needs a process."""
    environment = {name: None for name in os.environ if name.startswith(("WANDB", "SWANLAB", "NETRC"))}
    environment |= {"HOME": str(home), "WANDB_ERROR_REPORTING": "false"}
    said = Forked(exec, f"import os; os.chdir({str(home)!r}); {script}", {}, environment=environment).wait().err
    return [line for line in said.splitlines() if line in ("online", "offline")]


def test_wandb_is_online_once_its_own_login_has_stored_a_key(tmp_path):
    mode = "print(wandb_settings(Path('run'))['mode']);"
    script = f"from pathlib import Path; from mindling.train.report.metrics import wandb_settings; {mode}"
    assert python(f"{script} import wandb; wandb.login(key='a' * 40, verify=False)", tmp_path) == ["offline"]
    assert python(script, tmp_path) == ["online"]


def test_swanlab_is_online_only_with_a_key(tmp_path):
    mode = "print(swanlab_settings(Path('run'), 'id')['mode']);"
    script = "import os; from pathlib import Path; from mindling.train.report.metrics import swanlab_settings;"
    assert python(f"{script} {mode} os.environ['SWANLAB_API_KEY'] = 'a' * 21; {mode}", tmp_path) == [
        "offline",
        "online",
    ]


def swanlab_records(file):
    (reader := DataStoreReader()).open(file)
    return [Record.FromString(payload) for payload in iter(reader.scan, None)]


def test_swanlab_gets_every_row_through_a_rollback_and_a_resume(tmp_path, command):
    run, no_key = tmp_path / "run", {"HOME": str(tmp_path)}
    words = command(run, use_swanlab=True, save_interval=4, epochs=1)
    assert "SwanLab has no key" in Process([*words, "--max_steps", 8], no_key, nan_at=[7]).wait().err
    Process([*words, "--max_steps", 10, "--resume"], no_key).wait()

    files = sorted(run.glob("swanlab/run-*/*.swanlab"))
    records = [record for file in files for record in swanlab_records(file)]
    assert [record.start.id for record in records if record.HasField("start")] == [
        (run / "swanlab_id.txt").read_text()
    ] * 2
    scalars = [record.scalar for record in records if record.HasField("scalar")]
    steps = {each.step: each.value.number for each in scalars if each.key == "step"}
    losses = [each for each in scalars if each.key == "loss"]
    assert [steps[each.step] for each in losses] == [1, 2, 3, 4, 5, 6, 5, 6, 7, 8, 9, 10]
    assert [each.step for each in losses] == sorted({each.step for each in losses})
    assert {steps[each.step]: each.value.number for each in losses} == pytest.approx(dict(column(run, "loss")))
