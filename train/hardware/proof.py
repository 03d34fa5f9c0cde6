"""Showing that a faster way to run a micro-batch gives the loss and the gradient of the plain way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from mindling.model.gpt import GPT, INITIAL_STD
from mindling.train.data.batching.batches import Batch
from mindling.train.objectives import Objective

# Fused kernels round at other points. As a share of each gradient's length, these are well above what that gives.
TOLERANCES = {"no": 0.002, "fp16": 0.05, "bf16": 0.2}


@dataclass(frozen=True)
class Outcome:
    loss: float
    gradients: dict[str, Tensor]

    @property
    def is_finite(self) -> bool:
        return all(bool(gradient.isfinite().all()) for gradient in self.gradients.values())


@contextmanager
def without_zero_matrices(model: nn.Module) -> Iterator[None]:
    """Behind a matrix that starts at zero, as in LoRA, every gradient is zero, and would match however it was made."""
    zeros = [weight.detach() for weight in model.parameters() if weight.ndim == 2 and not weight.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in zeros:
            weight.copy_(torch.randn(weight.shape, generator=generator) * INITIAL_STD)
        yield
    finally:
        for weight in zeros:
            weight.zero_()


@contextmanager
def without_dropping(model: GPT) -> Iterator[None]:
    """Two passes would drop different numbers. At a chance of zero the same code runs, and drops none."""
    chance = torch.zeros(()) if model.dropout is None else model.dropout
    usual = chance.clone()
    try:
        chance.zero_()
        yield
    finally:
        chance.copy_(usual)


class Proof:
    def __init__(
        self, accelerator: Accelerator, objective: Objective, plain: Callable[[Batch, float], Tensor], batch: Batch
    ) -> None:
        self.objective, self.batch, self.tolerance = objective, batch, TOLERANCES[accelerator.mixed_precision]
        # Each target counts once, whatever the loss scale is, or less if fp16 overflows at that.
        loss_scale = accelerator.scaler.get_scale() if accelerator.scaler else 1.0
        for shrink in (1, 16, 256, 4096):
            self.loss_weight = accelerator.gradient_accumulation_steps / loss_scale / shrink
            self.expected = self._outcome(plain)
            if self.expected.is_finite:
                break

    def find_fault(self, fast: Callable[[Batch, float], Tensor]) -> str | None:
        expected, found = self.expected, self._outcome(fast)
        if not expected.is_finite:
            return "the plain gradient, with which to compare, is not finite"
        # The count is in there for a loss near zero.
        if not abs(found.loss - expected.loss) <= self.tolerance / 4 * (
            abs(expected.loss) + self.objective.count(self.batch)
        ):
            return f"the loss came out as {found.loss:.6g}, and not {expected.loss:.6g}"
        lengths = {name: float(gradient.norm()) for name, gradient in expected.gradients.items()}
        # A gradient that is nearly zero is nearly all rounding, so it is measured against a share of the usual one.
        floor = 0.1 * sum(lengths.values()) / len(lengths)
        for name, gradient in expected.gradients.items():
            error, allowed = float((found.gradients[name] - gradient).norm()), self.tolerance * (lengths[name] + floor)
            if not error <= allowed:
                return f"the gradient of {name.removeprefix('model.')} came out wrong"
        return None

    def _outcome(self, run: Callable[[Batch, float], Tensor]) -> Outcome:
        weights = {name: weight for name, weight in self.objective.named_parameters() if weight.requires_grad}
        self.objective.zero_grad(set_to_none=False)
        loss = float(run(self.batch, self.loss_weight)[0])
        gradients = {
            name: torch.zeros(w.shape) if w.grad is None else w.grad.to("cpu", copy=True) for name, w in weights.items()
        }
        self.objective.zero_grad(set_to_none=False)
        return Outcome(loss, gradients)
