"""Cutting a document into passages that make sense by themselves: at its headings, sentences, items and rows."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from mindling.train.data.convert.markdown import HEADING, LIST_MARK, Block, blocks_of

# A small teacher asks only about the beginning of a longer passage.
PASSAGE_BYTES, LONGEST_SENTENCE = 400, 600
# Half of the steps would be a wrong answer, so a list stays whole up to this size.
LIST_BYTES = 1200
# A passage gets a question for each sentence or row, up to this many.
MOST_QUESTIONS = 5
SENTENCE_END = re.compile(r"(?<=[^\d\s][.!?])\s+(?=[^a-z])|(?<=\d\d[.])\s+(?=[A-Z])|(?<=[。！？])(?![”’」）])")


@dataclass(frozen=True)
class Passage:
    title: str
    text: str
    sentences: tuple[str, ...]
    """Its facts: the sentences of prose, the items of a list, or the rows of a table."""
    header: str = ""
    """Of a table."""
    source: str = ""

    @property
    def questions(self) -> int:
        return min(len(self.sentences), MOST_QUESTIONS)


def passages_of(text: str) -> Iterator[Passage]:
    """Each lies within one section, and has the headings above it for its title."""
    headings, section = dict[int, str](), list[Block]()
    for block in blocks_of(text):
        if block.kind == "heading" and (heading := HEADING.fullmatch(block.lines[0])):
            yield from _of_section(": ".join(headings.values()), section)
            level, section = len(heading[1]), []
            headings = {at: each for at, each in headings.items() if at < level} | {level: heading[2]}
        else:
            section.append(block)
    yield from _of_section(": ".join(headings.values()), section)


def sentences_of(text: str) -> list[str]:
    parts = SENTENCE_END.split(" ".join(text.split()))
    return [
        piece for part in parts if re.search(r"\w", part) for piece in textwrap.wrap(part.strip(), LONGEST_SENTENCE)
    ]


def _of_section(title: str, blocks: list[Block]) -> Iterator[Passage]:
    paragraphs: list[list[str]] = []
    for kind, lines in _parts(blocks):
        if kind == "prose":
            paragraphs += filter(None, [sentences_of(" ".join(lines))])
            continue
        # The sentence that leads into a list or a table says what it is of.
        lead = paragraphs[-1].pop() if paragraphs and _leads_in(paragraphs[-1]) else ""
        yield from _of_prose(title, paragraphs)
        paragraphs = []
        yield from _of_table(title, lead, lines) if kind == "table" else _of_list(title, lead, lines)
    yield from _of_prose(title, paragraphs)


def _leads_in(paragraph: list[str]) -> bool:
    return len(paragraph) == 1 or paragraph[-1].endswith((":", "："))


def _parts(blocks: list[Block]) -> list[tuple[str, list[str]]]:
    """Prose, tables and lists. A list has an item for each line, even if blank lines stood between them."""
    parts: list[tuple[str, list[str]]] = []
    for block in blocks:
        marked = [index for index, line in enumerate(block.lines) if block.kind == "text" and LIST_MARK.match(line)]
        first = marked[0] if marked else len(block.lines)
        if first:
            parts.append(("table" if block.kind == "table" else "prose", block.lines[:first]))
        if marked and (not parts or parts[-1][0] != "list"):
            parts.append(("list", []))
        for line in block.lines[first:]:
            if LIST_MARK.match(line):
                parts[-1][1].append(line.rstrip())
            else:
                parts[-1][1][-1] += f" {line.strip()}"
    return parts


def _of_prose(title: str, paragraphs: list[list[str]]) -> Iterator[Passage]:
    def passage(sentences: list[str]) -> Passage:
        return Passage(title, re.sub(r"(?<=[。！？]) ", "", " ".join(sentences)), tuple(sentences))

    kept: list[str] = []
    for paragraph in paragraphs:
        for index, sentence in enumerate(paragraph):
            # The start of a paragraph is the better place to cut.
            if kept and _size(kept) + _size([sentence] if index else [" ".join(paragraph)]) > PASSAGE_BYTES:
                yield passage(kept)
                kept = []
            kept.append(sentence)
    if kept:
        yield passage(kept)


def _of_table(title: str, lead: str, lines: list[str]) -> Iterator[Passage]:
    header, rule, *rows = (re.sub(r" {3,}", "  ", line.strip()) for line in lines)
    for part in _packed(rows, PASSAGE_BYTES, MOST_QUESTIONS):
        text = "\n".join(filter(None, [lead, header, rule, *part]))
        yield Passage(title, text, tuple(part), f"{lead} {header}".strip())
    if not rows:
        yield from _of_prose(title, [sentences_of(f"{lead} {header}")])


def _of_list(title: str, lead: str, items: list[str]) -> Iterator[Passage]:
    for part in _packed(items, LIST_BYTES, len(items)):
        if _size(part) > LIST_BYTES:  # A numbered clause may run to pages.
            yield from _of_prose(title, [sentences_of(f"{lead} {part[0]}")])
            continue
        sentences = [each for item in part for each in sentences_of(without_list_marks(item))]
        if sentences := [lead, *sentences] if lead else sentences:
            yield Passage(title, "\n".join(filter(None, [lead, *part])), tuple(sentences))


def without_list_marks(text: str) -> str:
    return "\n".join(line[mark.end() :] if (mark := LIST_MARK.match(line)) else line for line in text.split("\n"))


def _packed(lines: list[str], most_bytes: int, most_lines: int) -> Iterator[list[str]]:
    part: list[str] = []
    for line in lines:
        if part and (len(part) == most_lines or _size([*part, line]) > most_bytes):
            yield part
            part = []
        part.append(line)
    if part:
        yield part


def _size(texts: list[str]) -> int:
    return sum(len(text.encode()) for text in texts)
