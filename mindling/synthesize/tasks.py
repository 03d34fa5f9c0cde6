"""What the teacher is asked for, and which parts of its replies are kept. The prompts are in prompts.toml."""

import json
import math
import re
import tomllib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Set
from importlib.resources import files
from typing import Any

from mindling.synthesize.checks import SUPPORTED_BY_A_ROW, is_supported, language_of, plain, share_in, terms_of
from mindling.synthesize.passages import MOST_QUESTIONS, Passage
from mindling.synthesize.sources import Fact
from mindling.synthesize.teachers import Failure, Reply
from mindling.tokenizer.turns import Chat, Message
from mindling.train.data.convert.markdown import LIST_MARK

PROMPTS: dict[str, Any] = tomllib.loads(files(__package__).joinpath("prompts.toml").read_text("utf-8"))
LINES_A_REPLY, ENOUGH = 8, 0.75
LONGEST_QUOTE, LONGEST_QUESTION = 1000, 300
LIST_ITEM = re.compile(r"^[ \t]*(?:\d+[.)、．]|[-*•] )(.*)", re.MULTILINE)
QUESTION_LABEL, ANSWER_LABEL = (
    re.compile(rf"^(?:[^\w\n]|\d)*(?:{names})[ \d*]*[:：]", re.MULTILINE)
    for names in ("Q|Question|问|问题", "A|Answer|答|答案|回答")
)
FAREWELL = re.compile(r"(?i)\b(?:hope|let me know|feel free|these questions)\b|^\(?note\b|希望|以上问题|如需更多")
# Such as <|im_end|> and [INST], which a server would take for the end of the user's turn.
MARKER_START = re.compile(r"<(?=[|｜/a-zA-Z])|\[(?=/?[A-Z_]{3,}\])")
NEEDS_THE_PASSAGE = re.compile(
    r"(?i)\b(?:passage|(?:the|this) (?:text|document|article|author|section)|mentioned)\b"
    r"|本文|文中|上文|这段|该段|原文|文章"
)


def quoted(text: str, keeps_lines: bool = False) -> str:
    """A JSON string on one line, which the text cannot end, and in which no special token is spelled."""
    line = json.dumps(text if keeps_lines else " ".join(text.split())[:LONGEST_QUOTE], ensure_ascii=False)
    return MARKER_START.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


class Task(ABC):
    temperature, items_a_reply = 0.9, LINES_A_REPLY

    def __init__(self, kind: str, language: str, wanted: int, subject: str, **values: str | int) -> None:
        """The prompt shows worked examples first, from which even a small teacher learns the layout."""
        texts = PROMPTS[language]

        def request(values: dict[str, Any]) -> Message:
            shown = {
                key: quoted(each, key == "passage") if isinstance(each, str) else each for key, each in values.items()
            }
            return Message("user", texts[kind]["request"].format(**shown))

        examples = texts[kind]["examples"]
        shots = [turn for each in examples for turn in (request(each), Message("assistant", each["reply"].strip()))]
        self.prompt = Chat((Message("system", texts["system"]), *shots, request(values)))
        self.language, self.wanted, self.subject = language, wanted, subject
        self.replies, self.last_text = 0, ""
        self.failure: Failure | None = None
        self.seen = {plain(question) for each in examples for question, _ in self.items_in(each["reply"])}
        self.kept: dict[str, str] = {}
        """Questions, each with its answer if the teacher writes that."""
        self.dropped = Counter[str]()

    def next_samples(self) -> range:
        """A number for each request that it needs now."""
        missing = self.wanted - len(self.kept) if len(self.kept) < ENOUGH * self.wanted else 0
        return range(self.replies, self.replies + math.ceil(missing / self.items_a_reply))

    @property
    def has_a_gap(self) -> bool:
        """Whether it lacks rows because requests failed. A model's own failures count only if it gave no reply."""
        if self.failure is None:
            return False
        return bool(self.next_samples()) if self.failure.is_the_services else not self.last_text

    def take(self, reply: Reply) -> None:
        self.replies += 1
        if reply.failure:
            self.failure = self.failure if self.failure and self.failure.is_the_services else reply.failure
            return
        self.last_text = reply.text
        if not (items := list(self.items_in(reply.text))):
            self.dropped["broken replies"] += 1
        for question, answer in items:
            if not 1 < len(plain(question)) <= LONGEST_QUESTION or language_of(question) != self.language:
                self.dropped["broken questions"] += 1
            elif plain(question) in self.seen:
                self.dropped["duplicates"] += 1
            elif fault := self.fault_of(question, answer, items):
                self.dropped[fault] += 1
            elif len(self.kept) < self.wanted:
                self.seen.add(plain(question))
                self.kept[question] = answer

    def items_in(self, text: str) -> Iterator[tuple[str, str]]:
        return ((_bare(line), "") for line in LIST_ITEM.findall(text))

    @abstractmethod
    def fault_of(self, question: str, answer: str, items: list[tuple[str, str]]) -> str | None:
        """`items` are all those of the same reply."""


