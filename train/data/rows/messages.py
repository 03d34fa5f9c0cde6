"""Reading messages, however a file spells their roles and their text."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mindling.text import counted
from mindling.tokenizer.turns import Message
from mindling.train.data.rows.by_columns import is_exchange, reply_role
from mindling.train.data.rows.examples import BadRowError, json_type, require_text
from mindling.train.data.rows.fields import Fields, Taken, as_text, json_text
from mindling.train.data.rows.markers import SPEAKERS, templated_prompt, turns_in, without_end_marker
from mindling.train.data.rows.tool_calls import read_calls
from mindling.train.data.rows.unused import is_metadata
from mindling.train.options.columns import plain_name

SPEAKER_KEYS = ("role", "from", "speaker", "sender", "角色")
CONTENT_KEYS = ("content", "value", "text", "message", "utterance", "内容")
TRAINED_KEYS = ("weight", "loss_weight", "loss", "loss_mask", "train", "trainable")
TEXT_PARTS = ("text", "input_text", "output_text")
SIDES = ("user", "assistant")


def conversation(fields: Fields, taken: Taken) -> list[Message]:
    """The messages under one of the keys of `fields`. With no speakers named, user and assistant take turns."""
    key, value = taken.key, decoded(taken.value)
    if isinstance(value, str) and (turns := turns_in(value)):
        return turns
    if not isinstance(value, dict | list):
        raise BadRowError(f"{key!r} is {json_type(value)}, not a list of messages")
    messages: list[Message] = []
    for item in value if isinstance(value, list) else [value]:
        if plain := _plain_message(item, fields):
            messages.append(plain)
            continue
        for part in item if isinstance(item, list) and len(item) == 2 else [item]:
            due = SIDES[bool(messages) and messages[-1].role == "user"]
            if isinstance(part, str):
                messages.append(Message(due, require_text(part, f"a text in {key!r}")))
            else:
                _add(messages, fields.inside(key, part, "a message"), due)
    return messages


def _plain_message(item: Any, fields: Fields) -> Message | None:
    """A short cut for nearly all messages: a usual role, a text, and nothing else."""
    if not isinstance(item, dict) or len(item) != 2 or fields.columns.given:
        return None
    role, text = item.get("role"), item.get("content")
    if role not in ("system", *SIDES) or not isinstance(text, str) or text.rstrip().endswith(">"):
        return None
    return Message(role, require_text(text, "a message's content"))


def tree_of(fields: Fields) -> list[Message]:
    """The conversation of a row that is itself the first message."""
    messages: list[Message] = []
    _add(messages, fields, "user")
    return messages


def said_by(role: str, fields: Fields, taken: Taken) -> list[Message]:
    """A text, which `role` says, or one message, or a list of messages."""
    key, value = taken
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value) and not is_named(fields, key):
        raise BadRowError(
            f"{key!r} is a list of {counted(len(value), 'text')}, where one is needed; "
            f"--columns ROLE={key}.0 takes the first, and ROLE={key} joins them".replace(
                "ROLE", "response" if role == "assistant" else "prompt"
            )
        )
    if isinstance(value, dict) or (isinstance(value, list) and not (value and isinstance(value[0], str))):
        return conversation(fields, taken)
    text = as_text(value, repr(key))
    if role == "assistant":
        return [Message(role, without_end_marker(text))]
    return found[0] if (found := templated_prompt(text)) else [Message(role, text)]


def is_named(fields: Fields, key: str) -> bool:
    return any(plain_name(key) == plain_name(given) for _, given in fields.columns.given)


def decoded(value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
    return value


def joined(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """The whole conversation. An answer that repeats the prompt, or the end of it, does not double it."""
    for overlap in range(min(len(prompt), len(answer)), 0, -1):
        if prompt[-overlap:] == answer[:overlap]:
            return prompt + answer[overlap:]
    if not answer or answer[0].role == "assistant":
        return prompt + answer
    # The answer is a conversation of its own, of which the prompt is only a summary or a part.
    return answer if answer[0].role == "system" else [m for m in prompt[:1] if m.role == "system"] + answer


def _add(messages: list[Message], fields: Fields, due: str) -> None:
    """Add what one object holds: a message, a whole exchange, a message with its replies, or more messages."""
    if not fields.has(*SPEAKER_KEYS):
        if inner := fields.take("messages"):
            return messages.extend(conversation(fields, inner))
        if is_exchange(fields):
            return messages.extend(_exchange(fields))
    speaker = _speaker(fields, due)
    message = _message(fields, speaker)
    if speaker == "tool_call" and messages and messages[-1].role == "assistant":
        messages[-1] = replace(messages[-1], tool_calls=messages[-1].tool_calls + message.tool_calls)
    else:
        messages.append(message)
    if (replies := fields.pop("replies")) and isinstance(replies.value, list) and replies.value:
        best = min(replies.value, key=_rank)
        fields.left[replies.key] = [reply for reply in replies.value if reply is not best]
        _add(messages, fields.inside(replies.key, best, "a reply"), SIDES[message.role == "user"])
    return None


def _rank(reply: Any) -> float:
    rank = reply.get("rank") if isinstance(reply, dict) else None
    return rank if isinstance(rank, int) else float("inf")


def _exchange(fields: Fields) -> list[Message]:
    system = fields.take_text("system")
    question = "\n".join(filter(None, [fields.take_text("prompt"), fields.take_text("input")]))
    reply = without_end_marker(fields.take_text(reply_role(fields) or "response"))
    opening = [Message("system", system)] if system else []
    return [*opening, Message("user", question), Message("assistant", reply, fields.take_text("reasoning"))]


def _speaker(fields: Fields, due: str) -> str:
    if (taken := fields.pop(*SPEAKER_KEYS)) is None:
        return due
    name = plain_name(require_text(taken.value, "a message's role"))
    for role, speaker in (("system", "system"), ("prompt", "user"), ("response", "assistant")):
        if name in map(plain_name, fields.columns.named[role]):
            return speaker
    if name not in SPEAKERS:
        raise BadRowError(
            f"a message has the unknown role {name[:40]!r}; use system, user, assistant or tool, "
            "or name the speakers with --columns prompt=NAME response=NAME"
        )
    return name


def _message(fields: Fields, speaker: str) -> Message:
    role = SPEAKERS[speaker]
    calls = next((taken for key in ("tool_calls", "function_call") if (taken := fields.pop(key)) and taken.value), None)
    reasoning = fields.take_text("reasoning") if role == "assistant" else ""
    # A weight between 0 and 1 is not honoured, so it stays behind, to be named.
    marks = fields.pop_all(*(key for key in TRAINED_KEYS if fields.left.get(key, 0) in (0, 1)))
    taken = fields.pop(*CONTENT_KEYS)
    if taken is None and not (calls or reasoning or fields.keys_of("tools")):
        taken = _only_text(fields)
    if speaker in ("function_call", "tool_call") and taken:
        calls, taken = taken, None
    if role == "tool":
        fields.pop("name")
        if taken and _is_structured(taken.value):
            return Message(role, json_text(taken.value, "a tool's result"))
    notes = [as_text(found.value, repr(key)) for key in fields.named_keys("input") if (found := fields.pop(key))]
    text = _text(fields, taken) if taken else ""
    content = "\n".join([without_end_marker(text) if role == "assistant" else text, *notes])
    if role != "assistant":
        return Message(role, content)
    return Message(role, content, reasoning, read_calls(fields, calls) if calls else (), context_only=0 in marks)


def _only_text(fields: Fields) -> Taken | None:
    keys = [key for key, value in fields.left.items() if isinstance(value, str) and not is_metadata(key, value)]
    keys = fields.named_keys("prompt") or fields.named_keys("response") or keys
    if len(keys) != 1:
        raise BadRowError(f"a message has no 'content' or 'value' ({fields.keys_found()})")
    return fields.pop(*keys)


def _is_structured(content: Any) -> bool:
    """Whether a tool's result is data, rather than a text or its parts."""
    if isinstance(content, list):
        return not content or not all(isinstance(part, dict) and part.get("type") in TEXT_PARTS for part in content)
    return not isinstance(content, str)


def _text(fields: Fields, content: Taken) -> str:
    if isinstance(content.value, dict):
        raise BadRowError("a message's content is an object, not a string")
    if not isinstance(content.value, list):
        return as_text(content.value, "a message's content")
    return "".join(
        require_text(part, "a content part")
        if isinstance(part, str)
        else _text_of_part(fields.inside(content.key, part, "a content part"))
        for part in content.value
    )


def _text_of_part(part: Fields) -> str:
    kind = require_text(taken.value, "a content part's type") if (taken := part.pop("type")) else "text"
    if kind not in TEXT_PARTS:
        raise BadRowError(
            f"a message has a part of type {kind[:40]!r}; the model reads only text, so remove such parts"
        )
    return require_text(taken.value if (taken := part.pop("text", "value")) else None, "a content part's text")
