"""The one training loop, for every stage: take a window of data, update, judge, log, evaluate, save."""

import math
import time
from dataclasses import dataclass, replace

from accelerate.utils import gather_object

from mindling.console import warn
from mindling.errors import MindlingError, StoppedError
from mindling.train.data.batches import Batch
from mindling.train.data.lanes import Place, Stream
from mindling.train.display import Display
from mindling.train.guard import Symptoms, Trouble
from mindling.train.lr_schedule import rate_factor, share_of_run
from mindling.train.machine import memory_gb, memory_share
from mindling.train.optim import set_rate
from mindling.train.signals import StopRequest
from mindling.train.state import Totals
from mindling.train.trainee import Trainee


@dataclass(frozen=True)
class Share:
    """What one process knows about the coming update. All processes exchange these, and so decide alike."""

    totals: Totals
    tokens: int
    places: dict[int, Place]
    lanes_done: list[float]
    seconds: float
    signal_number: int


class Loop:
    def __init__(self, trainee: Trainee, stream: Stream, stop: StopRequest, display: Display) -> None:
        self.trainee, self.stream, self.stop, self.display = trainee, stream, stop, display
        self.options, self.updater, self.guard = trainee.options, trainee.updater, trainee.guard
        self.symptoms = Symptoms()
        self.grad_norm = self.last_update_seconds = self.waited_seconds = 0.0
        self.logged_tokens, self.logged_seconds = trainee.state.tokens, trainee.state.seconds

    def run(self) -> None:
        while self.trainee.progress < 1:
            before = self.trainee.state.step, self.trainee.state.epoch
            if trouble := self._train_on_window() or self._record(*before):
                self._roll_back(trouble)

    def _train_on_window(self) -> Trouble | None:
        state, started = self.trainee.state, time.perf_counter()
        window = self.stream.next_window()
        share = self._share(window)
        self.waited_seconds += time.perf_counter() - started
        shares: list[Share] = gather_object([share])
        if signal_number := max(each.signal_number for each in shares):
            # `state` has not moved yet, so this window will be the first of the resumed run.
            raise StoppedError(
                f"Stopped. The newest checkpoint is at step {self.trainee.save_if_new()}.", signal_number
            )

        totals, tokens = Totals(), sum(each.tokens for each in shares)
        for each in shares:
            totals.add(each.totals)
        lanes_done = [done for each in shares for done in each.lanes_done]
        epochs_done = state.epoch + min(lanes_done)  # An epoch lasts as long as its slowest lane.
        trouble = None
        if totals.count and state.window not in self.guard.remedies.skipped_windows:
            # The clock's share is judged by the last update, since this one has not been timed yet.
            seconds = shares[0].seconds + self.last_update_seconds
            trouble = self._update(
                window, totals, tokens, share_of_run(self.options, state.step + 1, epochs_done, seconds)
            )

        places = {lane: place for each in shares for lane, place in each.places.items()}
        state.places = [places[lane] for lane in sorted(places)]
        state.window, state.epochs_done = state.window + 1, epochs_done
        if min(lanes_done) == 1:
            if not totals.count and state.window == 1:
                raise MindlingError("The data holds nothing to train on. `mindling inspect` shows why.")
            state.epoch += 1
            state.places = [replace(place, pool=0, offset=0) for place in state.places]
            if self.trainee.progress < 1:
                self.stream.seek(state.epoch, state.places)
        # The first process's clock counts for all.
        self.last_update_seconds = gather_object([time.perf_counter() - started])[0]
        state.seconds += self.last_update_seconds
        return trouble

    def _share(self, window: list[Batch]) -> Share:
        totals = Totals(
            count=sum(self.updater.objective.count(batch) for batch in window),
            real_positions=sum(batch.real_positions for batch in window),
            total_positions=sum(batch.total_positions for batch in window),
        )
        lanes_done = [lane.share_done() for lane in self.stream.lanes]
        places = {lane.index: lane.place for lane in self.stream.lanes}
        tokens = sum(len(batch.targets) for batch in window)
        return Share(totals, tokens, places, lanes_done, self.trainee.state.seconds, self.stop.signal_number)

    def _update(self, window: list[Batch], totals: Totals, tokens: int, progress: float) -> Trouble | None:
        trainee, state, precision = self.trainee, self.trainee.state, self.trainee.precision
        step = state.step + 1
        set_rate(self.updater.optimizer, rate_factor(self.options, step, progress) * self.guard.remedies.rate_factor)
        result = trainee.within_memory(lambda: self.updater.update(window, totals.count), window)
        totals.sums = result.sums

        applied, scale = math.isfinite(result.grad_norm), precision.loss_scale
        if trouble := self.guard.judge(step, state.window, totals.means["loss"], totals.count):
            return trouble
        if trouble := self.guard.judge_gradient(step, state.window, applied, scale, precision.scale_is_fixed):
            return trouble
        if not applied:
            trainee.metrics.event(step, "overflow", f"skipped the update; the loss scale is now {scale:g}")
            return None

        state.step, state.tokens, self.grad_norm = step, state.tokens + tokens, result.grad_norm
        state.whole_run.add(totals)
        state.since_log.add(totals)
        dynamic_scale = None if precision.scale_is_fixed else scale
        for advice in self.symptoms.observe(result.grad_norm, dynamic_scale, memory_share(trainee.model.device)):
            warn(advice)
        return None

    def _record(self, step_before: int, epoch_before: int) -> Trouble | None:
        """Log, evaluate and save, each when it is due."""
        trainee, state, options = self.trainee, self.trainee.state, self.options
        finished = trainee.progress >= 1

        def due(interval: int) -> bool:
            return finished or (state.step > step_before and state.step % interval == 0)

        if state.since_log.count:
            self._log(write=due(options.log_interval) or state.step == 1)
        best = False
        if (due(options.eval_interval) or state.epoch > epoch_before) and state.evaluated_step != state.step:
            if not trainee.evaluate():
                return self._unsound("the held-out loss is not finite")
            best = trainee.is_best
        if finished and (
            trouble := self.guard.judge_end(state.held_out.get("val_loss"), state.best_loss, state.window)
        ):
            return trouble
        if (due(options.save_interval) or best) and not trainee.weights_are_finite():
            return self._unsound("the weights are not finite")
        if finished:
            trainee.finish()
        elif due(options.save_interval) or best:
            trainee.save_if_new()
        return None

    def _log(self, write: bool) -> None:
        trainee, state = self.trainee, self.trainee.state
        seconds = max(state.seconds - self.logged_seconds, 1e-9)
        speed, progress = (state.tokens - self.logged_tokens) / seconds, trainee.progress
        seconds_left = (1 - progress) * trainee.seconds_per_run()
        self.display.show(state.step, progress, state.since_log.means["loss"], speed, seconds_left, write)
        if not write:
            return
        scale = trainee.precision.loss_scale
        row = {
            **state.since_log.means,
            "lr": self.updater.optimizer.param_groups[0]["lr"],
            "grad_norm": self.grad_norm,
            **({} if scale is None else {"loss_scale": scale}),
            "tokens": state.tokens,
            "epoch": state.epochs_done,
            "train_seconds": state.seconds,
            "tokens_per_s": speed,
            "pad_fraction": state.since_log.pad_fraction,
            "data_wait_fraction": min(1.0, self.waited_seconds / seconds),
            "memory_gb": memory_gb(trainee.model.device),
        }
        trainee.metrics.log(state.step, row)
        state.since_log = Totals()
        self.logged_tokens, self.logged_seconds, self.waited_seconds = state.tokens, state.seconds, 0.0

    def _unsound(self, cause: str) -> Trouble:
        state = self.trainee.state
        return Trouble(cause, self.guard.trusted_step(state.step), range(state.window - 1, state.window))

    def _roll_back(self, trouble: Trouble) -> None:
        trainee = self.trainee
        trainee.roll_back(trouble)
        if trainee.progress >= 1:  # The clock has run out, so the last good weights are the result.
            trainee.evaluate()
            trainee.finish()
            return
        self.stream.seek(trainee.state.epoch, trainee.state.places)
        self.logged_tokens, self.logged_seconds, self.waited_seconds = trainee.state.tokens, trainee.state.seconds, 0.0