class Rewording(Task):
    def __init__(self, fact: Fact, wanted: int) -> None:
        language = language_of(fact.question)
        super().__init__("reword", language, wanted, fact.source, question=fact.question, answer=fact.answer)
        self.fact, self.terms = fact, terms_of(f"{fact.question} {fact.answer}")
        self.seen |= {plain(fact.question), plain(fact.answer)}

    def fault_of(self, question: str, answer: str, items: list[tuple[str, str]]) -> str | None:
        # The best wordings may share no word with the fact. So only a reply in which few share one has strayed.
        on_subject = sum(bool(terms_of(each) & self.terms) for each, _ in items)
        return "off the subject" if self.terms and 4 * on_subject < len(items) else None


class Questioning(Task):
    """Questions about a passage, with their answers."""

    temperature, items_a_reply = 0.5, MOST_QUESTIONS

    def __init__(self, passage: Passage) -> None:
        count, language = passage.questions, language_of(passage.text)
        title, text = passage.title, passage.text
        super().__init__("question", language, count, passage.source, title=title, passage=text, count=count)
        self.passage, self.terms, self.unanswered = passage, terms_of(f"{passage.title} {passage.text}"), list[str]()

    def items_in(self, text: str) -> Iterator[tuple[str, str]]:
        """An answer runs up to the next question, so that a list of steps stays whole."""
        parts = [ANSWER_LABEL.split(part, maxsplit=1) for part in QUESTION_LABEL.split(text)[1:]]
        return ((_bare(" ".join(part[0].split())), _without_farewell(part[1])) for part in parts if part[1:])

    def fault_of(self, question: str, answer: str, items: list[tuple[str, str]]) -> str | None:
        if NEEDS_THE_PASSAGE.search(question) and not NEEDS_THE_PASSAGE.search(self.passage.text):
            return "that need the passage at hand"
        if not terms_of(question) & self.terms:
            return "off the subject"
        if not self._supports(answer):
            self.unanswered.append(question)
            return "unsupported answers"
        return None

    def _supports(self, answer: str) -> bool:
        passage = self.passage
        if answer.endswith((":", "：")):  # What it leads into is missing.
            return False
        if not passage.header:
            return is_supported(answer, passage.sentences, passage.title)
        # Each line has to hold by one row, or any number of the table would do for any question.
        lines = [line for line in answer.split("\n") if line.strip()]
        about = f"{passage.title} {passage.header}"
        return bool(lines) and all(
            any(is_supported(line, [row], about, SUPPORTED_BY_A_ROW) for row in passage.sentences) for line in lines
        )

    @property
    def facts(self) -> list[Fact]:
        """If none of the teacher's answers holds, the passage itself is the answer."""
        pairs = self.kept or dict.fromkeys(self.unanswered[:1], self.passage.text)
        return [Fact(question, answer, self.passage.source, is_teachers=True) for question, answer in pairs.items()]


class OffTopic(Task):
    """Questions that the files do not answer. Its prompt holds none of the user's text."""

    def __init__(self, topic: str, language: str, covered: Set[str]) -> None:
        super().__init__("off_topic", language, LINES_A_REPLY, f"the topic {topic!r}", topic=topic)
        self.covered = covered

    def fault_of(self, question: str, answer: str, items: list[tuple[str, str]]) -> str | None:
        return "that the files may answer" if share_in(terms_of(question), self.covered) > 0.5 else None


def _without_farewell(answer: str) -> str:
    """A teacher may end with a word to the reader, such as "I hope this helps!", or draw a rule between two pairs."""
    *paragraphs, last = re.split(r"\n\s*\n", re.sub(r"(?m)^[-*_=]{3,}\s*$", "", answer).strip().lstrip("*").strip())
    is_a_farewell = paragraphs and FAREWELL.search(last) and not LIST_MARK.match(last)
    return _bare("\n\n".join(paragraphs if is_a_farewell else [*paragraphs, last]))


def _bare(text: str) -> str:
    """Without the bold type and the quotes that teachers like to add."""
    text = text.strip().strip("*").strip()
    return text[1:-1].strip() if re.fullmatch(r'"[^"]*"|“[^”]*”', text) else text
