"""What a model is held against: a compressor for text, and for questions, a lookup of the nearest one."""

import bz2
import lzma
import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import median
from typing import Any, NamedTuple, Self

import numpy as np

from mindling.model.completion import Completion, Prompter, PromptTooLongError
from mindling.model.generation import USUAL_ROWS
from mindling.model.generator import Generator, rows_that_fit
from mindling.model.gpt import GPT
from mindling.model.replies import ReplyReader
from mindling.model.sampling import Sampling
from mindling.text import words_of
from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.turns import Chat, body_of
from mindling.train.data.rows.prompts import before_last_reply

# Of the training data, a baseline reads this much. The compressors try the smaller amount, and the better one goes on.
BYTES_READ, BYTES_TRIED = 1_200_000, 100_000
COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {"bzip2": bz2.compress, "xz": lzma.compress}
MOST_OWN_QUESTIONS, MOST_HELD_OUT_QUESTIONS, LOOKUP_CHARACTERS = 100, 500, 200_000
# Beyond these, chats teach a way of replying, and not the replies themselves.
LARGEST_FAQ, LONGEST_FIXED_ANSWER_BYTES = 1000, 300


class Compressed(NamedTuple):
    name: str
    bits_per_byte: float


def compress(training: Iterable[str], held_out: Iterable[str]) -> Compressed:
    """Compressing is predicting: the bits that the held-out text adds to the training text are its loss."""
    read, new = ("\n".join(texts).encode() for texts in (training, held_out))

    def added_bytes(name: str, amount: int) -> int:
        before = read[-amount:]
        return max(1, len(COMPRESSORS[name](before + new)) - len(COMPRESSORS[name](before)))

    best = min(COMPRESSORS, key=lambda name: added_bytes(name, BYTES_TRIED))
    return Compressed(best, 8 * added_bytes(best, BYTES_READ) / max(len(new), 1))


class Question(NamedTuple):
    chat: Chat
    answers: list[str]
    """Each reply that the data has to it. Any of them is right."""

    @property
    def text(self) -> str:
        return self.chat.messages[-1].content if self.chat.messages else ""


def questions_of(chats: Iterable[Chat]) -> list[Question]:
    """Each chat up to its last reply, and each question once. They are shuffled, so the first few are a fair sample."""
    answers = defaultdict[Chat, list[str]](list)
    for chat in chats:
        question = before_last_reply(chat)
        answers[question].append(body_of(chat.messages[len(question.messages)]))
    return random.Random(0).sample([Question(*each) for each in answers.items()], len(answers))


def is_right(reply: str, answers: Iterable[str]) -> bool:
    """Word for word, whatever the spaces."""
    return words_of(reply) in map(words_of, answers)


