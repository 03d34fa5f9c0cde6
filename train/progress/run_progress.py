"""Counting a run's steps, epochs and seconds."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import zip_longest
from typing import Any

from accelerate.utils import gather_object

from mindling.train.data.batching.source import GlobalBatch
from mindling.train.objectives.totals import Totals
from mindling.train.optim.schedule import rate_factor, share_of_run
from mindling.train.options.groups import ScheduleOptions
from mindling.train.progress.state import ResumeState

# For writing the results and drawing the curves.
CLOSING_SECONDS = 4


class RunProgress:
    def __init__(self, options: ScheduleOptions, state: ResumeState) -> None:
        self.options, self.now = options, state
        self.stepped = self.epoch_ended = False
        """What the latest batch brought about."""
        self.tenths_before = 0
        """Whole tenths of the run that lay behind the step before the latest."""
        self.last_update_seconds = 0.0
        self.seconds_here = 0.0
        """Of training since this process started."""
        self.seconds_allowed = math.inf
        """Of training in all, as far as --end_by can be foreseen."""
        self.last_chores: Callable[[], float] = lambda: 0.0
        """How long the final evaluation and save will take."""

    @property
    def step(self) -> int:
        return self.now.step

    @property
    def share(self) -> float:
        return self._share(self.now.step, self.now.data.epochs_done, self.now.seconds)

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
        return self.step == 0 and share_of_run(self.options, 0, self.now.data.epochs_done, self.now.seconds) < 1

    @property
    def was_cut_short(self) -> bool:
        """Whether the clock has ended the run before the epochs or the steps that it was given."""
        return self.options.share_of_length(self.step, self.now.data.epochs_done) < 1 and not self.out_of_patience

    @property
    def out_of_patience(self) -> bool:
        return self.options.patience is not None and self.now.evaluations_since_best >= self.options.patience

    def due(self, interval: int) -> bool:
        return self.stepped and self.step % interval == 0

    def rate_factor(self, batch: GlobalBatch) -> float:
        """The share of the peak learning rate for the update on `batch`."""
        # This update has not been timed yet, so it is expected to take as long as the last.
        step, seconds = self.step + 1, self.now.seconds + self.last_update_seconds
        share = self._share(step, batch.position_after.epochs_done, seconds)
        return rate_factor(self.options, step, share)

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
        if self.options.end_by:
            left = datetime.fromisoformat(self.options.end_by).timestamp() - time.time()
            left -= self.last_chores() + self.last_update_seconds + CLOSING_SECONDS
            self.seconds_allowed = self.now.seconds + gather_object([max(left, 1e-9)])[0]
        started = time.perf_counter()
        yield
        self.last_update_seconds = gather_object([time.perf_counter() - started])[0]
        self.now.seconds += self.last_update_seconds
        self.seconds_here += self.last_update_seconds

    def _share(self, steps: int, epochs: float, seconds: float) -> float:
        return max(share_of_run(self.options, steps, epochs, seconds), min(1.0, seconds / self.seconds_allowed))

    def state(self) -> dict[str, Any]:
        return self.now.to_json()

    def restore(self, state: dict[str, Any]) -> None:
        self.now, self.stepped, self.epoch_ended = ResumeState.from_json(state), False, False
        self.tenths_before = self.tenths
