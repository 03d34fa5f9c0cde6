"""The guard takes each update's numbers and decides what is wrong, and what to do. It changes nothing else."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from mindling.errors import DivergedError
from mindling.text import counted
from mindling.train.options.groups import GuardOptions

HISTORY_STEPS = 96
LEVEL_STEPS = 16
NOISE_MULTIPLE = 4
# After this many steps past the last divergence, a new one counts as a first.
RECOVERY_STEPS = 100
# A divergence that returns is met from an earlier checkpoint, but at a cost of no more than this many steps.
MOST_STEPS_FURTHER_BACK = 200
PROBES_KEPT, EASY_PROBE_GAP = 3, 8
# The loss falls ever more slowly, so the probe is measured ever more rarely: each time the steps have grown by half.
PROBE_GROWTH, FIRST_PROBE_STEP, LONGEST_PROBE_GAP = 1.5, 4, 1000
REWARD_NOISE_MULTIPLE = 3
# That of a reward of 0 or 1, at its noisiest.
LEAST_SPREAD = 0.5


@dataclass(frozen=True)
class Divergence:
    """Training has blown up."""

    cause: str
    trusted_step: int
    """The newest step whose weights may still be sound."""
    batches: range
    """The indices of the global batches to step over."""
    is_suspicion: bool = field(default=False, compare=False)
    """Only the training loss points to it, and that also rises when the data merely gets harder."""


@dataclass
class Recent:
    """What the run has looked like lately. A rollback restores this, along with the weights."""

    losses: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    high_losses: int = 0
    first_high_step: int = 0
    first_high_batch: int = 0
    overflows: int = 0
    suspects: list[float] = field(default_factory=list)
    """The losses from the first high one on."""
    watching: bool = False
    """One loss was so high that the weights will be probed, whatever the next ones are."""
    probe_losses: list[float] = field(default_factory=list)
    """The latest losses on the probe rows, which are always the same and so show the state of the weights alone."""
    probed_step: int = 0


@dataclass
class Retries:
    """What has been tried. A rollback keeps this."""

    attempts: int = 0
    trouble_step: int = 0
    restored_step: int = 0
    rate_factor: float = 1.0
    skipped_batches: list[int] = field(default_factory=list)
    fallback: str | None = None
    earliest_step: int | None = None
    """How far back the present divergence may take the run."""
    serial: int = 0
    """Rises with every change, and so tells which of two saved versions is the later."""


@dataclass
class Guard:
    options: GuardOptions
    spike_margin: float
    recent: Recent = field(default_factory=Recent)
    retries: Retries = field(default_factory=Retries)

    def judge(self, step: int, batch_index: int, loss: float, count: int) -> Divergence | None:
        """Judge the loss of update `step`, which was measured with the weights of the step before."""
        recent = self.recent
        if not math.isfinite(loss):
            return Divergence(
                f"the loss is {loss}", min(step - 1, self.trusted_step(step)), range(batch_index, batch_index + 1)
            )
        # A few tokens, as at the end of an epoch, say little either way.
        if recent.counts and count < median(recent.counts) / 4:
            return None
        level, ceiling = self._level_and_ceiling()
        recent.watching = recent.watching or self._is_new_height(loss)
        if loss <= ceiling and not recent.watching:
            recent.losses = [*recent.losses, loss][-HISTORY_STEPS:]
            recent.counts = [*recent.counts, count][-LEVEL_STEPS:]
            recent.high_losses = 0
            return None
        if not recent.high_losses:
            recent.first_high_step, recent.first_high_batch, recent.suspects = step, batch_index, []
        recent.high_losses += 1
        recent.suspects = [*recent.suspects, loss][-LEVEL_STEPS:]
        # One odd batch raises one loss. Damaged weights raise them all.
        if recent.high_losses < self.options.spike_patience:
            return None
        batches = range(recent.first_high_batch - 1, batch_index + 1)
        cause = f"the loss spiked from {level:.3f} to {max(recent.suspects):.3f}"
        return Divergence(cause, self.trusted_step(step), batches, is_suspicion=True)

    def convicts(self, probe_loss: float, earlier: Sequence[float], strictness: float = 0.5) -> bool:
        """Whether the weights are damaged. The probe has no noise, so half the rise of a spike is proof enough."""
        level = min(earlier, default=math.inf)
        rise = max(strictness * self.options.spike_threshold * level, self.spike_margin)
        return not probe_loss <= level + rise

    def acquit(self) -> None:
        """The weights are sound, so the data was the cause. If it has stayed that hard, its loss is the new level."""
        recent, (_, ceiling) = self.recent, self._level_and_ceiling()
        earlier = [] if min(recent.suspects) > ceiling else recent.losses
        recent.losses, recent.high_losses, recent.watching = [*earlier, *recent.suspects][-HISTORY_STEPS:], 0, False

    def probe_is_due(self, step: int) -> bool:
        recent, last = self.recent, self.recent.probed_step
        if not recent.probe_losses or recent.high_losses:
            return not recent.probe_losses
        gap = EASY_PROBE_GAP if self._is_in_easy_stretch() else LONGEST_PROBE_GAP
        return step >= min(max(FIRST_PROBE_STEP, PROBE_GROWTH * last), last + gap)

    def judge_probe(self, step: int, probe_loss: float) -> bool:
        """Take a measurement that no suspicion has asked for. True if it shows damage all the same."""
        recent, earlier = self.recent, self.recent.probe_losses
        recent.probed_step = step
        if self._is_in_easy_stretch() and math.isfinite(probe_loss):
            # The value before stays, in case the latest update, which no loss has tested yet, has done damage.
            recent.probe_losses = [earlier[-1], probe_loss]
            return False
        if not self.convicts(probe_loss, earlier):
            recent.probe_losses = [*earlier, probe_loss][-PROBES_KEPT:]
        # In its first steps a run can lurch and recover by itself, so then it takes a suspicion too.
        return step > LEVEL_STEPS and self.convicts(probe_loss, earlier, strictness=1)

    def _is_in_easy_stretch(self) -> bool:
        """Many updates on easy data make a sound model worse at the rest, and the probe's level has to follow that."""
        recent = self.recent
        if recent.high_losses or not (recent.losses and recent.probe_losses):
            return False
        return max(recent.losses[-EASY_PROBE_GAP:]) < min(recent.probe_losses) / 2

    def judge_gradient(
        self, step: int, batch_index: int, finite: bool, scale: float | None, scale_is_fixed: bool
    ) -> Divergence | None:
        """Under fp16 an overflow is routine, until a smaller scale can no longer be the cure."""
        overflows = self.recent.overflows = 0 if finite else self.recent.overflows + 1
        if finite:
            return None
        batches = range(batch_index - overflows + 1, batch_index + 1)
        if scale is None:
            return Divergence("the gradient is not finite", step - 1, batches)
        if overflows >= self.options.max_overflows if scale_is_fixed else scale <= 1:
            return Divergence(f"the gradient keeps overflowing, at a loss scale of {scale:g}", step - 1, batches)
        return None

    def judge_held_out(self, step: int, means: Mapping[str, float], best_score: float, count: int) -> Divergence | None:
        """A held-out loss that rises is overfitting, which a rollback would not cure."""
        return None

    def judge_end(self, held_out: float | None, best: float | None, batches: int) -> Divergence | None:
        """A run that ends on high losses cannot wait for more of them, so a loss on fixed rows has the last word."""
        if not self.recent.high_losses:
            return None
        if held_out is None or best is None:
            damaged = self.recent.high_losses > 1
        else:
            damaged = held_out > best + max(self.options.spike_threshold * best, self.spike_margin)
        skipped = range(self.recent.first_high_batch - 1, batches)
        return Divergence("the loss spiked at the end", self.recent.first_high_step - 2, skipped) if damaged else None

    def trusted_step(self, step: int) -> int:
        """The newest step whose weights have been seen to give a normal loss."""
        return self.recent.first_high_step - 2 if self.recent.high_losses else step - 1

    def plan_rollback(self, divergence: Divergence, step: int, saved: Sequence[int], dtype: str, fixed: bool) -> int:
        """Note what is tried against this divergence, and return the step of the checkpoint to go back to."""
        retries = self.retries
        returned = retries.attempts > 0 and step <= retries.trouble_step + RECOVERY_STEPS
        retries.attempts = retries.attempts + 1 if returned else 1
        if retries.attempts > self.options.max_retries or not saved:
            raise give_up(divergence.cause, step, f"{counted(retries.attempts - 1, 'rollback')} did not cure it", dtype)
        newest = min(divergence.trusted_step, retries.restored_step - 1) if returned else divergence.trusted_step
        if returned:
            earliest = _earliest(retries.restored_step) if retries.earliest_step is None else retries.earliest_step
            saved = [each for each in saved if each >= earliest] or [max(saved)]
        retries.restored_step = max((each for each in saved if each <= newest), default=min(saved))
        retries.earliest_step = earliest if returned else _earliest(retries.restored_step)
        retries.serial += 1
        retries.trouble_step = max(step, retries.trouble_step) if returned else step
        retries.rate_factor *= self.options.rollback_lr_factor
        retries.skipped_batches = sorted({*retries.skipped_batches, *divergence.batches})
        if returned and dtype == "float16":
            retries.fallback = "float32" if fixed else "fixed scale"
        return retries.restored_step

    def state(self) -> dict[str, Any]:
        """The checkpoint format calls a batch a `window`, and the retries `remedies`."""
        recent, retries = asdict(self.recent), asdict(self.retries)
        recent["first_high_window"] = recent.pop("first_high_batch")
        retries["skipped_windows"] = retries.pop("skipped_batches")
        return {"recent": recent, "remedies": retries}

    def restore(self, state: dict[str, Any]) -> None:
        recent, retries = dict(state["recent"]), dict(state["remedies"])
        self.recent = Recent(first_high_batch=recent.pop("first_high_window"), **recent)
        self.retries = Retries(skipped_batches=retries.pop("skipped_windows"), **retries)

    def _is_new_height(self, loss: float) -> bool:
        """Very mixed data is so noisy that a blow-up could hide in it. With a probe, a false alarm costs little."""
        losses = self.recent.losses[-2 * LEVEL_STEPS :]
        return bool(self.recent.probe_losses) and len(losses) >= 8 and loss > max(losses) + self.spike_margin

    def _level_and_ceiling(self) -> tuple[float, float]:
        losses = self.recent.losses
        if not losses:
            return math.nan, math.inf
        # The lowest recent level, so that a slow climb cannot carry its own yardstick up with it.
        ends = range(len(losses), min(LEVEL_STEPS, len(losses)) - 1, -LEVEL_STEPS)
        level = min(median(losses[max(0, end - LEVEL_STEPS) : end]) for end in ends)
        # Rows of a similar length are often alike, so healthy losses jump about. Differences ignore the trend.
        noise = fmean(abs(a - b) for a, b in pairwise(losses)) if len(losses) >= 8 else 0.15 * max(losses)
        return level, level + max(self.options.spike_threshold * level, NOISE_MULTIPLE * noise, self.spike_margin)


