"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from mindling.errors import MindlingError


@contextmanager
def written_aside(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or folder. When the block ends, flush it and rename it to `target`."""
    aside = target.with_name(f".{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove(aside)
        yield aside
        for path in [*aside.rglob("*"), aside]:
            _flush(path)
        if target.is_dir():
            remove(target)
        aside.replace(target)
        _flush(target.parent)
    except (OSError, SafetensorError) as error:
        raise write_error(target, error) from error
    finally:
        remove(aside)


def write_error(target: Path, error: Exception) -> MindlingError:
    return MindlingError(
        f"Could not write {target}: {error}. If the disk is full, free some space; otherwise check that the folder "
        "can be written to. What was saved earlier is unharmed."
    )


def remove(path: Path) -> None:
    """Delete a file or folder if it exists. A folder loses its name first, so nobody finds half of it."""
    if path.is_dir():
        doomed = path.with_name(f".{path.name}.removed")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))
    elif path.exists():
        path.unlink()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise MindlingError(f"Could not read {path}: {error}. Copy or download it again.") from error


def write_json(path: Path, value: Any) -> None:
    # A file name in another encoding holds surrogates, which this turns into JSON's own escapes.
    path.write_bytes((json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace"))


def _flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
