"""Ctrl-C and SIGTERM become a request that the loop answers between two updates."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil
from accelerate.utils import gather_object

from mindling.console import is_first_process, shell_command
from mindling.errors import StoppedError
from mindling.train.options import TrainOptions

# Windows has no signal that asks one process to stop. There a plan names a file here, and creates it instead.
STOP_FILE = "MINDLING_STOP_FILE"


class StopRequest:
    def __init__(self, resume_command: str) -> None:
        self.resume_command = resume_command
        self.signal_number = 0
        self.previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self.previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)

    def exit_if_requested(self, save: Callable[[], int]) -> None:
        """A signal to any process stops them all. `save` returns the step of the newest checkpoint."""
        if STOP_FILE in os.environ and Path(os.environ[STOP_FILE]).exists():
            self.signal_number = signal.SIGINT.value
        if signal_number := max(gather_object([self.signal_number])):
            raise StoppedError(f"Stopped. The newest checkpoint is at step {save()}.", signal_number)

    def _note(self, number: int, _: object) -> None:
        if self.signal_number == number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.signal_number and is_first_process():
            # Said now, since the launcher may kill us before the save ends. A buffered write is unsafe in a handler.
            message = (
                "\nStopping after this update. Press Ctrl-C again to stop at once. "
                f"To resume:\n  {self.resume_command}\n"
            )
            with suppress(OSError):
                os.write(2, message.encode(errors="surrogateescape"))
        self.signal_number = self.signal_number or number


def resume_command(options: TrainOptions) -> str:
    """The run folder remembers the flags, so only the way in which the run was launched has to be repeated."""
    words = ["mindling", options.stage]
    with suppress(psutil.Error):
        parent = psutil.Process(os.getppid()).cmdline()
        flags_start = len(parent) - len(sys.argv[1:])
        if "launch" in parent and parent[flags_start:] == sys.argv[1:]:
            words = ["accelerate", *parent[parent.index("launch") : flags_start]]
    # These suit one machine only, so the folder does not supply them.
    machine = ["--num_threads", str(options.num_threads), "--compile" if options.compile else "--no_compile"]
    machine += ["--cuda_graphs"] if options.cuda_graphs else []
    machine += [] if options.device == "auto" else ["--device", options.device]
    return shell_command([*words, "--out_dir", str(options.out_dir), "--resume", *machine])
