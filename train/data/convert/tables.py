"""Tables: finding the header, and reading CSV. Every cell stays text, so `00420` keeps its zeros."""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from mindling.train.data.convert.kinds import suffix_of
from mindling.train.data.convert.output import MAX_ROW_BYTES, Notes, Rows, as_row, bad_row
from mindling.train.data.convert.text import TextFile
from mindling.train.options.columns import plain_name

DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
SAMPLE_ROWS = 50
BLANK_CELL = re.compile(r"(:?-{3,}:?)?")  # Markdown draws a line under the header.
FORMULA_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"}
BROKEN_QUOTES = "the row has a quote that is never closed, or text after a closing one; write a quote in a cell twice"

# A row's cells, or None if they cannot be told apart, and the line where it begins.
Cells = tuple[list[str] | None, int]


class Header(NamedTuple):
    rows_above: int
    names: list[str] | None
    """None if the table begins with data."""
    known: int
    """How many of the names have a role."""


def find_header(rows: list[list[str]], known: Collection[str]) -> Header:
    """The first row with usual names, or else the first that is as wide as the rest. A title is narrower."""
    filled = [[cell for cell in row if cell] for row in rows]
    width = max(Counter(map(len, filled)).items(), key=lambda pair: (pair[1], pair[0]), default=(1, 0))[0]
    hits = [sum(plain_name(cell) in known for cell in cells if _may_be_a_name(cell)) for cells in filled]
    if (index := next((i for i, count in enumerate(hits[:20]) if count >= min(2, width)), None)) is not None:
        return Header(index, rows[index], hits[index])
    for index, cells in enumerate(filled):
        is_caption = any(re.match(r"\d{4}[-/年.]\d|.*[:：]$", cell) for cell in cells) and any(hits[index + 1 : 20])
        if len(cells) >= max(width - 1, min(2, width)) and not is_caption:
            is_data = any(len(cell) > 64 or cell.endswith(tuple(".?!。？！")) for cell in cells)
            is_data |= any(map(str.isdigit, known))  # --columns names the columns by number.
            return Header(index, None if is_data and not hits[index] else rows[index], hits[index])
    return Header(0, None, 0)


def _may_be_a_name(cell: str) -> bool:
    """A number is data, even where `--columns` names a column by the same one."""
    return len(cell) < 100 and not cell.isdigit()


def under_header(table: Iterable[Cells], known: Collection[str], notes: Notes) -> Rows:
    rows = ((cells and [cell.strip() for cell in cells], line) for cells, line in table)
    rows = ((cells, line) for cells, line in rows if cells is None or not all(map(BLANK_CELL.fullmatch, cells)))
    sample = list(islice(rows, SAMPLE_ROWS))
    header = find_header([cells or [] for cells, _ in sample], known)
    if header.rows_above:
        notes.remark(f"what stands above line {sample[header.rows_above][1]} is taken for a title")
    if header.names is None:
        notes.remark("it has no header, so its columns are called 1, 2 and so on")
    names = _distinct(header.names or [])
    for cells, line in chain(sample[header.rows_above + bool(names) :], rows):
        if cells is None:
            yield bad_row(BROKEN_QUOTES), line
        elif names and any(cells[len(names) :]):
            yield bad_row("the row has more cells than the header; put quotes around a cell with a separator"), line
        elif cells != header.names:  # Files that were joined repeat it.
            keys = names or [str(number) for number in range(1, len(cells) + 1)]
            if not FORMULA_ERRORS.isdisjoint(cells):
                notes.remark("a cell with a formula's error, such as #N/A, counts as empty")
                cells = ["" if cell in FORMULA_ERRORS else cell for cell in cells]
            yield as_row({key: cell for key, cell in zip(keys, cells, strict=False) if cell}), line


def _distinct(names: list[str]) -> list[str]:
    """A column with no name, or with one that is taken, gets its number. An unnamed first one is pandas' index."""
    distinct: list[str] = []
    for number, name in enumerate(names, start=1):
        is_taken = plain_name(name) in map(plain_name, distinct)
        distinct.append(f"{name}_{number}" if is_taken else name or (str(number) if number > 1 else "index"))
    return distinct


def delimiter_of(file: TextFile, known: Collection[str]) -> str | None:
    """None if the file is not a table. Without a table's suffix, it needs a header and even rows to be one."""
    lines, fits = re.findall(r".*\n|.+", file.head), {}
    is_named = suffix_of(file.name) in (".csv", ".tsv")
    for delimiter in DELIMITERS:
        if not is_named and not any(delimiter in line for line in lines[:20]):
            continue
        found = (cells for cells, _ in _split(iter(lines), delimiter) if cells is None or any(cells))
        rows = [[cell.strip() for cell in cells or []] for cells in islice(found, SAMPLE_ROWS)]
        header = find_header(rows, known)
        widths = [len(row) for row in rows[header.rows_above :]]
        even = widths.count(widths[0]) / len(widths) if widths else 0
        is_short = all(re.fullmatch(r"[\w ]{0,30}", cell, flags=re.ASCII) for cell in header.names or ["?"])
        has_header = header.known >= 2 or (
            header.known and is_short and not header.rows_above and f"{delimiter} " not in lines[0]
        )
        if is_named or (has_header and len(widths) > 1 and widths[0] > 1 and even >= 0.8):
            fits[delimiter] = header.known, bool(widths) and widths[0] > 1 and even > 0.5, even
    return max(fits, key=fits.__getitem__, default=None)


def even_delimiter(file: TextFile, delimiters: str) -> str | None:
    """The first of these that parts nearly every line into the same number of cells."""
    lines = [line.strip(" \t") for line in file.head.split("\n") if line.strip()][:SAMPLE_ROWS]
    for delimiter in delimiters if lines else "":
        widths = Counter(len(cells or []) for cells, _ in _split(iter(lines), delimiter))
        width, count = widths.most_common(1)[0]
        if width > 1 and count >= 0.8 * widths.total():
            return delimiter
    return None


def csv_rows(file: TextFile, delimiter: str, known: Collection[str], notes: Notes) -> Rows:
    lines = (line.lstrip("\ufeff") for line in file.lines())
    return under_header(_split(lines, delimiter), known, notes)


def _split(lines: Iterator[str], delimiter: str) -> Iterator[Cells]:
    """A stray quote would swallow the lines after it, so after an error they are read again."""
    csv.field_size_limit(MAX_ROW_BYTES)
    again, used, number = deque[str](), list[str](), 1

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            used.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                if (
                    delimiter == "\t"
                    and len(used) > 1
                    and {line.count("\t") for line in used} == {len(cells) - 1} != {0}
                ):
                    raise csv.Error  # Each line is a whole row, so the quotes that joined them were only text.
                yield cells, number
                number += len(used)
                used.clear()
            return
        except csv.Error:
            # Files with tabs often quote nothing, so that a quote there is only text.
            yield used[0].split("\t") if delimiter == "\t" else None, number
            again.extendleft(reversed(used[1:]))
            number += 1
            used.clear()
