"""What the chats are written from: facts, which are questions with their answers, and the passages of documents."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

from mindling.errors import MindlingError
from mindling.text import counted
from mindling.tokenizer.turns import Chat, body_of
from mindling.train.data.rows.formats import DataFile, open_files
from mindling.train.data.rows.reader import Rows
from mindling.train.options.data import DataOptions

# All is held in memory, and this much already takes about 200,000 requests.
MOST_BYTES = 10_000_000
# A small teacher asks only about the beginning of a longer passage.
PASSAGE_BYTES, LONGEST_SENTENCE = 400, 600
HEADING = re.compile(r"(#{1,6})[ \t]+(.*)")
SENTENCE_END = re.compile(r"(?<=[^\d\s][.!?])\s+(?=[^a-z])|(?<=\d\d[.])\s+(?=[A-Z])|(?<=[。！？])(?![”’」）])")


@dataclass(frozen=True)
class Fact:
    question: str
    answer: str
    source: str
    system: str | None = None
    is_teachers: bool = False
    """Whether the teacher has drawn it from a passage."""


@dataclass(frozen=True)
class Passage:
    title: str
    sentences: tuple[str, ...]
    source: str

    @property
    def text(self) -> str:
        return re.sub(r"(?<=[。！？]) ", "", " ".join(self.sentences))


@dataclass
class Material:
    facts: list[Fact] = field(default_factory=list)
    passages: list[Passage] = field(default_factory=list)

    @property
    def texts(self) -> list[str]:
        facts = [f"{each.question} {each.answer}" for each in self.facts]
        return facts + [f"{each.title} {each.text}" for each in self.passages]

    def __str__(self) -> str:
        kinds = {"question": len(self.facts), "passage": len(self.passages)}
        return " and ".join(counted(count, name) for name, count in kinds.items() if count)


def read_material(options: DataOptions) -> Material:
    """A validation or test split is left unread, since whatever is written from it would be trained on."""
    files, material = open_files(options, splits=True), Material()
    if (size := sum(file.reader.blocks.total_bytes for file in files)) > MOST_BYTES:
        raise MindlingError(
            f"The data holds {size / 1e6:,.0f} MB, and chats are written from {MOST_BYTES / 1e6:.0f} MB at most. "
            "Give the files that people will ask about, or a part of them for each --out_dir."
        )
    for file in files:
        for source, record in _records(file):
            if isinstance(record, list):
                passages = enumerate(passages_of("\n\n".join(record)), start=1)
                material.passages += [Passage(*each, f"{source}, passage {number}") for number, each in passages]
            else:
                material.facts.append(_fact(record, source))
    material.facts = list({(each.question, each.answer, each.system): each for each in material.facts}.values())
    material.passages = list({(each.title, each.sentences): each for each in material.passages}.values())
    if not material.texts:
        raise MindlingError("The data holds no sentence to ask about. `mindling inspect` shows how it is read.")
    return material


def _records(file: DataFile) -> Iterator[tuple[str, object]]:
    reader, rows = file.reader, Rows()
    for line in reader.blocks.lines(reader.blocks.in_order()):
        name, number = reader.sources[line.source].place_of(line.offset)
        yield from ((f"{name}:{number}", record) for record in reader.records_in(line, rows))
    reader.report(rows.problems)


def _fact(record: object, source: str) -> Fact:
    if isinstance(record, Chat) and not record.tools:
        turns = record.messages[len(record.system) :]
        if [turn.role for turn in turns] == ["user", "assistant"] and not turns[1].tool_calls:
            system = record.system[0].content if record.system else None
            return Fact(turns[0].content, body_of(turns[1]), source, system)
    raise MindlingError(
        f"{source} is not one question with one answer, so its question cannot be reworded. "
        "Give longer chats straight to SFT, and preference pairs to DPO."
    )


def passages_of(text: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each is some whole sentences of one section, with the headings above them."""
    for title, paragraphs in _sections(text):
        passage, size = list[str](), 0
        for paragraph in paragraphs:
            for index, sentence in enumerate(sentences_of(paragraph)):
                # The start of a paragraph is the better place to cut.
                if passage and size + len((sentence if index else paragraph).encode()) > PASSAGE_BYTES:
                    yield title, tuple(passage)
                    passage, size = [], 0
                passage.append(sentence)
                size += len(sentence.encode())
        if passage:
            yield title, tuple(passage)


def sentences_of(text: str) -> list[str]:
    parts = SENTENCE_END.split(" ".join(text.split()))
    return [
        piece for part in parts if re.search(r"\w", part) for piece in textwrap.wrap(part.strip(), LONGEST_SENTENCE)
    ]


def _sections(text: str) -> Iterator[tuple[str, list[str]]]:
    headings, lines, is_code = dict[int, str](), list[str](), False
    for line in [*text.splitlines(), None]:
        is_code ^= bool(line and line.startswith("```"))
        heading = HEADING.fullmatch(line) if line and not is_code else None
        if line is not None and not heading:
            lines.append(line)
            continue
        yield ": ".join(headings.values()), re.split(r"\n\s*\n", "\n".join(lines))
        if heading:
            level = len(heading[1])
            headings, lines = {at: each for at, each in headings.items() if at < level} | {level: heading[2]}, []
