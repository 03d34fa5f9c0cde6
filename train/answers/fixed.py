"""The one definition of data with fixed answers, such as an FAQ, where a good reply is the data's own, word for word.

Data has fixed answers if the user says so, if `mindling synthesize` wrote it, or if its answers repeat. Other data may
be an FAQ too, with one wording for each question. Its rows cannot show that, so nothing here guesses by their number
or their length.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median
from typing import Any, Self

from mindling.train.answers.questions import Question, questions_of, wording_of
from mindling.train.data.rows.checking import first_rows
from mindling.train.data.rows.prompt_noise import may_vary
from mindling.train.data.rows.reader import Reader
from mindling.train.options.facts import DataFacts

SAMPLE_BYTES = 4_000_000
# `mindling synthesize` gives these as the `source` of the rows that it adds to the user's own.
GREETING = "greetings"
OFF_TOPIC = "off-topic questions"
ROWS_ASKED = 2000
# In other data, a decline shows as one answer that has this share of the questions, and several times the usual number.
DECLINE_SHARE = 0.2
DECLINE_MULTIPLE = 3

Wording = tuple[str, ...]


@dataclass(frozen=True)
class Taught:
    """What some chats teach, judging by a sample of them."""

    questions: list[Question]
    said_to_be_fixed: bool | None = None
    """--fixed_answers, which `--config faq` sets."""
    is_synthesized: bool = False
    named_stock_replies: frozenset[Wording] = frozenset()

    @classmethod
    def read(cls, reader: Reader, said_to_be_fixed: bool | None, held_out: Collection[int] = ()) -> Self:
        chats = (chat for chat in reader.sample(SAMPLE_BYTES) if not reader.is_held_out(chat, held_out))
        synthesized_bytes, stock_replies = 0, set()
        for source, rows in zip(reader.sources, _synthesized_rows(reader), strict=True):
            synthesized_bytes += source.size if rows else 0
            added = (row["messages"][-1] for row in rows if row["source"] in (GREETING, OFF_TOPIC))
            stock_replies |= {wording_of(str(reply.get("content"))) for reply in added if isinstance(reply, dict)}
        is_synthesized = 2 * synthesized_bytes > sum(source.size for source in reader.sources)
        return cls(questions_of(chats), said_to_be_fixed, is_synthesized, frozenset(stock_replies))

    @property
    def has_fixed_answers(self) -> bool:
        if self.said_to_be_fixed is not None:
            return self.said_to_be_fixed
        return self.is_synthesized or self.answers_repeat

    @cached_property
    def answers_repeat(self) -> bool:
        """Whether most questions share their answer with another. One canned reply among free-form ones is not that."""
        counts = [count for answer, count in self.answer_counts.items() if answer not in self.stock_replies]
        return 2 * sum(count for count in counts if count > 1) > sum(counts)

    @cached_property
    def answer_counts(self) -> Counter[Wording]:
        """How many different questions have each answer."""
        return Counter(wording_of(question.answer) for question in self.questions)

    @cached_property
    def stock_replies(self) -> frozenset[Wording]:
        """Declines and greetings. They are easy to learn and have many rows, so they would swell any score."""
        if self.named_stock_replies or len(self.answer_counts) < 3:
            return self.named_stock_replies
        (commonest, count), *others = self.answer_counts.most_common()
        usual = median(count for _, count in others)
        stands_out = count >= DECLINE_SHARE * len(self.questions) and count >= DECLINE_MULTIPLE * usual
        return frozenset([commonest] if stands_out else [])

    @property
    def stock_name(self) -> str:
        """Only `mindling synthesize` says what its stock replies are for."""
        return "declines and greetings" if self.named_stock_replies else "rows with the commonest answer"

    def is_stock_reply(self, answer: str) -> bool:
        return wording_of(answer) in self.stock_replies

    def teaches_any(self, answers: Sequence[str]) -> bool:
        return any(wording_of(answer) in self.answer_counts for answer in answers)


def with_answer_facts(said_to_be_fixed: bool | None, facts: DataFacts, reader: Reader) -> DataFacts:
    taught = Taught.read(reader, said_to_be_fixed)
    varying = sum(may_vary(question.chat, question.answer) for question in taught.questions)
    return replace(
        facts,
        has_fixed_answers=taught.has_fixed_answers,
        answers_repeat=taught.answers_repeat,
        # Where an answer has only one question, that may differ from the next answer's by a single word.
        questions_may_vary=taught.answers_repeat and 2 * varying > len(taught.questions),
    )


def _synthesized_rows(reader: Reader) -> Iterator[list[dict[str, Any]]]:
    """For each file, some of its rows if `mindling synthesize` wrote it, and else none."""
    for index in range(len(reader.sources)):
        rows = [row for row in first_rows(reader, index, ROWS_ASKED) if _has_synthesized_layout(row)]
        yield rows if any("written_by" in row for row in rows) else []


def _has_synthesized_layout(row: object) -> bool:
    return isinstance(row, dict) and "source" in row and isinstance(row.get("messages"), list) and bool(row["messages"])
