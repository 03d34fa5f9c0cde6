"""Adafactor keeps a mean squared gradient for each row and each column of a matrix, and not for each weight."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

SMALLEST_SIZE, DECAY_POWER = 1e-3, -0.8


class Adafactor(Optimizer):
    """The steps and the state of `torch.optim.Adafactor`, which would wait for the GPU twice for every weight."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                state["step"] = state.get("step", torch.zeros(())) + 1  # On the CPU, where reading it is free.
                alike[weight.shape, int(state["step"])].append(weight)
            for (_, step), weights in alike.items():
                self._step_together(weights, step, group)

    def _step_together(self, weights: list[Any], step: int, group: dict[str, Any]) -> None:
        gradients = torch.stack([weight.grad for weight in weights])  # (weights, rows, columns), or (weights, size)
        squares, tiny = gradients.square(), torch.finfo(gradients.dtype).eps
        if gradients.ndim == 2:
            variances = self._average(weights, "variance", squares, step)
        else:
            rows = self._average(weights, "row_var", squares.mean(dim=2, keepdim=True), step)
            columns = self._average(weights, "col_var", squares.mean(dim=1, keepdim=True), step)
            variances = rows * columns / rows.mean(dim=1, keepdim=True).clamp(min=tiny)
        directions = gradients * variances.clamp(min=tiny**2).rsqrt()
        # A step is a share of the weights' own size, and a direction that came out too long is shortened.
        sizes = _root_mean_square(torch.stack(weights)).clamp(min=SMALLEST_SIZE)
        steps = directions * (sizes / _root_mean_square(directions).clamp(min=1))
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(weights, steps.unbind(), alpha=min(group["lr"], step**-0.5))

    def _average(self, weights: list[Tensor], name: str, values: Tensor, step: int) -> Tensor:
        """The later the step, the less its values count."""
        for weight, value in zip(weights, values, strict=True):
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(value)
        averages = [self.state[weight][name] for weight in weights]
        torch._foreach_lerp_(averages, values.unbind(), step**DECAY_POWER)
        return torch.stack(averages)


def _root_mean_square(stacked: Tensor) -> Tensor:
    return stacked.square().mean(dim=tuple(range(1, stacked.ndim)), keepdim=True).sqrt()
