"""How often a run evaluates and saves, when its flags leave that open: as often as it can afford."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from accelerate.utils import gather_object

from mindling.train.progress.run_progress import RunProgress

USUAL_INTERVAL = 100
# Of the training time. The points of the curve and the early checkpoints are made even if they cost more.
EVALUATING_SHARE, SAVING_SHARE = 0.018, 0.01


@dataclass
class Pace:
    progress: RunProgress
    interval: int | None
    """In steps, if the user has set it."""
    share: float
    spent_seconds: float = 0.0
    last_seconds: float = 0.0

    def is_due(self) -> bool:
        return self.progress.due(self.interval or USUAL_INTERVAL) and self.can_afford()

    def can_afford(self) -> bool:
        """Whether there is time to do it now, and once more at the end. The first process decides for all."""
        if self.interval is not None:
            return True
        enough = self.spent_seconds + 2 * self.last_seconds <= self.share * self.progress.seconds_here
        return bool(gather_object([enough])[0])

    @contextmanager
    def timed(self, is_typical: bool = True) -> Iterator[None]:
        """Only a typical turn says how long the next will take."""
        started = time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        self.spent_seconds += seconds
        self.last_seconds = seconds if is_typical else self.last_seconds

    def charge(self, seconds: float) -> None:
        self.last_seconds += seconds
        self.spent_seconds += seconds
