"""What is known of the data and the machine when a run's open settings are chosen. `run/choosing.py` measures it."""

from dataclasses import dataclass

from mindling.model.config import ModelConfig

# A token takes two operations for each weight in the forward pass, and four in the backward pass.
OPERATIONS_A_WEIGHT = 6
# At this width, half of the time goes to matrix products. Half precision speeds those up, and not the rest.
HALF_SPEED_WIDTHS = {"float32": 180, "float16": 400, "bfloat16": 400}


@dataclass(frozen=True)
class DataFacts:
    """Of one epoch, judging by a sample."""

    bytes: float
    rows: float = 1
    tokens: float | None = None
    """Unknown until there is a tokenizer."""
    has_split: bool = False
    """Whether the data comes with a validation split."""
    wide_characters: int = 0
    """How many different characters of several bytes, such as Chinese ones, come up often."""
    reworded_share: float = 0.0
    """Of chats, those that are one of several wordings of a question."""


@dataclass(frozen=True)
class MachineFacts:
    device: str
    processes: int
    dtype: str
    """--dtype, or with `auto` the one that suits the device."""
    threads: int
    """This process's share of the cores."""
    tokenizer_threads: int
    products_per_second: float
    """Operations in bare matrix products, on one process."""
    seconds: float | None = None
    """What --max_minutes and --end_by leave for training."""
    can_use_muon: bool = True


def tokens_per_second(shape: ModelConfig, machine: MachineFacts) -> float:
    """An estimate for all processes together, good to about a third."""
    share = shape.hidden_size / (shape.hidden_size + HALF_SPEED_WIDTHS[machine.dtype])
    return machine.processes * machine.products_per_second * share / (OPERATIONS_A_WEIGHT * shape.active_weights)
