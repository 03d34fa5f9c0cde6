"""How far a run has come, in steps, epochs, tokens and seconds. The seconds count only if the user has named a time."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import datetime
from itertools import zip_longest
from typing import Any, Self

from accelerate.utils import gather_object

from mindling.clock import waking_seconds
from mindling.train.data.batching.lanes import LanePosition
from mindling.train.data.batching.source import DataPosition, GlobalBatch
from mindling.train.objectives.base import Totals
from mindling.train.optim.schedule import rate_factor
from mindling.train.options.groups import ScheduleOptions
from mindling.train.recipe import Recipe

USUAL_INTERVAL = 100
# For writing the results and drawing the curves.
CLOSING_SECONDS = 4
# For asking the finished model questions, under a time limit: a share of the training time, within limits in seconds.
EXAM_SHARE, SHORTEST_EXAM, LONGEST_EXAM = 0.05, 2, 60


@dataclass
class ResumeState:
    """With the weights, the optimizer and the guard, this is all that resuming needs."""

    data: DataPosition
    step: int = 0
    """Updates applied so far."""
    tokens: int = 0
    seconds: float = 0.0
    """Of training alone, without start-up, evaluating or saving."""
    whole_run: Totals = field(default_factory=Totals)
    since_log: Totals = field(default_factory=Totals)
    held_out: dict[str, float] = field(default_factory=dict)
    """The figures of the latest evaluation."""
    evaluated_step: int = -1
    best_loss: float | None = None
    evaluations_since_best: int = 0
    held_out_hash: int | None = None
    ranked_from_step: int = 0
    """Earlier evaluations were on other held-out rows, and cannot be compared with later ones."""
    tokens_by_source: list[int] = field(default_factory=list)
    evaluated_count: int = 0
    """What `whole_run` had counted at the latest evaluation."""
    saved_step: int | None = None
    """That of the latest regular checkpoint. Earlier releases made no other kind, and so do not say."""
    averaged_share: float = 0.0
    """How far the run had come when the average of the weights last took them in."""

    def to_json(self) -> dict[str, Any]:
        """The checkpoint format calls the lanes `places`, and the batch index `window`."""
        saved = asdict(self)
        data = {name: value for name, value in saved.pop("data").items() if value is not None}
        return {"places": data.pop("lanes"), "window": data.pop("batch_index"), **data, **saved}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        rest: dict[str, Any] = saved | {name: Totals(**saved[name]) for name in ("whole_run", "since_log")}
        rest.pop("curve_stride", None)  # Only 0.1.0 had a use for it.
        lanes = [LanePosition(**lane) for lane in rest.pop("places")]
        data = DataPosition(
            lanes, rest.pop("window"), rest.pop("epoch"), rest.pop("epochs_done"), rest.pop("kept", None)
        )
        return cls(data, **rest)


@dataclass(frozen=True)
class Deadline:
    """When a run has to be over, with all that it does beside training."""

    by_the_calendar: float
    """--end_by, as a timestamp. It comes closer while the machine sleeps."""
    by_the_waking_clock: float
    """--within_minutes, which does not."""

    @classmethod
    def of(cls, options: ScheduleOptions) -> Self | None:
        if not (options.end_by or options.within_minutes):
            return None
        end_by = datetime.fromisoformat(options.end_by).timestamp() if options.end_by else math.inf
        return cls(end_by, waking_seconds() + 60 * (options.within_minutes or math.inf))

    def seconds_left(self) -> float:
        return min(self.by_the_calendar - time.time(), self.by_the_waking_clock - waking_seconds())


class RunProgress:
    def __init__(
        self,
        recipe: Recipe,
        state: ResumeState,
        patience: int | None = None,
        deadline: Deadline | None = None,
        has_exam: bool = False,
    ) -> None:
        self.recipe, self.now, self.patience = recipe, state, patience
        self.deadline, self.has_exam = deadline, has_exam
        self.evaluating, self.saving = Stopwatch(), Stopwatch()
        self.stepped = self.epoch_ended = False
        """What the latest batch brought about."""
        self.tenths_before = 0
        """Whole tenths of the run that lay behind the step before the latest."""
        self.last_update_seconds = 0.0
        self.seconds_here = 0.0
        """Of training since this process started."""
        self.seconds_allowed = math.inf
        """Of training in all, as far as the deadline can be foreseen."""

    @property
    def step(self) -> int:
        return self.now.step

    @property
    def share(self) -> float:
        return self._share(self.now.step, self.now.data.epochs_done, self.now.tokens, self.now.seconds)

    @property
    def tenths(self) -> int:
        return int(round(10 * self.share, 9))

    @property
    def tenth_ended(self) -> bool:
        return self.stepped and self.tenths > self.tenths_before

    @property
    def finished(self) -> bool:
        return (self.share >= 1 and not self._is_late_without_an_update) or self.out_of_patience

    @property
    def _is_late_without_an_update(self) -> bool:
        """Under fp16 the first few are skipped, and a run without any would have no result."""
        return self.step == 0 and self.recipe.share_of_run(0, self.now.data.epochs_done, 0, self.now.seconds) < 1

    @property
    def was_cut_short(self) -> bool:
        """Whether the clock has ended the run before the epochs, the steps or the tokens that were planned."""
        return self.share_of_plan < 1 and not self.out_of_patience

    @property
    def share_of_plan(self) -> float:
        return self.recipe.share_of_plan(self.step, self.now.data.epochs_done, self.now.tokens)

    @property
    def out_of_patience(self) -> bool:
        return self.patience is not None and self.now.evaluations_since_best >= self.patience

    @property
    def exam_seconds(self) -> float:
        if not (self.deadline or self.recipe.max_minutes):
            return math.inf
        wanted = max(SHORTEST_EXAM, EXAM_SHARE * self.now.seconds, 2 * self.last_update_seconds)
        return min(wanted, LONGEST_EXAM) if self.has_exam else 0

    def due(self, interval: int) -> bool:
        return self.stepped and self.step % interval == 0

    def rate_factor(self, batch: GlobalBatch) -> float:
        """The share of the peak learning rate for the update on `batch`."""
        # This update has not been timed yet, so it is expected to take as long as the last.
        step, seconds = self.step + 1, self.now.seconds + self.last_update_seconds
        share = self._share(step, batch.position_after.epochs_done, self.now.tokens + batch.tokens, seconds)
        return rate_factor(self.recipe, step, share)

    def advance(self, batch: GlobalBatch, sums: dict[str, float] | None) -> None:
        """Move past `batch`. It counts as a step only if its update was applied, and so has `sums`."""
        self.stepped, self.epoch_ended = sums is not None, batch.position_after.epoch > self.now.data.epoch
        self.now.data = batch.position_after
        if sums is not None:
            totals = Totals(sums, batch.count, batch.real_positions, batch.total_positions)
            self.now.step += 1
            self.now.tokens += batch.tokens
            by_source = zip_longest(self.now.tokens_by_source, batch.tokens_by_source, fillvalue=0)
            self.now.tokens_by_source = [before + added for before, added in by_source]
            self.now.whole_run.add(totals)
            self.now.since_log.add(totals)

    @contextmanager
    def clock(self) -> Iterator[None]:
        """Count the time inside as training. The first process's clock counts for all."""
        if self.stepped:
            self.tenths_before = self.tenths
        if self.deadline:
            left = self.deadline.seconds_left() - CLOSING_SECONDS
            # The run ends with an update, up to three evaluations, an exam, a checkpoint and the saving of the model.
            left -= self.last_update_seconds + 3 * self.evaluating.last_seconds + self.exam_seconds
            left -= 2 * self.saving.last_seconds
            self.seconds_allowed = self.now.seconds + gather_object([max(left, 1e-9)])[0]
        started = waking_seconds()
        yield
        self.last_update_seconds = gather_object([waking_seconds() - started])[0]
        self.now.seconds += self.last_update_seconds
        self.seconds_here += self.last_update_seconds

    def _share(self, steps: int, epochs: float, tokens: int, seconds: float) -> float:
        return max(self.recipe.share_of_run(steps, epochs, tokens, seconds), min(1.0, seconds / self.seconds_allowed))

    def state(self) -> dict[str, Any]:
        return self.now.to_json()

    def restore(self, state: dict[str, Any]) -> None:
        self.now, self.stepped, self.epoch_ended = ResumeState.from_json(state), False, False
        self.tenths_before = self.tenths


class Stopwatch:
    """How long something took the last time. Only a deadline asks, so as to leave room for it once more."""

    last_seconds = 0.0

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = waking_seconds()
        yield
        self.last_seconds = waking_seconds() - started
