"""Which prompts a comparison puts to its models, and which of their replies it shows."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from mindling.judge.scoring import as_chat, ask, last_words
from mindling.model.folder import LoadedModel
from mindling.model.sampling import Sampling
from mindling.tokenizer.turns import Chat, Message, body_of
from mindling.train.data.rows.formats import DataFile
from mindling.train.data.rows.prompts import before_last_reply
from mindling.train.report.prompts import BEGINNINGS, GREETINGS, languages_of

# The models are asked more prompts than are shown, since on some they will all say the same.
PROMPTS_ASKED = 20
PROMPTS_SHOWN = 5
BYTES_READ = 1 << 18
OPENING_CHARACTERS = 40
REST_CHARACTERS = 200


class Prompt(NamedTuple):
    asked: Chat | str
    right: str | None = None
    """How the data goes on from there."""

    @property
    def text(self) -> str:
        return self.asked if isinstance(self.asked, str) else last_words(self.asked)


class Exchange(NamedTuple):
    prompt: str
    right: str | None
    replies: list[str]
    """That of each model."""


def prompts_in(files: Sequence[DataFile]) -> list[Prompt]:
    """From all over each file. Neighbours in a file are often wordings of one question, so right answers differ too."""
    by_file = []
    for file in files:
        records = file.reader.read(file.reader.blocks.sample(BYTES_READ)).records
        distinct = _distinct([_prompt_of(record, file.stage) for record in records])
        by_file.append(distinct[:: max(1, len(distinct) // PROMPTS_ASKED)])
    in_turns = filter(None, chain.from_iterable(zip_longest(*by_file)))
    return _distinct(list(in_turns))[:PROMPTS_ASKED]


def usual_prompts_for(loaded: LoadedModel, as_chats: bool) -> list[Prompt]:
    texts = [text for language in languages_of(loaded) for text in (GREETINGS if as_chats else BEGINNINGS)[language]]
    return [Prompt(Chat((Message("user", text),)) if as_chats else text) for text in texts]


def replies_of(loaded: LoadedModel, prompts: Sequence[Prompt], sampling: Sampling, cuda_graphs: bool) -> list[str]:
    """A base model continues the question instead of answering it."""
    asked = [each.asked if loaded.chat_format else each.text for each in prompts]
    replies = []
    for done in ask(loaded, asked, sampling, cuda_graphs):
        if done is None:
            replies.append("[The prompt does not fit the context.]")
        elif done.finish_reason == "length":
            replies.append(f"{done.reply.text} […]")
        else:
            replies.append(done.reply.text)
    return replies


def most_telling(exchanges: Sequence[Exchange]) -> list[Exchange]:
    """Those on which the models differ come first."""
    return sorted(exchanges, key=lambda each: len(set(each.replies)) == 1)[:PROMPTS_SHOWN]


def _prompt_of(record: Any, stage: str) -> Prompt:
    """A document's first words stay text to be continued, even for a chat model."""
    if stage in ("sft", "dpo"):
        chat = as_chat(record)
        question = before_last_reply(chat)
        return Prompt(question, body_of(chat.messages[len(question.messages)]))
    text = record[0]
    opening = text[: min(OPENING_CHARACTERS, len(text) // 2 + 1)]
    opening = opening.rpartition(" ")[0] or opening  # No model was trained to go on from half a word.
    rest = text[len(opening) :]
    return Prompt(opening, rest if len(rest) <= REST_CHARACTERS else f"{rest[:REST_CHARACTERS]} […]")


def _distinct(prompts: list[Prompt]) -> list[Prompt]:
    """No text twice. A right answer comes up a second time only if there are too few others, as with yes and no."""
    by_text = {each.text: each for each in prompts}
    by_answer = {each.right: each for each in by_text.values()}
    repeats = [each for each in by_text.values() if by_answer[each.right] is not each]
    return [*by_answer.values(), *repeats[: max(0, PROMPTS_SHOWN - len(by_answer))]]
