"""Counting what training would see, with the very code that training runs."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from mindling.console import Progress
from mindling.train.data.batches import Batch, group_examples
from mindling.train.data.examples import Example
from mindling.train.data.lanes import BatchMaker
from mindling.train.data.reader import Problem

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
    split: int = 0
    truncated: int = 0
    dropped: int = 0
    real_positions: int = 0
    grouped_positions: int = 0


def survey(maker: BatchMaker) -> Survey:
    """Pools are drawn from across the input, as in training, since that decides the padding."""
    reader, found = maker.reader, Survey()
    parts = reader.blocks.cut(reader.blocks.shuffled(0), maker.pool_bytes)
    with Progress("Reading", len(parts)) as progress:
        for part in parts:
            rows = reader.read(part, found.spellings)
            found.good_rows += len(rows.records)
            found.bad_rows += len(rows.problems)
            found.problems = sorted(found.problems + rows.problems)[:PROBLEMS_LISTED]
            encoded = reader.format.encode(rows.records, maker.tokenizer, maker.max_seq_len)
            found.examples += len(encoded.examples)
            found.split += encoded.split
            found.truncated += encoded.truncated
            found.dropped += encoded.dropped
            found.lengths.update(len(tokens.ids) for example in encoded.examples for tokens in example)
            for group in group_examples(encoded.examples, maker.batch_size, maker.max_seq_len):
                batch = Batch.of(group, maker.max_seq_len)
                found.target_tokens += len(batch.targets)
                found.real_positions += batch.real_positions
                found.grouped_positions += batch.total_positions
            progress.advance(1)
    return found


def first_examples(maker: BatchMaker, count: int) -> list[Example]:
    reader, examples = maker.reader, list[Example]()
    for part in reader.blocks.cut(reader.blocks.in_order(), 1 << 17):
        if len(examples) >= count:
            break
        records: list[Any] = reader.read(part).records
        examples += reader.format.encode(records, maker.tokenizer, maker.max_seq_len).examples
    return examples[:count]
