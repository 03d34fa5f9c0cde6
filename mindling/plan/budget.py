"""Sharing a plan's `max_minutes` among its stages, by the work that one pass over its data takes each."""

from collections.abc import Sequence
from contextlib import suppress

from mindling.errors import MindlingError
from mindling.plan.steps import Step
from mindling.train.data.files.inputs import open_inputs
from mindling.train.options import TrainOptions
from mindling.train.options.settings import options_from

# The work for a byte of data, against pretraining's. DPO also runs its reference, and distillation its teacher. GRPO
# writes several long replies to each short prompt.
WORK_A_BYTE = {"pretrain": 1, "sft": 1, "dpo": 4 / 3, "distill": 2, "grpo": 20}
# Less data than this is passed over many times, so it takes about as long as this much.
FEWEST_BYTES = 1_000_000
# Every step takes about this long to start and to end, however little it does. So does the report.
OVERHEAD_SECONDS = 10


def seconds_for(steps: Sequence[Step], seconds_left: float) -> float:
    """The first step's share, where `steps` are all that remain. What it leaves unused goes to the later ones."""
    own = [60 * step.values.get("max_minutes", 0) for step in steps]
    weights = [0 if wanted else work_of(step) for step, wanted in zip(steps, own, strict=True)]
    free = max(0.0, seconds_left - OVERHEAD_SECONDS * (len(steps) + 1))
    # Stages with a limit of their own come first, but leave the others something.
    most = free * (0.9 if any(weights) else 1)
    if own[0]:
        return float(OVERHEAD_SECONDS + most * own[0] / sum(own))
    return float(OVERHEAD_SECONDS + (free - min(sum(own), most)) * weights[0] / max(sum(weights), 1))


def work_of(step: Step) -> float:
    if not step.trains:
        return 0
    size = 0
    with suppress(MindlingError):  # An earlier step may have yet to write the data.
        size = _bytes_of(options_from(step.kind, step.values))
    return WORK_A_BYTE.get(step.command, 1) * max(size, FEWEST_BYTES)


def _bytes_of(options: TrainOptions) -> int:
    """As rows of text. The size of a file that is compressed, or of a PDF, says little."""
    return sum(source.size for source in open_inputs(options.data_path, options).sources) if options.data_path else 0
