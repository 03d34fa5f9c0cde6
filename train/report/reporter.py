"""What a run shows and logs after each update, and the signs that deserve one warning when they last."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tqdm import tqdm

from mindling.console import Progress, say, warn
from mindling.text import duration
from mindling.train.data.batching.source import GlobalBatch
from mindling.train.hardware.memory import memory_gb, memory_share
from mindling.train.hardware.precision import Precision
from mindling.train.objectives.base import Diagnosis, Totals
from mindling.train.options.groups import ReportOptions
from mindling.train.progress import RunProgress
from mindling.train.report.metrics import Metrics
from mindling.train.report.status import LiveReport
from mindling.train.update import UpdateResult, WeightUpdater

SECONDS_TO_ESTIMATE, LONG_RUN_SECONDS = 20, 3600
WARNING_STEPS = 50


class Reporter:
    def __init__(
        self,
        options: ReportOptions,
        updater: WeightUpdater,
        precision: Precision,
        progress: RunProgress,
        metrics: Metrics,
        bar: Progress,
        report: LiveReport,
    ) -> None:
        self.options, self.updater, self.precision, self.progress = options, updater, precision, progress
        self.metrics, self.bar, self.symptoms = metrics, bar, Symptoms()
        self.report = report
        self.diagnoses = Diagnoses(updater.objective.diagnoses)
        self.grad_norm, self.has_estimated = 0.0, False
        # Since the last row. Updates that a rollback undoes were made at some speed too, so they stay in these.
        self.tokens, self.seconds, self.waited_seconds = 0, 0.0, 0.0

    def log(self, batch: GlobalBatch, result: UpdateResult | None) -> None:
        progress, now = self.progress, self.progress.now
        self.seconds += progress.last_update_seconds
        self.waited_seconds += batch.waited_seconds
        if result is not None and result.applied:
            self.tokens, self.grad_norm = self.tokens + batch.tokens, result.grad_norm
            scale = None if self.precision.scale_is_fixed else self.precision.loss_scale
            for advice in self.symptoms.observe(result.grad_norm, scale, memory_share(self.updater.accelerator.device)):
                warn(advice)
            for advice in self.diagnoses.observe(Totals(result.sums, batch.count), progress.finished):
                warn(advice)
        if not now.since_log.count:
            return
        row_is_due = progress.finished or progress.due(self.options.log_interval) or now.step == 1
        speed = self.tokens / max(self.seconds, 1e-9)
        seconds_left = (1 - progress.share) * now.seconds / max(progress.share, 1e-9)
        self._estimate_once(seconds_left)
        ranked_by = self.updater.objective.ranked_by
        name = ranked_by if ranked_by in now.since_log.sums else "loss"  # A derived figure has no sum.
        line = status_line(now.step, now.since_log.means[name], speed, seconds_left, name)
        self.bar.show(progress.share, line, row_is_due)
        if row_is_due:
            self._write_row(speed)
        self.report.note(said=[f"{progress.share:.0%} done: {line}."])

    def _estimate_once(self, seconds_left: float) -> None:
        """From the run's own speed, as soon as that is known."""
        if self.has_estimated or self.progress.seconds_here < SECONDS_TO_ESTIMATE:
            return
        self.has_estimated = True
        estimate = f"At this speed, the run will take about {duration(seconds_left)} more."
        if seconds_left > LONG_RUN_SECONDS and not (self.progress.recipe.max_minutes or self.progress.deadline):
            estimate += (
                " For a shorter run, start again with a time limit, such as --max_minutes 60. The settings are then "
                "chosen to fit that time."
            )
        say(estimate)

    def _write_row(self, speed: float) -> None:
        now, scale = self.progress.now, self.precision.loss_scale
        row = {
            **self.updater.objective.logged(now.since_log.means),
            "lr": self.updater.optimizer.param_groups[0]["lr"],
            "grad_norm": self.grad_norm,
            **({} if scale is None else {"loss_scale": scale}),
            "tokens": now.tokens,
            **({"tokens_by_source": now.tokens_by_source} if now.tokens_by_source else {}),
            "epoch": now.data.epochs_done,
            "train_seconds": now.seconds,
            "tokens_per_s": speed,
            "pad_fraction": now.since_log.pad_fraction,
            "data_wait_fraction": min(1.0, self.waited_seconds / max(self.seconds, 1e-9)),
            "memory_gb": memory_gb(self.updater.accelerator.device, with_graphs=self.updater.runner.keeps_gradients),
        }
        self.metrics.log(now.step, row)
        now.since_log = Totals()
        self.tokens, self.seconds, self.waited_seconds = 0, 0.0, 0.0


