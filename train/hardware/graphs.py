"""Fixed shapes, one for each width, and the CUDA graphs that record a micro-batch's kernels for each of them.

A small model's kernels are so short that a GPU finishes each before Python has issued the next. A graph replays them
all with a single call. It runs no Python, so all that it reads or writes has to stay at one address: the inputs, the
weights, their gradients, the loss scale and the loss's weight.
"""

import gc
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mindling.model.recording import Recorder
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.padding import IGNORED, WIDTH_MULTIPLE, PaddedExamples
from mindling.train.objectives import Objective

ForwardBackward = Callable[[Batch, float | Tensor], Tensor]
# The optimizer's state and its temporaries, as a multiple of the weights.
OPTIMIZER_ROOM = 3


@dataclass(frozen=True)
class Shapes:
    """With one shape for each width, a GPU meets every shape of the run before its first update."""

    batch_size: int
    max_seq_len: int
    rows_each: int
    """Rows in one example."""
    pieces: int = 1

    @property
    def widths(self) -> list[int]:
        return [self.max_seq_len, *reversed(range(WIDTH_MULTIPLE, self.max_seq_len, WIDTH_MULTIPLE))]

    def rows(self, width: int) -> int:
        """The most that the sampler puts into a micro-batch of this width, or that a piece of one can have."""
        examples = max(1, self.batch_size // self.rows_each) * self.max_seq_len // width
        return -(-examples // self.pieces) * self.rows_each


class FixedBatches:
    """For each width, a micro-batch that stays at one address on the device. Real ones are copied into it."""

    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        self.buffers: dict[int, Tensor] = {}
        self.batches: dict[int, Batch] = {}
        for width in shapes.widths:
            buffer = self.buffers[width] = torch.zeros(2, shapes.rows(width), width, dtype=torch.int64, device=device)
            ids, targets = buffer[0], buffer[1].fill_(IGNORED).flatten()
            self.batches[width] = Batch(ids, torch.arange(len(targets), device=device), targets, (), 0)

    def load(self, batch: Batch) -> Batch:
        width = batch.ids.shape[1]
        buffer = self.buffers[width]
        filled = torch.from_numpy(PaddedExamples.of(batch.examples, width).filled_to(buffer.shape[1]))
        # Only from pinned memory does a copy not make the processor wait.
        buffer.copy_(filled.pin_memory() if buffer.is_cuda else filled, non_blocking=buffer.is_cuda)
        return self.batches[width]


class Graphs:
    def __init__(self, objective: Objective, forward_backward: ForwardBackward, batches: Collection[Batch]) -> None:
        device = objective.model.device
        recorder, weights = Recorder(device), [weight for weight in objective.parameters() if weight.requires_grad]
        # All gradients are parts of one tensor, which one call can exchange between processes.
        self.gradient = torch.zeros(sum(weight.numel() for weight in weights), device=device)
        for weight, part in zip(weights, self.gradient.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = part.view_as(weight)
        # Rehearsing runs the work for real, which at a weight of zero changes nothing.
        loss_weight, sums = torch.zeros((), device=device), torch.zeros(len(objective.figures), device=device)

        def work(batch: Batch) -> None:
            sums.copy_(forward_backward(batch, loss_weight))

        # All rehearsals come first: beside the graphs' pool, one would need as much memory again.
        for batch in batches:
            recorder.rehearse(partial(work, batch))
        gc.collect()  # So that nothing is freed in the middle of a recording.
        self.replays = {batch.ids.shape[1]: recorder.record(partial(work, batch)) for batch in batches}
        # The optimizer cannot use the pool. If it will not fit beside that, it is better to find out now.
        torch.empty(OPTIMIZER_ROOM * len(self.gradient), device=device)
        self.loss_weight, self.last_loss_weight, self.sums = loss_weight, 0.0, sums

    def replay(self, batch: Batch, loss_weight: float) -> Tensor:
        """`batch` is one of those that were recorded, with new contents. The next replay overwrites the result."""
        if loss_weight != self.last_loss_weight:
            self.last_loss_weight = loss_weight
            self.loss_weight.fill_(loss_weight)
        self.replays[batch.ids.shape[1]]()
        return self.sums

    def exchange_gradients(self) -> None:
        """DDP does this from hooks in Python, which a replay does not run."""
        torch.distributed.all_reduce(self.gradient)
        self.gradient /= torch.distributed.get_world_size()
