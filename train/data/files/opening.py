"""Opening files as sources: unpacking, decoding and converting whatever needs it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mindling.console import Progress
from mindling.errors import MindlingError
from mindling.train.data.files import cache, columnar, convert, detect, json_arrays, prose, tables, workbooks
from mindling.train.data.files.convert import Notes, Rows
from mindling.train.data.files.selection import MARKUP_SUFFIXES, suffix_of
from mindling.train.data.files.sources import Source
from mindling.train.options.data import DataOptions

BINARY_LAYOUTS = ("Parquet", "Arrow", "xlsx")
UNITS = {
    "line": "a document for each line",
    "paragraph": "a document for each paragraph",
    "file": "a document for each file",
    "marker": "a document between each two separators",
}


class Recognised(NamedTuple):
    path: Path
    format: str
    rows: Rows | None = None
    """None if the file can be read in place. Nothing is converted until these are asked for."""
    is_plain_text: bool = False
    depends_on: object = None
    """What else decides the conversion, and so belongs in its key in the cache."""
    joined: Sequence[Path] = ()
    """The files that the rows come from, if they are many."""


@dataclass(frozen=True)
class Opener:
    options: DataOptions
    most_bytes: float = math.inf
    """Convert no more than this of a file."""

    def __post_init__(self) -> None:
        cache.evict()

    def open(self, path: Path, was_named: bool = True) -> Source:
        name, notes = str(path), Notes()
        found = self._recognise(path, notes, in_folder=not was_named)
        is_partial = found.path != path and found.path.stat().st_size >= 2 * self.most_bytes
        source = self._source(name, found, notes, was_named)
        source.is_partial |= is_partial
        return source

    def pack(self, paths: Sequence[Path], name: str) -> Source:
        """Many small files as one source, so that from then on they cost no more than one large file."""
        notes = Notes()
        packed = Recognised(paths[0], "small files", self._rows_of_all(paths, name, notes), joined=paths)
        depends_on = self.options.columns, self.options.text_unit, self.options.encoding
        source = self._source(name, packed._replace(depends_on=depends_on), notes, was_named=False)
        cache.evict()
        return source

    @cached_property
    def _known(self) -> set[str]:
        return self.options.parsed_columns().known

    def _source(self, name: str, found: Recognised, notes: Notes, was_named: bool) -> Source:
        path, is_converted = found.path, found.rows is not None
        if found.rows is not None:
            step = f"{found.format} {self.options.text_key} {found.depends_on}"
            path = convert.as_jsonl(found.joined or path, step, found.rows, notes, self.most_bytes)
            notes = Notes.beside(path)
        size = path.stat().st_size
        source = Source(name, path, size, found.format, found.is_plain_text, is_converted, notes=notes)
        source.was_named, source.is_partial = was_named, is_converted and size >= self.most_bytes
        return source

    def _rows_of_all(self, paths: Sequence[Path], name: str, notes: Notes) -> Rows:
        with Progress(f"Reading {name}", len(paths)) as progress:
            for path in paths:
                progress.advance(1)
                own = Notes()
                try:
                    found = self._recognise(path, own, in_folder=True, among_many=True)
                    rows = list(found.rows or self._lines(found))
                except (MindlingError, OSError) as error:
                    notes.skipped[str(path)] = reason_in(error, path)
                    notes.damaged.append(str(path))
                    continue
                notes.skipped |= own.skipped if rows else {str(path): "empty"}
                notes.remarks += [remark for remark in own.remarks if remark not in notes.remarks][
                    : 5 - len(notes.remarks)
                ]
                if rows:
                    notes.begin(str(path), found.format)
                    yield from rows

    def _lines(self, found: Recognised) -> Rows:
        if found.is_plain_text:
            return prose.text_rows(found.path, found.path.name, "line", self.options.text_key)
        lines = enumerate(found.path.read_bytes().split(b"\n"), start=1)
        return ((line, number) for number, line in lines if line.strip())

    def unwrapped(self, path: Path) -> tuple[Path, str | None, list[str]]:
        """The file unpacked and, if it is text, as UTF-8. With it come its binary layout and what was around it."""
        name, wrappers = str(path), list[str]()
        # Servers sometimes compress a compressed file again; more layers than that are not data.
        while (container := detect.container(path, name)) not in (None, *BINARY_LAYOUTS) and len(wrappers) < 3:
            wrappers.append(str(container))
            is_text = suffix_of(name) not in (".parquet", ".arrow", ".xlsx")
            path = convert.unpack(path, name, str(container), 2 * self.most_bytes if is_text else math.inf)
        if container not in BINARY_LAYOUTS:
            encoding, head = detect.encoding(path, name, self.options.encoding), detect.read_head(path)
            if encoding != "utf-8" or (b"\r" in head and b"\n" not in head):
                wrappers.append(encoding)
                path = convert.transcode(path, name, encoding, 2 * self.most_bytes)
        return path, container, wrappers

    def _recognise(self, path: Path, notes: Notes, in_folder: bool, among_many: bool = False) -> Recognised:
        name, (path, container, wrappers) = str(path), self.unwrapped(path)
        if container == "Parquet":
            found = Recognised(path, container, columnar.parquet_rows(path, name))
        elif container == "Arrow":
            found = Recognised(path, container, columnar.arrow_rows(path, name))
        elif container == "xlsx":
            rows = workbooks.workbook_rows(path, name, self._known, notes)
            found = Recognised(path, container, rows, depends_on=(name, self.options.columns))
        else:
            found = self._rows(path, name, notes) or self._prose(path, name, in_folder, among_many)
        return found._replace(format=f"{found.format} ({', '.join(wrappers)})") if wrappers else found

    def _rows(self, path: Path, name: str, notes: Notes) -> Recognised | None:
        """JSON or a table. None for prose."""
        suffix = suffix_of(name)
        if suffix in MARKUP_SUFFIXES:
            return None
        layout, head = detect.layout(path, name), detect.head_text(path)
        if layout == "JSON" or json_arrays.may_be_wrapped(head, self._known):
            rows = json_arrays.unwrapped_rows(path, name, self._known, notes)
            return Recognised(path, "JSON", rows, depends_on=head.startswith("{") and self.options.columns)
        may_be_table = not head.startswith(("{", "[{")) and (
            self.options.text_unit == "auto" or suffix in (".csv", ".tsv")
        )
        if may_be_table and (delimiter := tables.delimiter_of(path, name, self._known)):
            rows = tables.csv_rows(path, name, delimiter, self._known, notes)
            return Recognised(
                path, f"a table with {tables.DELIMITERS[delimiter]}", rows, depends_on=self.options.columns
            )
        return Recognised(path, layout) if layout == "jsonl" else None

    def _prose(self, path: Path, name: str, in_folder: bool, among_many: bool) -> Recognised:
        unit, kind = str(self.options.text_unit), "plain text"
        if unit == "auto":
            unit, kind = prose.choose_unit(path, name, in_folder, among_many)
        rows = None if unit == "line" else prose.text_rows(path, name, unit, self.options.text_key)
        return Recognised(path, f"{kind}, {UNITS[unit]}", rows, is_plain_text=rows is None)


def reason_in(error: Exception, path: Path | str) -> str:
    """A refusal's message, without the name that it begins with."""
    return " ".join(str(error).removeprefix(f"{path} is ").replace(str(path), "it").split("\n")).rstrip(".")
