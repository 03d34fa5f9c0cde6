"""The one reader: lines to records, with a problem noted for each line that cannot be used."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import datasets
import xxhash

from mindling.console import say, warn
from mindling.errors import MindlingError
from mindling.train.data.convert.output import MAX_ROW_BYTES
from mindling.train.data.files.blocks import BlockIds, Blocks, Line
from mindling.train.data.files.inputs import Inputs, open_inputs
from mindling.train.data.files.sources import Source
from mindling.train.data.rows.by_columns import ByColumns
from mindling.train.data.rows.decoding import BLANK, decode_line
from mindling.train.data.rows.documents import Documents, Piece
from mindling.train.data.rows.examples import BadRowError, LeftOutError, RowFormat
from mindling.train.data.rows.fields import spread
from mindling.train.data.rows.habits import with_habits
from mindling.train.data.rows.unused import UnusedKeys
from mindling.train.data.rows.wordings import one_row_for_each_wording
from mindling.train.options.data import DataOptions

PROBLEMS_SHOWN = 20
PART_BYTES = 1 << 20


class Problem(NamedTuple):
    source: int
    offset: int
    reason: str


@dataclass
class Rows:
    """What reading some lines has found."""

    records: list[Any] = field(default_factory=list)
    """Empty where they have gone down a stream instead."""
    problems: list[Problem] = field(default_factory=list)
    good: int = 0
    size_bytes: int = 0
    bad_bytes: int = 0
    unused: UnusedKeys = field(default_factory=UnusedKeys)
    left_out: Counter[str] = field(default_factory=Counter)
    """Sound rows that are not for training, by reason."""
    spellings: Counter[str] | None = None
    """With a counter here, each record's spelling and hash are noted too, for `mindling inspect`."""
    hashes: list[int] = field(default_factory=list)

    @property
    def count(self) -> int:
        return self.good + len(self.problems) + self.left_out.total()


