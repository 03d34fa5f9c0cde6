"""The run folder: choosing it, holding it, and checking that a resumed run is the same run."""

import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mindling.errors import MindlingError
from mindling.files import write_error
from mindling.train.options import TrainOptions
from mindling.train.settings import RUNS

RUN_CONTENTS = ("config.toml", "metrics.jsonl", "checkpoints", "model", "adapter", "curves.png")


def refuse_occupied(options: TrainOptions) -> None:
    folder = options.out_dir
    if folder is None:
        return
    if folder.exists() and not folder.is_dir():
        raise MindlingError(f"--out_dir {folder} is a file. Name a folder.")
    found = [name for name in RUN_CONTENTS if (folder / name).exists()]
    if found and not options.resume:
        raise MindlingError(
            f"{folder} already holds a run ({found[0]}). Add --resume to continue it, or use another --out_dir."
        )
    if found and not {"config.toml", "checkpoints"} & set(found):
        raise MindlingError(f"{folder} has no run to resume, and its {found[0]} would be lost. Use another --out_dir.")


def new_folder(stage: str) -> Path:
    name = f"{stage}-{time.strftime('%Y%m%d-%H%M%S')}"
    candidates = (RUNS / (name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(folder for folder in candidates if not folder.exists())


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process dies, so a killed run never blocks its own resumption."""
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise MindlingError(f"Another run is writing to {folder}. Stop it, or use another --out_dir.") from None
    except OSError as error:
        raise write_error(folder, error) from error
    try:
        for leftover in [*folder.glob("checkpoints/.step-*"), *folder.glob(".*.removed")]:
            shutil.rmtree(leftover, ignore_errors=True)
        yield
    finally:
        lock.release()


def refuse_changes(saved: Mapping[str, Any], now: Mapping[str, Any], data_names: list[str]) -> None:
    """Compare what a run must keep in order to go on where it stopped."""
    differences = []
    for name in (name for name in saved if saved[name] != now.get(name)):
        if name == "data" and len(saved[name]) == len(now[name]):
            changed = [file for file, a, b in zip(data_names, saved[name], now[name], strict=True) if a != b]
            differences.append(f"the data in {', '.join(changed)} has changed")
        elif name == "data":
            differences.append(f"the data was {len(saved[name])} files, and is now {len(now[name])}")
        elif name.startswith("--") or name == "stage":
            differences.append(f"{name} was {saved[name]}, and is now {now.get(name)}")
        else:
            differences.append(f"the {name} has changed")
    if differences:
        raise MindlingError(
            f"This run cannot be resumed: {'; '.join(differences)}. Put that back, "
            "or start a new run from its weights with --model and another --out_dir."
        )
