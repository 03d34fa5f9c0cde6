"""Finding the questions and answers of an FAQ in a document's Markdown."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from mindling.train.data.convert.markdown import HEADING, Block, blocks_of, cells_of
from mindling.train.data.convert.prose import ANSWER, QUESTION
from mindling.train.options.columns import Columns, plain_name

# A heading that asks is taken for an FAQ's only among others, and above a short text. An essay has such headings too.
FEWEST_ASKING_HEADINGS, LONGEST_ANSWER_BYTES = 3, 1500
# Beside the question and the answer, a table may have a number or a topic. A longer cell is a fact of its own.
LONGEST_LABEL = 30
NUMBER = re.compile(r"(?:\d+(?:\.\d+)*[.、)] ?|\d+(?:\.\d+)+ |[一二三四五六七八九十]+、)(?!\d)")


class Exchange(NamedTuple):
    question: str
    answer: str
    line: int
    last_line: int


class FAQ(NamedTuple):
    exchanges: list[Exchange]
    rest: str
    """The text without them."""

    @property
    def is_most_of_the_text(self) -> bool:
        return sum(len(each.question) + len(each.answer) for each in self.exchanges) > len(self.rest)

    @property
    def is_all_of_the_text(self) -> bool:
        """Apart from headings, and a title."""
        lines = [line for line in self.rest.split("\n") if line.strip() and not HEADING.fullmatch(line)]
        return len(lines) <= 1 and not re.search(r"[.!?。！？]|.{80}", "".join(lines))


def find_exchanges(text: str, columns: Columns) -> FAQ | None:
    """They may stand in a table, after `Q:` and `A:`, or under headings that ask."""
    blocks, lines = list(blocks_of(text)), text.split("\n")
    exchanges, taken = list[Exchange](), set[int]()
    for exchange in [*_in_tables(blocks, columns), *_labelled(blocks, lines), *_under_headings(blocks, lines)]:
        if taken.isdisjoint(own := range(exchange.line, exchange.last_line + 1)):
            exchanges.append(exchange)
            taken.update(own)
    for table in (block for block in blocks if block.kind == "table"):
        if taken.issuperset(range(table.number + 2, table.number + len(table.lines))):
            taken.update((table.number, table.number + 1))  # The header goes with its last row.
    rest = "\n".join(line for number, line in enumerate(lines, start=1) if number not in taken)
    return FAQ(sorted(exchanges, key=lambda each: each.line), rest.strip()) if exchanges else None


def _in_tables(blocks: list[Block], columns: Columns) -> Iterator[Exchange]:
    def column_of(header: list[str], *roles: str) -> int | None:
        names = [plain_name(name) for table in (columns.named, columns.usual) for role in roles for name in table[role]]
        return next((header.index(name) for name in names if name in header), None)

    for table in (block for block in blocks if block.kind == "table"):
        header = [plain_name(cell.strip("*")) for cell in cells_of(table.lines[0])]
        asks, answers = column_of(header, "prompt"), column_of(header, "response", "answer")
        if asks is None or answers is None:
            continue
        for number, line in enumerate(table.lines[2:], start=table.number + 2):
            cells = dict(enumerate(cells_of(line)))
            question, answer = cells.pop(asks, ""), cells.pop(answers, "")
            if question and answer and all(len(cell) <= LONGEST_LABEL for cell in cells.values()):
                yield Exchange(question, answer, number, number)


def _labelled(blocks: list[Block], lines: list[str]) -> Iterator[Exchange]:
    """An answer runs up to the next question or heading."""
    prose = (block for block in blocks if block.kind in ("heading", "text"))
    indices = [block.number - 1 + offset for block in prose for offset in range(len(block.lines))]
    starts = [index for index in indices if QUESTION.match(lines[index]) or HEADING.fullmatch(lines[index])]
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        if not (label := QUESTION.match(lines[start])):
            continue
        # What stands alone before the next question, and is no sentence, is the heading of a section.
        filled = [index for index in range(start, end) if lines[index].strip()]
        if end < len(lines) and len(filled) > 2 and _is_a_caption(lines, filled[-2], filled[-1]):
            end = filled[-1]
        own = [lines[start][label.end() :], *lines[start + 1 : end]]
        answers = [(index, found) for index, line in enumerate(own) if (found := ANSWER.match(line))]
        if len(answers) == 1:
            middle, found = answers[0]
            question, answer = "\n".join(own[:middle]), "\n".join([own[middle][found.end() :], *own[middle + 1 :]])
        elif not answers and own[0].rstrip(" *").endswith(("?", "？")):
            question, answer = own[0], "\n".join(own[1:])
        else:
            continue
        if question.strip() and answer.strip():
            yield Exchange(question.strip().rstrip("*"), answer.strip(), start + 1, end)


def _is_a_caption(lines: list[str], before: int, index: int) -> bool:
    follows_a_sentence = index > before + 1 and lines[before].rstrip().endswith(tuple(".!。！"))
    is_short = re.fullmatch(r"[^\W\d][^.!?:。！？：`\d]{0,30}", lines[index].strip())
    return bool(follows_a_sentence and is_short and not ANSWER.match(lines[index]))


def _under_headings(blocks: list[Block], lines: list[str]) -> list[Exchange]:
    starts = [block.number - 1 for block in blocks if block.kind == "heading"]
    found = []
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        question, answer = lines[start].lstrip("#").strip(" *"), "\n".join(lines[start + 1 : end]).strip()
        if question.endswith(("?", "？")) and 0 < len(answer.encode()) <= LONGEST_ANSWER_BYTES:
            question = question[number.end() :] if (number := NUMBER.match(question)) else question
            found.append(Exchange(question, answer, start + 1, end))
    return found if len(found) >= FEWEST_ASKING_HEADINGS else []
