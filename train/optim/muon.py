"""Muon: momentum, orthogonalised.

A weight matrix's gradient is dominated by a few directions. Muon gives all of its directions about the same size, so
that the rare ones are learned too. That suits the blocks' matrices. The embedding and the norms get AdamW.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from mindling.train.optim.batched import BatchedOptimizer

# A Newton-Schulz step turns each singular value s into a s + b s^3 + c s^5. These are its (a, b, c).
Polynomial = tuple[float, float, float]
# Keller Jordan's, which lift small values quickly and keep large ones near 1.
JORDAN: Sequence[Polynomial] = [(3.4445, -4.7750, 2.0315)] * 5


class Muon(BatchedOptimizer):
    """`torch.optim.Muon` would need a second optimizer for the rest, and Accelerate would then update the loss scale
    twice a step. It also works in bf16 only, which is slow on most CPUs and on older cards.
    """

    def __init__(
        self, groups: list[dict[str, Any]], defaults: dict[str, Any], cpu_dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__(groups, defaults)
        self.cpu_dtype = cpu_dtype

    def step_group(self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]) -> None:
        if group["block_matrices"]:
            self._step_matrices(group, weights, gradients)
        else:
            self._step_adamw(group, weights, gradients)

    def _step_matrices(self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]) -> None:
        directions = orthogonalise_each(self._momenta_ahead(group, weights, gradients), self.cpu_dtype)
        self.descend(weights, directions, group["lr"], group["weight_decay"])

    def _momenta_ahead(self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        momenta = self.state_of(weights, "momentum")
        self.update_averages(momenta, gradients, group["momentum"])
        # Nesterov's look-ahead: what the momentum would be after one more gradient like this.
        return list(torch._foreach_lerp(gradients, momenta, group["momentum"]))

    def _step_adamw(self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]) -> None:
        for weight in weights:
            count = self.state[weight].get("step")
            # The fused kernel wants the count beside the weight, and loading a checkpoint may leave it on the CPU.
            self.state[weight]["step"] = weight.new_zeros(()) if count is None else count.to(weight.device)
        adamw(
            params=weights,
            grads=gradients,
            exp_avgs=self.state_of(weights, "exp_avg"),
            exp_avg_sqs=self.state_of(weights, "exp_avg_sq"),
            max_exp_avg_sqs=[],
            state_steps=self.state_of(weights, "step"),
            fused=True,
            found_inf=self.overflowed,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
        )


def orthogonalise_each(matrices: list[Tensor], cpu_dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """Matrices of one shape go through together, and a tall one is turned over to join the wide ones."""
    groups: defaultdict[tuple[int, ...], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index, matrix in enumerate(matrices):
        groups[tuple(sorted(matrix.shape))][len(matrix) > matrix.shape[1]].append(index)
    results: dict[int, Tensor] = {}
    for (short, long), (wide, tall) in groups.items():
        stacks = [torch.stack([matrices[index] for index in wide])] if wide else []
        stacks += [torch.stack([matrices[index] for index in tall]).mT] if tall else []
        done = orthogonalise(torch.cat(stacks) if len(stacks) > 1 else stacks[0], cpu_dtype)  # (matrices, short, long)
        if wide:
            results |= zip(wide, done.unbind()[: len(wide)], strict=True)
        if tall:
            # A tall matrix spreads the same change over more outputs, so it needs a larger one.
            turned = done[len(wide) :].mT.contiguous() * (long / short) ** 0.5
            results |= zip(tall, turned.unbind(), strict=True)
    return [results[index] for index in range(len(matrices))]


def orthogonalise(
    matrices: Tensor, cpu_dtype: torch.dtype = torch.float32, steps: Sequence[Polynomial] = JORDAN
) -> Tensor:
    """Bring all singular values of each matrix near 1, with Newton-Schulz steps: (matrices, rows, columns)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, cpu_dtype, steps).mT
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)  # Now none is above 1.
    x = x.to(cpu_dtype if x.is_cpu else _fastest_dtype(x.device))
    for a, b, c in steps:
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.type_as(matrices)


def _fastest_dtype(device: torch.device) -> torch.dtype:
    """The steps correct their own rounding, and no number in them is large, so either half precision will do."""
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return torch.float16 if has_tensor_cores else torch.float32
