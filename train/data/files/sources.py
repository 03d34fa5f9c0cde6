"""A source is a file of plain rows: one of the user's, or its conversion."""

import os
from bisect import bisect_left
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from mindling.console import Progress, say
from mindling.errors import MindlingError
from mindling.train.data.convert import cache
from mindling.train.data.convert.output import CHUNK_BYTES, MANY_SMALL_FILES, Notes, original_line

FINGERPRINT_PLACES = 64


def fingerprint_of(path: Path, size: int | None = None) -> str:
    """Follows the content and not the name. Up to 64 MiB it covers every byte; beyond, evenly spread samples."""
    digest, chunk, size = xxhash.xxh3_64(), CHUNK_BYTES, path.stat().st_size if size is None else size
    stride = max(chunk, (size - chunk) // (FINGERPRINT_PLACES - 1))
    with path.open("rb") as file:
        for offset in range(0, size, stride):
            file.seek(offset)
            digest.update(file.read(min(chunk, size - offset)))
    return f"{size}-{digest.hexdigest()}"


@dataclass
class Watch:
    """What a file was like when it was last found unchanged."""

    status: os.stat_result
    fingerprint: str
    digest: str


@dataclass(eq=False)
class Source:
    name: str
    """The file as the user knows it."""
    path: Path
    """The file that is read: the same one, or its conversion in the cache."""
    size: int
    format: str
    notes: Notes = field(default_factory=Notes)
    entry: int = 0
    """Which entry of `--data_path` it comes from."""
    was_named: bool = True
    """Whether the user named the file itself, rather than its folder."""
    is_partial: bool = False
    """Only its beginning was converted, for a quick look."""
    cut_lines: dict[int, int] = field(default_factory=dict)
    """The long documents that are read from another source, in pieces: where each line begins, and where it ends."""
    holds_pieces: bool = False
    watch: Watch | None = None
    _lines_before_chunk: list[int] = field(default_factory=lambda: [0])

    def __post_init__(self) -> None:
        cache.READERS[self] = self.path

    @property
    def parts(self) -> list[tuple[str, str]]:
        """The name and format of each of the user's files or sheets in it. Many small files share one source."""
        return [(name, format) for _, name, format in self.notes.parts] or [(self.name, self.format)]

    @property
    def files(self) -> list[str]:
        return [name for name, _ in self.parts] if self.format == MANY_SMALL_FILES else [self.name]

    def fingerprint(self) -> str:
        return fingerprint_of(self.path, self.size)

    def digest(self) -> str:
        """A hash of every byte. For a large file it is kept, until the file is touched."""
        if self.size <= FINGERPRINT_PLACES * CHUNK_BYTES:
            return self.fingerprint()

        def write(target: Path) -> None:
            digest = xxhash.xxh3_64()
            with self.path.open("rb") as file, Progress(f"Checking {self.name}", self.size) as progress:
                while chunk := file.read(min(CHUNK_BYTES, self.size - file.tell())):
                    digest.update(chunk)
                    progress.advance(len(chunk))
            target.write_text(digest.hexdigest())

        return cache.cached([self.path], f"digest {self.size}", write).read_text()

    def start_watching(self) -> None:
        self.watch = Watch(self.path.stat(), self.fingerprint(), self.digest())

    def refuse_changes(self) -> None:
        """Rows that are appended change nothing, since only the first `size` bytes are ever read."""
        status, watch = self.path.stat(), self.watch
        if watch is None:
            unchanged = status.st_size >= self.size
        elif (status.st_size, status.st_mtime_ns) == (watch.status.st_size, watch.status.st_mtime_ns):
            unchanged = True
        else:
            # A file that keeps growing cannot be hashed whole each time.
            grown = status.st_size > watch.status.st_size
            unchanged = self.fingerprint() == watch.fingerprint and (grown or self.digest() == watch.digest)
            if unchanged and grown and watch.status.st_size == self.size:
                say(f"{self.name} has grown. This run goes on without the new rows.", every_process=True)
            watch.status = status if unchanged else watch.status
        if not unchanged:
            raise MindlingError(f"{self.name} changed while it was being read. Put it back as it was, and run again.")

    def place_of(self, offset: int) -> tuple[str, int]:
        """The user's file, and the line in it, of the row at `offset`. Lines are counted only when a row is bad."""
        chunks, rest = divmod(offset, CHUNK_BYTES)
        counts = self._lines_before_chunk
        with self.path.open("rb") as file:
            file.seek(min(len(counts) - 1, chunks) * CHUNK_BYTES)
            while len(counts) <= chunks:
                counts.append(counts[-1] + file.read(CHUNK_BYTES).count(b"\n"))
            line = counts[chunks] + file.read(rest).count(b"\n") + 1
        parts = self.notes.parts
        name = parts[bisect_left(parts, line, key=lambda part: part[0]) - 1][1] if parts else self.name
        return name, original_line(self.path, line) if self.notes.rows else line
