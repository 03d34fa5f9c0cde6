"""Notes, warnings and progress. All go to standard error, which leaves standard output to results."""

import os
import stat
import sys
import time
from contextlib import suppress
from typing import Self, TextIO

from tqdm import tqdm

SECONDS_BETWEEN_PLAIN_LINES = 10


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def terminal() -> TextIO | None:
    """Where a progress bar can be drawn, or None when the output is going to a file."""
    if sys.stderr.isatty():
        return sys.stderr
    # `accelerate launch` pipes standard error through itself, but leaves standard output on the terminal.
    if "ACCELERATE_MIXED_PRECISION" in os.environ and sys.stdout.isatty():
        return sys.stdout if stat.S_ISFIFO(os.fstat(2).st_mode) else None
    return None


def say(message: str, *, every_process: bool = False) -> None:
    if every_process or is_first_process():
        # A closed terminal or a full log file must not end a run.
        with suppress(OSError):
            stream = terminal() or sys.stderr
            tqdm.write(message, file=stream)
            stream.flush()


def warn(message: str, *, every_process: bool = False) -> None:
    say(f"Warning: {message}", every_process=every_process)


class Progress:
    """A bar on a terminal and an occasional plain line elsewhere. Work that ends quickly shows nothing."""

    def __init__(self, label: str, total: float) -> None:
        self.label, self.total, self.done = label, max(total, 1), 0.0
        self.last_line = time.monotonic()
        self.bar = None
        if is_first_process() and (stream := terminal()):
            layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"
            self.bar = tqdm(desc=label, total=self.total, file=stream, bar_format=layout, delay=1, leave=False)

    def advance(self, amount: float) -> None:
        amount = min(amount, self.total - self.done)
        self.done += amount
        if self.bar is not None:
            self.bar.update(amount)
        elif time.monotonic() - self.last_line > SECONDS_BETWEEN_PLAIN_LINES:
            self.last_line = time.monotonic()
            say(f"{self.label} {self.done / self.total:.0%}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()
