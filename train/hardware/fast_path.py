"""The fast path: compiled kernels and CUDA graphs. Each is used only once it has matched the plain path."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from mindling.console import say
from mindling.devices import caches_every_shape
from mindling.train.data.batching.batches import Batch
from mindling.train.data.rows.examples import Tokens
from mindling.train.hardware.compiling import Compiled
from mindling.train.hardware.graphs import FixedBatches, ForwardBackward, Graphs, Shapes
from mindling.train.hardware.memory import is_out_of_memory
from mindling.train.hardware.proof import Proof, without_dropping, without_zero_matrices
from mindling.train.objectives import Objective


@dataclass
class FastPath:
    accelerator: Accelerator
    objective: Objective
    forward_backward: ForwardBackward
    no_sync: Callable[[], AbstractContextManager[None]]
    """Keeps a backward pass from exchanging its gradients."""
    sample: Batch
    """A real micro-batch, for the proof."""
    shapes: Shapes
    compile: bool
    cuda_graphs: bool
    """Both are switched off if they fail."""
    is_ready: bool = field(init=False, default=False)
    compiled: Compiled | None = field(init=False, default=None)
    fixed: FixedBatches | None = field(init=False, default=None)
    graphs: Graphs | None = field(init=False, default=None)

    def run(self, batch: Batch, loss_weight: float) -> Tensor:
        sums = self._run_here(batch, loss_weight)
        if self.graphs is not None and self.accelerator.num_processes > 1 and self.accelerator.sync_gradients:
            self.graphs.exchange_gradients()
        return sums

    def prepare(self, pieces: int) -> None:
        """Compile, record and prove, for the precision and the pieces that the run has now."""
        self.release()
        self.shapes = replace(self.shapes, pieces=pieces)
        if self.compile or self.cuda_graphs:
            with self.no_sync(), without_zero_matrices(self.objective), without_dropping(self.objective.model):
                proof = Proof(self.accelerator, self.objective, self.forward_backward, self._sample_to_prove())
                if self.compile:
                    say("Compiling, which can take a minute. --no_compile skips it.")
                    if not self._attempt(self._start_compiled, proof, "compiling", "Compiled"):
                        self.compile, self.compiled = False, None
                if self.cuda_graphs and not self._attempt(
                    self._start_graphs, proof, "CUDA graphs", "Recorded CUDA graphs"
                ):
                    self.cuda_graphs, self.graphs = False, None
            if self.graphs is None:
                self.objective.zero_grad()
                if self.compiled is None or not wants_fixed_shapes(self.accelerator.device):
                    self.fixed = None
        if self.fixed is None and caches_every_shape(self.accelerator.device):
            self.fixed = FixedBatches(self.shapes, self.accelerator.device)
        self.is_ready = True

    def release(self) -> None:
        """Free the graphs and their memory. What they recorded no longer holds."""
        self.is_ready, self.compiled, self.fixed, self.graphs = False, None, None, None
        self.objective.zero_grad()

    def _sample_to_prove(self) -> Batch:
        """Where single rows are rare they run uncompiled, and so would prove nothing."""
        sample = self.sample.pieces(self.shapes.pieces)[0]
        rows, width = sample.ids.shape
        return Batch.of([*sample.examples] * 2, width) if rows == 1 < self.shapes.rows(width) else sample

    def _attempt(self, start: Callable[[], None], proof: Proof, what: str, done: str) -> bool:
        started = time.perf_counter()
        try:
            start()
            fault = proof.find_fault(self._run_here)
        except Exception as error:  # A missing compiler, Triton or header each raises something else.
            if is_out_of_memory(error) and self.accelerator.num_processes == 1:
                raise  # The runner tries again with smaller pieces.
            fault = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        # All processes have to exchange their gradients in the same way.
        fault = next(filter(None, gather_object([fault])), None)
        if fault:
            say(f"Training without {what}: {fault}.")
        else:
            say(f"{done} in {time.perf_counter() - started:.0f} s. A check found the same loss and gradient as before.")
        return not fault

    def _start_compiled(self) -> None:
        self.compiled = Compiled()
        if wants_fixed_shapes(self.accelerator.device):
            self.fixed = FixedBatches(self.shapes, self.accelerator.device)
        with self.compiled.warming_up():
            for batch in self._warm_up_batches():
                self._forward_backward(batch, 0.0)

    def _start_graphs(self) -> None:
        self.fixed = self.fixed or FixedBatches(self.shapes, self.accelerator.device)
        with self.compiled.warming_up() if self.compiled else nullcontext():
            self.graphs = Graphs(self.objective, self._forward_backward, self.fixed.batches.values())

    def _warm_up_batches(self) -> list[Batch]:
        """The compiler suits its code to the first sizes that it sees, so a resumed run has to show it the same."""
        if self.fixed is not None:
            return list(self.fixed.batches.values())
        width, rows_each = self.shapes.max_seq_len, self.shapes.rows_each
        full = (Tokens(np.zeros(width + 1, dtype=np.int32), np.ones(width + 1, dtype=np.bool_)),) * rows_each
        examples = self.shapes.rows(width) // rows_each
        # The compiler treats a size of 1 as a case of its own.
        return [Batch.of([full] * count, width) for count in ([examples] if examples * rows_each > 1 else [2, 1])]

    def _run_here(self, batch: Batch, loss_weight: float) -> Tensor:
        batch = self.fixed.load(batch) if self.fixed else batch
        return self.graphs.replay(batch, loss_weight) if self.graphs else self._forward_backward(batch, loss_weight)

    def _forward_backward(self, batch: Batch, loss_weight: float | Tensor) -> Tensor:
        with self.compiled.in_use() if self.compiled else nullcontext():
            return self.forward_backward(batch, loss_weight)


def wants_fixed_shapes(device: torch.device) -> bool:
    """A CPU gains more by leaving the untrained positions out than by meeting the same shapes again."""
    return device.type != "cpu"
