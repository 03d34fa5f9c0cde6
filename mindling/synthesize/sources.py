"""What the chats are written from: facts, which are questions with their answers, and the passages of documents."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from mindling.errors import MindlingError
from mindling.synthesize.passages import Passage, passages_of
from mindling.text import counted
from mindling.tokenizer.turns import Chat, body_of
from mindling.train.data.convert.exchanges import find_exchanges
from mindling.train.data.rows.formats import DataFile, open_files
from mindling.train.data.rows.reader import Rows
from mindling.train.options.columns import Columns
from mindling.train.options.data import DataOptions

# All is held in memory, and this much already takes about 200,000 requests.
MOST_BYTES = 10_000_000


@dataclass(frozen=True)
class Fact:
    question: str
    answer: str
    source: str
    system: str | None = None
    is_teachers: bool = False
    """Whether the teacher has drawn it from a passage."""


@dataclass
class Material:
    facts: list[Fact] = field(default_factory=list)
    passages: list[Passage] = field(default_factory=list)

    @property
    def texts(self) -> list[str]:
        facts = [f"{each.question} {each.answer}" for each in self.facts]
        return facts + [f"{each.title} {each.text}" for each in self.passages]

    def add_document(self, text: str, source: str, columns: Columns) -> None:
        """Where it is an FAQ, the answers stay exactly the user's."""
        if faq := find_exchanges(text, columns):
            for number, each in enumerate(faq.exchanges, start=1):
                self.facts.append(Fact(each.question, each.answer, f"{source}, question {number}"))
            text = "" if faq.is_all_of_the_text else faq.rest
        for number, passage in enumerate(passages_of(text), start=1):
            self.passages.append(replace(passage, source=f"{source}, passage {number}"))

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
                material.add_document("\n\n".join(record), source, file.reader.columns)
            else:
                material.facts.append(_fact(record, source))
    material.facts = list({(each.question, each.answer, each.system): each for each in material.facts}.values())
    material.passages = list({(each.title, each.text): each for each in material.passages}.values())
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
