"""Measuring a model on batches that it does not train on."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.batches import Batch
from mindling.train.objectives import Objective


@dataclass
class Measurement:
    """Sums, so that neither the batch size nor the number of processes changes the result."""

    sums: dict[str, float] = field(default_factory=dict)
    count: int = 0
    text_bytes: int = 0

    def __add__(self, other: "Measurement") -> "Measurement":
        sums = {name: self.sums.get(name, 0.0) + other.sums.get(name, 0.0) for name in self.sums | other.sums}
        return Measurement(sums, self.count + other.count, self.text_bytes + other.text_bytes)

    def figures(self, objective: Objective) -> dict[str, float]:
        means = {name: value / self.count for name, value in self.sums.items()}
        return means | objective.derived_figures(self.sums, self.count, self.text_bytes)


@torch.no_grad()
def measure(objective: Objective, tokenizer: Tokenizer, batches: Iterable[Batch]) -> Measurement:
    total = Measurement()
    for batch in batches:
        sums = objective(batch.to(objective.model.device)).tolist()
        text_bytes = int(tokenizer.token_bytes[batch.targets.numpy()].sum())
        total += Measurement(dict(zip(objective.figures, sums, strict=True)), objective.count(batch), text_bytes)
    return total
