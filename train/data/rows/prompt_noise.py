"""Questions spelled differently in each epoch, so that a model of a few wordings learns to know many.

People's questions have words that the training data lacks, lack words that it has, and put them in another order.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from numpy.random import RandomState

from mindling.text import WORD, words_of
from mindling.tokenizer.turns import Chat, Message

SPACED_WORD = re.compile(rf"\s*(?:{WORD.pattern})")
# Shares of the questions.
UNCHANGED, ROTATED, RECASED = 0.15, 0.3, 0.3
# Chances for each word, as multiples of --prompt_noise, which is itself that of a stray word and of a dropped one.
FROM_ANSWER, MADE_UP, NEW_ENDING = 0.15, 0.25, 0.5
ENDINGS = ("", "s", "ed", "ing")
FEWEST_ANSWER_WORDS = 5


def _can_vary(chat: Chat) -> bool:
    """A single question. In one with a number, such as a sum, every word and its place may count."""
    roles = [message.role for message in chat.messages[len(chat.system) :]]
    return roles == ["user", "assistant"] and not chat.tools and not re.search(r"\d", chat.messages[-2].content)


def may_vary(question: Chat, answer: str) -> bool:
    """A label such as "Yes." can turn on one word of its question. A whole sentence is seldom so easily lost."""
    whole = replace(question, messages=(*question.messages, Message("assistant", answer)))
    return _can_vary(whole) and len(words_of(answer)) >= FEWEST_ANSWER_WORDS


def with_noise(chats: Sequence[Chat], amount: float, random: RandomState) -> list[Chat]:
    """The answers, which are all that is trained, stay as they are."""
    strays = [word for chat in chats if _can_vary(chat) for word in _spaced_words(chat.messages[-2].content)]

    def noisy(chat: Chat) -> Chat:
        *system, question, answer = chat.messages
        text = _varied(question.content, _spaced_words(answer.content) or strays, strays, amount, random)
        return replace(chat, messages=(*system, replace(question, content=text or question.content), answer))

    return [noisy(chat) if _can_vary(chat) and random.rand() >= UNCHANGED else chat for chat in chats]


def _varied(question: str, answer: list[str], strays: list[str], amount: float, random: RandomState) -> str:
    def one_of(choices: Sequence[str]) -> str:
        return choices[random.randint(len(choices))]

    words = []
    for word in _spaced_words(question):
        stray, from_answer, made_up, new_ending, dropped = random.rand(5) / amount
        if stray < 1:
            words.append(one_of(strays))
        if from_answer < FROM_ANSWER:
            words.append(one_of(answer).lower())
        if made_up < MADE_UP:
            words.append(one_of(strays)[:3] + one_of(strays).strip()[-3:].lower())
        if new_ending < NEW_ENDING and len(word) > 4:
            word = word[: len(word) - random.randint(3)] + one_of(ENDINGS)
        if dropped >= 1:
            words.append(word)
    start = random.randint(len(words)) if words and random.rand() < ROTATED else 0
    text, case = "".join(words[start:] + words[:start]).strip(), random.rand()
    return text.lower() if case < RECASED else text[:1].upper() + text[1:] if case < 2 * RECASED else text


def _spaced_words(text: str) -> list[str]:
    """Each with the space before it, so that they join up again in any order. Chinese has none."""
    return SPACED_WORD.findall(" " * text[:1].isascii() + text)
