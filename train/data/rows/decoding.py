"""One line of a source as a JSON value."""

import json
from typing import Any

from mindling.train.data.convert.output import BAD_ROW, MAX_ROW_BYTES
from mindling.train.data.files.blocks import Line
from mindling.train.data.files.sources import Source
from mindling.train.data.rows.examples import BadRowError

MAX_NESTING = 100
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep"
NOT_UTF8 = "the row is cut off or in another encoding (see --encoding)"
BLANK = object()
# Not strict: a raw tab inside a string is harmless. NaN is how pandas writes an empty cell.
DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None)


def decode_line(line: Line, source: Source) -> Any:
    """The row, or `BLANK`."""
    if not (text := _decode(line)):
        return BLANK
    if source.notes.rows and text.startswith(BAD_ROW.decode()):
        raise BadRowError(text[len(BAD_ROW) :])
    return _parse(text)


def _decode(line: Line) -> str:
    """The line's text, or nothing for a blank line."""
    if line.content is None:
        raise BadRowError(f"the row is over the limit of {MAX_ROW_BYTES >> 20} MiB; split it into several")
    try:
        # Joining files with `cat` leaves byte-order marks in the middle.
        text = line.content.decode().lstrip("\ufeff").rstrip("\r\n")
    except UnicodeDecodeError:
        raise BadRowError(NOT_UTF8) from None
    return "" if text.isspace() else text


def _parse(text: str) -> Any:
    try:
        row = DECODER.decode(text)
    except RecursionError:
        raise BadRowError(TOO_DEEP) from None
    except ValueError as error:
        if not text.lstrip().startswith(("{", "[")):
            raise BadRowError("the row is not JSON (a file of plain text needs a name that ends in .txt)") from None
        raise BadRowError(f"the row is not valid JSON ({getattr(error, 'msg', error)})") from None
    if text.count("[") + text.count("{") > MAX_NESTING and _nesting(row) > MAX_NESTING:
        raise BadRowError(TOO_DEEP)
    return row


def _nesting(row: Any) -> int:
    depth, level = 0, [row]
    while level := [value for value in level if isinstance(value, dict | list)]:
        depth += 1
        level = [child for value in level for child in (value.values() if isinstance(value, dict) else value)]
    return depth
