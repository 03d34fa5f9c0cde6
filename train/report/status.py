"""How a run or a plan stands, and keeping its report up to date with that.

The state is in a file, like all else that a report shows. A process that is killed cannot write that it has ended. So
while it lives it writes again and again, and says when the next time is due. A page that is past that time knows why.
"""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from mindling.console import is_first_process, say, shell_command
from mindling.errors import DivergedError, MindlingError, StoppedError
from mindling.files import atomic_write, read_json, set_aside, write_json
from mindling.locate import REPORT
from mindling.train.report.page import Kind, kind_of_page

STATUS_FILE = ".status.json"
SECONDS_BETWEEN_WRITES = 10
# A long run's report is slow to build. It is then written less often, so that it takes only this share of the time.
WRITING_SHARE = 0.005
# A busy machine may be this late.
SECONDS_OF_GRACE = 45

State = Literal["running", "stopped", "failed", "diverged", "finished"]


@dataclass(frozen=True)
class Status:
    state: State = "running"
    said: list[str] = field(default_factory=list)
    """What the terminal has said of it."""
    command: str = ""
    """What to type next: the command that resumes it, or once it has finished, the one that tries its model."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Whatever else the report shows, and no other file holds."""
    written_at: float = 0
    overdue_at: float = 0
    """Both in seconds since 1970. If it is still "running" after the second, it has been killed."""

    @property
    def time(self) -> str:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(self.written_at))


def read_status(folder: Path) -> Status | None:
    """None for what has not begun, or was made by an earlier release."""
    with suppress(MindlingError, TypeError):
        return Status(**read_json(folder / STATUS_FILE))
    return None


def from_anywhere(command: str, typed_in: Path) -> str:
    """Whoever reads a report has another terminal by then. In cmd.exe, `cd` does not change the drive."""
    return f"{shell_command(['pushd' if sys.platform == 'win32' else 'cd', typed_in])}\n{command}"


class LiveReport:
    """Writes the report at each change of state, and meanwhile from a thread, since one update may take minutes."""

    def __init__(self, kind: Kind, folder: Path, status: Status, write_report: Callable[[Path], None]) -> None:
        self.kind, self.folder, self.status, self.write_report = kind, folder, status, write_report
        self.interval: float = SECONDS_BETWEEN_WRITES
        self.lock, self.has_ended = threading.Lock(), threading.Event()
        self.thread = threading.Thread(target=self._keep_writing, name="report", daemon=True)

    def __enter__(self) -> Self:
        self.write()
        self.thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.has_ended.set()
        self.thread.join()
        if error is not None and self.status.state == "running":
            self.note(state=_state_after(error), said=_words_of(error))
            self.write()

    def note(self, **changes: Any) -> None:
        """The report shows them when it is next written."""
        self.status = replace(self.status, **changes)

    def finish(self, said: list[str], command: str) -> None:
        self.note(state="finished", said=said, command=command)
        self.write()

    def write(self) -> None:
        if not is_first_process():
            return
        # A page that cannot be written must not end a run.
        with self.lock, suppress(MindlingError, OSError):
            now, work_before, page = time.time(), time.thread_time(), self.folder / REPORT
            status = replace(self.status, written_at=now, overdue_at=now + 2 * self.interval + SECONDS_OF_GRACE)
            with atomic_write(self.folder / STATUS_FILE) as aside:
                write_json(aside, asdict(status))
            if page.exists() and kind_of_page(page) != self.kind:
                kept = set_aside(page, page.with_stem("report-earlier"))
                say(f"{page} was not written by this {self.kind}, so it has been moved to {kept}.")
            self.write_report(self.folder)
            wanted = max(SECONDS_BETWEEN_WRITES, (time.thread_time() - work_before) / WRITING_SHARE)
            self.interval = min(wanted, 2 * self.interval)  # No later than the page has just been told.

    def _keep_writing(self) -> None:
        while not self.has_ended.wait(self.interval):
            self.write()


def _state_after(error: BaseException) -> State:
    if isinstance(error, StoppedError | KeyboardInterrupt):
        return "stopped"
    return "diverged" if isinstance(error, DivergedError) else "failed"


def _words_of(error: BaseException) -> list[str]:
    if isinstance(error, KeyboardInterrupt):
        return ["Ctrl-C ended it at once."]
    if isinstance(error, MindlingError | OSError):
        return [*getattr(error, "__notes__", []), str(error)]
    return [f"{type(error).__name__}: {error}"]
