"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from mindling.errors import MindlingError

STAGED = ".staged"


@contextmanager
def atomic_write(target: Path, make_room: Callable[[Path], None] | None = None) -> Iterator[Path]:
    """Yield a temporary path for a file or folder. When the block ends, flush it and rename it to `target`.

    A folder that is in the way is given to `make_room`, or else deleted.
    """
    aside = target.with_name(f".{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove(aside)
        yield aside
        for path in [*aside.rglob("*"), aside]:
            _flush(path)
        if target.is_dir():
            (make_room or remove)(target)
        aside.replace(target)
        _flush(target.parent)
    except (OSError, SafetensorError) as error:
        raise write_error(target, error) from error
    finally:
        remove(aside)


@contextmanager
def written_into(folder: Path, last: str) -> Iterator[Path]:
    """Like `atomic_write`, for a folder that the user names. One that exists may be a mount point, and has to stay.

    Its files are replaced one by one. The file `last`, by which programs know such a folder, goes first and comes last.
    """
    if not folder.is_dir():
        with atomic_write(folder) as aside:
            yield aside
        return
    with atomic_write(staged := folder / STAGED) as aside:
        yield aside
    try:
        remove(folder / last)
        for old in [path for path in folder.iterdir() if path.is_file()]:
            old.unlink()
        for new in sorted(staged.iterdir(), key=lambda path: path.name == last):
            new.replace(folder / new.name)
        staged.rmdir()
    except OSError as error:
        raise write_error(folder, error) from error


def entries(folder: Path) -> set[str]:
    """The names in a folder, without what a new disk has, or an interrupted `written_into` leaves."""
    return {path.name for path in folder.iterdir()} - {"lost+found", STAGED, f".{STAGED}.partial"}


def set_aside(path: Path, wanted: Path) -> Path:
    """Move a file or folder to `wanted`, or if that is taken, to a numbered name beside it."""
    names = (wanted if n == 1 else wanted.with_stem(f"{wanted.stem}-{n}") for n in count(1))
    target = next(name for name in names if not name.exists())
    target.parent.mkdir(exist_ok=True)
    return path.rename(target)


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
