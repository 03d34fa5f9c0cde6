"""A model's record: the stages by which its weights came to be, oldest first."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mindling.errors import MindlingError
from mindling.files import read_json, write_json

RECORD_FILE = "training_record.json"


def read_stages(folder: Path) -> list[dict[str, Any]]:
    if not (folder / RECORD_FILE).is_file():
        return []
    match read_json(folder / RECORD_FILE):
        case {"stages": list(stages)} if all(isinstance(stage, dict) for stage in stages):
            return stages
    raise MindlingError(f"{folder / RECORD_FILE} has no list of stages. Copy it again, or delete it.")


def was_taught_to_chat(stages: Sequence[Mapping[str, Any]]) -> bool:
    """A model with no record is taken at its word: it chats if it has a chat template."""
    last = stages[-1] if stages else {}
    return bool(last.get("chats", last.get("stage") != "pretrain"))


def write_stages(folder: Path, stages: Sequence[Mapping[str, Any]]) -> None:
    write_json(folder / RECORD_FILE, {"stages": list(stages)})
