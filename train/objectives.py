"""What a stage minimises. The loop knows no loss: it gets sums from an objective, and divides by their count."""

import copy
import math
from collections.abc import Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindling.model.gpt import GPT
from mindling.model.lora import adapter_off, lora_layers
from mindling.train.cross_entropy import cross_entropy
from mindling.train.data.batches import Batch


class Objective(nn.Module):
    """The module that Accelerate prepares. It returns sums, because Accelerate would copy logits to fp32."""

    figures: ClassVar[tuple[str, ...]]
    """The names of the sums that `forward` returns. The first is the loss."""
    spike_margin: ClassVar[float]
    """A rise smaller than this is no blow-up, however low the loss was."""

    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model

    def count(self, batch: Batch) -> int:
        """How much this batch weighs in an update."""
        raise NotImplementedError

    def derived_figures(self, sums: Mapping[str, float], count: int, text_bytes: int) -> dict[str, float]:
        """What an evaluation reports beside the means."""
        return {}


class NextToken(Objective):
    """Pretraining and SFT: predict each trained token from those before it."""

    figures = ("loss",)
    spike_margin = 0.3

    def count(self, batch: Batch) -> int:
        return len(batch.targets)

    def forward(self, batch: Batch) -> Tensor:
        return token_losses(self.model, batch).sum().unsqueeze(0)

    def derived_figures(self, sums: Mapping[str, float], count: int, text_bytes: int) -> dict[str, float]:
        return {
            "perplexity": math.exp(min(sums["loss"] / count, 700)),
            "bits_per_byte": sums["loss"] / math.log(2) / max(text_bytes, 1),
        }


class Preference(Objective):
    """DPO: make the chosen answer likelier than a frozen reference finds it, and the rejected one less so."""

    figures = ("loss", "reward_margin", "reward_accuracy")
    spike_margin = math.log(2)

    def __init__(self, model: GPT, beta: float) -> None:
        super().__init__(model)
        self.beta = beta
        # In a tuple, the reference is not a submodule, so it is neither synchronised nor sharded.
        self.reference = () if lora_layers(model) else (copy.deepcopy(model).requires_grad_(False),)

    def count(self, batch: Batch) -> int:
        return len(batch.examples)

    def forward(self, batch: Batch) -> Tensor:
        with torch.no_grad(), adapter_off(self.model):
            # DeepSpeed changes the model's precision, and the reference has to follow.
            reference = self.reference[0].to(self.model.output_weight) if self.reference else self.model
            reference_losses = token_losses(reference, batch)
        gains = reference_losses - token_losses(self.model, batch)
        by_row = gains.new_zeros(batch.ids.numel()).index_put((batch.positions,), gains).view(batch.ids.shape).sum(1)
        chosen, rejected = (self.beta * by_row).view(-1, 2)[: self.count(batch)].unbind(dim=1)
        margins = chosen - rejected
        return torch.stack([-F.logsigmoid(margins).sum(), margins.sum(), (margins > 0).sum()])


def token_losses(model: GPT, batch: Batch) -> Tensor:
    """The cross-entropy of each trained position, in fp32. Padding and prompts never reach the output layer."""
    hidden = model.hidden_states(batch.ids).flatten(0, 1).index_select(0, batch.positions)
    return cross_entropy(hidden, model.output_weight, batch.targets)
