"""A chat as a question with its right answers."""

import random
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from mindling.text import words_of
from mindling.tokenizer.turns import Chat, body_of
from mindling.train.data.rows.prompts import before_last_reply


class Question(NamedTuple):
    chat: Chat
    answers: list[str]
    """Each reply that the data has to it. Any of them is right."""

    @property
    def text(self) -> str:
        return self.chat.messages[-1].content if self.chat.messages else ""

    @property
    def answer(self) -> str:
        return self.answers[0]


def questions_of(chats: Iterable[Chat]) -> list[Question]:
    """Each chat up to its last reply, and each question once. They are shuffled, so the first few are a fair sample."""
    answers = defaultdict[Chat, list[str]](list)
    for chat in chats:
        question = before_last_reply(chat)
        answers[question].append(body_of(chat.messages[len(question.messages)]))
    return random.Random(0).sample([Question(*each) for each in answers.items()], len(answers))


def wording_of(answer: str) -> tuple[str, ...]:
    """Equal for two answers that are the same word for word, whatever their spaces."""
    return tuple(words_of(answer))


def is_right(reply: str, answers: Iterable[str]) -> bool:
    return wording_of(reply) in map(wording_of, answers)
