"""The parts of a row that chats and preference pairs share: what is asked, and what came before it."""

from dataclasses import replace

from mindling.tokenizer.turns import Chat, Message
from mindling.train.data.rows.examples import BadRowError
from mindling.train.data.rows.fields import Fields, Taken
from mindling.train.data.rows.markers import templated_prompt
from mindling.train.data.rows.messages import conversation, decoded, said_by


def take_prompt(fields: Fields) -> list[Message]:
    """The prompt with its input, a line apart. Without a prompt, the input is the question."""
    taken = fields.take("prompt") or fields.take("input")
    if taken is None:
        return []
    turns = said_by("user", fields, taken)
    return with_input(turns, fields, last=True)


def with_input(turns: list[Message], fields: Fields, last: bool = False) -> list[Message]:
    """Add the row's input to the first or the last of the user's turns."""
    asked = [index for index, turn in enumerate(turns) if turn.role == "user"]
    if not asked or not (text := fields.take_text("input")):
        return turns
    index = asked[-1 if last else 0]
    if (len(turns) > 1 or not last) and text in turns[index].content:
        return turns
    extended = replace(turns[index], content="\n".join(filter(None, [turns[index].content, text])))
    return [*turns[:index], extended, *turns[index + 1 :]]


def reply_in(fields: Fields, taken: Taken, beginning: str | None) -> list[Message]:
    """After `Assistant:`, a reply begins with a space that belongs to the template."""
    key, value = taken
    if beginning is not None and isinstance(value, str):
        value = (beginning + value).lstrip()
    return said_by("assistant", fields, Taken(key, value))


def reply_beginning(fields: Fields) -> str | None:
    """What a prompt in a template already holds of the reply. None for any other prompt."""
    prompt = fields.peek("prompt")
    found = templated_prompt(prompt) if isinstance(prompt, str) else None
    return found[1] if found else None


def with_opening(fields: Fields, *sides: list[Message]) -> list[list[Message]]:
    """Put the row's system prompt and history before each conversation, unless it brings them itself."""
    history = _take_history(fields)
    has_own = all(side and side[0].role == "system" for side in sides) or (history and history[0].role == "system")
    system = "" if has_own else fields.take_text("system")
    opened = []
    for side in sides:
        own = [turn for turn in side[:1] if turn.role == "system"]
        rest = side[len(own) :]
        earlier = [] if len(rest) > len(history) + 1 and rest[: len(history)] == history else history
        opened.append([*(own or [Message("system", system)] * bool(system)), *earlier, *rest])
    return opened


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
