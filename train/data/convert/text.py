"""Bytes into text. A file decodes exactly, or is refused with its line."""

import codecs
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import charset_normalizer
from charset_normalizer.utils import identify_sig_or_bom
from fsspec.compression import compr

from mindling.console import Progress
from mindling.errors import MindlingError
from mindling.train.data.convert.cache import cached
from mindling.train.data.convert.output import CHUNK_BYTES, MAX_ROW_BYTES

HEAD_BYTES = 1 << 16


def read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def unpack(path: Path, name: str, compression: str, most_bytes: float = math.inf) -> Path:
    def chunks() -> Iterator[bytes]:
        try:
            # Not `fsspec.open`, which would take the brackets in a file's name for a glob.
            with path.open("rb") as packed, Progress(f"Unpacking {name}", path.stat().st_size) as progress:
                file = compr[compression](packed, mode="rb")
                while chunk := file.read(CHUNK_BYTES):
                    progress.advance(packed.tell() - progress.done)
                    yield chunk
        except Exception as error:  # Each kind of compression has errors of its own.
            raise MindlingError(f"{name} is a truncated or damaged archive ({error}). Fetch it again.") from None

    return _copy(path, compression, chunks(), most_bytes)


@dataclass(frozen=True)
class TextFile:
    path: Path
    name: str
    """The file as the user knows it."""
    encoding: str = "utf-8"

    @classmethod
    def of(cls, path: Path, name: str, requested: str | None) -> Self:
        """A byte-order mark or sound UTF-8 outranks `--encoding`, which may be meant for another file."""
        head = read_head(path)
        if marked := identify_sig_or_bom(head)[0]:
            return cls(path, name, codecs.lookup(marked).name)
        has_zeros = head[:64].count(0) > 2  # They are sound UTF-8, but mean UTF-16 or a binary file.
        if requested and (has_zeros or not _is_utf8(path)):
            return cls(path, name, codecs.lookup(requested).name)
        if has_zeros:
            raise MindlingError(f"{name} is not UTF-8 text. {encoding_advice(head)}")
        return cls(path, name)

    @cached_property
    def head(self) -> str:
        """The beginning, only to tell what kind of file this is. It may end in the middle of a character."""
        text = read_head(self.path).decode(self.encoding, "replace")
        return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")

    def lines(self) -> Iterator[str]:
        """With Windows' and old Macs' line ends as \\n."""
        count, size = 0, self.path.stat().st_size
        with self.path.open("rb") as raw, Progress(f"Converting {self.name}", size) as progress:
            file = io.TextIOWrapper(raw, self.encoding)
            try:
                while line := file.readline(MAX_ROW_BYTES):
                    count += line.endswith("\n")
                    if count % 1024 == 0:
                        progress.advance(raw.tell() - progress.done)
                    yield line
            except UnicodeError as error:
                raise self._refusal(error, count) from None

    def as_utf8(self, most_bytes: float = math.inf) -> Path:
        """The file itself, if it is UTF-8 with the usual line ends."""
        if self.encoding == "utf-8" and (b"\n" in (head := read_head(self.path)) or b"\r" not in head):
            return self.path
        return _copy(self.path, self.encoding, (line.encode() for line in self.lines()), most_bytes)

    def _refusal(self, error: UnicodeError, lines_read: int) -> MindlingError:
        # The error holds the chunk that was being decoded, which begins in the first line not yet read.
        chunk, start = getattr(error, "object", b""), getattr(error, "start", 0)
        line = lines_read + chunk[:start].count(b"\n") + 1
        found = f"{self.name} is not {self.encoding.upper()} text in line {line}. If that line is damaged, mend it."
        if self.encoding != "utf-8":
            return MindlingError(f"{found} Otherwise pass another --encoding.")
        lines = chunk[chunk.rfind(b"\n", 0, start) + 1 :]
        return MindlingError(f"{found} {encoding_advice(lines[: lines.rfind(10) + 1] or lines)}")


def encoding_advice(sample: bytes) -> str:
    """A guess only words the refusal, and comes with a line by which the user can judge it."""
    usual = "Chinese Windows uses gb18030 or big5, and Western Windows cp1252."
    match = charset_normalizer.from_bytes(sample).best()
    if match is None or match.encoding in ("ascii", "utf_8"):
        return f"If it is text in another encoding, name that with --encoding: {usual}"
    guess = codecs.lookup(match.encoding).name
    line = max(str(match).splitlines()[:20], key=lambda line: sum(not char.isascii() for char in line), default="")
    start = max(0, next((index for index, char in enumerate(line) if not char.isascii()), 0) - 40)
    return (
        f"As {guess}, one of its lines reads: {line[start : start + 120].strip()}\n"
        f"If that is right, pass --encoding {guess}. If it is garbled, name the encoding that the file was saved in: "
        f"{usual}"
    )


def _is_utf8(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8") as file:
            while file.read(CHUNK_BYTES):
                pass
    except UnicodeError:
        return False
    return True


def _copy(path: Path, step: str, chunks: Iterator[bytes], most_bytes: float) -> Path:
    def write(target: Path) -> None:
        size = 0
        with target.open("wb") as output:
            for chunk in chunks:
                if size >= most_bytes:
                    output.write(chunk.partition(b"\n")[0])
                    break
                size += output.write(chunk)

    return cached([path], f"{step} {most_bytes}", write)
