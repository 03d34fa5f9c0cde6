"""Noticing that the code which runs is not the code in front of the user.

`train/pretrain.py` imports `mindling`, and Python finds that where it was installed: perhaps in another clone, or in a
copy that `pip install .` made before an edit.
"""

import filecmp
import sys
from functools import cache
from pathlib import Path

import xxhash

from mindling.console import shell_command, warn
from mindling.errors import MindlingError

PACKAGE = Path(__file__).resolve().parent
# In a clone these lie beside mindling/. Installed, they are inside it.
TOP_FOLDERS = ("model", "tokenizer", "train")
FILES_NAMED = 3


@cache
def refuse_other_code() -> None:
    """A script in a clone stops. A command that is only typed in one may be meant so, and gets a warning."""
    script = Path(getattr(sys.modules["__main__"], "__file__", "")).resolve()
    if _is_clone(clone := script.parent.parent) and script.parent.name == "train":
        # The script itself does run as it is written.
        if differing := [file for file in _files_that_differ(clone) if clone / file != script]:
            raise MindlingError(_explanation(clone, differing))
    elif _is_clone(clone := Path.cwd()) and (differing := _files_that_differ(clone)):
        warn(_explanation(clone, differing))


@cache
def source_digests() -> dict[str, str]:
    """Of each folder of the code that trains, so that `mindling compare` can tell where two runs' sources differ."""
    digests: dict[str, xxhash.xxh3_64] = {}
    for name, top in _running_folders().items():
        for file in sorted(top.rglob("*.py")):
            folder = "/".join([name, *file.parent.relative_to(top).parts[:1]])
            digests.setdefault(folder, xxhash.xxh3_64()).update(file.read_bytes().replace(b"\r\n", b"\n"))
    return {folder: digest.hexdigest() for folder, digest in digests.items()}


def _running_folders() -> dict[str, Path]:
    top = PACKAGE.parent if _is_clone(PACKAGE.parent) else PACKAGE
    return {name: top / name for name in TOP_FOLDERS}


def _is_clone(folder: Path) -> bool:
    return (folder / "model" / "gpt.py").is_file() and (folder / "mindling" / "cli.py").is_file()


def _files_that_differ(clone: Path) -> list[Path]:
    """A file that only the clone has does not count: it is either unused, or imported by one that differs."""
    differing = []
    for name, folder in (_running_folders() | {"mindling": PACKAGE}).items():
        if folder == clone / name:
            continue
        for file in sorted([*folder.rglob("*.py"), *folder.rglob("*.toml")]):
            own = clone / name / file.relative_to(folder)
            if own.is_file() and own.resolve() == own and not filecmp.cmp(file, own, shallow=False):
                differing.append(own.relative_to(clone))
    return differing


def _explanation(clone: Path, differing: list[Path]) -> str:
    names = ", ".join(file.as_posix() for file in differing[:FILES_NAMED])
    if len(differing) > FILES_NAMED:
        names += f" and {len(differing) - FILES_NAMED} more files"
    install = shell_command(["pip", "install", "--no-deps", "-e", clone])
    return (
        f"Python finds Mindling in {PACKAGE}, so the code in {clone} is not what runs. They differ in {names}. "
        f"To run this clone's code, activate its own .venv, or run `{install}`."
    )
