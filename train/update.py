"""One update of the weights, with the Accelerator at work: accumulate, backward, clip, step.

The Accelerator, from Hugging Face's Accelerate, lets the same lines run in any precision, and on one GPU or several
with a process for each. An *objective* is the model together with its loss, and a `Batch` is one micro-batch.

fp16 has a narrow range. So the loss is multiplied by a large *loss scale*, lest small gradients round to zero. If a
gradient then overflows, the step is skipped and the scale is lowered.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from mindling.console import say
from mindling.train.data.batching.batches import Batch
from mindling.train.hardware.deepspeed import parallelism_of
from mindling.train.hardware.runner import MicroBatchRunner
from mindling.train.objectives import Objective


@dataclass(frozen=True)
class UpdateResult:
    sums: dict[str, float]
    """Each of the objective's figures, summed over all micro-batches on all processes."""
    grad_norm: float
    """The gradient's length, before clipping."""

    @property
    def applied(self) -> bool:
        """False after an overflow."""
        return math.isfinite(self.grad_norm)


class WeightUpdater:
    def __init__(
        self,
        accelerator: Accelerator,
        objective: Objective,
        optimizer: Optimizer,
        grad_clip: float,
        gradient_checkpointing: bool = False,
        tell: Callable[[str], None] = say,  # Hears what was done when memory ran out.
    ) -> None:
        self.accelerator, self.objective, self.grad_clip = accelerator, objective, grad_clip
        self.parallelism = parallelism_of(accelerator)
        # `prepare` makes the objective compute in half precision, and shares its gradients among the processes.
        with self.parallelism.keeping_fp32(objective, optimizer):
            self.prepared, self.optimizer = accelerator.prepare(objective, optimizer)
        self.runner = MicroBatchRunner(
            accelerator, objective, self.prepared, forward_backward, gradient_checkpointing, tell
        )

    def update(self, micro_batches: Sequence[Batch], count: int) -> UpdateResult:
        """Learn from some micro-batches as if they were one large batch, which has `count` targets on all processes."""
        # If memory runs out, `within_memory` tries again with the micro-batches cut into pieces.
        sums = self.runner.within_memory(lambda: self.accumulate_gradient(micro_batches, count), micro_batches)
        # One odd batch must not throw the weights far, so a gradient longer than `grad_clip` is shortened to that.
        # Under fp16, this call first divides the loss scale out again.
        grad_norm = self.accelerator.clip_grad_norm_(self.prepared.parameters(), self.grad_clip)
        # Here the weights change, unless the gradient has overflowed. optim/build.py chooses the rule: AdamW, or Muon.
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=not self.runner.keeps_gradients)  # CUDA graphs need them kept.
        # Every process gets the same sums and the same norm, so all take the same decisions.
        sums = self.accelerator.reduce(sums, "sum")
        # Only here does the processor wait for the GPU, which is still working through what it was given.
        figures = dict(zip(self.objective.figures, sums.tolist(), strict=True))
        return UpdateResult(figures, self.parallelism.read_norm(grad_norm, self.optimizer))  # As a float.

    def accumulate_gradient(self, micro_batches: Sequence[Batch], count: int) -> Tensor:
        """A whole batch would not fit in memory, so its gradient is added up in `weight.grad`, a part at a time."""
        accelerator = self.accelerator
        # Every target should weigh 1 / count, however many its micro-batch holds. Accelerate divides by the
        # accumulation steps, and averages over the processes, so both are multiplied back in.
        loss_weight = accelerator.gradient_accumulation_steps * accelerator.num_processes / count
        sums = torch.zeros(len(self.objective.figures), device=accelerator.device)
        for micro_batch in micro_batches:
            # `accumulate` counts the micro-batches, and lets gradients cross between processes only in the last.
            with accelerator.accumulate(self.prepared):
                sums += self.runner.run(micro_batch, loss_weight)  # Runs `forward_backward`, below.
        return sums


def forward_backward(
    accelerator: Accelerator, objective: nn.Module, batch: Batch, loss_weight: float | Tensor
) -> Tensor:
    """Compute one micro-batch's loss, and add its gradient to every `weight.grad`."""
    sums: Tensor = objective(batch.to(accelerator.device))  # `sums[0]` is the loss.
    # Under fp16, this first multiplies the loss by the loss scale.
    accelerator.backward(sums[0] * loss_weight)
    return sums.detach()