def status_line(step: int, loss: float, speed: float, seconds_left: float, name: str = "loss") -> str:
    return f"step {step}, {name} {loss:.3f}, {speed:,.0f} tokens/s, {tqdm.format_interval(seconds_left)} left"


class Readings(NamedTuple):
    grad_norm: float
    dynamic_scale: float | None
    memory_share: float
    lowest_grad_norm: float


@dataclass(frozen=True)
class Symptom:
    shows_in: Callable[[Readings], bool]
    advice: str
    steps: int = WARNING_STEPS
    """How many updates in a row must show it."""


SYMPTOMS = {
    "low scale": Symptom(
        lambda now: now.dynamic_scale is not None and now.dynamic_scale < 1000,
        "The loss scale stays under 1,000, so small gradients are lost. "
        "Lower --learning_rate, or use --dtype bfloat16.",
    ),
    "large gradient": Symptom(
        # DPO's loss sums over whole answers, so its norm is this large from the start, and soundly so.
        lambda now: now.grad_norm > 10 * max(1, now.lowest_grad_norm),
        "The gradient norm stays over 10. Lower --learning_rate, or raise --warmup_fraction.",
    ),
    "no gradient": Symptom(
        # Exactly 0 is GRPO with equal rewards, which has a diagnosis of its own.
        lambda now: 0 < now.grad_norm < 1e-5,
        "The gradient norm has collapsed toward zero, so the model has stopped learning. If it knows the data by "
        "heart, you can end the run. Otherwise float16 may be rounding the gradients to zero: use a larger loss "
        "scale, or --dtype bfloat16.",
    ),
    "full memory": Symptom(
        lambda now: now.memory_share > 0.8,
        "Over 80% of the GPU's memory is in use. If it runs out, resume with --gradient_checkpointing, or start a "
        "new run with a lower --batch_size.",
        steps=1,
    ),
}


class Symptoms:
    def __init__(self) -> None:
        self.streaks: Counter[str] = Counter()
        self.warned: set[str] = set()
        self.lowest_grad_norm = math.inf

    def observe(self, grad_norm: float, dynamic_scale: float | None, memory_share: float) -> list[str]:
        """Take one update's readings, and return the advice that is newly due."""
        self.lowest_grad_norm = min(self.lowest_grad_norm, grad_norm)
        now = Readings(grad_norm, dynamic_scale, memory_share, self.lowest_grad_norm)
        self.streaks = Counter({name: self.streaks[name] + 1 for name, each in SYMPTOMS.items() if each.shows_in(now)})
        due = [name for name, streak in self.streaks.items() if streak >= SYMPTOMS[name].steps]
        new = [name for name in due if name not in self.warned]
        self.warned.update(new)
        return [SYMPTOMS[name].advice for name in new]


class Diagnoses:
    """The same for an objective's own figures. These are noisy, so their means over several updates are judged."""

    def __init__(self, diagnoses: Sequence[Diagnosis]) -> None:
        self.open = {each: deque[Totals](maxlen=each.updates) for each in diagnoses}
        self.updates = 0

    def observe(self, update: Totals, is_last: bool) -> Iterator[str]:
        self.updates += 1
        for diagnosis, latest in list(self.open.items()):
            latest.append(update)
            is_due = self.updates % diagnosis.updates == 0 or (is_last and diagnosis.also_at_end)
            if is_due and (advice := diagnosis.advice(sum(latest, Totals()).means)):
                del self.open[diagnosis]
                yield advice
