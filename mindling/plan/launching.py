"""Running one step in a process of its own."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import tomli_w
import torch
from accelerate.commands.config.config_args import default_config_file
from filelock import Timeout

from mindling import train
from mindling.console import say
from mindling.errors import MindlingError
from mindling.locate import is_run_folder
from mindling.plan.steps import Step
from mindling.program import EXIT_CODE_FILE
from mindling.train.guard.signals import STOP_FILE
from mindling.train.options.settings import saved_settings
from mindling.train.report.next_steps import PLAN_STEP
from mindling.train.run.folder import lock_of

# With -P, a file in the plan's folder cannot hide a module.
PYTHON = [sys.executable, "-P", "-m"]
SCRIPTS = Path(train.__file__).resolve().parent
HEARTBEAT_SECONDS = 5
IS_WINDOWS = sys.platform == "win32"
CREATE_NEW_PROCESS_GROUP = 0x200  # `subprocess` has this name only on Windows.


def launcher_words(step: Step) -> list[str]:
    """Without a launch config, the user's own from `accelerate config` holds, or else a process for each card."""
    name, processes = step.launch.launch_config, step.launch.num_processes
    words = [*PYTHON, "accelerate.commands.launch", "--quiet"]
    if name:
        ours = {path.stem: path for path in SCRIPTS.with_name("accelerate_configs").glob("*.yaml")}
        config = Path(name).expanduser() if Path(name).expanduser().is_file() else ours.get(Path(name).stem)
        if config is None:
            raise MindlingError(f"launch_config {name} is neither a file nor one of {', '.join(sorted(ours))}.")
        words += ["--config_file", str(config)]
    elif not Path(default_config_file).is_file():
        cards = 0 if step.values.get("device") == "cpu" else torch.cuda.device_count()
        if (processes or 1) > max(1, cards):
            raise MindlingError(f'num_processes is {processes}, with {cards} cards. Add launch_config = "multi_cpu".')
        processes = processes or max(1, cards)
        words += ["--num_machines", "1", "--mixed_precision", "no", "--dynamo_backend", "no"]
        words += ["--multi_gpu"] * (processes > 1)
    return words + (["--num_processes", str(processes)] if processes else [])


def run_step(step: Step, more: dict[str, Any], heartbeat: Callable[[], None]) -> tuple[int, str]:
    """`more` are further flags. Returns the exit code, and the step's own words on its failure, if it had any."""
    with TemporaryDirectory() as scratch:
        config, code_file = Path(scratch, "step.toml"), Path(scratch, "exit code")
        if step.trains:
            # In a file, a prompt that begins with a dash is still a prompt.
            assert step.result is not None
            values = {
                key: value for key, value in (step.values | more).items() if key not in ("out_dir", "push_to_hub")
            }
            # The plan pushes, so that a failed upload costs only the upload. A run may have saved that flag, though.
            values |= {"push_to_hub": ""} if "push_to_hub" in saved_settings(step.result) else {}
            config.write_text(tomli_w.dumps(values), encoding="utf-8")
            script = str(SCRIPTS / f"{step.command}.py")
            words = [*launcher_words(step), script, "--config", str(config), f"--out_dir={step.result}"]
            words += ["--resume"] * is_run_folder(step.result)
        else:
            words = [*PYTHON, "mindling", step.command, *_as_flags(step.values | more)]
        environment, flags, stop_file = {EXIT_CODE_FILE: str(code_file), PLAN_STEP: step.name}, 0, None
        if IS_WINDOWS and step.trains:
            # There `terminate` kills at once, and the launcher answers Ctrl-C with just that. So the launcher goes
            # into a group that does not get Ctrl-C, and the stage is asked to stop by a file.
            flags, stop_file = CREATE_NEW_PROCESS_GROUP, Path(scratch, "stop")
            environment[STOP_FILE] = str(stop_file)
        process = subprocess.Popen(words, env=os.environ | environment, creationflags=flags)
        code = _wait_for(process, step, heartbeat, stop_file)
        if not (0 < code < 128 and code_file.exists()):
            return code, ""
        real_code, _, error = code_file.read_text(encoding="utf-8", errors="replace").partition("\n")
        return int(real_code or code), error


def wait_for_stage(step: Step) -> None:
    """Until no process holds the step's run folder. A stage lives on if only its plan was killed."""
    if step.trains and step.result and Path((lock := lock_of(step.result)).lock_file).exists():
        try:
            lock.acquire(timeout=HEARTBEAT_SECONDS)
        except Timeout:
            say(f"Waiting for the run that is still writing to {step.result}.")
            lock.acquire()
        lock.release()


def _wait_for(
    process: subprocess.Popen[bytes], step: Step, heartbeat: Callable[[], None], stop_file: Path | None
) -> int:
    stopped_by = 0

    def note(number: int, _: object) -> None:
        nonlocal stopped_by
        is_repeated = bool(stopped_by)
        stopped_by = number
        if stop_file and not is_repeated:
            stop_file.touch()
            with suppress(OSError):  # A buffered write is unsafe in a handler.
                os.write(2, b"\nStopping as soon as the stage has saved (Ctrl-C again: at once).\n")
        elif is_repeated or not IS_WINDOWS:
            _terminate(process)

    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        while process.poll() is None:
            # Not `process.wait`, during which Windows does not let Python answer Ctrl-C.
            next_beat = time.monotonic() + HEARTBEAT_SECONDS
            while process.poll() is None and time.monotonic() < next_beat:
                time.sleep(0.05)
            heartbeat()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if stopped_by:
        wait_for_stage(step)  # The launcher may go before its stage has saved.
    return 128 + stopped_by if stopped_by else process.returncode


def _terminate(process: subprocess.Popen[bytes]) -> None:
    """Ctrl-C has reached every process of the terminal already. To a stage, one more SIGTERM is the same request."""
    with suppress(psutil.Error):
        started = psutil.Process(process.pid)
        # On Windows, the Python of a virtual environment only starts the real one.
        for each in started.children(recursive=IS_WINDOWS) or [started]:
            with suppress(psutil.NoSuchProcess):
                each.terminate()


def _as_flags(values: dict[str, Any]) -> list[str]:
    words = []
    for key, value in values.items():
        if isinstance(value, bool):
            words.append(f"--{key}" if value else f"--no_{key}")
        else:
            words += [f"--{key}", *value] if isinstance(value, tuple) else [f"--{key}={value}"]
    return words
