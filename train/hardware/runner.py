"""Running micro-batches as fast as the machine can, within the memory that it has."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar, cast

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from mindling.console import say
from mindling.errors import MindlingError
from mindling.train.data.batching.batches import Batch
from mindling.train.hardware.cpu import return_unused_memory
from mindling.train.hardware.deepspeed import parallelism_of
from mindling.train.hardware.fast_path import FastPath
from mindling.train.hardware.graphs import ForwardBackward, Shapes
from mindling.train.hardware.memory import activation_bytes, free_cached_memory, is_out_of_memory, usable_bytes
from mindling.train.objectives import Objective
from mindling.train.recipe import Recipe

Result = TypeVar("Result")
# On a CPU, unused memory goes back to the system after this many micro-batches. The next has to fetch its own anew.
TIDYING_INTERVAL = 25


class MicroBatchRunner:
    """Calls `forward_backward` on a micro-batch: through the fast path if there is one, and in pieces if it must."""

    def __init__(
        self,
        accelerator: Accelerator,
        objective: Objective,
        prepared: nn.Module,
        forward_backward: Callable[..., Tensor],
        gradient_checkpointing: bool = False,
        tell: Callable[[str], None] = say,
    ) -> None:
        self.accelerator, self.objective, self.prepared = accelerator, objective, prepared
        self.forward_backward: ForwardBackward = partial(forward_backward, accelerator, prepared)
        self.fast_path: FastPath | None = None
        self.batches_run = 0
        # The two ways to need less memory. The runner takes each further when memory runs out.
        self.pieces = 1
        objective.model.gradient_checkpointing |= gradient_checkpointing
        self.tell = tell
        """Hears what was done about each shortage of memory."""

    def run(self, batch: Batch, loss_weight: float) -> Tensor:
        """The gradient is the same however the micro-batch is cut, since every target has the same weight."""
        if self.fast_path is not None and not self.fast_path.is_ready:
            self.fast_path.prepare(self.pieces)
        if self.accelerator.device.type == "cpu" and self.batches_run % TIDYING_INTERVAL == 0:
            return_unused_memory()
        self.batches_run += 1
        if batch.seed is not None:
            torch.manual_seed(batch.seed)
        run = self.forward_backward if self.fast_path is None else self.fast_path.run
        pieces = batch.pieces(self.pieces)
        if len(pieces) == 1:
            return run(batch, loss_weight)
        return cast(Tensor, sum(run(each, loss_weight) for each in pieces))

    @property
    def keeps_gradients(self) -> bool:
        """Whether gradients have to be zeroed where they are, because a CUDA graph has their addresses."""
        return self.fast_path is not None and self.fast_path.graphs is not None

    def fit_memory(self, sizes: Recipe) -> None:
        """A machine that swaps gives no error to recover from, so there the pieces are chosen beforehand."""
        accelerator, model = self.accelerator, self.objective.model
        room = usable_bytes(accelerator.device)
        # Several processes have to make equally many backward passes, which pieces would not.
        if room is None or accelerator.num_processes > 1 or parallelism_of(accelerator).is_sharded:
            return
        # A trained weight also has a gradient, the optimizer's two averages, and a copy of three while it is saved.
        weights = sum(weight.nbytes * (7 if weight.requires_grad else 1) for weight in model.parameters())
        each = activation_bytes(model.config, accelerator.mixed_precision != "no", model.gradient_checkpointing)
        needed = sizes.batch_size * sizes.max_seq_len * each
        while needed / self.pieces > room - weights and self.pieces < sizes.batch_size:
            self.pieces *= 2
        if self.pieces > 1:
            say(f"Each micro-batch runs in {self.pieces} pieces, to fit this machine's memory. The update is the same.")

    def speed_up(self, sample: Batch, sizes: Recipe, *, compile: bool, cuda_graphs: bool) -> None:
        """Set the fast path up now, so that the clock of the run counts training alone."""
        is_sharded = parallelism_of(self.accelerator).is_sharded
        if why := "sharded gradients cannot be checked" if is_sharded else self.objective.why_no_fast_path:
            if compile or cuda_graphs:
                say(f"Training without compiling or CUDA graphs, since {why}.")
        elif sample.examples:
            shapes = Shapes(sizes.batch_size, sizes.max_seq_len, rows_each=len(sample.examples[0]))
            no_sync = partial(self.accelerator.no_sync, self.prepared)
            fast = FastPath(
                self.accelerator, self.objective, self.forward_backward, no_sync, sample, shapes, compile, cuda_graphs
            )
            self.fast_path = fast
            self.within_memory(lambda: fast.prepare(self.pieces), [sample])

    def start_afresh(self) -> None:
        """The way in which the model computes has changed, so the fast path is prepared again before it is used."""
        if self.fast_path is not None:
            self.fast_path.release()

    def within_memory(self, work: Callable[[], Result], batches: Sequence[Batch]) -> Result:
        """Do `work`, which reads `batches`. Whenever memory runs out, start it again with less."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Only here, outside the handler, are the failed pass's tensors free.
            self.tell(self._use_less_memory(max((len(batch.examples) for batch in batches), default=1)))

    def _use_less_memory(self, most_examples: int) -> str:
        model = self.objective.model
        if self.accelerator.num_processes > 1 or parallelism_of(self.accelerator).is_sharded:
            raise MindlingError(
                "Out of memory. Resume with --gradient_checkpointing, or start again with a lower --batch_size "
                "and more --accumulation_steps."
            )
        model.zero_grad()
        self.accelerator.step = 0  # `accumulate` counts calls, and the update begins again.
        self.start_afresh()
        free_cached_memory(self.accelerator.device)
        if self.pieces < most_examples:
            self.pieces *= 2
            return f"each micro-batch now runs in {self.pieces} pieces"
        if not model.gradient_checkpointing:
            model.gradient_checkpointing = True
            return "gradient checkpointing is now on"
        raise MindlingError("Out of memory for a single sequence. Lower --max_seq_len, or use a smaller --preset.")


@contextmanager
def explained_out_of_memory() -> Iterator[None]:
    """Outside `within_memory`, what does not fit is the model or its optimizer, which pieces cannot cure."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise MindlingError(
            "Out of memory for the model and its optimizer. Use a smaller --preset, --lora_rank or --optimizer lion."
        ) from error
