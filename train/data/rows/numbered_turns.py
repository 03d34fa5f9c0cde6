"""A chat whose turns are the numbered keys of an object, such as MOSS's `turn_1` and `turn_2`."""

import re
from typing import Any

NUMBERED_KEY = re.compile(r"[^\W\d]*[ _-]?(\d{1,4})")
# MOSS wraps each text, as in `<|Human|>: Hello<eoh>`.
WRAPPED = re.compile(r"(?s)\s*<\|[\w ]+\|>: ?(.*?)<eo[a-z]>\s*")


def are_numbered_turns(value: dict[str, Any]) -> bool:
    return bool(value) and all(map(NUMBERED_KEY.fullmatch, value))


def in_order(turns: dict[str, Any]) -> list[Any]:
    """By number, so that the tenth does not come before the second. Parquet gives a short chat nulls for the rest."""
    keys = sorted(turns, key=lambda key: int(re.sub(r"\D", "", key)))
    return [_unwrapped(turns[key]) for key in keys if turns[key] is not None]


def _unwrapped(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return turn
    plain = {}
    for key, value in turn.items():
        if not (isinstance(value, str) and (found := WRAPPED.fullmatch(value))):
            plain[key] = value
        elif found[1] != "None" or key in ("Human", "MOSS"):  # So MOSS says that it has no thought, or calls no tool.
            plain[key] = found[1].strip()
    return plain
