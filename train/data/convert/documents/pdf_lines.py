"""The lines of a PDF's page, and the tables that they form. All distances are in points, downwards and to the right."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from mindling.train.data.convert.documents.letters import UNSPACED

# The last two are the bullets of Word's symbol fonts.
BULLETS = "•●○◦▪■□◆➢‣\uf0b7\uf0a7\uf0d8\uf06c\uf06e"
LABEL = re.compile(rf"[-–*o{BULLETS}]|\(?(\d+(\.\d+)*|[a-zA-Z]|[ivx]+)[.)、]|[QA问答][:：]")
MOST_LINES_OF_A_CELL = 8


class Cell(NamedTuple):
    """A part of a line, with wide gaps around it. A line of prose is one cell."""

    text: str
    left: float
    right: float

    def overlap(self, other: "Cell") -> float:
        """Below zero, it is the distance between them."""
        return min(self.right, other.right) - max(self.left, other.left)

    def followed_by(self, other: "Cell") -> "Cell":
        text = self.text + space_between(self.text, other.text) + other.text
        return Cell(text, min(self.left, other.left), max(self.right, other.right))


@dataclass(frozen=True)
class Line:
    cells: list[Cell]
    top: float
    bottom: float
    """Its first baseline and its last. They differ in a table's row whose cells are wrapped."""
    size: float

    @property
    def text(self) -> str:
        return " ".join(cell.text for cell in self.cells)

    @property
    def left(self) -> float:
        return min(cell.left for cell in self.cells)

    @property
    def right(self) -> float:
        return max(cell.right for cell in self.cells)


class Page(NamedTuple):
    lines: list[Line]
    height: float
    is_pictured: bool
    """Whether pictures cover much of it."""


def space_between(first: str, second: str) -> str:
    """Where a line was wrapped."""
    is_unspaced = re.match(f"[{UNSPACED}]", first[-1:]) or re.match(f"[{UNSPACED}]", second)
    return "" if is_unspaced or re.search(r"\w[-–—/]$", first[-2:]) else " "


def with_wrapped_cells_joined(lines: list[Line]) -> list[Line]:
    """A table is drawn cell by cell, so a wrapped cell scatters its row over several lines."""
    rows: list[Line] = []
    for line in map(_with_label_joined, lines):
        if rows and _goes_on_in_last_cell(rows[-1], line):
            rows[-1] = _extended(rows[-1], line)
            continue
        # The next cell of a row begins to the right, and back at the row's top.
        beside = 0
        while beside < len(rows) and _is_beside(rows[-1 - beside], line, rows[-1].bottom):
            beside += 1
        if beside and _begin_a_row(rows[-beside:], line):
            row, *below = rows[-beside:]
            for each in below:
                row = _extended(row, each)
            rows[-beside:] = [replace(row, cells=row.cells + line.cells, bottom=max(row.bottom, line.bottom))]
        else:
            rows.append(line)
    return rows


def _with_label_joined(line: Line) -> Line:
    """The gap after an item's number does not make a table."""
    if len(line.cells) == 2 and LABEL.fullmatch(line.cells[0].text):
        return replace(line, cells=[Cell(line.text, line.left, line.right)])
    return line


def _begin_a_row(lines: list[Line], next_cell: Line) -> bool:
    """Only the first may have several cells. And a column of the page is much taller than a cell."""
    first, *below = lines
    is_level = first.top - next_cell.top < MOST_LINES_OF_A_CELL / 2 * first.size
    return is_level and len(lines) <= MOST_LINES_OF_A_CELL and all(len(each.cells) == 1 for each in below)


def _is_beside(earlier: Line, line: Line, lowest: float) -> bool:
    """A centred cell begins as far below its row's top as the cell before it reaches below that."""
    reach = max(0.0, lowest - line.top)
    return earlier.right < line.left and earlier.bottom > line.top - reach - line.size / 2


def _goes_on_in_last_cell(row: Line, line: Line) -> bool:
    if len(row.cells) < 2 or len(line.cells) > 1 or line.left <= row.cells[-2].right:
        return False
    last = row.cells[-1]
    # A short cell, such as a price, was not wrapped. What stands under it is the next row's.
    could_wrap = last.right - last.left > 5 * line.size
    return could_wrap and last.overlap(line.cells[0]) > 0 and row.top < line.top < row.bottom + 1.6 * line.size


def _extended(row: Line, line: Line) -> Line:
    cells = [*row.cells[:-1], row.cells[-1].followed_by(line.cells[0])]
    return replace(row, cells=cells, bottom=max(row.bottom, line.bottom))


def grid_of(rows: list[Line]) -> list[list[str]] | None:
    """The fullest rows show where the columns are. None if they do not agree, as the gaps in justified prose do not."""
    count = max(len(row.cells) for row in rows)
    fullest = [row.cells for row in rows if len(row.cells) == count]
    columns = [
        Cell("", min(cell.left for cell in cells), max(cell.right for cell in cells))
        for cells in zip(*fullest, strict=True)
    ]
    if len(rows) < 2 or any(first.right > second.left for first, second in pairwise(columns)):
        return None
    grid = [[""] * count for _ in rows]
    for texts, row in zip(grid, rows, strict=True):
        for cell in row.cells:
            overlaps = [cell.overlap(column) for column in columns]
            index = overlaps.index(max(overlaps))
            texts[index] = f"{texts[index]} {cell.text}".strip()
    return grid
