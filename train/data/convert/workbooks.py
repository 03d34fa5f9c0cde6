"""Excel workbooks. A sheet is held in memory whole, so its size is checked first."""

import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import islice
from pathlib import Path
from typing import IO, Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from mindling.errors import MindlingError
from mindling.train.data.convert.output import CHUNK_BYTES, Notes, Rows
from mindling.train.data.convert.tables import SAMPLE_ROWS, Cells, find_header, under_header

MOST_UNPACKED_BYTES, MOST_CELLS = 200 << 20, 10_000_000
FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>')
NUMBER_FORMAT = re.compile(r"([^#0?,.]*)([#,0]*0)(\.0+)?([^#0?,.]*)")
FAULTS = (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, KeyError, TypeError, ValueError)
CURE = "Save each sheet as CSV UTF-8, which may have any size."


def workbook_rows(path: Path, name: str, known: Collection[str], notes: Notes) -> Rows:
    """The rows of every visible sheet. Where some have usual names in their header, the others are notes."""
    try:
        _refuse_large(path, name)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            tables = [
                title for title in visible if len(visible) > 1 and _has_known_header(book, title, known)
            ] or visible
            for title in book.sheet_names:
                label = name if len(book.sheet_names) == 1 else f"{name} [{title}]"
                if title in tables:
                    notes.begin(label, "xlsx")
                    yield from under_header(_cells(path, book, title), known, notes)
                else:
                    notes.skipped[label] = "a sheet with no usual header" if title in visible else "a hidden sheet"
    except FAULTS as error:
        raise MindlingError(f"{name} is a damaged or locked workbook ({error}). {CURE}") from None


def _has_known_header(book: CalamineWorkbook, title: str, known: Collection[str]) -> bool:
    sheet = book.get_sheet_by_name(title)
    rows = ([str(value) for value in row] for row in (sheet.iter_rows() if sheet.start else ()) if any(row))
    return find_header(list(islice(rows, SAMPLE_ROWS)), known).known > 0


def _cells(path: Path, book: CalamineWorkbook, title: str) -> Iterator[Cells]:
    sheet = book.get_sheet_by_name(title)
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    has_numbers = any(not isinstance(value, str) for row in rows for value in row)
    formats = _number_formats(path, title) if has_numbers else {}
    rows = [[_as_shown(value, formats.get((y, x), "")) for x, value in enumerate(row)] for y, row in enumerate(rows)]
    # A merged cell has its value at its top left, and serves all its rows. Across columns it stays one cell.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row) and any(row):
                row[left] = rows[top][left]
    first_column = sheet.start[1] if sheet.start else 0
    for line, row in enumerate(rows, start=1):
        yield row[first_column:], line


def _number_formats(path: Path, title: str) -> dict[tuple[int, int], str]:
    """By row and column. calamine is far quicker than openpyxl, but gives only the values."""
    import openpyxl

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        sheet = openpyxl.load_workbook(file, read_only=True, data_only=True)[title]
        sheet.reset_dimensions()
        numbers = (cell for row in sheet.iter_rows() for cell in row if not isinstance(cell.value, str | None))
        return {(cell.row - 1, cell.column - 1): cell.number_format for cell in numbers}


def _as_shown(value: Any, number_format: str) -> str:
    """As Excel shows it, but with dates in one order."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.time) and "s" not in number_format:
        return f"{value:%H:%M}" if "hh" in number_format else f"{value.hour}:{value:%M}"
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ", "auto" if "s" in number_format else "minutes")
    if not isinstance(value, int | float):
        return str(value).replace("\r\n", "\n")
    # Of a format's sections, the first is for positive numbers. Its colours, padding and quotes are not shown.
    pattern = re.sub(r'\[\$([^-\]]*)[^\]]*\]|\[[^\]]*\]|[_*].|["\\]', r"\1", number_format.partition(";")[0])
    plain = f"{value:.15g}"  # Excel stores 7 as 7.0, and shows 15 digits.
    if not (match := NUMBER_FORMAT.fullmatch(pattern)):
        return plain
    before, whole, decimals, after = match.groups(default="")
    number = abs(Decimal(plain)) * (100 if "%" in after else 1)
    width = whole.count("0") + len(decimals)
    with localcontext(rounding=ROUND_HALF_UP):
        digits = f"{number:0{width}{',' * (',' in whole)}.{decimals.count('0')}f}"
    return f"{'-' * (value < 0)}{before}{digits}{after}"


def _refuse_large(path: Path, name: str) -> None:
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
        if sum(part.file_size for part in parts) > MOST_UNPACKED_BYTES:
            raise MindlingError(f"{name} unpacks to more than the limit of {MOST_UNPACKED_BYTES >> 20} MiB. {CURE}")
        for part in parts:
            with archive.open(part) as sheet:
                if "sheets/" in part.filename and _area(sheet) > MOST_CELLS:
                    raise MindlingError(
                        f"{name} has a sheet that spans more than the limit of {MOST_CELLS:,} cells, counting the "
                        f"empty ones up to its farthest. {CURE}"
                    )


def _area(sheet: IO[bytes]) -> int:
    """The size that a sheet declares may be false, so its cells are looked at."""
    rows, letters, tail = 0, {b"A"}, b""
    while chunk := sheet.read(CHUNK_BYTES):
        cells, tail = FILLED_CELL.findall(tail + chunk), chunk[-1000:]
        letters |= {column for column, _ in cells}
        rows = max([rows, *(int(row) for _, row in cells)])
    return rows * max(sum((letter - 64) * 26**place for place, letter in enumerate(each[::-1])) for each in letters)
