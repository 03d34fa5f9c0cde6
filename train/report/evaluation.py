"""When a run measures its model on held-out rows, and what it makes of the result."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from mindling.console import say
from mindling.errors import MindlingError
from mindling.figures import HELD_OUT, SAMPLED_SHARE, describe_figures
from mindling.train.objectives.base import Totals
from mindling.train.progress import Pace, RunProgress
from mindling.train.report.held_out import HeldOut
from mindling.train.report.metrics import Metrics
from mindling.train.report.samples import Sample
from mindling.train.update import WeightUpdater

# A model learns a small file by heart within a few epochs, and that has to show however quick they are.
EPOCHS_ALWAYS_EVALUATED = 10
# Measuring a token costs a third of training on it. So the curve, at this share of the training, takes 2% of the time.
CURVE_SHARE, FEWEST_CURVE_ROWS = 0.06, 8


@dataclass
class Evaluator:
    pace: Pace
    fills_curve: bool
    """Whether every tenth of the run gets a point on the curve, whatever the pace allows."""
    updater: WeightUpdater
    held_out: HeldOut | None
    held_out_hash: int
    """Tells these held-out rows from others, since --val_path may change when a run is resumed."""
    write_samples: Callable[[], list[Sample]]
    progress: RunProgress
    metrics: Metrics
    count: int = 0
    """What the latest figures are means over."""

    def is_due(self) -> bool:
        progress, pace = self.progress, self.pace
        if progress.epoch_ended and (progress.now.data.epoch <= EPOCHS_ALWAYS_EVALUATED or pace.interval):
            return True
        # With an interval, the number of evaluations has a meaning, as for --patience. A point must not add to it.
        if self.point_is_due() and pace.interval is None and self._curve_stride() == 1:
            return True
        return progress.finished or pace.is_due() or (progress.epoch_ended and pace.can_afford())

    def point_is_due(self) -> bool:
        return self.fills_curve and self.progress.tenth_ended

    @property
    def found_new_best(self) -> bool:
        """Whether the weights as they are now have been evaluated, and did better than any before."""
        now = self.progress.now
        if not now.held_out or now.evaluated_step != now.step:
            return False
        return self.updater.objective.score(now.held_out) == now.best_loss

    def evaluate(self) -> bool:
        """Log the held-out figures and show a sample, once for each step. False if the figures are not finite."""
        now, objective = self.progress.now, self.updater.objective
        if now.evaluated_step == now.step:
            return True
        with self.pace.timed():
            if self.held_out is not None:
                parts = self.held_out.measure()
                total = sum(parts, Totals())
                figures, self.count = total.figures(objective), total.count
                if not all(map(math.isfinite, figures.values())):
                    return False
                if now.held_out_hash not in (None, self.held_out_hash):
                    say("The held-out rows have changed, so earlier evaluations no longer count as the best.")
                    now.best_loss, now.ranked_from_step = None, now.step
                now.held_out_hash = self.held_out_hash
                now.held_out = {HELD_OUT + name: value for name, value in figures.items()}
                score, now.evaluations_since_best = objective.score(now.held_out), now.evaluations_since_best + 1
                if now.best_loss is None or score < now.best_loss:
                    now.best_loss, now.evaluations_since_best = score, 0
                losses = [part.means["loss"] if part.count else None for part in parts] if parts[1:] else []
                self.metrics.log(now.step, now.held_out | ({"val_loss_by_source": losses} if losses else {}))
                say(f"step {now.step}: held-out {describe_figures(figures, objective.declared)}")
            self._show_samples()
        now.evaluated_step = now.step
        return True

    def add_point(self) -> None:
        """Measure a sample of the held-out rows. That shows the trend, but cannot say which weights are the best."""
        step, objective = self.progress.step, self.updater.objective
        with self.pace.timed(is_typical=False):
            if self.held_out is not None:
                total = sum(self.held_out.measure(stride := self._curve_stride()), Totals())
                if total.count and all(map(math.isfinite, (figures := total.figures(objective)).values())):
                    row = {HELD_OUT + name: value for name, value in figures.items()}
                    self.metrics.log(step, row | {SAMPLED_SHARE: 1 / stride})
                    rows = f" (on one row in {stride})" if stride > 1 else ""
                    say(f"step {step}: held-out {describe_figures(figures, objective.declared)}{rows}")
            self._show_samples()

    def _curve_stride(self) -> int:
        """It is chosen once, so that the points can be compared, and by counts, so that the clock has no say."""
        now = self.progress.now
        if self.held_out is None:
            return 1
        rows, count = self.held_out.size
        if now.curve_stride is None:
            trained_in_a_tenth = now.whole_run.count / self.progress.share / 10
            now.curve_stride = round(count / (CURVE_SHARE * trained_in_a_tenth))
        return max(1, min(now.curve_stride, rows // FEWEST_CURVE_ROWS))

    def _show_samples(self) -> None:
        if (step := self.progress.step) and self.updater.accelerator.is_main_process:
            samples = []
            # A sample is only for show. Whether the model is sound is the guard's to say.
            with suppress(MindlingError, torch.OutOfMemoryError):
                samples = self.write_samples()
            for sample in samples:
                say(f"step {step}: sample: {sample}")
                self.metrics.keep_sample(step, sample._asdict())
