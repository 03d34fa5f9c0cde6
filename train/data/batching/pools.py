"""A pool: some blocks of the data, read, tokenized and grouped by length into micro-batches."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.batching.padding import PaddedExamples, group_examples
from mindling.train.data.files.blocks import BlockIds, seeded
from mindling.train.data.rows.examples import Encoded, Example
from mindling.train.data.rows.reader import Reader
from mindling.train.data.rows.records import Problem
from mindling.train.data.rows.unused import UnusedKeys

if TYPE_CHECKING:
    from mindling.train.data.batching.batches import Batch

# About 80 micro-batches of text: enough to find close lengths, and quick to tokenize at the start.
POOL_BYTES_PER_POSITION = 256
SMALLEST_POOL, LARGEST_POOL = 128 << 10, 4 << 20
CHOICES = 16


@dataclass(frozen=True)
class Pool:
    batches: list["Batch"]
    problems: list[Problem]
    dropped: int
    truncated: int
    split: int = 0
    good_rows: int = 0
    size_bytes: int = 0
    unused: UnusedKeys = field(default_factory=UnusedKeys)
    left_out: Counter[str] = field(default_factory=Counter)
    hashes: list[int] = field(default_factory=list)
    """Of each good row's content."""


# The groups, and their pool, which has no tensors yet.
Tokenized = tuple[list[PaddedExamples], Pool]


@dataclass(frozen=True)
class BatchMaker:
    reader: Reader
    tokenizer: Tokenizer
    batch_size: int
    max_seq_len: int
    held_out: Collection[int] = ()
    pin_memory: bool = False

    @property
    def pool_bytes(self) -> int:
        return min(max(POOL_BYTES_PER_POSITION * self.batch_size * self.max_seq_len, SMALLEST_POOL), LARGEST_POOL)

    def pool(self, ids: BlockIds, *seed: int, spellings: Counter[str] | None = None) -> Pool:
        return self.to_tensors(self.tokenize(ids, *seed, spellings=spellings))

    def tokenize(self, ids: BlockIds, *seed: int, spellings: Counter[str] | None = None) -> Tokenized:
        """Nearly all the work, and none of it needs torch. This is what a worker process runs."""
        rows = self.reader.read(ids, spellings)
        hashes = [self.reader.content_hash(record) for record in rows.records]
        count = len(self.reader.inputs.entries)
        records: list[list[Any]] = [[] for _ in range(count)]
        for record, entry in zip(rows.records, rows.entries, strict=True):
            if not self.reader.is_held_out(record, self.held_out):
                records[entry].append(record)
        encoded = [self.reader.format.encode(each, self.tokenizer, self.max_seq_len) for each in records]
        examples = [example for each in encoded for example in each.examples]
        groups = group_examples(examples, self.batch_size, self.max_seq_len)
        groups = [groups[index] for index in seeded(*seed).permutation(len(groups))]
        padded = [PaddedExamples.of(group, self.max_seq_len) for group in groups]
        if count > 1:
            padded = evenly_mixed(_with_sources(padded, groups, encoded))
        dropped, truncated, split = (
            sum(getattr(each, n) for each in encoded) for n in ("dropped", "truncated", "split")
        )
        return padded, Pool(
            [],
            rows.problems,
            dropped,
            truncated,
            split,
            len(hashes),
            rows.size_bytes,
            rows.unused,
            rows.left_out,
            hashes,
        )

    def to_tensors(self, tokenized: Tokenized) -> Pool:
        from mindling.train.data.batching.batches import Batch

        groups, pool = tokenized
        return replace(pool, batches=[Batch.of(group, self.max_seq_len, self.pin_memory) for group in groups])


def _with_sources(
    padded: list[PaddedExamples], groups: list[list[Example]], encoded: list[Encoded]
) -> list[PaddedExamples]:
    entry_of = {id(example): entry for entry, each in enumerate(encoded) for example in each.examples}
    counted = []
    for batch, group in zip(padded, groups, strict=True):
        targets = batch.trained.sum(axis=1).reshape(len(group), -1).sum(axis=1)
        sums = np.bincount([entry_of[id(example)] for example in group], targets, len(encoded))
        counted.append(replace(batch, tokens_by_source=tuple(map(int, sums))))
    return counted


def evenly_mixed(shuffled: list[PaddedExamples]) -> list[PaddedExamples]:
    """Grouping by length also groups by source. So the next micro-batch is one that keeps the shares steady."""
    if not shuffled:
        return shuffled
    tokens = np.array([batch.tokens_by_source for batch in shuffled], dtype=np.float64)
    excess = tokens - tokens.sum(axis=1, keepdims=True) * tokens.sum(axis=0) / max(tokens.sum(), 1)
    waiting, order, drift = list(range(len(shuffled))), [], np.zeros(tokens.shape[1])
    while waiting:
        # The choice is among a few, so that the order stays random in every other respect.
        chosen = waiting.pop(int(np.abs(drift + excess[waiting[:CHOICES]]).sum(axis=1).round().argmin()))
        order.append(shuffled[chosen])
        drift += excess[chosen]
    return order
