"""What every objective provides. The loop knows no loss: it gets sums from an objective, and divides by a count."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from mindling.figures import HELD_OUT, Figure, figure_named
from mindling.model.gpt import GPT
from mindling.model.lora import adapter_off, lora_layers
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.padding import IGNORED


class Diagnosis(NamedTuple):
    """A problem that shows in an objective's own figures, and deserves one warning."""

    advice: Callable[[Mapping[str, float]], str | None]
    """Given the figures' means over the latest updates."""
    updates: int
    also_at_end: bool = False
    """Whether to look at a run that ends before it has made that many."""


class Objective(nn.Module):
    """The model together with its loss, which is the module that Accelerate prepares.

    `forward(batch)` returns a short vector: each declared figure summed over the micro-batch, with the loss first.
    Sums, because micro-batches differ in size; and no logits, because Accelerate would copy them to fp32.
    """

    declared: tuple[Figure, ...]
    """Everything that the objective reports. The first is the loss that training minimises."""
    ranked_by: str = "loss"
    """The held-out figure that decides which weights are the best."""
    spike_margin: float
    """A rise of the loss that is smaller than this is no blow-up, however low the loss was."""
    figures: tuple[str, ...]
    """The names of the sums that `forward` returns. They follow from `declared`."""
    diagnoses: tuple[Diagnosis, ...] = ()
    why_no_fast_path: str | None = None
    """Compiled code and CUDA graphs need the work on a micro-batch to follow from its ids, targets and width alone."""

    def __init_subclass__(cls) -> None:
        if "declared" in vars(cls):
            cls.figures = tuple(figure.name for figure in cls.declared if not figure.derived)

    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model

    def count(self, batch: Batch) -> int:
        """What this micro-batch's sums are divided by to give means, such as its number of targets."""
        raise NotImplementedError

    def count_by_row(self, batch: Batch) -> Tensor:
        """Each row's part of `count`: (rows,)."""
        return sum_by_row((batch.targets != IGNORED).float(), batch)

    def logged(self, means: Mapping[str, float]) -> dict[str, Any]:
        """What goes into a row of metrics.jsonl."""
        return dict(means)

    def derived_figures(self, sums: Mapping[str, float], count: int, text_bytes: int) -> dict[str, float]:
        """What an evaluation reports beside the means."""
        return {}

    def score(self, held_out: Mapping[str, float]) -> float:
        """One number by which to rank evaluations, lowest first."""
        value = held_out[HELD_OUT + self.ranked_by]
        return value if figure_named(self.ranked_by, self.declared).lower_is_better else -value


@dataclass
class Totals:
    """An objective's figures, added up over micro-batches, processes or updates.

    Sums and not means, so that neither the batch size nor the number of processes changes the result.
    """

    sums: dict[str, float] = field(default_factory=dict)
    count: int = 0
    real_positions: int = 0
    total_positions: int = 0
    """With the padding."""
    text_bytes: int = 0
    """The size of the targets as text. Only evaluations count it."""

    def add(self, other: "Totals") -> Self:
        self.sums = {name: self.sums.get(name, 0.0) + other.sums.get(name, 0.0) for name in self.sums | other.sums}
        self.count += other.count
        self.real_positions += other.real_positions
        self.total_positions += other.total_positions
        self.text_bytes += other.text_bytes
        return self

    def __add__(self, other: "Totals") -> Self:
        return type(self)().add(self).add(other)

    @property
    def means(self) -> dict[str, float]:
        return {name: value / self.count for name, value in self.sums.items()}

    @property
    def pad_fraction(self) -> float:
        return 1 - self.real_positions / max(self.total_positions, 1)

    def figures(self, objective: Objective) -> dict[str, float]:
        """Sums that the objective has not declared are only for its own use."""
        declared = {figure.name for figure in objective.declared}
        means = {name: value for name, value in self.means.items() if name in declared}
        return means | objective.derived_figures(self.sums, self.count, self.text_bytes)


def by_position(values: Tensor, batch: Batch) -> Tensor:
    """From one value for each target to (rows, positions), with zeros where there is none."""
    return values.new_zeros(batch.ids.numel()).index_put((batch.positions,), values).view(batch.ids.shape)


def sum_by_row(values: Tensor, batch: Batch) -> Tensor:
    """From one value for each target to one sum for each row."""
    return by_position(values, batch).sum(dim=1)


def frozen_copy(model: GPT) -> tuple[GPT, ...]:
    """The reference: the model as it was when the run began, from which DPO and GRPO measure how far it has moved.

    With LoRA, the model with its adapter off is the reference, and no copy is needed.
    In a tuple, the copy does not become a submodule, so it is neither synchronised nor sharded.
    """
    return () if lora_layers(model) else (copy.deepcopy(model).requires_grad_(False),)


@contextmanager
def reference_of(model: GPT, frozen: tuple[GPT, ...]) -> Iterator[GPT]:
    with torch.no_grad(), adapter_off(model):
        # The copy follows the model if its weights have been moved or rounded.
        yield frozen[0].to(model.output_weight) if frozen else model
