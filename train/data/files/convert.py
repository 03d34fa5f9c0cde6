"""Rewriting, once, what cannot be read out of order. Each step reads one file and writes another."""

import bz2
import codecs
import gzip
import io
import lzma
import math
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO, Self

import pyarrow

from mindling.console import Progress
from mindling.errors import MindlingError
from mindling.files import read_json, write_json
from mindling.train.data.files.cache import cached

CHUNK_BYTES = 1 << 20
MAX_ROW_BYTES = 32 << 20
LINE_NUMBER = struct.Struct("<Q")

# A row for the new file, and the line where it began in the old one.
Rows = Iterator[tuple[bytes, int]]
BAD_ROW = b"\0"
"""In a converted file, this begins a line that gives the reason why there is no row."""


@dataclass
class Notes:
    """What a conversion has found out. It is kept beside the converted file."""

    remarks: list[str] = field(default_factory=list)
    parts: list[tuple[int, str, str]] = field(default_factory=list)
    """For each file or sheet that went into it: the rows before it, its name and its format."""
    skipped: dict[str, str] = field(default_factory=dict)
    damaged: list[str] = field(default_factory=list)
    """The skipped files that could not be opened."""
    rows: int = 0

    def begin(self, name: str, format: str) -> None:
        self.parts.append((self.rows, name, format))

    @classmethod
    def beside(cls, converted: Path) -> Self:
        file = converted.with_name("notes.json")
        return cls(**read_json(file)) if file.exists() else cls()


def bad_row(reason: str) -> bytes:
    return BAD_ROW + reason.encode()


def unpack(path: Path, name: str, kind: str, most_bytes: float = math.inf) -> Path:
    openers: dict[str, Callable[[BinaryIO], io.BufferedIOBase]] = {
        "gzip": lambda file: gzip.GzipFile(fileobj=file),
        "bzip2": bz2.BZ2File,
        "xz": lzma.LZMAFile,
        "zstd": lambda file: pyarrow.CompressedInputStream(file, "zstd"),
    }

    def chunks(file: BinaryIO) -> Iterator[bytes]:
        try:
            stream = openers[kind](file)
            while chunk := stream.read(CHUNK_BYTES):
                yield chunk
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise MindlingError(f"{name} is a truncated or damaged {kind} archive ({error}). Fetch it again.") from None

    return _copy(path, kind, f"Unpacking {name}", chunks, most_bytes)


def transcode(path: Path, name: str, encoding: str, most_bytes: float = math.inf) -> Path:
    """To UTF-8. Bytes that do not decode leave a byte that UTF-8 rejects, so that only their row is lost."""
    codecs.register_error("mindling-bad-row", lambda error: ("\udcff", getattr(error, "end", 0)))

    def chunks(file: BinaryIO) -> Iterator[bytes]:
        try:
            with io.TextIOWrapper(file, encoding, errors="mindling-bad-row") as text:
                while chunk := text.read(CHUNK_BYTES):
                    yield chunk.encode(errors="surrogateescape")
        except UnicodeError as error:
            raise MindlingError(f"{name} is not {encoding} ({error}). Pass another --encoding.") from None

    return _copy(path, encoding, f"Decoding {name}", chunks, most_bytes)


def as_jsonl(
    origin: Path | Sequence[Path], step: str, rows: Rows, notes: Notes | None = None, most_bytes: float = math.inf
) -> Path:
    """Write one row a line, and beside it each row's original line, so that a bad row can be found."""
    found = notes or Notes()

    def write(target: Path) -> None:
        size = 0
        with target.open("wb") as data, target.with_name("lines").open("wb") as lines:
            for row, line in rows:
                lines.write(LINE_NUMBER.pack(line))
                found.rows += 1
                if (size := size + data.write(row + b"\n")) >= most_bytes:
                    break
        if found.remarks or found.parts or found.skipped:
            write_json(target.with_name("notes.json"), asdict(found))

    return cached(origin, f"{step} {most_bytes}", write)


def original_line(converted: Path, line: int) -> int:
    with converted.with_name("lines").open("rb") as lines:
        lines.seek((line - 1) * LINE_NUMBER.size)
        return int(LINE_NUMBER.unpack(lines.read(LINE_NUMBER.size))[0])


def _copy(path: Path, step: str, label: str, chunks: Callable[[BinaryIO], Iterator[bytes]], most_bytes: float) -> Path:
    def write(target: Path) -> None:
        with path.open("rb") as file, target.open("wb") as output, Progress(label, path.stat().st_size) as progress:
            for chunk in chunks(file):
                if output.tell() >= most_bytes:
                    output.write(chunk.partition(b"\n")[0])
                    break
                output.write(chunk)
                progress.advance(file.tell() - progress.done)

    return cached(path, f"{step} {most_bytes}", write)
