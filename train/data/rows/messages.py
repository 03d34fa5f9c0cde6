"""Reading messages, however a file spells their speakers and their content."""

import re
from dataclasses import replace
from itertools import pairwise
from typing import Any

from mindling.tokenizer.turns import Message
from mindling.train.data.rows.by_columns import EXPORT_CURE, SPEAKER_HINT, is_exchange, reply_role
from mindling.train.data.rows.cures import dismissing, naming_content
from mindling.train.data.rows.examples import BadRowError, json_type, require_text
from mindling.train.data.rows.fields import Fields, Taken, as_text, decoded, json_text, leaves
from mindling.train.data.rows.markers import CALLERS, SPEAKER_KEYS, SPEAKERS, turns_in, without_end_marker
from mindling.train.data.rows.numbered_turns import are_numbered_turns, in_order
from mindling.train.data.rows.thoughts import with_one_thought
from mindling.train.data.rows.tool_calls import ARGUMENT_KEYS, as_one_reply, read_call, read_calls, with_calls_in_order
from mindling.train.options.columns import plain_name

CONTENT_KEYS = ("content", "value", "text", "message", "msg", "utterance", "parts", "内容")
TRAINED_KEYS = ("weight", "loss_weight", "loss", "loss_mask", "train", "trainable")
TEXT_PARTS = ("text", "input_text", "output_text")
TIME_KEY = re.compile(r"(?i)timestamp|^create|^(date|time|sent_at)$")
SIDES = ("user", "assistant")
PLAIN_SPEAKERS = {name: SPEAKERS[name] for name in ("system", *SIDES, "human", "gpt")}


def conversation(fields: Fields, taken: Taken) -> list[Message]:
    """The messages under one of the keys of `fields`, as they are written. `tidied` makes them fit to train on."""
    key, value = taken.key, decoded(taken.value)
    if isinstance(value, str) and (turns := turns_in(value)):
        return turns
    if not isinstance(value, dict | list):
        raise BadRowError(f"{key!r} is {json_type(value)}, not a list of messages")
    if isinstance(value, dict) and are_numbered_turns(value):
        value = in_order(value)
    items, messages = value if isinstance(value, list) else [value], list[Message]()
    # A pair is a question with its answer, unless all are like ["user", "Hello"].
    is_labelled = items[1:] and all(isinstance(item, list) and item and _role_of(item[0], fields) for item in items)
    for item in items:
        if plain := _plain_message(item, fields):
            messages.append(plain)
        elif isinstance(item, list) and len(item) == 2:
            for role, said in [item] if is_labelled else zip(SIDES, item, strict=True):
                named = said if isinstance(said, dict) else {"content": said}
                messages += read_message(fields.inside(key, named, "a message"), _role_of(role, fields))
        else:
            one = fields.inside(key, {"content": item} if isinstance(item, str) else item, "a message")
            messages += read_message(one) or _said_by("", one)
    if not all(message.role for message in messages):
        return _by_turns(fields, key, messages)
    if items[1:] and isinstance(items[0], dict) and isinstance(items[-1], dict) and len(items[0]) > 2:
        _refuse_newest_first(items[0], items[-1])
    return messages


def tidied(messages: list[Message]) -> list[Message]:
    return [with_one_thought(each) if each.role == "assistant" else each for each in with_calls_in_order(messages)]


def read_message(fields: Fields, speaker: str | None = None) -> list[Message]:
    """What one object holds: a whole exchange, or a message with its replies. Nothing if it names no speaker."""
    if not fields.has(*SPEAKER_KEYS) and is_exchange(fields):
        return _exchange(fields)
    if not (speaker := _take_speaker(fields) or speaker):
        return []
    messages = _said_by(speaker, fields)
    if (replies := fields.pop("replies")) and isinstance(replies.value, list) and replies.value:
        best = fields.inside(replies.key, min(replies.value, key=_rank), "a reply")
        messages += read_message(best, SIDES[speaker == "user"])
    return messages


def _plain_message(item: Any, fields: Fields) -> Message | None:
    """A short cut for nearly all messages: a usual role, a text, and nothing else."""
    if not isinstance(item, dict) or len(item) != 2 or fields.columns.given:
        return None
    speaker, text = item.get("role") or item.get("from"), item.get("content") or item.get("value")
    role = PLAIN_SPEAKERS.get(speaker) if isinstance(speaker, str) else None
    if not role or not isinstance(text, str) or text.rstrip().endswith(">"):
        return None
    return Message(role, require_text(text, "a message's content"))


