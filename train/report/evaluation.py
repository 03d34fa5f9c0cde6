"""Measuring a model on rows that it does not train on, and when a run does so."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from accelerate.utils import gather_object

from mindling.console import say
from mindling.errors import MindlingError
from mindling.figures import HELD_OUT, SAMPLED_SHARE, describe_figures
from mindling.text import counted
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.batching.batches import Batch
from mindling.train.objectives import Objective
from mindling.train.objectives.base import Totals
from mindling.train.progress import USUAL_INTERVAL, RunProgress
from mindling.train.report.metrics import Metrics
from mindling.train.report.samples import Sample
from mindling.train.update import WeightUpdater

# A model learns a small file by heart within a few epochs, and that has to show however quick they are.
EPOCHS_ALWAYS_EVALUATED = 10
# Measuring a token costs a third of training on it. So this share of the trained tokens takes 2% of the time.
EVALUATED_SHARE = 0.06
# The tokens of one point of the curve, as a multiple of those trained since the point before.
LARGEST_POINT = 2
# With less than either, chance would decide which weights do best.
FEWEST_ROWS, FEWEST_TOKENS = 30, 1000


class HeldOutSize(NamedTuple):
    rows: int
    tokens: int
    """0 where the objective counts rows instead, as in DPO and GRPO."""

    @property
    def is_enough(self) -> bool:
        return self.rows >= FEWEST_ROWS or self.tokens >= FEWEST_TOKENS

    def __str__(self) -> str:
        return counted(self.rows, "held-out row") + (f" with {counted(self.tokens, 'token')}" if self.tokens else "")


class HeldOut(Protocol):
    """All processes use it alike, and get the same results."""

    @property
    def size(self) -> tuple[int, int]:
        """Its rows, and what the objective counts in them."""

    @property
    def sample_share(self) -> float:
        """How much of it the points of the curve are measured on."""

    def measure(self) -> list[Totals]:
        """A result for each source."""

    def measure_sample(self) -> Totals: ...


@dataclass
class HeldOutBatches:
    updater: WeightUpdater
    tokenizer: Tokenizer
    by_source: list[list[Batch]]
    """This process's share of the batches, by the entry of --data_path that they come from."""
    sample: list[Batch]
    sample_share: float

    @cached_property
    def size(self) -> tuple[int, int]:
        ours = [(len(each.examples), self.updater.objective.count(each)) for part in self.by_source for each in part]
        everyones = gather_object(ours)
        return sum(rows for rows, _ in everyones), sum(count for _, count in everyones)

    def measure(self) -> list[Totals]:
        return [measure_together(self.updater, self.tokenizer, batches) for batches in self.by_source]

    def measure_sample(self) -> Totals:
        return measure_together(self.updater, self.tokenizer, self.sample)


def measure_together(updater: WeightUpdater, tokenizer: Tokenizer, batches: list[Batch]) -> Totals:
    """Each process measures its own `batches`, and all get the sum."""
    runner = updater.runner

    def measure_in_pieces() -> Totals:
        return measure(
            updater.objective, tokenizer, (piece for each in batches for piece in each.pieces(runner.pieces))
        )

    return sum(gather_object([runner.within_memory(measure_in_pieces, batches)]), Totals())


@torch.no_grad()
def measure(objective: Objective, tokenizer: Tokenizer, batches: Iterable[Batch]) -> Totals:
    total = Totals()
    for batch in batches:
        sums = dict(zip(objective.figures, objective(batch.to(objective.model.device)).tolist(), strict=True))
        text_bytes = int(tokenizer.token_bytes[batch.targets.numpy()].sum())
        total.add(Totals(sums, objective.count(batch), text_bytes=text_bytes))
    return total


@dataclass
class Evaluator:
    interval: int | None
    """In steps, where the evaluations have a meaning of their own: for the user, the guard or --patience."""
    fills_curve: bool
    """Whether every tenth of the run gets a point on the curve."""
    updater: WeightUpdater
    held_out: HeldOut | None
    held_out_hash: int
    """Tells these held-out rows from others, since --val_path may change when a run is resumed."""
    write_samples: Callable[[], list[Sample]]
    progress: RunProgress
    metrics: Metrics
    count: int = 0
    """What the latest figures are means over."""

    @cached_property
    def size(self) -> HeldOutSize:
        rows, count = self.held_out.size if self.held_out else (0, 0)
        return HeldOutSize(rows, count if count > rows else 0)

    def is_due(self) -> bool:
        """By counts alone, so that the clock has no say in which weights become the best."""
        progress = self.progress
        if progress.finished:
            return True
        if self.interval is not None:
            return progress.epoch_ended or progress.due(self.interval)
        if progress.epoch_ended and progress.now.data.epoch <= EPOCHS_ALWAYS_EVALUATED:
            return True
        if self.point_is_due() and not self._has_sample:
            return True
        has_occasion = progress.due(USUAL_INTERVAL) or (progress.epoch_ended and self.size.rows > 0)
        trained_since = progress.now.whole_run.count - progress.now.evaluated_count
        return has_occasion and self._whole_count <= EVALUATED_SHARE * trained_since

    def point_is_due(self) -> bool:
        progress = self.progress
        if not (self.fills_curve and progress.tenth_ended and not progress.finished):
            return False
        if self.held_out is None or not self._has_sample:
            return True
        # A run of a few steps would spend most of its time on the points.
        trained_in_a_tenth = progress.now.whole_run.count / progress.share / 10
        return self.held_out.sample_share * self._whole_count <= LARGEST_POINT * trained_in_a_tenth

    @property
    def _has_sample(self) -> bool:
        return self.held_out is not None and self.held_out.sample_share < 1

    @property
    def _whole_count(self) -> int:
        return self.held_out.size[1] if self.held_out else 0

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
        with self.progress.evaluating.timed():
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
        now.evaluated_step, now.evaluated_count = now.step, now.whole_run.count
        return True

    def measure_figures(self) -> dict[str, float]:
        """Of whatever weights are in the model, with no effect on the run."""
        total = sum(self.held_out.measure() if self.held_out else [], Totals())
        return {HELD_OUT + name: value for name, value in total.figures(self.updater.objective).items()}

    def add_point(self) -> None:
        """Measure a sample of the held-out rows. That shows the trend, but cannot say which weights are the best."""
        step, objective = self.progress.step, self.updater.objective
        is_evaluated = self.progress.now.evaluated_step == step
        if self.held_out is not None and (self._has_sample or not is_evaluated):
            total, share = self.held_out.measure_sample(), self.held_out.sample_share
            if total.count and all(map(math.isfinite, (figures := total.figures(objective)).values())):
                row = {HELD_OUT + name: value for name, value in figures.items()}
                self.metrics.log(step, row | {SAMPLED_SHARE: share})
                rows = f" (on {share:.0%} of the held-out rows)" if share < 1 else ""
                say(f"step {step}: held-out {describe_figures(figures, objective.declared)}{rows}")
        if not is_evaluated:
            self._show_samples()

    def _show_samples(self) -> None:
        if (step := self.progress.step) and self.updater.accelerator.is_main_process:
            samples = []
            # A sample is only for show. Whether the model is sound is the guard's to say.
            with suppress(MindlingError, torch.OutOfMemoryError):
                samples = self.write_samples()
            for sample in samples:
                say(f"step {step}: sample: {sample}")
                self.metrics.keep_sample(step, sample._asdict())
