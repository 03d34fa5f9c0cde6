"""Counting what training would see, with the very code that training runs."""

from array import array
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mindling.console import Progress
from mindling.train.data.batching.pools import BatchMaker
from mindling.train.data.rows.examples import Example
from mindling.train.data.rows.reader import Problem
from mindling.train.data.rows.unused import UnusedKeys

PROBLEMS_LISTED = 10_000


@dataclass
class Survey:
    good_rows: int = 0
    bad_rows: int = 0
    problems: list[Problem] = field(default_factory=list)
    spellings: Counter[str] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)
    """Ids in each sequence."""
    examples: int = 0
    target_tokens: int = 0
    too_long: Counter[str] = field(default_factory=Counter)
    real_positions: int = 0
    grouped_positions: int = 0
    unused: UnusedKeys = field(default_factory=UnusedKeys)
    left_out: Counter[str] = field(default_factory=Counter)
    duplicates: int = 0
    """Rows with the very content of an earlier one."""
    share_read: float = 1.0


def survey(maker: BatchMaker, sample_bytes: int | None = None) -> Survey:
    """Pools are drawn from across the input, as in training, since that decides the padding."""
    blocks, hashes = maker.reader.blocks, array("Q")
    ids = blocks.sample(sample_bytes) if sample_bytes else blocks.shuffled(0)
    found, parts = (
        Survey(share_read=len(ids) / len(blocks.in_order()) if len(ids) else 1),
        blocks.cut(ids, maker.pool_bytes),
    )
    with Progress("Reading", len(parts)) as progress:
        for part in parts:
            pool = maker.pool(part, 0, spellings=found.spellings)
            found.good_rows += pool.rows.good
            found.bad_rows += len(pool.rows.problems)
            found.problems = sorted(found.problems + pool.rows.problems)[:PROBLEMS_LISTED]
            hashes.extend(pool.rows.hashes)
            found.unused.add(pool.rows.unused)
            found.left_out += pool.rows.left_out
            found.too_long += pool.too_long
            for batch in pool.batches:
                found.examples += len(batch.examples)
                found.lengths.update(len(tokens.ids) for example in batch.examples for tokens in example)
                found.target_tokens += len(batch.targets)
                found.real_positions += batch.real_positions
                found.grouped_positions += batch.total_positions
            progress.advance(1)
    found.duplicates = len(hashes) - len(np.unique(np.frombuffer(hashes, dtype=np.uint64)))
    return found


def first_examples(maker: BatchMaker, count: int) -> list[Example]:
    reader, examples = maker.reader, list[Example]()
    parts, taken = reader.blocks.cut(reader.blocks.in_order(), 1 << 17), 0
    while taken < len(parts) and len(examples) < count:
        # Each read has its cost, so they grow: the examples may lie beyond megabytes that cannot be used.
        more = min(taken + 1, 32)
        records: list[Any] = reader.read(np.concatenate(parts[taken : taken + more])).records
        taken += more
        examples += reader.format.encode(records, maker.tokenizer, maker.max_seq_len).examples
    return examples[:count]
