"""The parts of a row that chats and preference pairs share: what is asked, what came before it, and a reply."""

import re
from dataclasses import replace
from itertools import pairwise
from typing import Any

from mindling.text import counted
from mindling.tokenizer.turns import Chat, Message
from mindling.train.data.rows.cures import reaching_into
from mindling.train.data.rows.examples import BadRowError, json_type
from mindling.train.data.rows.exams import with_options
from mindling.train.data.rows.fields import Fields, Taken, as_text, decoded
from mindling.train.data.rows.markers import SPEAKER_KEYS, names_a_role, templated_prompt, without_end_marker
from mindling.train.data.rows.messages import CONTENT_KEYS, TEXT_PARTS, conversation, tidied
from mindling.train.data.rows.thoughts import TwoThoughtsError
from mindling.train.data.rows.tool_calls import are_calls, as_one_reply, read_calls

OPENS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["']content["']:.*)?["']role["']:\s*["'](system|user|assistant)""")


def holds_messages(value: Any) -> bool:
    """A table's cell holds them as text. Other JSON in a text is only text."""
    found = decoded(value)
    first = found[0] if isinstance(found, list) and found else found
    if isinstance(found, str) and OPENS_AS_MESSAGES.match(found):
        raise BadRowError("a text begins as a list of messages, but is not valid JSON; it may have been cut off")
    if not isinstance(first, dict):
        return False
    keys = {key.lower() for key in first}
    if isinstance(value, str):
        return names_a_role(first) and bool(keys & {*CONTENT_KEYS, "tool_calls"})
    return names_a_role(first) or bool(keys & set(SPEAKER_KEYS))


def said_by(role: str, fields: Fields, taken: Taken) -> list[Message]:
    """A text, which `role` says, or one message, or a list of messages."""
    key, value = taken
    if holds_messages(value) or value == []:
        return conversation(fields, taken)
    if role == "assistant" and fields.keys_of("tools") and are_calls(decoded(value)):
        return [as_one_reply(read_calls(fields, taken))]
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") in TEXT_PARTS for part in value):
        return conversation(fields, Taken(key, {"role": role, "content": value}))
    if isinstance(value, dict | list) and role != "system" and not fields.columns.names(key):
        _refuse_several(fields, "response" if role == "assistant" else "prompt", key, value)
    text = as_text(value, repr(key))
    if role == "assistant":
        return [Message(role, without_end_marker(text))]
    return found[0] if role == "user" and (found := templated_prompt(text)) else [Message(role, text)]


def _refuse_several(fields: Fields, role: str, key: str, value: Any) -> None:
    flag = fields.columns.flag
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        if value[1:]:
            raise BadRowError(
                f"{key!r} is a list of {counted(len(value), 'text')}, where one is needed; "
                f"{flag(f'{role}={key}.0')} takes the first, and "
                + (f"{flag(f'prompt={key}')} makes a chat of each, and " if role == "prompt" else "")
                + f"{flag(f'input={key}' if role == 'prompt' else f'{role}={key}')} joins them"
            )
    elif isinstance(value, dict) and isinstance(value.get("text"), list):  # SQuAD's answers are all right.
        raise BadRowError(f"{key!r} has a list of texts; {flag(f'{role}={key}.text.0')} takes the first")
    else:
        cure = reaching_into(fields, role, key, value)
        raise BadRowError(f"{key!r} is {json_type(value)}, not a text" + (f"; {cure} reaches into it" if cure else ""))


def take_prompt(fields: Fields) -> list[Message]:
    """Without a prompt, the input is the question. An input that is messages came before the prompt."""
    taken = fields.take("prompt") or fields.take("input")
    if taken is None:
        return []
    earlier = fields.take("input") if holds_messages(fields.peek("input")) else None
    turns = (conversation(fields, earlier) if earlier else []) + said_by("user", fields, taken)
    return with_material(turns, fields, last=True)


def with_material(turns: list[Message], fields: Fields, last: bool = False) -> list[Message]:
    """Put the row's passage before the user's first or last turn, and its input and options after it."""
    if not (asked := [index for index, turn in enumerate(turns) if turn.role == "user"]):
        return turns
    index = asked[-1 if last else 0]
    _refuse_lost_passage(fields)
    question, passage, added = turns[index].content, fields.take_text("passage"), fields.take_text("input")
    if any(passage.strip() in turn.content for turn in turns if turn.role != "assistant"):
        passage = ""
    if (len(turns) > 1 or not last) and added in question:
        added = ""
    question = with_options("\n".join(filter(None, [passage, question, added])), fields.options)
    return [*turns[:index], replace(turns[index], content=question), *turns[index + 1 :]]


def _refuse_lost_passage(fields: Fields) -> None:
    """Without it, the reply would teach the model to make things up. A table leaves an empty cell out of its row."""
    usual = fields.columns.keys_beside_passage
    if usual and usual >= fields.whole.keys() and not fields.peek("passage"):
        keys = Fields(dict.fromkeys(sorted(usual), "a text"), fields.columns).keys_of("passage")
        if keys and not str(fields.whole.get(keys[0]) or "").strip():
            flag = fields.columns.flag("passage=", f"input={keys[0]}")
            raise BadRowError(
                f"{keys[0]!r} is empty, though most rows of the file have one; if such questions need none, {flag} "
                "uses it only in the rows that have one"
            )


def reply_beginning(fields: Fields) -> str | None:
    """What a prompt in a template already holds of the reply. None for any other prompt."""
    prompt = fields.peek("prompt")
    found = templated_prompt(prompt) if isinstance(prompt, str) else None
    return found[1] if found else None


def with_reply(prompt: list[Message], fields: Fields, taken: Taken, beginning: str | None) -> list[Message]:
    key, value = taken
    if beginning is not None and isinstance(value, str) and not holds_messages(value):
        value = (beginning + value).lstrip()  # After `Assistant:`, the space belongs to the template.
    reply = said_by("assistant", fields, Taken(key, value))
    is_other_chat = prompt and reply and reply[0].role != "assistant" and prompt[-1] not in reply
    if is_other_chat and isinstance(value, str):  # The prompt asks for a chat in JSON, and this text is its answer.
        reply = [Message("assistant", as_text(value, repr(key)))]
    return joined(prompt, reply)


def joined(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """The whole conversation. An answer that repeats the prompt, or the end of it, does not double it."""
    for overlap in range(min(len(prompt), len(answer)), 0, -1):
        if prompt[-overlap:] == answer[:overlap]:
            return prompt + answer[overlap:]
    if not answer or answer[0].role == "assistant":
        return prompt + answer
    asked = [index for index, turn in enumerate(answer) if turn.role == "user"]
    if len(asked) == 1 and prompt and f"\n{answer[asked[0]].content}\n" in f"\n{prompt[-1].content}\n":
        answer = [*answer[: asked[0]], prompt[-1], *answer[asked[0] + 1 :]]  # Only the prompt has the passage or input.
    # The answer is a conversation of its own, of which the prompt is only a summary or a part.
    return answer if answer[0].role == "system" else [m for m in prompt[:1] if m.role == "system"] + answer


def with_opening(fields: Fields, *sides: list[Message]) -> list[list[Message]]:
    """Put the row's system prompt and history before each conversation, unless it brings them itself."""
    history = _take_history(fields)
    has_own = all(side and side[0].role == "system" for side in sides) or (history and history[0].role == "system")
    taken = None if has_own else fields.take("system")
    system = [turn for turn in said_by("system", fields, taken) if turn.content] if taken else []
    opened = []
    for side in sides:
        own = [turn for turn in side[:1] if turn.role == "system"]
        rest = side[len(own) :]
        earlier = [] if len(rest) > len(history) + 1 and rest[: len(history)] == history else history
        try:
            opened.append(tidied([*(own or system), *earlier, *rest]))
        except TwoThoughtsError as error:
            raise BadRowError(f"{error}; {fields.columns.flag('reasoning=')} drops that") from None
        _refuse_empty_prompt(opened[-1])
    return opened


def _refuse_empty_prompt(messages: list[Message]) -> None:
    """The user's first turn may be empty if a later one is not. So some files let the assistant speak first."""
    answered = [first for first, second in pairwise(messages) if second.role == "assistant"]
    questions = [message.content.strip() for message in answered if message.role == "user"]
    asked = [message.content.strip() for message in messages if message.role != "assistant"]
    if not all(questions[1:] or questions) or (asked and not any(asked)):
        raise BadRowError("the prompt is empty")


def _take_history(fields: Fields) -> list[Message]:
    if not (taken := fields.take("history")):
        return []
    history = conversation(fields, taken) if decoded(taken.value) else []
    if history and history[-1].role == "user":
        raise BadRowError(f"{taken.key!r} ends with a question that has no answer")
    return history


def before_last_reply(chat: Chat) -> Chat:
    """The question to which a chat's last trained reply is the answer."""
    last = max((index for index, message in enumerate(chat.messages) if message.trained), default=len(chat.messages))
    return Chat(chat.messages[:last], chat.tools)
