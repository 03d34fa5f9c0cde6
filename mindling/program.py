"""What every command-line program shares: parsing its flags, and ending with a clear message."""

import io
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import tyro

from mindling.checkout import refuse_other_code
from mindling.console import is_first_process, say
from mindling.errors import MindlingError, StoppedError

Options = TypeVar("Options")
# `accelerate launch` turns every failure into exit code 1. A plan names a file here, from which it reads the real one,
# and on the lines after it the error, for its report.
EXIT_CODE_FILE = "MINDLING_EXIT_CODE_FILE"


def parse_flags(kind: type[Options], args: Sequence[str] | None, name: str) -> Options:
    """Fill the dataclass `kind` from flags, in `--snake_case` or `--kebab-case`."""
    refuse_other_code()
    return tyro.cli(
        kind,
        args=args,
        prog=name,
        use_underscores=True,
        console_outputs=is_first_process(),
        # Help comes from docstrings. Searching the source for comments too would take a fifth of a second.
        config=(tyro.conf.DisallowNone, tyro.conf.HelptextFromCommentsOff),
    )


@contextmanager
def clear_errors() -> Iterator[None]:
    """Turn expected failures into one message and an exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A locale that cannot show Chinese must not be a crash.
            stream.reconfigure(encoding="utf-8" if stream.encoding == "ascii" else None, errors="backslashreplace")
    try:
        yield
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except StoppedError as stop:
        say(str(stop))
        sys.exit(stop.exit_code)
    except (MindlingError, OSError) as error:
        if not is_first_process():
            # If the first process has the same error, it reports it, and the launcher ends this one meanwhile.
            time.sleep(3)
        say(f"Error: {error}", every_process=True)
        code = error.exit_code if isinstance(error, MindlingError) else MindlingError.exit_code
        if file := os.environ.get(EXIT_CODE_FILE):
            with suppress(OSError):
                Path(file).write_text(f"{code}\n{error}", encoding="utf-8", errors="backslashreplace")
        sys.exit(code)
    except KeyboardInterrupt:
        sys.exit(130)
