"""The cache of converted files. Only its owner can read it, and it keeps only what is still of use."""

import gc
import os
import re
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import xxhash
from filelock import FileLock, Timeout

from mindling.errors import MindlingError
from mindling.files import atomic_write, read_json, remove, write_error, write_json

# Raise this whenever the same files come to give other rows. The copies of an earlier reader are then made again, and
# `train/run/migration.py` lets its runs go on. It selects no rules: there is only one reader.
THIS_READER = 4
ORIGIN, LONGEST_UNUSED_SECONDS = "origin.json", 30 * 24 * 3600

READERS: WeakKeyDictionary[object, Path] = WeakKeyDictionary()
"""The objects of this process that read a file, each with that file."""


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mindling"
    return Path(os.environ.get("MINDLING_CACHE") or default)


def cached(paths: Sequence[Path], step: str, write: Callable[[Path], None]) -> Path:
    """The file that `write` makes from one file or many. Processes that want the same one wait for the first."""
    files = [os.path.realpath(path) for path in paths]
    about = {"files": files, "stamp": _stamp(files), "step": step}
    # Where files are joined, the notes name each one as the user spelled it.
    key = about, [str(path) for path in paths if len(paths) > 1]
    entry = _private_folder() / xxhash.xxh3_128_hexdigest(ascii(key).encode())
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(entry.parent, error) from error
    with FileLock(entry.with_suffix(".lock")):
        if not (entry / "data").exists():
            with atomic_write(entry) as aside:
                aside.mkdir(mode=0o700)
                write(aside / "data")
                write_json(aside / ORIGIN, about)
                for file in aside.iterdir():
                    file.chmod(0o600)
        for mark in entry.glob("*.reader"):
            if not (entry.parent / mark.name).exists():
                mark.unlink()
        (entry / _own_mark(entry.parent, os.getpid())[0]).touch(0o600)
        os.utime(entry)
    return entry / "data"


def evict() -> None:
    """Delete the copies of files that have changed or gone, unless they are still being read."""
    for lock in cache_folder().glob("*.lock"):
        # Version 0.1.0 kept its copies here, readable by all and with no note of their origin.
        if re.fullmatch("[0-9a-f]{32}", lock.stem):
            _evict(lock, lambda _: True)
    # A copy may have been made from another, which has to go first.
    while [lock for lock in _private_folder().glob("*.lock") if _evict(lock, _is_unneeded)]:
        pass
    for lock in _private_folder().glob("*.reader"):
        with suppress(OSError), FileLock(lock, timeout=0):
            lock.unlink()


def _private_folder() -> Path:
    """Each user has their own, since several may share one $MINDLING_CACHE."""
    return cache_folder() / f"user-{os.getuid() if hasattr(os, 'getuid') else 0}"


@cache
def _own_mark(folder: Path, pid: int) -> tuple[str, FileLock]:
    """A process leaves a mark in each entry that it uses, and holds a lock of that name until it ends."""
    name = f"{pid}-{uuid.uuid4().hex}.reader"
    lock = FileLock(folder / name, thread_local=False)
    lock.acquire()
    return name, lock


def _stamp(files: list[str]) -> str:
    found = [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(os.stat, files)]
    return xxhash.xxh3_128_hexdigest(ascii((THIS_READER, found)).encode())


def _evict(lock: Path, is_unneeded: Callable[[Path], bool]) -> bool:
    entry, evicted = lock.with_suffix(""), False
    # A busy entry is being written. Nor is one that cannot be deleted a reason to stop a run.
    with suppress(OSError), FileLock(lock, timeout=0):
        if not entry.exists() or is_unneeded(entry):
            remove(entry.with_name(f".{entry.name}.partial"))
            evicted = entry.exists()
            remove(entry)
            lock.unlink()
    return evicted and not entry.exists()


def _is_unneeded(entry: Path) -> bool:
    try:
        about = read_json(entry / ORIGIN)
        is_current = about["stamp"] == _stamp(about["files"]) and not _is_outgrown(entry, about)
    except (MindlingError, OSError, UnicodeError):  # A name from another locale may be unspellable in this one.
        is_current = False
    is_recent = time.time() - entry.stat().st_mtime < LONGEST_UNUSED_SECONDS
    return not (is_current and is_recent) and not _is_being_read(entry)


def _is_outgrown(entry: Path, about: dict[str, Any]) -> bool:
    """Whether many files were joined here, and have since been joined again with more."""
    others = entry.parent.glob(f"[!.]*/{ORIGIN}") if len(about["files"]) > 1 else ()
    newer = (read_json(file) for file in others if file.parent.stat().st_mtime > entry.stat().st_mtime)
    return any(each["step"] == about["step"] and set(each["files"]) > set(about["files"]) for each in newer)


def _is_being_read(entry: Path) -> bool:
    for name in (mark.name for mark in entry.glob("*.reader")):
        if name == _own_mark(entry.parent, os.getpid())[0]:
            gc.collect()  # A run that has ended may live on in a cycle.
            if entry / "data" in READERS.values():
                return True
        else:
            try:
                with FileLock(entry.parent / name, timeout=0):
                    pass
            except Timeout:
                return True
    return False
