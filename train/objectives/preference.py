"""The objective of DPO, direct preference optimization: prefer the better of two answers to one prompt."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mindling.figures import Figure
from mindling.model.gpt import GPT
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.padding import IGNORED
from mindling.train.objectives.base import Objective, frozen_copy, reference_of, sum_by_row
from mindling.train.objectives.next_token import token_losses


class Preference(Objective):
    """An answer's reward is beta * log(p_model / p_reference), where the reference is the model as it started.

    The loss is -log sigmoid(chosen reward - rejected reward). It starts at ln 2, as the two models are still equal.
    """

    declared = (
        Figure("loss", "loss"),
        Figure("reward_margin", "reward margin", "margin {value:.3f}", lower_is_better=False),
        Figure("reward_accuracy", "reward accuracy", "accuracy {value:.1%}", lower_is_better=False),
        # The margin can grow while both answers become less likely. This figure shows that.
        Figure("chosen_loss", "loss on the better answer"),
    )
    spike_margin = math.log(2)

    def __init__(self, model: GPT, beta: float) -> None:
        super().__init__(model)
        self.beta = beta
        self.reference = frozen_copy(model)

    def count(self, batch: Batch) -> int:
        return len(batch.examples)

    def count_by_row(self, batch: Batch) -> Tensor:
        return (super().count_by_row(batch) > 0) / 2

    def forward(self, batch: Batch) -> Tensor:
        with reference_of(self.model, self.reference) as reference:
            reference_losses = token_losses(reference, batch)
        # A loss is -log p, so this difference is log(p_model / p_reference) for each token.
        losses = token_losses(self.model, batch)
        log_ratios = reference_losses - losses  # (targets,)
        rewards = self.beta * sum_by_row(log_ratios, batch)  # (rows,): chosen, rejected, chosen, rejected, ...
        chosen, rejected = rewards.view(-1, 2).unbind(dim=1)
        margins = chosen - rejected  # (pairs,)
        # Rows that only fill the micro-batch up have no targets. Their margin is 0, but their loss would be ln 2.
        chosen_tokens = sum_by_row((batch.targets != IGNORED).float(), batch)[::2]
        loss = -(F.logsigmoid(margins) * (chosen_tokens > 0)).sum()
        chosen_losses = sum_by_row(losses.detach(), batch)[::2] / chosen_tokens.clamp(min=1)
        return torch.stack([loss, margins.sum(), (margins > 0).sum(), chosen_losses.sum()])