def _by_turns(fields: Fields, key: str, messages: list[Message]) -> list[Message]:
    """User and assistant take turns only where nothing in the row could say otherwise."""
    texts = [message.content for message in messages]
    if any(message.role for message in messages):
        raise BadRowError(f"some messages in {key!r} have no speaker; give each a 'role'")
    names = [found[1] for text in texts if (found := re.match(r"([^\s:：]{1,20})[:：]", text))]
    if len(names) == len(texts):
        if turns := turns_in("\n".join(texts)):
            return turns
        if any(first == second for first, second in pairwise(names)):
            raise BadRowError(f"the texts in {key!r} begin with speakers who do not take turns; give each a 'role'")
    doubts = [each.path + name for each in fields.opened if each.path == f"{fields.path}{key}." for name in each.left]
    for name, value in fields.left.items():
        if SPEAKER_HINT.search(name) or (isinstance(value, list) and len(value) == len(texts)):
            doubts.append(fields.path + name)
    if doubts := list(dict.fromkeys(doubts)):
        is_a_log = any(TIME_KEY.search(doubt.rpartition(".")[2]) for doubt in doubts)
        flag = fields.columns.flag(*dismissing(doubts))
        raise BadRowError(
            f"the messages have no 'role', and {doubts[0]!r} may say who speaks, as in what chat apps export. "
            f"{EXPORT_CURE}"
            + ("" if is_a_log else f". If the user begins and the two take turns, {flag} ignores that key")
        )
    return [Message(SIDES[i % 2], without_end_marker(text) if i % 2 else text) for i, text in enumerate(texts)]


def _refuse_newest_first(first: dict[str, Any], last: dict[str, Any]) -> None:
    for key in filter(TIME_KEY.search, first):
        start, end = str(first[key]), str(last.get(key))
        # Seconds since 1970 and ISO dates both sort as text.
        if all(re.match(r"\d{4}-|\d{10}", time) for time in (start, end)) and start > end:
            raise BadRowError(
                f"judging by their {key!r}, the messages are in reverse order, with the newest first. {EXPORT_CURE}"
            )


def _rank(reply: Any) -> float:
    rank = reply.get("rank") if isinstance(reply, dict) else None
    return rank if isinstance(rank, int) else float("inf")


def _exchange(fields: Fields) -> list[Message]:
    system = fields.take_text("system")
    question = "\n".join(filter(None, [fields.take_text("prompt"), fields.take_text("input")]))
    reply = without_end_marker(fields.take_text(reply_role(fields)))
    opening = [Message("system", system)] if system else []
    return [*opening, Message("user", question), Message("assistant", reply, fields.take_text("reasoning"))]


def _role_of(name: Any, fields: Fields) -> str | None:
    """The role of a speaker that is usual, or that `--columns` names."""
    if not isinstance(name, str | int) or len(str(name)) > 100:
        return None
    plain = plain_name(str(name))
    return fields.columns.speakers.get(plain) or ("caller" if plain in CALLERS else SPEAKERS.get(plain))


def _take_speaker(fields: Fields) -> str | None:
    if taken := fields.pop(*SPEAKER_KEYS):
        if role := _role_of(taken.value, fields):
            return role
        raise BadRowError(
            f"a message has the unknown role {str(taken.value)[:40]!r}; use system, user, assistant or tool"
            f"{_naming_speakers(fields, taken.key)}. {EXPORT_CURE}"
        )
    # Under any other key, such as `author`, only a known speaker shows that the key names one.
    keys = [key for key, value in fields.left.items() if key.lower() not in CONTENT_KEYS and _role_of(value, fields)]
    if len(keys) == 1 < len(fields.left):
        return _role_of(fields.left.pop(keys[0]), fields)
    if len(fields.left) == 1 and (role := _role_of(next(iter(fields.left)), fields)):  # {"user": "Hello"}
        fields.left["content"] = fields.left.popitem()[1]
        return role
    return None


def _naming_speakers(message: Fields, key: str) -> str:
    """A cure for a chat of two, which takes the one who speaks first for the user."""
    row = message.opened[0].whole
    # An app's export, in which the messages have times, is a long log and no chat.
    if any(map(TIME_KEY.search, message.whole)):
        return ""
    names = dict.fromkeys(str(name) for path, name in leaves("", row) if path.rpartition(".")[2] == key)
    known = {_role_of(name, message) for name in names}
    open_roles = [role for role, side in (("prompt", "user"), ("response", "assistant")) if side not in known]
    unknown = [name for name in names if not _role_of(name, message)]
    if not unknown or len(unknown) != len(open_roles):
        return ""
    words = (f"{role}={name}" for role, name in zip(open_roles, unknown, strict=True))
    return f", or pass {message.columns.flag(*words)} to name the speakers"


