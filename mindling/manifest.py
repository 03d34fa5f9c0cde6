"""A checkpoint's manifest: a hash of each of its files, which shows any damage."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import xxhash

MANIFEST, STATE, TENSORS = "checkpoint.json", "training_state.json", "training_state.safetensors"


def digests(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in folder.rglob("*") if path.is_file()}


def read_manifest(folder: Path) -> dict[str, Any]:
    """Empty if it is missing or unreadable."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def find_damage(folder: Path, ignoring: Collection[str] = ()) -> str | None:
    if not isinstance(files := read_manifest(folder).get("files"), dict):
        return f"{MANIFEST} is missing or unreadable"
    try:
        changed = [
            name for name, digest in files.items() if name not in ignoring and file_digest(folder / name) != digest
        ]
    except OSError as error:
        return f"a file is missing or unreadable ({error})"
    return f"{changed[0]} is not as it was written" if changed else None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