def _earliest(first_target: int) -> int:
    return first_target - min(MOST_STEPS_FURTHER_BACK, max(10, first_target // 4))


def give_up(cause: str, step: int, why: str, dtype: str) -> DivergedError:
    precision = ", or --dtype bfloat16 or float32" if dtype == "float16" else ""
    return DivergedError(
        f"Training stopped at step {step}: {cause}, and {why}. Try --resume with a lower --learning_rate{precision}. "
        "`mindling inspect --show 5` shows whether the data is what you meant."
    )


@dataclass
class RewardGuard(Guard):
    """In reinforcement learning the loss hovers near zero whatever happens, so the held-out reward is judged."""

    def judge(self, step: int, batch_index: int, loss: float, count: int) -> Divergence | None:
        return None if math.isfinite(loss) else super().judge(step, batch_index, loss, count)

    def judge_held_out(self, step: int, means: Mapping[str, float], best_score: float, count: int) -> Divergence | None:
        """`count` prompts were answered. With few of them, a large fall can be chance."""
        reward, best = means["val_reward"], -best_score
        noise = max(means["val_spread"], LEAST_SPREAD) / math.sqrt(count)
        if best - reward <= max(self.options.spike_threshold * abs(best), REWARD_NOISE_MULTIPLE * noise):
            self.recent.probed_step = step
            return None
        cause = f"the held-out reward fell from {best:.3f} to {reward:.3f}"
        return Divergence(cause, self.recent.probed_step, range(0))
