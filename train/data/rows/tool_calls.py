"""Tools, their calls and the results, however a file spells them."""

import json
import re
from dataclasses import replace
from itertools import groupby
from typing import Any

from mindling.tokenizer.turns import Message
from mindling.train.data.rows.examples import BadRowError, require_text
from mindling.train.data.rows.fields import Fields, Taken, decoded, json_text
from mindling.train.data.rows.thoughts import split_thought, with_thought_apart

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
TAGGED_CALL = re.compile(r"(?s)<tool_call>(.*?)</tool_call>")
# An escaped backslash is matched too, so that a `u` after it is not taken for an escape.
ESCAPE = re.compile(r"\\\\|(?:\\u[0-9a-fA-F]{4})+")


def take_tools(fields: Fields) -> tuple[str, ...]:
    """Tools stand beside the messages (OpenAI, ShareGPT) or on a turn (MiniMind). Call this after reading the turns."""
    declared = [taken for holder in fields.opened if (taken := holder.take("tools"))]
    return tuple(dict.fromkeys(json_text(tool, "a tool") for taken in declared for tool in _objects(*taken)))


def read_call(fields: Fields) -> Message:
    """A reply of one call, from an object with a name and arguments."""
    fields.pop("type")
    call_id = fields.pop("call_id", "id")
    if inner := fields.pop("function"):
        fields = fields.inside(*inner, "a tool call's function")
    name = require_text(taken.value if (taken := fields.pop("name")) else None, "a tool call's name")
    arguments: Any = next(filter(None, fields.pop_all(*ARGUMENT_KEYS)), {})
    # OpenAI's arguments are JSON already.
    written = _unescaped(arguments) if isinstance(arguments, str) else json_text(arguments, "a tool call")
    call = '{"name": ' + json_text(name, "a tool call's name") + ', "arguments": ' + written + "}"
    return Message("assistant", "", tool_calls=(call,), call_ids=(str(call_id.value) if call_id else name,))


def read_calls(fields: Fields, taken: Taken) -> list[Message]:
    """The pieces of a reply that is one call or a list of them. As a text, it may also have a thought, and tags."""
    values, pieces = [taken.value], []
    if isinstance(decoded(taken.value), str):
        thought, text = split_thought(require_text(taken.value, "a tool call"))
        values = TAGGED_CALL.findall(text) or [text]
        pieces = [Message("assistant", "" if values == [text] else TAGGED_CALL.sub("", text).strip(), thought)]
    calls = [call for value in values for call in _objects(taken.key, value)]
    return pieces + [read_call(fields.inside(taken.key, call, "a call")) for call in calls]


def are_calls(value: Any) -> bool:
    calls = value if isinstance(value, list) else [value]
    return bool(calls) and all(isinstance(call, dict) and {"name", "arguments"} <= set(call) for call in calls)


def as_one_reply(pieces: list[Message], separator: str = "\n") -> Message:
    return Message(
        "assistant",
        separator.join(piece.content for piece in pieces if piece.content),
        "\n".join(dict.fromkeys(piece.reasoning for piece in pieces if piece.reasoning)),
        tuple(call for piece in pieces for call in piece.tool_calls),
        any(piece.context_only for piece in pieces),
        tuple(call_id for piece in pieces for call_id in piece.call_ids),
    )


def with_calls_in_order(messages: list[Message]) -> list[Message]:
    """Calls that follow each other make one turn, and their results come in the same order, since ids are not shown."""
    ordered: list[Message] = []
    for role, run in groupby(messages, key=lambda message: message.role):
        if role == "tool":
            results = _in_order_of(ordered[-1].call_ids if ordered else (), list(run))
            ordered += [Message(role, text) for result in results for text in _untagged(result.content)]
            continue
        for message in map(_with_plain_calls, run) if role == "assistant" else run:
            if ordered and _continues(ordered[-1], message):
                message = as_one_reply([with_thought_apart(ordered.pop()), with_thought_apart(message)])
            ordered.append(message)
    return ordered


def _continues(first: Message, second: Message) -> bool:
    """Whether the model would write both without waiting for anything."""
    if not first.role == second.role == "assistant" or first.context_only != second.context_only:
        return False
    is_only_a_thought = bool(first.reasoning) and not (first.content or first.tool_calls)
    return bool(second.tool_calls) or "<tool_call>" in second.content or is_only_a_thought


def _with_plain_calls(reply: Message) -> Message:
    """Calls that are already in the text are not written twice, and get their characters back."""
    if "<tool_call>" not in reply.content:
        return reply
    if reply.tool_calls and len(TAGGED_CALL.findall(reply.content)) == len(reply.tool_calls):
        return replace(reply, content=TAGGED_CALL.sub("", reply.content).strip())
    return replace(reply, content=TAGGED_CALL.sub(lambda call: _unescaped(call[0]), reply.content))


def _in_order_of(asked: tuple[str, ...], results: list[Message]) -> list[Message]:
    answered = [call_id for result in results for call_id in result.call_ids]
    if len(set(asked)) < len(asked) or len(answered) < len(results) or not set(asked) & set(answered):
        return results  # Nothing but their order matches them.
    if set(answered) != set(asked[: len(set(answered))]):
        raise BadRowError("the ids of the tools' results are not those of the calls before them; give each call one")
    return sorted(results, key=lambda result: asked.index(result.call_ids[0]))


def _untagged(result: str) -> list[str]:
    if inside := re.fullmatch(r"(?s)\s*<tool_response>(.*)</tool_response>\s*", result):
        return [text.strip() for text in re.split(r"</tool_response>\s*<tool_response>", inside[1])]
    return [result]


def _unescaped(text: str) -> str:
    """`json.dumps` writes 榆 as `\\u6986` by default, which is not how a model should spell it."""
    plain = ESCAPE.sub(lambda escape: json.dumps(json.loads(f'"{escape[0]}"'), ensure_ascii=False)[1:-1], text)
    return require_text(plain, "a tool call")


def _objects(key: str, value: Any) -> list[dict[str, Any]]:
    """One object or a list of them, as such or encoded in a string."""
    if isinstance(value := decoded(value), str) and value.strip() not in ("", "null"):
        raise BadRowError(f"{key!r} is a string that is not valid JSON, where a tool or a call is expected")
    found = [] if isinstance(value, str) or not value else value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in found):
        raise BadRowError(f"{key!r} is not a list of objects")
    return found
