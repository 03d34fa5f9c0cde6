"""The parts of Markdown that documents are written in, and that `mindling synthesize` cuts them by."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

HEADING = re.compile(r"(#{1,6})[ \t]+(.*)")
LIST_MARK = re.compile(
    r"[ \t]*(?:[-*+•] |\d{1,3}(?:\.\d+)*[.)] |\d{1,3}[、．）](?!\d)|\(?[a-z]\) "
    r"|[(（](?:\d+|[一二三四五六七八九十]+)[)）]"
    r"|[一二三四五六七八九十]+、|[①-⑳])"
)
TABLE_RULE = re.compile(r"(?=.*\|)(?=.*-)[-:| \t]+$")


class Block(NamedTuple):
    kind: Literal["heading", "table", "code", "text"]
    lines: list[str]
    number: int
    """Of its first line, from 1."""


def table_text(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. An empty cell keeps its place, so that the others keep their columns."""
    rows = [row for row in rows if any(row)]
    width = max(map(len, rows), default=0)
    lines = []
    for row in rows:
        cells = [re.sub(r"\s*\n\s*", "<br>", cell.strip()).replace("|", r"\|") for cell in row]
        lines.append("| " + " | ".join(cells + [""] * (width - len(cells))) + " |")
    return "\n".join([*lines[:1], "|" + " --- |" * width, *lines[1:]]) if lines else ""


def cells_of(line: str) -> list[str]:
    cells = re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|"))
    return [re.sub(r"<br ?/?>", "\n", cell.strip()).replace(r"\|", "|") for cell in cells]


def blocks_of(text: str) -> Iterator[Block]:
    """A block of text is a paragraph or a list: the lines up to a blank one."""
    lines, start = text.split("\n"), 0

    def kind_at(index: int) -> Literal["heading", "table", "code", "text"]:
        if lines[index].startswith("```"):
            return "code"
        if HEADING.fullmatch(lines[index]):
            return "heading"
        has_rule = index + 1 < len(lines) and "|" in lines[index] and TABLE_RULE.match(lines[index + 1])
        return "table" if has_rule else "text"

    while start < len(lines):
        end = start + 1
        if lines[start].strip():
            kind = kind_at(start)
            if kind == "code":
                fences = (index for index in range(end, len(lines)) if lines[index].startswith("```"))
                end = next(fences, len(lines)) + 1
            while kind == "table" and end < len(lines) and "|" in lines[end]:
                end += 1
            while kind == "text" and end < len(lines) and lines[end].strip() and kind_at(end) == "text":
                end += 1
            yield Block(kind, lines[start:end], start + 1)
        start = end
