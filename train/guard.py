"""The guard takes each update's numbers and decides what is wrong, and what to do. It changes nothing else."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median

from mindling.errors import DivergedError
from mindling.train.options import TrainOptions

HISTORY_STEPS = 96
LEVEL_STEPS = 16
NOISE_MULTIPLE = 4
# After this many steps past the last trouble, a new one counts as a first.
RECOVERY_STEPS = 100
WARNING_STEPS = 50


@dataclass(frozen=True)
class Trouble:
    cause: str
    trusted_step: int
    """The newest step whose weights may still be sound."""
    windows: range
    """The data to step over."""


@dataclass
class Recent:
    """What the run has looked like lately. A rollback restores this, along with the weights."""

    losses: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    high_losses: int = 0
    first_high_step: int = 0
    first_high_window: int = 0
    overflows: int = 0


@dataclass
class Remedies:
    """What has been tried. A rollback keeps this."""

    attempts: int = 0
    trouble_step: int = 0
    restored_step: int = 0
    rate_factor: float = 1.0
    skipped_windows: list[int] = field(default_factory=list)
    fallback: str | None = None


@dataclass
class Guard:
    options: TrainOptions
    spike_margin: float
    recent: Recent = field(default_factory=Recent)
    remedies: Remedies = field(default_factory=Remedies)

    def judge(self, step: int, window: int, loss: float, count: int) -> Trouble | None:
        """Judge the loss of update `step`, which was measured with the weights of the step before."""
        recent = self.recent
        if not math.isfinite(loss):
            return Trouble(f"the loss is {loss}", min(step - 1, self.trusted_step(step)), range(window, window + 1))
        # A few tokens, as at the end of an epoch, say little either way.
        if recent.counts and count < median(recent.counts) / 4:
            return None
        level, ceiling = self._level_and_ceiling()
        if loss <= ceiling:
            recent.losses = [*recent.losses, loss][-HISTORY_STEPS:]
            recent.counts = [*recent.counts, count][-LEVEL_STEPS:]
            recent.high_losses = 0
            return None
        if not recent.high_losses:
            recent.first_high_step, recent.first_high_window = step, window
        recent.high_losses += 1
        # One odd batch raises one loss. Damaged weights raise them all.
        if recent.high_losses < self.options.spike_patience:
            return None
        windows = range(recent.first_high_window - 1, window + 1)
        return Trouble(f"the loss spiked from {level:.3f} to {loss:.3f}", self.trusted_step(step), windows)

    def judge_gradient(
        self, step: int, window: int, finite: bool, scale: float | None, scale_is_fixed: bool
    ) -> Trouble | None:
        """Under fp16 an overflow is routine, until a smaller scale can no longer be the cure."""
        overflows = self.recent.overflows = 0 if finite else self.recent.overflows + 1
        if finite:
            return None
        windows = range(window - overflows + 1, window + 1)
        if scale is None:
            return Trouble("the gradient is not finite", step - 1, windows)
        if overflows >= self.options.max_overflows if scale_is_fixed else scale <= 1:
            return Trouble(f"the gradient keeps overflowing, at a loss scale of {scale:g}", step - 1, windows)
        return None

    def judge_end(self, held_out: float | None, best: float | None, windows: int) -> Trouble | None:
        """A run that ends on high losses cannot wait for more of them, so the held-out loss has the last word."""
        if not self.recent.high_losses:
            return None
        if held_out is None or best is None:
            damaged = self.recent.high_losses > 1
        else:
            damaged = held_out > best + max(self.options.spike_threshold * best, self.spike_margin)
        skipped = range(self.recent.first_high_window - 1, windows)
        return Trouble("the loss spiked at the end", self.recent.first_high_step - 2, skipped) if damaged else None

    def trusted_step(self, step: int) -> int:
        """The newest step whose weights have been seen to give a normal loss."""
        return self.recent.first_high_step - 2 if self.recent.high_losses else step - 1

    def plan_rollback(self, trouble: Trouble, step: int, saved: Sequence[int], dtype: str, fixed: bool) -> int:
        """Note the remedies for this trouble, and return the step of the checkpoint to go back to."""
        remedies = self.remedies
        returned = remedies.attempts > 0 and step <= remedies.trouble_step + RECOVERY_STEPS
        remedies.attempts = remedies.attempts + 1 if returned else 1
        if remedies.attempts > self.options.max_retries or not saved:
            raise give_up(trouble.cause, step, f"{remedies.attempts - 1} rollbacks did not cure it", dtype)
        newest = min(trouble.trusted_step, remedies.restored_step - 1) if returned else trouble.trusted_step
        remedies.restored_step = max((each for each in saved if each <= newest), default=min(saved))
        remedies.trouble_step = max(step, remedies.trouble_step) if returned else step
        remedies.rate_factor *= self.options.rollback_lr_factor
        remedies.skipped_windows = sorted({*remedies.skipped_windows, *trouble.windows})
        if returned and dtype == "float16":
            remedies.fallback = "float32" if fixed else "fixed scale"
        return remedies.restored_step

    def _level_and_ceiling(self) -> tuple[float, float]:
        losses = self.recent.losses
        if not losses:
            return math.nan, math.inf
        # The lowest recent level, so that a slow climb cannot carry its own yardstick up with it.
        ends = range(len(losses), min(LEVEL_STEPS, len(losses)) - 1, -LEVEL_STEPS)
        level = min(median(losses[max(0, end - LEVEL_STEPS) : end]) for end in ends)
        # Batches of one length hold one kind of text, so healthy losses jump about. Differences ignore the trend.
        noise = fmean(abs(a - b) for a, b in pairwise(losses)) if len(losses) >= 8 else 0.15 * max(losses)
        return level, level + max(self.options.spike_threshold * level, NOISE_MULTIPLE * noise, self.spike_margin)


def give_up(cause: str, step: int, why: str, dtype: str) -> DivergedError:
    precision = ", or --dtype bfloat16 or float32" if dtype == "float16" else ""
    return DivergedError(
        f"Training stopped at step {step}: {cause}, and {why}. Try --resume with a lower --learning_rate{precision}. "
        "`mindling inspect --show 5` shows whether the data is what you meant."
    )


class Symptoms:
    """Signs that do not stop a run, but that deserve one warning when they last."""

    def __init__(self) -> None:
        self.streaks: dict[str, int] = {}
        self.warned: set[str] = set()

    def observe(self, grad_norm: float, dynamic_scale: float | None, memory_share: float) -> list[str]:
        lasting = {
            "The loss scale stays under 1,000, so small gradients are lost. "
            "Lower --learning_rate, or use --dtype bfloat16.": dynamic_scale is not None and dynamic_scale < 1000,
            "The gradient norm stays over 10. Lower --learning_rate, or lengthen the warm-up.": grad_norm > 10,
            "The gradient norm has collapsed toward zero. Either the data is learned by heart and the run can end, "
            "or fp16 loses the gradients: use a larger loss scale, or --dtype bfloat16.": grad_norm < 1e-5,
        }
        self.streaks = {advice: (self.streaks.get(advice, 0) + 1) * seen for advice, seen in lasting.items()}
        due = [advice for advice, streak in self.streaks.items() if streak >= WARNING_STEPS]
        if memory_share > 0.8:
            due.append("Over 80% of the GPU's memory is in use. Lower --batch_size, or add --gradient_checkpointing.")
        new = [advice for advice in due if advice not in self.warned]
        self.warned.update(new)
        return new