def mark_model(model: GPT, tokenizer: Tokenizer, questions: Sequence[Question], seconds: float) -> list[bool]:
    """Whether the model's likeliest reply is right, for as many of the first questions as it answers in time."""
    deadline, prompter = time.monotonic() + seconds, Prompter(tokenizer, model.config.max_position_embeddings)

    def prepare(question: Question) -> Completion | None:
        longest = max(len(tokenizer.encode(answer)) for answer in set(question.answers))
        try:
            return prompter.prepare(question.chat, Sampling(temperature=0, max_new_tokens=longest * 3 // 2 + 8))[0]
        except PromptTooLongError:
            return None

    def mark(question: Question, completion: Completion) -> bool:
        completion.read()
        # An answer loses its thoughts, and has its calls spelled, just as a generated one does.
        answers = (ReplyReader(tokenizer, "").read_text(each, final=True).text for each in set(question.answers))
        return is_right(completion.reply.text, answers)

    completions = list(map(prepare, questions))
    if requests := [each.request for each in completions if each]:
        capacity = max(len(each.prompt) + each.sampling.max_new_tokens for each in requests)
        generator = Generator(model, rows_that_fit(model, capacity, min(USUAL_ROWS, len(requests))), capacity)
        for request in requests:
            generator.add(request)
        while generator.is_busy and time.monotonic() < deadline:
            generator.step()
    answered = takewhile(lambda each: each is None or each.request.finish, completions)
    return [each is not None and mark(question, each) for question, each in zip(questions, answered, strict=False)]


class Lookup:
    """Finds the most similar of some known texts: by TF-IDF on runs of 3 to 5 characters."""

    def __init__(self, known: Sequence[str]) -> None:
        self.size, counts = len(known), list(map(_runs_in, known))
        # A run that few texts have says the most about which one is meant.
        having = Counter(run for each in counts for run in each)
        self.rarity = {run: 1 + math.log((1 + len(known)) / (1 + number)) for run, number in having.items()}
        self.index = defaultdict[str, dict[int, float]](dict)
        for number, each in enumerate(counts):
            for run, weight in self._unit_vector(each).items():
                self.index[run][number] = weight

    def nearest(self, text: str) -> int | None:
        """None if it has nothing in common with any."""
        similarities = np.zeros(self.size)
        for run, weight in self._unit_vector(_runs_in(text)).items():
            similarities[list(self.index[run])] += weight * np.fromiter(self.index[run].values(), float)
        return int(similarities.argmax()) if similarities.any() else None

    def _unit_vector(self, counts: Counter[str]) -> dict[str, float]:
        weights = {run: count * self.rarity[run] for run, count in counts.items() if run in self.rarity}
        length = math.hypot(*weights.values())
        return {run: weight / length for run, weight in weights.items()}


def _runs_in(text: str) -> Counter[str]:
    text = f" {' '.join(text.lower().split())} "
    return Counter(text[at : at + size] for size in (3, 4, 5) for at in range(len(text) - size + 1))


class Marks(NamedTuple):
    own: list[bool]
    held_out: list[bool]


@dataclass(frozen=True)
class Quiz:
    own: list[Question]
    """Some that the model is trained on."""
    held_out: list[Question]
    lookup_marks: list[bool]
    """On the held-out questions."""
    has_fixed_answers: bool
    """Whether a good reply has to be the data's own, word for word."""
    has_wordings: bool
    """Whether most answers belong to several questions."""

    @classmethod
    def of(cls, training: Sequence[Chat], held_out: Sequence[Chat]) -> Self | None:
        """None for general chats, which no model is meant to recite."""
        own = questions_of(training)
        answers = Counter(each.answers[0] for each in own)
        has_wordings = len(answers) <= len(own) / 2
        if not own or not (has_wordings or len(own) <= LARGEST_FAQ):
            return None
        is_short = median(len(each.encode()) for each in answers) <= LONGEST_FIXED_ANSWER_BYTES
        is_single = median(len(each.chat.exchange_starts()) for each in own) == 1
        is_fixed = has_wordings or (is_short and is_single)
        new, marks = questions_of(held_out)[:MOST_HELD_OUT_QUESTIONS] if is_fixed else [], []
        if new:
            texts = [each.text for each in own]
            lookup = Lookup(texts[: 1 + len(own) * LOOKUP_CHARACTERS // (1 + sum(map(len, texts)))])
            marks = [is_right(own[lookup.nearest(each.text) or 0].answers[0], each.answers) for each in new]
        return cls(own[:MOST_OWN_QUESTIONS], new, marks, is_fixed, has_wordings)

    def take(self, model: GPT, tokenizer: Tokenizer, seconds: float) -> Marks:
        deadline = time.monotonic() + seconds
        own = mark_model(model, tokenizer, self.own, seconds * 2 / 3 if self.held_out else seconds)
        return Marks(own, mark_model(model, tokenizer, self.held_out, deadline - time.monotonic()))


class Baselines(NamedTuple):
    compressed: Compressed | None = None
    quiz: Quiz | None = None

    @classmethod
    def of(cls, training: list[Any], held_out: list[Any], texts: Callable[[Any], list[str]]) -> Self:
        """From the records of a stage that predicts tokens: documents, or chats."""

        def predicted(records: list[Any]) -> list[str]:
            return [text for each in records for text in (_replies(each) if isinstance(each, Chat) else texts(each))]

        are_chats = bool(training) and isinstance(training[0], Chat)
        new = predicted(held_out)
        compressed = compress(predicted(training), new) if new else None
        return cls(compressed, Quiz.of(training, held_out) if are_chats else None)


def _replies(chat: Chat) -> list[str]:
    return [body_of(message) for message in chat.messages if message.trained]
