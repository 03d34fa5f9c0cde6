"""What Muon and Lion share: steps that take a few operations for all the weights, and never wait for the GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.sgd import sgd


class BatchedOptimizer(Optimizer):
    """After an fp16 overflow, a step has to be skipped. To decide that, the loss scaler would wait for the GPU.

    Instead it leaves its verdict, a tensor, in `found_inf`. All state changes through torch's fused kernels, which
    look at that tensor on the device, and do nothing if it is set.
    """

    _step_supports_amp_scaling = True

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                # Clipping has removed the loss scale already.
                self.step_group(group, weights, [weight.grad for weight in weights])

    def step_group(self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]) -> None:
        raise NotImplementedError

    @property
    def overflowed(self) -> Tensor | None:
        return getattr(self, "found_inf", None)

    def state_of(self, weights: list[Tensor], name: str) -> list[Tensor]:
        """One tensor for each weight, which starts as zeros."""
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]

    def descend(self, weights: list[Tensor], directions: list[Tensor], rate: float, weight_decay: float) -> None:
        """weight -= rate * (direction + weight_decay * weight)"""
        self._fused_sgd(weights, directions, rate, weight_decay, maximize=False)

    def update_averages(self, averages: list[Tensor], values: list[Tensor], beta: float) -> None:
        """average = beta * average + (1 - beta) * value"""
        self._fused_sgd(averages, values, 1 - beta, weight_decay=1.0, maximize=True)

    def _fused_sgd(
        self, tensors: list[Tensor], steps: list[Tensor], rate: float, weight_decay: float, maximize: bool
    ) -> None:
        plain: dict[str, Any] = {"momentum": 0, "dampening": 0, "nesterov": False, "fused": True}
        sgd(
            tensors,
            steps,
            [None] * len(tensors),
            lr=rate,
            weight_decay=weight_decay,
            maximize=maximize,
            found_inf=self.overflowed,
            **plain,
        )
