"""A running average of the weights.

Each update follows one batch, so the weights jitter around a better place. Their average lies closer to it.
"""

import math

import torch
from torch import Tensor

from mindling.model.gpt import GPT
from mindling.train.progress import RunProgress

# Both are shares of the run, so that they also suit a run that is limited by time.
HORIZON, INTERVAL = 1 / 12, 1 / 400
# The average costs four bytes a weight, on the device and in every checkpoint.
MOST_WEIGHTS = 150_000_000


class WeightAverage:
    """An exponential moving average of the weights that are trained. With LoRA, those are the adapter's."""

    def __init__(self, model: GPT, progress: RunProgress, is_wanted: bool) -> None:
        self.progress = progress
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        is_kept = is_wanted and sum(weight.numel() for weight in self.weights.values()) <= MOST_WEIGHTS
        self.means = self.copy_of_weights(model.device) if is_kept else {}

    @torch.no_grad()
    def update(self) -> None:
        now, share = self.progress.now, self.progress.share
        elapsed = share - now.averaged_share
        if elapsed < 0:  # The run has been made longer.
            now.averaged_share = share
        elif self.means and self.progress.stepped and elapsed >= INTERVAL:
            # As in Adam, the divisor makes up for an average that has only just begun.
            fraction = math.expm1(-elapsed / HORIZON) / math.expm1(-share / HORIZON)
            torch._foreach_lerp_(list(self.means.values()), list(self.weights.values()), fraction)
            now.averaged_share = share

    @property
    def so_far(self) -> dict[str, Tensor]:
        """Empty until there is anything in the average."""
        return self.means if self.progress.now.averaged_share else {}

    def restore(self, saved: dict[str, Tensor]) -> None:
        """If nothing was saved, the average begins at the present weights."""
        for name, mean in self.means.items():
            mean.copy_(saved.get(name, self.weights[name].detach()))

    def copy_of_weights(self, device: torch.device | str) -> dict[str, Tensor]:
        return {name: weight.detach().to(device, copy=True) for name, weight in self.weights.items()}

    @torch.no_grad()
    def set_weights(self, values: dict[str, Tensor]) -> None:
        """In place, since compiled code and CUDA graphs know the weights by their addresses."""
        for name, value in values.items():
            self.weights[name].copy_(value)
