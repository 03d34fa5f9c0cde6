"""A pool is the shuffle buffer: some blocks of the data, parsed, tokenized and grouped by length into micro-batches."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.batching.padding import PaddedExamples, group_examples
from mindling.train.data.files.blocks import BlockIds, seeded
from mindling.train.data.rows.documents import Documents
from mindling.train.data.rows.examples import Example
from mindling.train.data.rows.prompt_noise import with_noise
from mindling.train.data.rows.reader import Reader, Rows

if TYPE_CHECKING:
    from mindling.train.data.batching.batches import Batch

# About 80 micro-batches of text: enough to find close lengths, and quick to tokenize at the start.
POOL_BYTES_PER_POSITION = 256
SMALLEST_POOL, LARGEST_POOL = 128 << 10, 4 << 20
CHOICES = 16


@dataclass
class Pool:
    rows: Rows
    batches: list["Batch"] = field(default_factory=list)
    too_long: Counter[str] = field(default_factory=Counter)
    """How many rows were `split`, `truncated` and `dropped`."""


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
    fresh_windows: bool = False
    prompt_noise: float = 0.0
    packing: bool = False

    @property
    def pool_bytes(self) -> int:
        return min(max(POOL_BYTES_PER_POSITION * self.batch_size * self.max_seq_len, SMALLEST_POOL), LARGEST_POOL)

    def pool(self, ids: BlockIds, *seed: int, spellings: Counter[str] | None = None) -> Pool:
        return self.to_tensors(self.tokenize(ids, *seed, spellings=spellings))

    def tokenize(self, ids: BlockIds, *seed: int, spellings: Counter[str] | None = None) -> Tokenized:
        """Nearly all the work, and none of it needs torch. This is what a worker process runs.

        In training, `seed` is the run's seed, the epoch, the lane and the pool's number.
        """
        pool = Pool(Rows(spellings=spellings))
        stream = (
            self.reader.stream(ids, pool.rows)
            # Not batched: `datasets` would give each row a key as long as the keys of its whole batch.
            .filter(lambda item: not self.reader.is_held_out(item["record"], self.held_out))
            .map(partial(self._encode, pool, seed), batched=True, batch_size=None, remove_columns="record")
        )
        by_entry = {item["entry"]: item["examples"] for item in stream}
        groups = group_examples(list(chain(*by_entry.values())), self.batch_size, self.max_seq_len)
        groups = [groups[index] for index in seeded(*seed).permutation(len(groups))]
        padded = [PaddedExamples.of(group, self.max_seq_len) for group in groups]
        if (entries := len(self.reader.inputs.entries)) > 1:
            entry_of = {id(example): entry for entry, examples in by_entry.items() for example in examples}
            pairs = zip(padded, groups, strict=True)
            padded = evenly_mixed([_with_sources(batch, group, entry_of, entries) for batch, group in pairs])
        return padded, pool

    def to_tensors(self, tokenized: Tokenized) -> Pool:
        from mindling.train.data.batching.batches import Batch

        groups, pool = tokenized
        return replace(pool, batches=[Batch.of(group, self.max_seq_len, self.pin_memory) for group in groups])

    def _encode(self, pool: Pool, seed: tuple[int, ...], items: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """A whole pool's records become examples here, with one item for each entry of --data_path."""
        entries, examples, encode = sorted(set(items["entry"])), list[list[Example]](), self.reader.format.encode
        if self.packing and isinstance(self.reader.format, Documents):
            encode = partial(self.reader.format.encode_packed, random=seeded(*seed, 1))
        elif self.fresh_windows and isinstance(self.reader.format, Documents):
            encode = partial(self.reader.format.encode, random=seeded(*seed, 1))
        for entry in entries:
            records = [record for record, its in zip(items["record"], items["entry"], strict=True) if its == entry]
            if self.prompt_noise:
                records = with_noise(records, self.prompt_noise, seeded(*seed, 2, entry))
            encoded = encode(records, self.tokenizer, self.max_seq_len)
            pool.too_long.update(split=encoded.split, truncated=encoded.truncated, dropped=encoded.dropped)
            examples.append(encoded.examples)
        return {"entry": entries, "examples": examples}


def _with_sources(batch: PaddedExamples, group: list[Example], entry_of: dict[int, int], count: int) -> PaddedExamples:
    targets = batch.trained.sum(axis=1).reshape(len(group), -1).sum(axis=1)
    sums = np.bincount([entry_of[id(example)] for example in group], targets, count)
    return replace(batch, tokens_by_source=tuple(map(int, sums)))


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
