"""A stage of training, such as pretraining or DPO: everything in which one stage differs from another."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from mindling.model.folder import LoadedModel
from mindling.model.gpt import GPT
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.lanes import Stream
from mindling.train.data.batching.source import FileSource, UpdateSource
from mindling.train.data.rows.examples import RowFormat
from mindling.train.data.rows.reader import Reader
from mindling.train.guard.rules import Guard
from mindling.train.objectives import Objective
from mindling.train.options import TrainOptions
from mindling.train.options.facts import DataFacts
from mindling.train.report.evaluation import HeldOut
from mindling.train.report.samples import Sample
from mindling.train.report.verdict import Exam
from mindling.train.run.initial_model import InitialModel


def from_files(stream: Stream, objective: Objective) -> UpdateSource:
    return FileSource(stream, objective.count)


def as_they_are(facts: DataFacts, reader: Reader) -> DataFacts:
    return facts


@dataclass(frozen=True, kw_only=True)
class Stage:
    options: TrainOptions
    """The flags. Their class gives the stage its name, its default rate and its recipe for the built-in rows."""
    initial_model: Callable[[Any], InitialModel]
    """Where the weights and the tokenizer come from, given the options."""
    needs_initial_weights: bool = False
    """Whether the objective goes on using the weights that the run started from, so that resuming needs them too."""
    teacher: LoadedModel | None = None
    """Another model that the objective uses, and that resuming needs too."""
    kept_on_resume: dict[str, Any] = field(default_factory=dict)
    """What else may not change when the run is resumed."""
    rows: RowFormat[Any]
    """How a row of a file becomes tokens."""
    facts: Callable[[DataFacts, Reader], DataFacts] = as_they_are
    """Adds what only this stage can tell of its data to the facts that the recipe is chosen from."""
    learns_to_think: bool = False
    """Whether its rows can teach a thinking switch to a model that has none."""
    longest_rows: int | None = None
    """How far --max_seq_len may be raised to fit the rows, if the stage has a limit of its own."""
    built_in_rows: Callable[[], list[dict[str, Any]]]
    """What to train on without --data_path."""
    source: Callable[[Stream, Objective], UpdateSource] = from_files
    """What each update is made of."""
    held_out: Callable[[Any, list[Any]], HeldOut] | None = None
    """What to evaluate on, given the source and the held-out records. By default, the objective on their tokens."""
    guard: type[Guard] = Guard
    """What counts as a blow-up."""
    objective: Callable[[GPT], Objective]
    """What to minimise."""
    exam: Callable[[Reader, Collection[int], list[Any]], Exam] | None = None
    """A test of the finished model, beside the held-out loss. It gets the data, and the held-out hashes and rows."""
    write_sample: Callable[[GPT, Tokenizer, list[Batch]], Sample]
    """What the model writes, given the held-out batches or else a few training rows. Each evaluation shows it."""
    try_with: str
    """The `mindling` command with which to try the result: `chat` for a chat model, or else `generate`."""