def _said_by(speaker: str, fields: Fields) -> list[Message]:
    if speaker == "tool":
        return [_result(fields)]
    role = "assistant" if speaker == "caller" else speaker
    content = fields.pop(*fields.named_keys("text"), *CONTENT_KEYS)
    pieces = _reply_beside_content(fields, speaker) if role == "assistant" else []
    if content:
        is_call = speaker == "caller" and not any(piece.tool_calls for piece in pieces)
        pieces += read_calls(fields, content) if is_call else _parts(fields, content)
    elif not pieces and not fields.keys_of("tools"):
        cure = f"; {flag} names its key" if (flag := naming_content(fields)) else ""
        raise BadRowError(f"a message has no 'content' ({fields.keys_found()}){cure}")
    # Anthropic's format has the results of tools among the parts of a user's message.
    results = [piece for piece in pieces if piece.role == "tool"]
    whole = as_one_reply([piece for piece in pieces if piece.role != "tool"], separator="")
    text = without_end_marker(whole.content) if role == "assistant" else whole.content
    notes = [as_text(found.value, repr(key)) for key in fields.named_keys("input") if (found := fields.pop(key))]
    # A weight between 0 and 1 is not honoured, so it stays behind, to be named.
    marks = fields.pop_all(*(key for key in TRAINED_KEYS if fields.left.get(key, 0) in (0, 1)))
    if role == "assistant":
        return [replace(whole, content="\n".join([text, *notes]), context_only=0 in marks), *results]
    if whole.tool_calls or whole.reasoning:
        raise BadRowError("a message that is not the assistant's has a thought or a tool call")
    return results if results and not text else [*results, Message(role, "\n".join([text, *notes]))]


def _reply_beside_content(fields: Fields, speaker: str) -> list[Message]:
    pieces = [Message("assistant", "", thought)] if (thought := fields.take_text("reasoning")) else []
    listed = [taken for key in ("tool_calls", "function_call") if (taken := fields.pop(key)) and taken.value]
    if listed:
        return pieces + read_calls(fields, listed[0])
    # On an ordinary reply, `parameters` may well be those of sampling.
    has_arguments = fields.has(*ARGUMENT_KEYS) if speaker == "caller" else fields.has("arguments")
    return [*pieces, read_call(fields)] if has_arguments and fields.has("name") else pieces


def _result(fields: Fields) -> Message:
    call_ids = fields.pop_all("tool_call_id", "tool_use_id", "call_id", "name")
    if (content := fields.pop(*CONTENT_KEYS, "output", "result")) is None:
        raise BadRowError(f"a tool's result has no 'content' ({fields.keys_found()})")
    parts = content.value if isinstance(content.value, list) and content.value else [None]
    if isinstance(content.value, str) or all(isinstance(p, dict) and p.get("type") in TEXT_PARTS for p in parts):
        text = "".join(piece.content for piece in _parts(fields, content))
    else:
        text = json_text(content.value, "a tool's result")
    return Message("tool", text, call_ids=tuple(map(str, call_ids[:1])))


def _parts(fields: Fields, content: Taken) -> list[Message]:
    """The pieces of a message. Only a tool's result has its own role; the others take their message's."""
    if isinstance(content.value, dict):
        raise BadRowError("a message's content is an object, not a string")
    if not isinstance(content.value, list):
        return [Message("", as_text(content.value, "a message's content"))]
    parts = ({"text": part} if isinstance(part, str) else part for part in content.value)
    return [piece for part in parts for piece in _part(fields.inside(content.key, part, "a content part"))]


def _part(part: Fields) -> list[Message]:
    kind = require_text(taken.value, "a content part's type") if (taken := part.pop("type")) else "text"
    if kind in CALLERS:
        return read_calls(part, taken) if (taken := part.pop("value")) else [read_call(part)]
    if kind == "tool_result":
        return [_result(part)]
    if kind in ("thinking", "reasoning"):
        return [Message("", "", require_text(next(iter(part.pop_all(kind, "text", "value")), None), "a thought"))]
    if kind not in TEXT_PARTS and not part.has("text"):
        raise BadRowError(f"a message has a part of type {kind[:40]!r}; the model reads only text, so remove it")
    return [Message("", require_text(next(iter(part.pop_all("text", "value")), None), "a content part's text"))]
