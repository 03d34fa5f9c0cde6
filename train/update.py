"""One optimizer update: the Accelerator at work."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from accelerate import Accelerator, DistributedType
from torch.optim import Optimizer

from mindling.errors import MindlingError
from mindling.train.data.batches import Batch
from mindling.train.machine import is_out_of_memory
from mindling.train.objectives import Objective

Result = TypeVar("Result")


@dataclass(frozen=True)
class UpdateResult:
    sums: dict[str, float]
    grad_norm: float
    """Unscaled, before clipping. If it is not finite under fp16, the scaler has skipped the update."""


class Updater:
    def __init__(self, accelerator: Accelerator, objective: Objective, optimizer: Optimizer, grad_clip: float) -> None:
        self.accelerator, self.objective, self.grad_clip = accelerator, objective, grad_clip
        self.prepared, self.optimizer = accelerator.prepare(objective, optimizer)
        self.is_sharded = accelerator.distributed_type == DistributedType.DEEPSPEED
        self.pieces = 1
        self.weights_touched = False

    def update(self, window: Sequence[Batch], count: int) -> UpdateResult:
        """Apply one update from a window of micro-batches, as if they were one large batch.

        `count` is the update's targets (or pairs) on all processes. A mean of the micro-batches' means would be
        wrong, because they hold different numbers of targets.
        """
        accelerator = self.accelerator
        # backward() divides by the accumulation steps, and DDP averages over the processes. Undo both.
        weight = accelerator.gradient_accumulation_steps * accelerator.num_processes / count
        # The sums stay on the device: reading one would make the CPU wait for the GPU.
        totals = torch.zeros(len(self.objective.figures), device=accelerator.device)
        for batch in window:
            # Gradients cross between processes only in the last of these.
            with accelerator.accumulate(self.prepared):
                for piece in batch.pieces(self.pieces):
                    sums = self.prepared(piece.to(accelerator.device))
                    accelerator.backward(sums[0] * weight)
                    totals += sums.detach()
        self.weights_touched = True
        grad_norm = accelerator.clip_grad_norm_(self.prepared.parameters(), self.grad_clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.weights_touched = False
        if self.is_sharded and (self.optimizer.step_was_skipped or grad_norm < 0):
            grad_norm = math.inf  # DeepSpeed reports an overflow as -1, or keeps the norm of the update before.
        # Every process gets the same loss and the same norm, so all take the same decisions.
        totals = accelerator.reduce(totals, "sum")
        return UpdateResult(dict(zip(self.objective.figures, totals.tolist(), strict=True)), float(grad_norm))

    def rehearse(self) -> None:
        """Run both passes on a batch that changes nothing, which makes a compiled model compile."""
        weights = [weight for weight in self.objective.parameters() if weight.requires_grad]
        # Unlike any size of the model's, or the compiler would assume that the two are always equal.
        width = 80
        ids, nothing = torch.zeros(14, width, dtype=torch.int64), torch.zeros(0, dtype=torch.int64)
        sums = self.objective(Batch(ids, nothing, nothing, [], 0).to(self.accelerator.device))
        if not self.is_sharded:
            torch.autograd.grad(sums[0], weights)

    def within_memory(
        self, work: Callable[[], Result], batches: Sequence[Batch], tell: Callable[[str], None]
    ) -> Result:
        """Redo `work` in ever smaller pieces until it fits. The gradient is the same however it is cut."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Only here, outside the handler, are the failed pass's tensors free.
            tell(self._use_less_memory(max((len(batch.examples) for batch in batches), default=1)))

    def _use_less_memory(self, most_examples: int) -> str:
        model = self.objective.model
        if self.accelerator.num_processes > 1 or self.is_sharded:
            raise MindlingError(
                "Out of memory. Resume with --gradient_checkpointing, or start again with a lower --batch_size "
                "and more --accumulation_steps."
            )
        if self.weights_touched:
            raise MindlingError(
                "Out of memory for the optimizer. Use a smaller --preset, --lora_rank or --optimizer lion."
            )
        self.optimizer.optimizer.zero_grad()
        self.accelerator.step = 0  # `accumulate` counts calls, and the window begins again.
        gc.collect()
        torch.cuda.empty_cache()
        if self.pieces < most_examples:
            self.pieces *= 2
            return f"each micro-batch now runs in {self.pieces} pieces"
        if not model.gradient_checkpointing:
            model.gradient_checkpointing = True
            return "gradient checkpointing is now on"
        raise MindlingError("Out of memory for a single sequence. Lower --max_seq_len, or use a smaller --preset.")
