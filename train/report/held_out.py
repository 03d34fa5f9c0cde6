"""Running a model on rows that it does not train on: all of them, or an even sample."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import torch
from accelerate.utils import gather_object

from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.padding import group_examples, input_length
from mindling.train.objectives import Objective
from mindling.train.objectives.base import Totals
from mindling.train.options.groups import BatchOptions
from mindling.train.update import WeightUpdater


class HeldOut(Protocol):
    """All processes use it alike, and get the same results."""

    @property
    def size(self) -> tuple[int, int]:
        """Its rows, and what the objective counts in them."""

    def measure(self, stride: int = 1) -> list[Totals]:
        """Of one row in `stride`. The whole set has a result for each source."""


@dataclass
class HeldOutBatches:
    updater: WeightUpdater
    tokenizer: Tokenizer
    sizes: BatchOptions
    by_source: list[list[Batch]]
    """This process's share of the batches, by the entry of --data_path that they come from."""
    samples: dict[int, list[Batch]] = field(default_factory=dict)

    @cached_property
    def size(self) -> tuple[int, int]:
        ours = [(len(each.examples), self.updater.objective.count(each)) for part in self.by_source for each in part]
        everyones = gather_object(ours)
        return sum(rows for rows, _ in everyones), sum(count for _, count in everyones)

    def measure(self, stride: int = 1) -> list[Totals]:
        if stride > 1 and stride not in self.samples:
            self.samples[stride] = self._sample(stride)
        parts = [self.samples[stride]] if stride > 1 else self.by_source
        return [measure_together(self.updater, self.tokenizer, batches) for batches in parts]

    def _sample(self, stride: int) -> list[Batch]:
        """Rows of every length, and the same ones on any number of processes."""
        examples = gather_object([example for part in self.by_source for each in part for example in each.examples])
        examples.sort(key=lambda example: (input_length(example), [tokens.ids.tobytes() for tokens in example]))
        groups = group_examples(examples[stride // 2 :: stride], self.sizes.batch_size, self.sizes.max_seq_len)
        accelerator = self.updater.accelerator
        ours = groups[accelerator.process_index :: accelerator.num_processes]
        return [Batch.of(group, self.sizes.max_seq_len) for group in ours]


def measure_together(updater: WeightUpdater, tokenizer: Tokenizer, batches: list[Batch]) -> Totals:
    """Each process measures its own `batches`, and all get the sum."""
    runner = updater.runner

    def measure_in_pieces() -> Totals:
        return measure(
            updater.objective, tokenizer, (piece for each in batches for piece in each.pieces(runner.pieces))
        )

    return sum(gather_object([runner.within_memory(measure_in_pieces, batches)]), Totals())


@torch.no_grad()
def measure(objective: Objective, tokenizer: Tokenizer, batches: Iterable[Batch]) -> Totals:
    total = Totals()
    for batch in batches:
        sums = dict(zip(objective.figures, objective(batch.to(objective.model.device)).tolist(), strict=True))
        text_bytes = int(tokenizer.token_bytes[batch.targets.numpy()].sum())
        total.add(Totals(sums, objective.count(batch), text_bytes=text_bytes))
    return total
