"""Files cut into byte ranges. Reading the ranges in a shuffled order mixes a sorted file of any size."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import BinaryIO, NamedTuple

import datasets
import numpy as np
from numpy.typing import NDArray

from mindling.train.data.convert.output import CHUNK_BYTES, MAX_ROW_BYTES
from mindling.train.data.files.sources import Source

# Small files get small blocks, so that they mix as well as large ones do.
TARGET_BLOCK_COUNT = 16_384
SMALLEST_BLOCK, LARGEST_BLOCK = 128, 16_384
BYTES_AT_ONCE = 1 << 18

BlockIds = NDArray[np.int64]


class Line(NamedTuple):
    source: int
    offset: int
    content: bytes | None
    """None for a line over the size limit."""


class Blocks:
    """Numbers the byte ranges of all sources. A line belongs to the block that holds its first byte."""

    def __init__(self, sources: Sequence[Source], block_bytes: int | None = None) -> None:
        self.sources = sources
        cut_bytes = sum(end - start for source in sources for start, end in source.cut_lines.items())
        self.total_bytes = sum(source.size for source in sources) - cut_bytes
        fitted = min(max(self.total_bytes // TARGET_BLOCK_COUNT, SMALLEST_BLOCK), LARGEST_BLOCK)
        self.block_bytes = block_bytes or fitted
        self.first_ids = np.cumsum([0, *(-(-source.size // self.block_bytes) for source in sources)])

    def in_order(self, entry: int | None = None) -> BlockIds:
        """Of all sources, or of one entry of `--data_path`.

        Without the blocks in which no line begins but a long document, which is read from elsewhere.
        """
        wanted, size = np.ones(self.first_ids[-1], dtype=np.bool_), self.block_bytes
        for first, source in zip(self.first_ids, self.sources, strict=False):
            if entry not in (None, source.entry):
                wanted[first : first - (-source.size // size)] = False
            for start, end in source.cut_lines.items():
                wanted[first - (-start // size) : first + end // size] = False
        return np.flatnonzero(wanted)

    def shuffled(self, *seed: int, entry: int | None = None) -> BlockIds:
        return seeded(*seed).permutation(self.in_order(entry))

    def sample(self, size_bytes: int, entry: int | None = None) -> BlockIds:
        """About `size_bytes` from all across the input, whatever its order, and always the same."""
        return self.shuffled(0, entry=entry)[: -(-size_bytes // self.block_bytes)]

    def spread_over(self, source: int, count: int) -> BlockIds:
        first, last = self.first_ids[source], self.first_ids[source + 1] - 1
        return np.unique(np.linspace(first, last, min(count, last - first + 1)).round().astype(np.int64))

    def cut(self, ids: BlockIds, part_bytes: int) -> list[BlockIds]:
        """Equal parts of at most about `part_bytes`."""
        return np.array_split(ids, max(1, min(len(ids), -(-len(ids) * self.block_bytes // part_bytes))))

    def stream(self, ids: BlockIds) -> datasets.IterableDataset:
        """The first stage of the `datasets` pipeline: each item has the `lines` of a few of these blocks.

        The lines are raw, because the JSON loader of `datasets` fails a whole chunk for one bad line,
        and rewrites text that looks like a number or a date.
        """

        def read(start: int) -> dict[str, tuple[Line, ...]]:
            return {"lines": tuple(self.lines(ids[start : start + blocks_at_once]))}

        # Not `from_generator`, which leaves a file behind for each stream.
        blocks_at_once = -(-BYTES_AT_ONCE // self.block_bytes)
        starts = datasets.Dataset.from_dict({"start": range(0, len(ids) or 1, blocks_at_once)}).to_iterable_dataset()
        return starts.map(read, input_columns="start", remove_columns="start")

    def lines(self, ids: BlockIds) -> Iterator[Line]:
        owners = np.searchsorted(self.first_ids, ids, side="right") - 1
        starts = (ids - self.first_ids[owners]) * self.block_bytes
        for index, ranges in groupby(zip(owners.tolist(), starts.tolist(), strict=True), key=itemgetter(0)):
            source = self.sources[index]
            with source.path.open("rb") as file:
                for _, start in ranges:
                    for offset, content in _lines_of_block(file, start, min(start + self.block_bytes, source.size)):
                        if offset not in source.cut_lines:
                            yield Line(index, offset, content and content[: source.size - offset])
            source.refuse_changes()  # Afterwards, so that it covers what was just read.


def seeded(*seed: int) -> np.random.RandomState:
    """NumPy promises that this generator, unlike its newer one, gives the same order in every version."""
    return np.random.RandomState([part % 2**32 for part in seed])


def _lines_of_block(file: BinaryIO, start: int, end: int) -> Iterator[tuple[int, bytes | None]]:
    file.seek(max(0, start - 1))
    if start:
        # Skip the end of a line that an earlier block owns, reading no further than this block.
        file.readline(end - start + 1)
    while (offset := file.tell()) < end and (content := file.readline(MAX_ROW_BYTES + 1)):
        too_long = len(content) > MAX_ROW_BYTES
        while too_long and content and not content.endswith(b"\n"):
            content = file.readline(CHUNK_BYTES)
        yield offset, None if too_long else content
