"""Fitting the chat template to the data, so that the finished model is asked as it was taught."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mindling.console import say
from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.chat import ChatFormat
from mindling.tokenizer.templates import our_template
from mindling.tokenizer.turns import Chat, ThinkingSwitch, body_of
from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.preferences import Pair, Preferences
from mindling.train.data.rows.reader import Reader
from mindling.train.data.rows.tasks import Task, Tasks
from mindling.train.run.initial_model import InitialModel

SAMPLE_BYTES = 4_000_000
# As in minimind-3. A reply with no thought is trained after an empty one, and by default the template writes that.
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
NEW_SWITCH = ThinkingSwitch(unset=EMPTY_THOUGHT, on="<think>\n", off=EMPTY_THOUGHT, in_history=True, in_last=True)
# With fewer replies that have no thought, the model would not learn to answer without one.
FEWEST_PLAIN_SHARE = 0.05


class Fitted(NamedTuple):
    tokenizer: Tokenizer
    notes: list[str]


def with_chat_defaults(
    initial: InitialModel, reader: Reader, learns_to_think: bool, checkpoint: Path | None
) -> InitialModel:
    """A resumed run keeps the template that it began with, which the model that it started from may lack."""
    if initial.tokenizer is None or not holds_chats(reader):
        return initial
    if checkpoint is not None:
        template = ChatFormat.of(Tokenizer.load(checkpoint)).template
        return replace(initial, tokenizer=replace(initial.tokenizer, chat_template=template))
    tokenizer, notes = fitted_to_chats(initial.tokenizer, reader, learns_to_think)
    for note in notes:
        say(note)
    return replace(initial, tokenizer=tokenizer)


def fitted_to_chats(tokenizer: Tokenizer, reader: Reader, learns_to_think: bool) -> Fitted:
    """A system prompt that every row has becomes the default. Replies of which only some think bring a switch."""
    chats = list(_chats_in(reader))
    if not chats:
        return Fitted(tokenizer, [])
    own = ChatFormat.of(tokenizer)
    system, switch, notes = own.default_system, own.switch, []

    prompts = {chat.system[0].content if chat.system else own.default_system for chat in chats}
    if own.default_system not in prompts and len(prompts) == 1:
        (system,) = prompts
        notes.append("Every row has the same system prompt, so that becomes the model's default.")
    elif own.default_system not in prompts:
        notes.append(
            "Every row has a system prompt, and they differ. Give the model one when you use it too, as with "
            "`mindling chat --system`."
        )

    replies = [body_of(message) for chat in chats for message in chat.messages if message.trained]
    plain = sum("<think>" not in reply for reply in replies)
    if learns_to_think and switch is None and FEWEST_PLAIN_SHARE * len(replies) <= plain < len(replies):
        switch = NEW_SWITCH
        notes.append(
            "Some replies begin with a thought and some do not, so the model gets a switch that turns thinking on or "
            "off. It will answer at once, unless it is told to think, as with `mindling chat --thinking`."
        )
    return Fitted(replace(tokenizer, chat_template=our_template(system, switch)), notes)


def holds_chats(reader: Reader) -> bool:
    return isinstance(reader.format, Chats | Preferences | Tasks)


def _chats_in(reader: Reader) -> Iterator[Chat]:
    for record in reader.sample(SAMPLE_BYTES):
        match record:
            case Pair(chosen=chat) | Task(prompt=chat) | (Chat() as chat):
                yield chat