class Reader:
    def __init__(self, blocks: Blocks, row_format: RowFormat[Any], options: DataOptions, inputs: Inputs) -> None:
        self.blocks, self.options, self.sources = blocks, options, blocks.sources
        self.inputs = inputs
        self.columns = options.parsed_columns()
        self.format = row_format
        self.is_by_columns = False
        if isinstance(row_format, ByColumns):
            self.format = row_format.with_columns(self.columns)
            # A subclass with a `parse` of its own is given whole rows, and may use any key.
            self.is_by_columns = next(kind for kind in type(row_format).__mro__ if "parse" in vars(kind)) is ByColumns
        self._formats: dict[Path, RowFormat[Any]] = {}
        self.reported: set[Problem] = set()
        self.named: set[str] = set()
        """The unused keys, and the reasons for leaving rows out, that the user has been told of."""

    @classmethod
    def open(cls, patterns: Sequence[str], row_format: RowFormat[Any], options: DataOptions) -> Self:
        """The files of every split, with none of them checked."""
        inputs = open_inputs(patterns, options, splits=False)
        return cls(Blocks(inputs.sources), row_format, options, inputs)

    def over(self, blocks: Blocks) -> Self:
        """The same reader, for other sources."""
        other = copy(self)
        other.blocks, other.sources = blocks, blocks.sources
        return other

    def stream(self, ids: BlockIds, rows: Rows) -> datasets.IterableDataset:
        """Each item has a `record`, and the `entry` of --data_path that it comes from. The rest is noted in `rows`."""

        def parse(parts: list[Sequence[Line]]) -> dict[str, list[Any]]:
            found = [(record, line.source) for line in chain(*parts) for record in self.records_in(line, rows)]
            return {"record": [each[0] for each in found], "entry": [self.sources[each[1]].entry for each in found]}

        lines = self.blocks.stream(ids)
        return lines.map(parse, batched=True, batch_size=1, input_columns="lines", remove_columns="lines")

    def read(self, ids: BlockIds) -> Rows:
        rows = Rows()
        rows.records = [item["record"] for item in self.stream(ids, rows)]
        return rows

    def format_of(self, source: Source) -> RowFormat[Any]:
        """With what the rows of that file show together, such as which key holds its text."""
        if not isinstance(self.format, ByColumns) or source.holds_pieces:
            return self.format
        if source.path not in self._formats:
            columns = with_habits(self.columns, source, isinstance(self.format, Documents), self.inputs.was_accepted)
            self._formats[source.path] = self.format.with_columns(columns)
        return self._formats[source.path]

    def records_in(self, line: Line, rows: Rows) -> list[Any]:
        """Mostly one. A line may hold a list of wordings, or under a dotted key of `--columns` a list of rows."""
        row_format = self.format_of(self.sources[line.source])
        by_columns = row_format if self.is_by_columns and isinstance(row_format, ByColumns) else None
        size, records, problems = len(line.content) if line.content else MAX_ROW_BYTES, [], []
        try:
            value = self.decode(line)
            if self.sources[line.source].holds_pieces:
                records, found = [Piece.from_row(value)], []
            else:
                found = [] if value is BLANK else spread(value, self.columns.paths) if self.columns.paths else [value]
                found = [each for row in found for each in self._wordings_of(row)]
        except LeftOutError as reason:
            rows.left_out[str(reason)] += 1
            found = []
        except BadRowError as error:
            problems, found = [Problem(line.source, line.offset, str(error))], []
        for row in found:
            try:
                records.append(by_columns.read(row, rows.unused) if by_columns else row_format.parse(row))
                if rows.spellings is not None:
                    rows.spellings[row_format.describe(row)] += 1
                    rows.hashes.append(self.content_hash(records[-1]))
            except LeftOutError as reason:
                rows.left_out[str(reason)] += 1
            except BadRowError as error:
                problems.append(Problem(line.source, line.offset, str(error)))
        rows.good += len(records)
        rows.size_bytes += size
        if problems:
            rows.problems += problems
            rows.bad_bytes += size * len(problems) // (len(found) or 1)
        return records

    def _wordings_of(self, row: Any) -> list[Any]:
        # A stage with its own way of reading rows gets them as they are. The tokenizer's kind of row is a document.
        takes_wordings = self.is_by_columns or isinstance(self.format, Documents)
        return one_row_for_each_wording(row, self.columns) if takes_wordings else [row]

    def decode(self, line: Line) -> Any:
        return decode_line(line, self.sources[line.source])

    @property
    def files(self) -> list[Source]:
        """The user's own files, without the pieces of their long documents."""
        return [source for source in self.sources if not source.holds_pieces]

    def sample(self, size_bytes: int, entry: int | None = None) -> Iterator[Any]:
        for part in self.blocks.cut(self.blocks.sample(size_bytes, entry), PART_BYTES):
            yield from self.read(part).records

    def content_hash(self, record: Any) -> int:
        return xxhash.xxh3_64_intdigest("\0".join(self.format.texts(record)).encode())

    def prompt_hash(self, record: Any) -> int | None:
        texts = self.format.prompt_texts(record) if isinstance(self.format, ByColumns) else []
        return xxhash.xxh3_64_intdigest("\0".join(texts).encode(), seed=1) if texts else None

    def is_held_out(self, record: Any, hashes: Collection[int]) -> bool:
        return bool(hashes) and (self.content_hash(record) in hashes or self.prompt_hash(record) in hashes)

    def report_unused(self, unused: UnusedKeys, left_out: Collection[str], every_process: bool = False) -> None:
        """Name each key and each reason once, when it is first met."""
        new = UnusedKeys({key: found for key, found in unused.items() if key not in self.named})
        lines = [*new.lines(), *(f"Left out   rows that are {why}" for why in left_out if why not in self.named)]
        self.named |= {*new, *left_out}
        if lines:
            say("\n".join(lines), every_process=every_process)

    def report(self, problems: Sequence[Problem]) -> None:
        """Name bad rows on screen, or under `--strict` stop at the first."""
        for problem in sorted(set(problems) - self.reported)[: PROBLEMS_SHOWN - len(self.reported)]:
            if self.options.strict:
                raise MindlingError(f"{self.describe(problem)}. Mend the row, or leave out --strict to skip it.")
            self.reported.add(problem)
            warn(f"Skipped {self.describe(problem)}.", every_process=True)
            if len(self.reported) == PROBLEMS_SHOWN:
                warn("Further bad rows are only counted. `mindling inspect` lists them.", every_process=True)

    def describe(self, problem: Problem) -> str:
        name, line = self.sources[problem.source].place_of(problem.offset)
        return f"{name} line {line}: {problem.reason.rstrip('.')}"
