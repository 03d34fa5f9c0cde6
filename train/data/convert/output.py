"""What a conversion leaves in the cache: the rows, the line that each came from, and notes for the user."""

import json
import struct
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mindling.files import read_json, write_json
from mindling.train.data.convert.cache import cached

CHUNK_BYTES = 1 << 20
MAX_ROW_BYTES = 32 << 20
LINE_NUMBER = struct.Struct("<Q")
MANY_SMALL_FILES = "small files"
"""The format of what is joined from them."""

# A row for the new file, and the line where it began in the old one.
Rows = Iterator[tuple[bytes, int]]
BAD_ROW = b"\0"
"""In a converted file, this begins a line that gives the reason why there is no row."""


@dataclass
class Notes:
    remarks: list[str] = field(default_factory=list)
    parts: list[tuple[int, str, str]] = field(default_factory=list)
    """For each file or sheet that went into it: the rows before it, its name and its format."""
    skipped: dict[str, str] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    """The skipped files that could not be opened."""
    rows: int = 0
    """0 for jsonl, whose rows stay on their lines."""

    def begin(self, name: str, format: str) -> None:
        self.parts.append((self.rows, name, format))

    def remark(self, text: str) -> None:
        if text not in self.remarks and len(self.remarks) < 5:
            self.remarks.append(text)


def as_row(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def bad_row(reason: str) -> bytes:
    return BAD_ROW + reason.encode()


def write_rows(origin: Sequence[Path], step: str, rows: Rows, notes: Notes, most_bytes: float) -> tuple[Path, Notes]:
    """`rows` fill in `notes` as they come. They are not asked for if the cache has them."""

    def write(target: Path) -> None:
        size = 0
        with target.open("wb") as data, target.with_name("lines").open("wb") as lines:
            for row, line in rows:
                lines.write(LINE_NUMBER.pack(line))
                notes.rows += 1
                if (size := size + data.write(row + b"\n")) >= most_bytes:
                    break
        write_json(target.with_name("notes.json"), asdict(notes))

    path = cached(origin, f"rows {step} {most_bytes}", write)
    return path, Notes(**read_json(path.with_name("notes.json")))


def original_line(converted: Path, line: int) -> int:
    with converted.with_name("lines").open("rb") as lines:
        lines.seek((line - 1) * LINE_NUMBER.size)
        return int(LINE_NUMBER.unpack(lines.read(LINE_NUMBER.size))[0])
