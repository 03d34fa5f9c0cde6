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


def teaching_stage(stages: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """The latest that taught the model what to say. DPO and GRPO only shift it among replies that it can give."""
    return next((stage for stage in reversed(stages) if stage.get("stage") not in ("dpo", "grpo")), {})


def has_fixed_answers(stages: Sequence[Mapping[str, Any]]) -> bool:
    return bool(teaching_stage(stages).get("fixed_answers"))


def pretrained_context(stages: Sequence[Mapping[str, Any]]) -> int | None:
    """The longest texts that the model knows well, if its record says. Of longer ones, it has met few at most."""
    first = stages[0] if stages else {}
    began_elsewhere = first.get("base_fingerprint") or first.get("base") or first.get("stage") == "import"
    if (began_elsewhere and "base_context" not in first) or any(each.get("rope_scaling_factor") for each in stages):
        return None
    lengths = [stage.get("max_seq_len") for stage in stages if not was_taught_to_chat([stage])]
    return max((each for each in (first.get("base_context"), *lengths) if isinstance(each, int)), default=None)


def write_stages(folder: Path, stages: Sequence[Mapping[str, Any]]) -> None:
    write_json(folder / RECORD_FILE, {"stages": list(stages)})
