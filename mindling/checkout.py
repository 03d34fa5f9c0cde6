"""Noticing that the code which runs is not the code in front of the user.

`train/pretrain.py` imports `mindling`, and Python finds that where it was installed: perhaps in another clone, or in a
copy that `pip install .` made before an edit.
"""

import filecmp
import sys
from functools import cache
from pathlib import Path

import xxhash

from mindling.console import shell_command
from mindling.errors import MindlingError

PACKAGE = Path(__file__).resolve().parent
# In a clone these lie beside mindling/. Installed, they are inside it.
TOP_FOLDERS = ("model", "tokenizer", "train")
FILES_NAMED = 3


@cache
def refuse_other_code() -> None:
    """Stop a clone's script, or a command that is typed in a clone, if other code than the clone's would run."""
    script = Path(getattr(sys.modules["__main__"], "__file__", "")).resolve()
    is_clones_script = script.parent.name == "train" and _is_clone(script.parent.parent)
    clone = script.parent.parent if is_clones_script else Path.cwd()
    if not _is_clone(clone):
        return
    # The script itself does run as it is written.
    if differing := [file for file in _files_that_differ(clone) if clone / file != script]:
        raise MindlingError(_explanation(clone, differing))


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
        f"To run this clone's code, activate its own .venv, set PYTHONPATH to it, or run `{install}`."
    )
