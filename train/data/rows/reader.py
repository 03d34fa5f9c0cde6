"""The one reader: lines to records, with a problem noted for each line that cannot be used."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

import xxhash

from mindling.console import say, warn
from mindling.errors import MindlingError
from mindling.train.data.files.blocks import BlockIds, Blocks, Line
from mindling.train.data.files.inputs import Inputs, open_inputs
from mindling.train.data.files.sources import Source
from mindling.train.data.rows.by_columns import ByColumns
from mindling.train.data.rows.checking import check_sources, verdict
from mindling.train.data.rows.decoding import BLANK, decode_line
from mindling.train.data.rows.documents import Piece
from mindling.train.data.rows.examples import BadRowError, LeftOutError, RowFormat
from mindling.train.data.rows.fields import spread
from mindling.train.data.rows.records import Problem, Rows
from mindling.train.data.rows.unused import UnusedKeys
from mindling.train.options.data import DataOptions

PROBLEMS_SHOWN = 20
PART_BYTES = 1 << 20


class Reader:
    def __init__(self, blocks: Blocks, row_format: RowFormat[Any], options: DataOptions, inputs: Inputs) -> None:
        self.blocks, self.options, self.sources = blocks, options, blocks.sources
        self.inputs = inputs
        self.columns = options.parsed_columns()
        self.format = row_format
        self.by_columns: ByColumns[Any] | None = None
        if isinstance(row_format, ByColumns):
            self.format = row_format.with_columns(self.columns)
            # A subclass with a `parse` of its own is given whole rows, and may use any key.
            is_mapped = next(kind for kind in type(row_format).__mro__ if "parse" in vars(kind)) is ByColumns
            self.by_columns = self.format if is_mapped else None
        self.reported: set[Problem] = set()
        self.named: set[str] = set()
        """The unused keys, and the reasons for leaving rows out, that the user has been told of."""

    @classmethod
    def open(cls, patterns: Sequence[str], row_format: RowFormat[Any], options: DataOptions) -> Self:
        """The files of every split."""
        return cls.of(open_inputs(patterns, options, splits=False), row_format, options)

    @classmethod
    def of(cls, inputs: Inputs, row_format: RowFormat[Any], options: DataOptions) -> Self:
        """A file in a folder that the format has no use for is left out, unless the folder holds nothing better."""
        reader = cls(Blocks(inputs.sources), row_format, options, inputs)
        if options.strict:
            return reader
        verdicts = {i: verdict(reader, i) for i, source in enumerate(reader.sources) if not source.was_named}
        fed = {source.entry for i, source in enumerate(reader.sources) if not verdicts.get(i)}
        strays = {i: why for i, why in verdicts.items() if why and reader.sources[i].entry in fed}
        kept = [source for i, source in enumerate(reader.sources) if i not in strays]
        skipped = inputs.skipped | {name: why for i, why in strays.items() for name, _ in reader.sources[i].parts}
        return cls(Blocks(kept), row_format, options, replace(inputs, sources=kept, skipped=skipped))

    def over(self, blocks: Blocks) -> Self:
        """The same reader, for other sources."""
        other = copy(self)
        other.blocks, other.sources = blocks, blocks.sources
        return other

    def read(self, ids: BlockIds, spellings: Counter[str] | None = None) -> Rows:
        rows = Rows()
        for line in self.blocks.stream(ids):
            self.read_line(line, rows, spellings)
        return rows

    def read_line(self, line: Line, rows: Rows, spellings: Counter[str] | None = None) -> None:
        """Add to `rows` whatever this line gives."""
        source = self.sources[line.source]
        rows.size_bytes += len(line.content or b"")
        try:
            value = self.decode(line)
            found = [] if value is BLANK else spread(value, self.columns.paths) if self.columns.paths else [value]
        except BadRowError as error:
            return rows.problems.append(Problem(line.source, line.offset, str(error)))
        for row in [value] if source.holds_pieces else found:
            try:
                rows.records.append(Piece.from_row(row) if source.holds_pieces else self._parse(row, rows.unused))
                rows.entries.append(source.entry)
                if spellings is not None and not source.holds_pieces:
                    spellings[self.format.describe(row)] += 1
            except LeftOutError as reason:
                rows.left_out[str(reason)] += 1
            except BadRowError as error:
                rows.problems.append(Problem(line.source, line.offset, str(error)))
        return None

    def decode(self, line: Line) -> Any:
        return decode_line(line, self.sources[line.source], self.options.text_key)

    def _parse(self, row: Any, unused: UnusedKeys) -> Any:
        if self.by_columns is None:
            return self.format.parse(row)
        return self.by_columns.read(row, unused)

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

    def check(self) -> None:
        """Refuse a file that is mostly unusable, judging by rows from all across it, and name what is left."""
        if self.inputs.skipped or len(self.sources) > 1 or any(each.format != "jsonl" for each in self.sources):
            say("\n".join(self.inputs.summary()))
        checked = check_sources(self)
        self.report_unused(checked.unused, checked.left_out)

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
