"""Telling what a file holds, and handing it to the converter for that. Clean jsonl is used where it lies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mindling.console import Progress
from mindling.errors import MindlingError
from mindling.train.data.convert import cache, columnar, json_files, kinds, prose, tables, workbooks
from mindling.train.data.convert.documents import main as documents
from mindling.train.data.convert.output import MANY_SMALL_FILES, Notes, Rows, write_rows
from mindling.train.data.convert.text import TextFile, unpack
from mindling.train.options.columns import Columns
from mindling.train.options.data import DataOptions

UNITS = {
    "line": "a document for each line",
    "paragraph": "a document for each paragraph",
    "file": "a document for each file",
    "marker": "a document between each two separators",
}


class Converted(NamedTuple):
    path: Path
    """A file of plain rows."""
    format: str
    notes: Notes
    is_partial: bool = False
    """Whether only the beginning was converted, for a quick look."""


class Conversion(NamedTuple):
    format: str
    rows: Rows | Path
    """Nothing is converted until the rows are asked for. jsonl has its path here instead."""
    depends_on: object = None
    """What else decides the rows, and so belongs in their key in the cache."""


@dataclass(frozen=True)
class Converter:
    options: DataOptions
    most_bytes: float = math.inf
    """Convert no more than this of a file."""

    def convert(self, path: Path, in_folder: bool = False) -> Converted:
        notes = Notes()
        found = self._conversion(path, notes, in_folder)
        if isinstance(found.rows, Path):
            is_partial = found.rows != path and found.rows.stat().st_size >= 2 * self.most_bytes
            return Converted(found.rows, found.format, notes, is_partial)
        return self._write([path], found.format, found.rows, found.depends_on, notes)

    def join(self, paths: Sequence[Path], name: str) -> Converted:
        """Many small files as one, so that from then on they cost no more than one large file."""
        notes, options = Notes(), self.options
        depends_on = options.columns, options.text_unit, bool(self._wants_chats), documents.has_libraries()
        joined = self._write(paths, MANY_SMALL_FILES, self._rows_of_all(paths, name, notes), depends_on, notes)
        cache.evict()  # This may take the place of an earlier copy, with fewer files.
        return joined

    def unpacked(self, path: Path) -> tuple[Path, list[str]]:
        """The file out of its compression, and that compression's name."""
        name, around = str(path), list[str]()
        # The beginning of a binary file is of no use by itself.
        is_binary = kinds.suffix_of(name) in kinds.DOCUMENT_SUFFIXES | {".parquet", ".arrow", ".xlsx"}
        # Servers sometimes compress a compressed file again; more layers than that are not data.
        while (compression := kinds.compression_of(path)) and len(around) < 3:
            around.append(compression)
            path = unpack(path, name, compression, math.inf if is_binary else 2 * self.most_bytes)
        return path, around

    @cached_property
    def _columns(self) -> Columns:
        return self.options.parsed_columns()

    @property
    def _wants_chats(self) -> bool | None:
        """None if the command takes either chats or text."""
        return {"pretrain": False, "sft": True, "grpo": True}.get(getattr(self.options, "stage", ""))

    def _write(self, paths: Sequence[Path], format: str, rows: Rows, depends_on: object, notes: Notes) -> Converted:
        step = f"{format} {self.options.text_key} {self.options.encoding} {depends_on}"
        path, notes = write_rows(paths, step, rows, notes, self.most_bytes)
        return Converted(path, format, notes, path.stat().st_size >= self.most_bytes)

    def _conversion(self, path: Path, notes: Notes, in_folder: bool, among_many: bool = False) -> Conversion:
        name, (path, around) = str(path), self.unpacked(path)
        match kind := kinds.kind_of(path, name):
            case ".parquet":
                found = Conversion("Parquet", columnar.parquet_rows(path, name))
            case ".arrow":
                found = Conversion("Arrow", columnar.arrow_rows(path, name))
            case ".xlsx":
                rows = workbooks.workbook_rows(path, name, self._columns.headers, notes)
                found = Conversion("xlsx", rows, (name, self.options.columns))
            case None:
                file = TextFile.of(path, name, self.options.encoding)
                around += [file.encoding] if file.encoding != "utf-8" else []
                found = self._json_or_table(file, notes) or self._prose(file, notes, in_folder, among_many)
            case _:
                # The files of a folder should give rows of one kind, unless chats are asked for.
                wants_chats = bool(self._wants_chats) if in_folder else self._wants_chats
                rows = documents.document_rows(path, name, kind, self.options, notes, wants_chats)
                depends_on = self.options.text_unit, wants_chats, self.options.columns
                found = Conversion(documents.KINDS[kind], rows, depends_on)
        return found._replace(format=f"{found.format} ({', '.join(around)})") if around else found

    def _json_or_table(self, file: TextFile, notes: Notes) -> Conversion | None:
        suffix, head, columns = kinds.suffix_of(file.name), file.head.lstrip(), self.options.columns
        if suffix in kinds.MARKUP_SUFFIXES | kinds.SUBTITLE_SUFFIXES:
            return None
        layout = json_files.layout(file, self._columns.known)
        if layout == "JSON":
            return Conversion(
                "JSON", json_files.json_rows(file, self._columns.known, notes), head[0] == "{" and columns
            )
        may_be_table = self.options.text_unit == "auto" or suffix in (".csv", ".tsv")
        if may_be_table and not head.startswith(("{", "[{")) and (delimiter := self._delimiter_of(file)):
            rows = tables.csv_rows(file, delimiter, self._columns.headers, notes)
            return Conversion(f"a table with {tables.DELIMITERS[delimiter]}", rows, columns)
        return Conversion(layout, file.as_utf8(2 * self.most_bytes)) if layout else None

    def _delimiter_of(self, file: TextFile) -> str | None:
        if delimiter := tables.delimiter_of(file, self._columns.headers):
            return delimiter
        # With no header and no table's name, even rows are a table only to someone who is looking for one.
        if self._columns.counts_columns:
            return tables.even_delimiter(file, "\t|;,")
        if self._wants_chats and not prose.holds_exchanges(file.head):
            return tables.even_delimiter(file, "\t")
        return None

    def _prose(self, file: TextFile, notes: Notes, in_folder: bool, among_many: bool) -> Conversion:
        unit, kind, lines = str(self.options.text_unit), "plain text", prose.prose_lines(file, notes)
        if unit == "auto":
            # To pretraining, questions and answers are text like any other.
            # `synthesize` reads each file of a folder as what it is, unless they are so many that they are joined.
            is_apart = not in_folder or (getattr(self.options, "stage", "") == "synthesize" and not among_many)
            is_plain = kinds.suffix_of(file.name) in kinds.TEXT_SUFFIXES and is_apart
            may_be_chats = is_plain if self._wants_chats is None else self._wants_chats
            if may_be_chats and prose.holds_exchanges(file.head):
                return Conversion("questions and answers", prose.exchange_rows(lines, notes))
            unit, kind = prose.choose_unit(file, in_folder, among_many)
        return Conversion(f"{kind}, {UNITS[unit]}", prose.text_rows(lines, unit, self.options.text_key))

    def _rows_of_all(self, paths: Sequence[Path], name: str, notes: Notes) -> Rows:
        with Progress(f"Reading {name}", len(paths)) as progress:
            for path in paths:
                progress.advance(1)
                own = Notes()
                try:
                    found = self._conversion(path, own, in_folder=True, among_many=True)
                    rows = list(_lines_of(found.rows) if isinstance(found.rows, Path) else found.rows)
                except (MindlingError, OSError) as error:
                    notes.skipped[str(path)] = reason_in(error, path)
                    notes.unreadable.append(str(path))
                    continue
                notes.skipped |= own.skipped if rows else {str(path): "empty"}
                for remark in own.remarks:
                    notes.remark(remark)
                if rows:
                    notes.begin(str(path), found.format)
                    yield from rows


def _lines_of(jsonl: Path) -> Rows:
    return ((line, number) for number, line in enumerate(jsonl.read_bytes().split(b"\n"), start=1) if line.strip())


def reason_in(error: Exception, path: Path) -> str:
    """A refusal's message, without the name that it begins with."""
    return " ".join(str(error).removeprefix(f"{path} is ").replace(str(path), "it").split("\n")).rstrip(".")
