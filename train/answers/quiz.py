"""SFT's exam: asking the finished model the data's own questions, and saying what its answers show."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from mindling.model.gpt import GPT
from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.turns import Chat
from mindling.train.answers.fixed import Taught
from mindling.train.answers.lookup import Lookup
from mindling.train.answers.marking import mark_model
from mindling.train.answers.questions import Question, is_right, questions_of
from mindling.train.data.rows.reader import Reader
from mindling.train.report.evaluation import FEWEST_ROWS
from mindling.train.report.next_steps import NextSteps
from mindling.train.report.verdict import Marks, Verdict

# The parts of a quiz. Declines and greetings are asked apart, from held-out rows if there are any.
OWN, HELD_OUT, STOCK = "own", "held out", "stock"
MOST_QUESTIONS = {OWN: 100, HELD_OUT: 500, STOCK: 50}
# Of its own questions, a model has to know this share.
KNOWS_ITS_OWN = 0.8
# Of other wordings, it has to get this share of what the lookup gets,
MATCHES_LOOKUP = 0.9
# and this share in any case.
LEAST_HELD_OUT = 0.25


@dataclass(frozen=True)
class Quiz:
    taught: Taught
    parts: dict[str, list[Question]]
    lookup_marks: list[bool]
    """On the held-out questions."""
    untaught: int = 0
    """How many held-out questions have an answer that no training row has. No model could know those."""
    stock_is_held_out: bool = False

    @classmethod
    def on(cls, said_to_be_fixed: bool | None, reader: Reader, hashes: Collection[int], held_out: list[Chat]) -> Self:
        taught = Taught.read(reader, said_to_be_fixed, hashes)
        # The same file may be given as data and as --val_path. Its questions are then not new.
        known = {question.chat for question in taught.questions}
        return cls.of(taught, [question for question in questions_of(held_out) if question.chat not in known])

    @classmethod
    def of(cls, taught: Taught, held_out: Sequence[Question]) -> Self:
        if not taught.has_fixed_answers:
            return cls(taught, {OWN: taught.questions[: MOST_QUESTIONS[OWN]]}, [])
        own, own_stock = _answers_and_stock(taught, taught.questions)
        new, new_stock = _answers_and_stock(taught, held_out)
        answerable = [question for question in new if taught.teaches_any(question.answers)]
        parts = {OWN: own, HELD_OUT: answerable, STOCK: new_stock or own_stock}
        parts = {name: questions[: MOST_QUESTIONS[name]] for name, questions in parts.items()}
        lookup = Lookup(taught.questions if answerable else [])
        lookup_marks = [is_right(lookup.answer(question.text), question.answers) for question in parts[HELD_OUT]]
        return cls(taught, parts, lookup_marks, len(new) - len(answerable), stock_is_held_out=bool(new_stock))

    @property
    def is_decisive(self) -> bool:
        """While a model learns fixed answers, its held-out loss soon rises. Right answers count before it."""
        return self.taught.has_fixed_answers

    @property
    def facts(self) -> Mapping[str, object]:
        thoughts = [question.answer.startswith("<think>") for question in self.taught.questions]
        facts = {"fixed_answers": self.taught.has_fixed_answers, "mostly_thinks": 2 * sum(thoughts) > len(thoughts)}
        return {name: True for name, holds in facts.items() if holds}

    def take(self, model: GPT, tokenizer: Tokenizer, seconds: float) -> Marks:
        """Under a time limit, each part gets an equal share of what the parts before it have left."""
        deadline, marks = time.monotonic() + seconds, {}
        parts = [(name, questions) for name, questions in self.parts.items() if questions]
        for done, (name, questions) in enumerate(parts):
            share = (deadline - time.monotonic()) / (len(parts) - done)
            marks[name] = mark_model(model, tokenizer, questions, share, thoughts_count=not self.is_decisive)
        return marks

    def verdict(self, marks: Marks, by_the_loss: Verdict, next_steps: NextSteps) -> Verdict:
        own = marks.get(OWN, ())
        if not self.taught.has_fixed_answers:
            return by_the_loss.with_remark(_on_repeating(own)) if own else by_the_loss
        if not own:
            remark = "The run could not check its answers, which matter more than the loss."
            return by_the_loss.with_remark(remark)._replace(advice=_real_questions(next_steps))
        new, stock = marks.get(HELD_OUT, ()), marks.get(STOCK, ())
        sentences = [
            f"Of the questions that it was trained on, it gets {_share(own)} right, word for word.",
            self._on_held_out(new),
            self._on_stock_replies(stock),
        ]
        knows_its_own, knows_new = sum(own) >= KNOWS_ITS_OWN * len(own), self._knows_other_wordings(new)
        # Noise in the prompts can leave a model that does as well on new wordings as on its own.
        is_poor = not knows_new if len(new) >= FEWEST_ROWS else not (knows_its_own and knows_new)
        if not knows_its_own:
            advice = next_steps.more_training()
        elif is_poor or not self.taught.answers_repeat:
            advice = self._more_wordings(next_steps)
        else:
            advice = _real_questions(next_steps)
        return Verdict(is_poor, " ".join(sentences), advice)

    def _on_held_out(self, new: Sequence[bool]) -> str:
        if new:
            lookup = _share(self.lookup_marks[: len(new)])
            finding = (
                f"Of the held-out questions, which are worded differently, it gets {_share(new)} right. Simply "
                f"looking up the training question with the most similar spelling gets {lookup}."
            )
        elif self.parts[HELD_OUT]:
            finding = "The run had no time to ask the held-out questions."
        else:
            finding = "No other wordings of its questions were held out, so the run cannot tell how it does on them."
        if self.untaught:
            finding += f" Held-out questions whose answers it was never taught ({self.untaught:,}) were not asked."
        return finding

    def _on_stock_replies(self, stock: Sequence[bool]) -> str:
        if not stock:
            return "Nothing has checked what it says to a question that the data does not answer."
        rows = "held-out" if self.stock_is_held_out else "training"
        return (
            f"{self.taught.stock_name.capitalize()} are counted separately: it gets {_share(stock)} of the {rows} "
            "ones right."
        )

    def _knows_other_wordings(self, new: Sequence[bool]) -> bool:
        needed = max(MATCHES_LOOKUP * sum(self.lookup_marks[: len(new)]), LEAST_HELD_OUT * len(new))
        if not new or len(new) >= FEWEST_ROWS:
            return sum(new) >= needed
        return sum(new) > needed / 2  # Among so few, only a wide gap is more than bad luck.

    def _more_wordings(self, next_steps: NextSteps) -> str:
        if self.taught.is_synthesized:
            return "better wordings of each question, from a larger teacher or from real users"
        writer = "`mindling synthesize`" if next_steps.plan_step is None else "a [synthesize] step"
        return (
            f"more wordings of each question, which {writer} writes. With only one wording, a model may know the "
            "answer only when it is asked in exactly those words"
        )


def _answers_and_stock(taught: Taught, questions: Sequence[Question]) -> tuple[list[Question], list[Question]]:
    answers = [question for question in questions if not taught.is_stock_reply(question.answer)]
    return answers, [question for question in questions if taught.is_stock_reply(question.answer)]


def _on_repeating(own: Sequence[bool]) -> str:
    return (
        f"It repeats {_share(own)} of its training answers word for word. "
        "That is not held for or against it, since these chats were not taken to have fixed answers."
    )


def _real_questions(next_steps: NextSteps) -> str:
    way = "`mindling eval --answers`" if next_steps.plan_step is None else "an [eval] step that has them as data_path"
    return f"to measure it on real users' questions, with {way}"


def _share(marks: Sequence[bool]) -> str:
    return f"{sum(marks)} of {len(marks)} ({sum(marks) / len(marks):.0%})"
