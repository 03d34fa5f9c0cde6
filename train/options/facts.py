"""All that a recipe is chosen from, beside what the user gave. `run/choosing.py` finds these facts out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mindling.model.config import ModelConfig


@dataclass(frozen=True)
class DataFacts:
    """Of one pass over the data, judging by a sample that is always the same."""

    bytes: float
    rows: float = 1
    tokens: float | None = None
    """None for as long as there is no tokenizer."""
    has_split: bool = False
    """Whether the data comes with a validation split."""
    wide_characters: int = 0
    """How many different characters of several bytes, such as Chinese ones, come up often."""
    needed_length: int = 0
    """The positions that nearly every chat fits into. Text can be split anywhere, and so needs none."""
    has_fixed_answers: bool = False
    """As train/answers/fixed.py defines that. SFT fills in this and the next two."""
    answers_repeat: bool = False
    """Whether a row can be held out, and its answer still be taught."""
    questions_may_vary: bool = False
    """Whether most questions keep their answer if a word of them is changed."""


@dataclass(frozen=True)
class MachineKind:
    """These are read, and never timed. So they are the same whether the machine is idle or busy."""

    device: str = "cpu"
    processes: int = 1
    dtype: str = "float32"
    """--dtype, or with `auto` the one that suits the device."""
    threads: int = 1
    """This process's share of the cores."""
    tokenizer_threads: int = 1
    can_use_muon: bool = True


@dataclass(frozen=True)
class TimeLimit:
    """Only a run whose user has named a time has one."""

    seconds: float
    """What is left for training."""
    products_per_second: float
    """The measured speed of bare matrix products on one process, in operations."""


@dataclass(frozen=True)
class Origin:
    """The weights that a run starts from."""

    shape: ModelConfig | None = None
    """None for a new model."""
    vocab_size: int | None = None
    """Of the tokenizer, unless the run has to train one."""
    longest_context: int | None = None
    """A limit of the stage's own, such as its teacher's context."""
    recipe: Mapping[str, Any] = field(default_factory=dict)
    """The settings with which Mindling pretrained the model. Empty for a model from elsewhere."""
    trained_tokens: int = 0
    passes: float = 0.0
    """How often the model has read this very text already."""
    is_normed: bool = False
    """Whether the model has the normed architecture."""
