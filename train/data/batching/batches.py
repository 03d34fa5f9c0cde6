"""A micro-batch: the tensors of some examples of about the same length."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mindling.train.data.batching.padding import PaddedExamples
from mindling.train.data.rows.examples import Example


@dataclass(frozen=True)
class Batch:
    """The model reads `ids`, and at each of `positions` should predict the matching one of `targets`.

    The trained positions are found here, on the CPU, so that the loop never has to ask the GPU for them.
    """

    ids: Tensor
    """(rows, width), padded on the right."""
    positions: Tensor
    """The trained positions, as indices into the flattened rows."""
    targets: Tensor
    """The id that follows each trained position."""
    examples: Sequence[Example]
    real_positions: int
    seed: int | None = None
    """Of dropout, if the run has any."""

    @classmethod
    def of(cls, examples: Sequence[Example], max_seq_len: int, pin: bool = False) -> Self:
        """With no examples, a batch of zero weight: a process that has run out must still take part."""
        padded = PaddedExamples.of(examples, max_seq_len)
        ids, trained = padded.ids.astype(np.int64), padded.trained[:, 1:]
        arrays = ids[:, :-1].copy(), np.flatnonzero(trained), ids[:, 1:][trained]
        inputs, positions, targets = (torch.from_numpy(a).pin_memory() if pin else torch.from_numpy(a) for a in arrays)
        return cls(inputs, positions, targets, padded, int((padded.lengths - 1).sum()))

    @property
    def total_positions(self) -> int:
        return self.ids.numel() if self.examples else 0

    @property
    def tokens_by_source(self) -> tuple[int, ...]:
        return self.examples.tokens_by_source if isinstance(self.examples, PaddedExamples) else ()

    def to(self, device: torch.device) -> Self:
        ids, positions, targets = (
            t.to(device, non_blocking=device.type == "cuda") for t in (self.ids, self.positions, self.targets)
        )
        return replace(self, ids=ids, positions=positions, targets=targets)

    def pieces(self, count: int) -> list[Self]:
        """The same examples in up to `count` smaller batches."""
        if count == 1 or len(self.examples) <= 1:
            return [self]
        size = -(-len(self.examples) // count)
        return [self.of(self.examples[i : i + size], self.ids.shape[1]) for i in range(0, len(self.examples), size)]
