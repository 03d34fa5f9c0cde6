"""Reading tools and their calls, however a file spells them."""

import json
from typing import Any

from mindling.train.data.rows.examples import BadRowError, require_text
from mindling.train.data.rows.fields import Fields, Taken, json_text


def take_tools(fields: Fields) -> tuple[str, ...]:
    """Tools stand beside the messages (OpenAI, ShareGPT) or on a turn (MiniMind). Call this after reading the turns."""
    declared = [taken.value for holder in fields.opened if (taken := holder.take("tools"))]
    return tuple(dict.fromkeys(json_text(tool, "a tool") for value in declared for tool in objects(value, "'tools'")))


def read_calls(message: Fields, calls: Taken) -> tuple[str, ...]:
    return tuple(_call(message.inside(calls.key, call, "a call")) for call in objects(calls.value, "'tool_calls'"))


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    """One object or a list of them, as such or encoded in a JSON string."""
    if value and isinstance(value, str):
        try:
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError):
            raise BadRowError(f"{name} is a string that is not valid JSON") from None
    found = [value] if value and isinstance(value, dict) else value or []
    if not isinstance(found, list) or not all(isinstance(item, dict) for item in found):
        raise BadRowError(f"{name} is not a list of objects")
    return found


def _call(fields: Fields) -> str:
    fields.pop("type")
    if inner := fields.pop("function"):
        fields = fields.inside(*inner, "a tool call's function")
    name = require_text(taken.value if (taken := fields.pop("name")) else None, "a tool call's name")
    keys = ("arguments", "parameters", "args", "input")
    arguments: Any = next(filter(None, (taken.value for key in keys if (taken := fields.pop(key)))), {})
    # OpenAI's arguments are JSON already.
    written = (require_text if isinstance(arguments, str) else json_text)(arguments, "a tool call")
    return '{"name": ' + json_text(name, "a tool call's name") + ', "arguments": ' + written + "}"
