"""JSON that is not a row on each line: an array, objects over several lines, or one object that holds the rows."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Literal

import ijson

from mindling.errors import MindlingError
from mindling.train.data.convert.output import Notes, Rows, bad_row
from mindling.train.data.convert.text import TextFile
from mindling.train.options.columns import plain_name

# How pandas' `to_json` begins: by column, by row number, or with the names apart from the values.
PANDAS = re.compile(r'\{\s*(?:"[^"]*"\s*:\s*\{\s*"\d+"\s*:|"\d+"\s*:\s*\{|"columns"\s*:\s*\[)')
MOST_PANDAS_BYTES, PIECE_BYTES = 200 << 20, 1 << 16
# Python writes an empty cell so, although JSON has no such word.
NAN = re.compile(r'(?<=[^\\]":) ?NaN\b')


def layout(file: TextFile, known: Collection[str]) -> Literal["jsonl", "JSON"] | None:
    """None for text that is no JSON."""
    head = file.head.strip()
    lines = [line.strip() for line in head.split("\n") if line.strip()][:100]
    # Inside an array, at most the last element is a line of JSON by itself.
    whole_rows = sum(isinstance(_parse(line), dict) for line in lines)
    if re.match(r'(\[\s*)+(\{|\]|"|null)', head) and whole_rows < 2 and not _is_list_row(lines):
        return "JSON"
    rows = sum(line.startswith(("{", "[{")) for line in lines)
    is_indented = re.search(r'\n[ \t]+"[^"\n]*":|\n\}', head) and _parse(lines[0]) is None
    if re.match(r'\{\s*"', head) and is_indented and rows * 2 <= len(lines):
        return "JSON"
    # One long line may be a row, or hold all of them.
    around_a_list = re.match(r'\{.*?"\s*:\s*\[\s*[{\[]', head)
    has_no_role = around_a_list and not _has_role(re.findall(r'"([^"]*)"\s*:', around_a_list[0]), known)
    if len(lines) == 1 and (has_no_role or PANDAS.match(head)):
        return "JSON"
    # Broken JSON must not be trained on as if it were prose.
    is_named = {suffix.lower() for suffix in Path(file.name).suffixes[-2:]} & {".jsonl", ".ndjson", ".json"}
    return "jsonl" if is_named or rows * 2 >= len(lines) else None


def json_rows(file: TextFile, known: Collection[str], notes: Notes) -> Rows:
    head = file.head.lstrip()
    prefix = "item" if head.startswith("[") else "" if PANDAS.match(head) else _prefix_of_rows(file, known, notes)
    if PANDAS.match(head) and file.path.stat().st_size > MOST_PANDAS_BYTES:
        raise MindlingError(
            f"{file.name} is a table in one object, of over {MOST_PANDAS_BYTES >> 20} MiB. Save it with "
            "to_json(orient='records', lines=True), which may have any size."
        )
    for value, line in _parsed(file, lambda found: ijson.items_coro(found, prefix, multiple_values=True)):
        for row in _rows_of_table(value) if PANDAS.match(head) else [value]:
            try:
                yield json.dumps(row, ensure_ascii=False, default=float).encode(), line
            except (RecursionError, ValueError):
                yield bad_row("the row is nested too deeply, or has a number that is too long"), line


def _prefix_of_rows(file: TextFile, known: Collection[str], notes: Notes) -> str:
    """In ijson's terms. One object in which no key has a role gives its largest list of objects."""
    keys, sizes = list[str](), Counter[str]()
    for (prefix, event, value), _ in _parsed(file, lambda found: ijson.parse_coro(found, multiple_values=True)):
        if not prefix:
            keys += [value] if event == "map_key" else []
            if _has_role(keys[-1:], known) or (event == "start_map" and keys):
                return ""
        elif keys[-1] in sizes or (prefix == f"{keys[-1]}.item" and event in ("start_map", "start_array")):
            sizes[keys[-1]] += 1
    if not sizes:
        return ""
    key = "train" if "train" in sizes else sizes.most_common(1)[0][0]
    others = ", ".join(repr(other[:40]) for other in keys if other != key)[:200]
    notes.remark(f"its rows are those under {key!r}" + (f", and not {others}" if others else ""))
    return f"{key}.item"


def _rows_of_table(table: Any) -> list[Any]:
    match table:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
        case dict() if all(isinstance(each, dict) for each in table.values()):
            numbers = dict.fromkeys(number for column in table.values() for number in column)
            if numbers and all(map(str.isdigit, numbers)):
                return [{name: column.get(number) for name, column in table.items()} for number in numbers]
            if all(map(str.isdigit, table)):
                return list(table.values())
    return [table]


def _parsed(file: TextFile, start: Callable[[Any], Any]) -> Iterator[tuple[Any, int]]:
    """What an ijson parser finds, each with the line where it begins. ijson counts no lines, so it is fed them."""
    found, number, begins, is_new_line = ijson.sendable_list(), 0, 0, True
    parser = start(found)
    try:
        for line in file.lines():
            number, is_new_line = number + is_new_line, line.endswith("\n")  # A very long one comes in parts.
            begins = begins or (number if line.lstrip().startswith("{") else 0)
            data = (NAN.sub("null", line) if "NaN" in line else line).lstrip("\ufeff").encode()
            for offset in range(0, len(data), PIECE_BYTES):
                parser.send(data[offset : offset + PIECE_BYTES])
                if found:
                    yield from ((each, begins or number) for each in found)
                    found.clear()
                    begins = 0
        parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        reason = str(error).removeprefix("b'").replace("\\n", "\n").partition("\n")[0].rstrip(".")
        raise MindlingError(
            f"{file.name} is JSON that is cut off or broken in line {number} ({reason}). Fetch it again, or mend it."
        ) from None
    yield from ((each, number) for each in found)


def _has_role(keys: Collection[str], known: Collection[str]) -> bool:
    return any(plain_name(key) in known for key in keys)


def _parse(line: str) -> object:
    try:
        return json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return None


def _is_list_row(lines: list[str]) -> bool:
    """Whether a leading `[` opens one row, a bare list of messages, rather than the whole file."""
    if len(lines) > 1 and isinstance(_parse(lines[0]), list):
        return True
    return bool(re.match(r'(?i)\[\s*\{\s*"(role|from)"', lines[0])) or (
        isinstance(first := _parse(lines[0]), list) and any(isinstance(x, dict) and "role" in x for x in first)
    )
