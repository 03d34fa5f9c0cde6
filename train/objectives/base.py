"""What every objective provides. The loop knows no loss: it gets sums from an objective, and divides by a count."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from mindling.figures import HELD_OUT, Figure, figure_named
from mindling.model.gpt import GPT
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.padding import IGNORED
from mindling.train.objectives.routing import by_position


class Diagnosis(NamedTuple):
    """A trouble that shows in an objective's own figures, and deserves one warning."""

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
        return by_position((batch.targets != IGNORED).float(), batch).sum(dim=1)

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
