"""Recovery gathers what the guard has to judge, and carries out its verdict: a rollback to a sound checkpoint."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from mindling.errors import DivergedError
from mindling.train.checkpoint.checkpointer import Checkpointer
from mindling.train.checkpoint.files import Rollback, read_state
from mindling.train.data.batching.source import GlobalBatch
from mindling.train.guard.rules import Divergence, Guard, Retries, give_up
from mindling.train.hardware.precision import Precision
from mindling.train.progress import RunProgress
from mindling.train.report.metrics import Metrics
from mindling.train.update import UpdateResult

# If the damage is in all of these, stopping is better than going back to some old checkpoint.
CHECKPOINTS_PROBED = 2


@dataclass
class Recovery:
    guard: Guard
    progress: RunProgress
    precision: Precision
    checkpointer: Checkpointer
    metrics: Metrics
    probe: Callable[[], float] | None = None
    """Measures the loss on a few fixed rows of the training data. Without it, a suspicion has to be believed."""

    @property
    def skipped_batches(self) -> list[int]:
        return self.guard.retries.skipped_batches

    @property
    def rate_factor(self) -> float:
        """1 until a rollback lowers the learning rate."""
        return self.guard.retries.rate_factor

    def judge_update(self, batch: GlobalBatch, result: UpdateResult) -> Divergence | None:
        guard, precision, step = self.guard, self.precision, self.progress.step + 1
        loss, scale = result.sums["loss"] / batch.count, precision.loss_scale
        divergence = guard.judge(step, batch.index, loss, batch.count)
        if divergence and divergence.is_suspicion and self.probe:
            divergence = self._with_evidence(divergence, self.probe())
            if divergence is None:
                guard.acquit()
        if divergence:
            return divergence
        if divergence := guard.judge_gradient(step, batch.index, result.applied, scale, precision.scale_is_fixed):
            return divergence
        if not result.applied:
            self.metrics.event(step, "overflow", f"skipped the update; the loss scale is now {scale:g}")
            return None
        return self.probe_if_due(step, batch.index)

    def probe_if_due(self, step: int, batch_index: int = 0) -> Divergence | None:
        """Damage that raised no suspicion is found here, if it is large."""
        if self.probe and self.guard.probe_is_due(step) and self.guard.judge_probe(step, probe_loss := self.probe()):
            spike = Divergence("the loss spiked", step - 1, range(batch_index, batch_index + 1))
            return self._with_evidence(spike, probe_loss)
        return None

    def judge_held_out(self, is_finite: bool, count: int) -> Divergence | None:
        """`count` is what the figures are means over."""
        now = self.progress.now
        if not is_finite:
            return self.divergence(f"the held-out {self.checkpointer.updater.objective.ranked_by} is not finite")
        if not count or now.best_loss is None:
            return None
        return self.guard.judge_held_out(now.step, now.held_out, now.best_loss, count)

    def judge_weights(self) -> Divergence | None:
        return None if self.checkpointer.weights_are_finite() else self.divergence("the weights are not finite")

    def judge_final_weights(self) -> Divergence | None:
        """No later loss can raise a suspicion about these, so they are always probed."""
        now, recent = self.progress.now, self.guard.recent
        if divergence := self.judge_weights():
            return divergence
        if self.probe is None:
            return self.guard.judge_end(now.held_out.get("val_loss"), now.best_loss, now.data.batch_index)
        probe_loss, earlier = self.probe(), recent.probe_losses
        suspected = bool(recent.high_losses) and self.guard.convicts(probe_loss, earlier, strictness=1)
        if not (self.guard.judge_probe(now.step, probe_loss) or suspected):
            return None
        divergence = self.divergence("the loss spiked at the end")
        if recent.high_losses:
            divergence = replace(divergence, batches=range(recent.first_high_batch - 1, now.data.batch_index))
        return self._with_evidence(divergence, probe_loss)

    def divergence(self, cause: str) -> Divergence:
        """One that the latest update has left in the weights."""
        taken = self.progress.now.data.batch_index
        return Divergence(cause, self.guard.trusted_step(self.progress.step), range(taken - 1, taken))

    def refuse_empty_run(self) -> None:
        if self.progress.step == 0:
            self.forget_retries(0)
            raise give_up("no update could be kept", 0, "the run is over", self.precision.dtype)

    def resume(self, checkpoint: Path) -> None:
        """Take up the state of a checkpoint whose weights are loaded already."""
        rollback = self.checkpointer.restore_state(checkpoint)
        if rollback is not None:
            self.guard.retries = Retries(**rollback.retries)
            self.progress.now.seconds = max(self.progress.now.seconds, rollback.seconds)  # Spent time stays spent.
        self.precision.fall_back(self.guard.retries.fallback)
        self.metrics.rewind(self.progress.step)

    def roll_back(self, divergence: Divergence) -> None:
        step, retries, precision = self.progress.step + 1, self.guard.retries, self.precision
        fallback_before, saved = retries.fallback, self.checkpointer.whole_steps()
        # A run that has finished once never goes back behind that result.
        finished = self.checkpointer.finished_step()
        allowed = [each for each in saved if each >= finished]
        try:
            if why := self.checkpointer.updater.parallelism.why_no_rollback:
                raise give_up(divergence.cause, step, why, precision.dtype)
            planned = self.guard.plan_rollback(divergence, step, allowed, precision.dtype, precision.scale_is_fixed)
            target = self._restore_sound_weights([each for each in allowed if each <= planned][-CHECKPOINTS_PROBED:])
            if target is None:
                raise give_up(divergence.cause, step, "the latest checkpoints have the damage too", precision.dtype)
        except DivergedError:
            # The newest checkpoint has to be a good one, and the user's next try starts with all its retries.
            trusted = [each for each in allowed if each <= divergence.trusted_step] or allowed[:1] or saved
            self.forget_retries(max(trusted, default=step))
            raise

        retries.restored_step = target
        self._commit(target, retries)
        skipping = ", skipping that data" if divergence.batches else ""
        cure = f"back to step {target}{skipping}, at {retries.rate_factor:.0%} of the learning rate"
        self.metrics.event(step, "rollback", f"{divergence.cause}; {cure}")
        self.resume(self.checkpointer.path(target))
        if retries.fallback != fallback_before:
            if precision.dtype == "float32":
                self.checkpointer.updater.runner.start_afresh()
            scale = precision.loss_scale
            now = "training in float32" if scale is None else f"the loss scale is fixed at {scale:g}"
            self.metrics.event(step, "precision_fallback", f"{now} from here on")

    def forget_retries(self, step: int) -> None:
        """Make the checkpoint of `step` the newest, and resume from it as if nothing had been tried."""
        self._commit(step, Retries(serial=self.guard.retries.serial + 1))
        self.checkpointer.discard_after(step)

    def _commit(self, target: int, retries: Retries) -> None:
        self.checkpointer.note_rollback(Rollback(target, asdict(retries), self.progress.now.seconds))

    def _with_evidence(self, divergence: Divergence, probe_loss: float) -> Divergence | None:
        earlier = self.guard.recent.probe_losses
        if not self.guard.convicts(probe_loss, earlier):
            return None
        evidence = f"on a fixed sample of rows, the loss went from {min(earlier, default=0):.3f} to {probe_loss:.3f}"
        return replace(divergence, cause=f"{divergence.cause} ({evidence})")

    def _restore_sound_weights(self, steps: list[int]) -> int | None:
        """The newest of these checkpoints, unless its probe shows that it was saved after the damage was done."""
        for step in reversed(steps):
            checkpoint = self.checkpointer.restore_weights(step)
            earlier = read_state(checkpoint)["guard"]["recent"].get("probe_losses")
            if not (self.probe and earlier and self.guard.convicts(self.probe(), earlier)):
                return step
        return None
