"""Ctrl-C in a plan, with processes that behave as Python's and psutil's sources say that they do on Windows."""

import os
import signal
import subprocess

import psutil
from forking import PATCHES, fork_python_programs
from runs import ENDLESS, Forked, column, leave_curves_blank, saved_steps
from test_plans import write_plan

from mindling.cli import main
from mindling.plan import launching


def run_as_on_windows(plan):
    os.setsid()  # The console, all of whose processes get Ctrl-C.
    leave_curves_blank()
    fork_python_programs()
    start = subprocess.Popen.__init__

    def start_in_group(self, args, creationflags=0, **settings):
        start(self, args, **settings, process_group=0 if creationflags & 0x200 else None)

    PATCHES.setattr(subprocess.Popen, "__init__", start_in_group)
    PATCHES.setattr(launching, "IS_WINDOWS", True)
    psutil.Process.terminate = psutil.Process.kill  # Not among the patches, since the launcher has to get it too.
    main(["run", str(plan)])


def test_ctrl_c_in_a_plan_lets_the_stage_save(tmp_path, command):
    run = tmp_path / "out/pretrain"
    process = Forked(run_as_on_windows, write_plan(tmp_path, command, pretrain=ENDLESS | {"save_interval": 10**6}))
    process.wait_until(
        lambda: (run / "metrics.jsonl").exists() and b'"step": 3,' in (run / "metrics.jsonl").read_bytes()
    )
    os.killpg(process.process.pid, signal.SIGINT)
    assert "The plan has stopped in [pretrain]" in process.wait(128 + signal.SIGINT).err
    assert saved_steps(run)[-1] == column(run, "loss")[-1][0] >= 3
