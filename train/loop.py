"""The one training loop, for every stage. `run/main.py` builds its parts, and `update.py` is its heart."""

from dataclasses import dataclass

from mindling.train.augment import Augmenter
from mindling.train.checkpoint.average import WeightAverage
from mindling.train.checkpoint.checkpointer import Checkpointer
from mindling.train.data.batching.source import GlobalBatch, UpdateSource
from mindling.train.guard.recovery import Recovery
from mindling.train.guard.rules import Divergence
from mindling.train.guard.signals import StopRequest
from mindling.train.optim.schedule import set_rate
from mindling.train.progress import RunProgress
from mindling.train.report.evaluation import Evaluator
from mindling.train.report.reporter import Reporter
from mindling.train.result import ResultChooser
from mindling.train.update import WeightUpdater


@dataclass
class TrainingLoop:
    source: UpdateSource  # Hands out the batches.
    augmenter: Augmenter  # Varies them, in a run that goes over its data many times.
    updater: WeightUpdater  # Turns a batch into a change of the weights.
    progress: RunProgress  # Counts steps, epochs and time, and so knows the learning rate.
    average: WeightAverage  # Keeps a running average of the weights, which is often better than the latest.
    recovery: Recovery  # Notices when training has blown up, and goes back to a checkpoint.
    reporter: Reporter  # Writes the progress bar and metrics.jsonl, and tells report.html how far the run is.
    evaluator: Evaluator  # Measures the model on rows that it does not train on.
    checkpointer: Checkpointer  # Saves, in the background.
    result: ResultChooser  # At the end, picks the weights that are worth using, and judges them.
    stop: StopRequest  # Remembers a Ctrl-C.

    def run(self) -> None:
        while not self.progress.finished:
            self.stop.exit_if_requested(self.checkpointer.save_and_wait)
            self.checkpointer.raise_if_write_failed()
            divergence = self.learn_from_next_batch()  # None, unless training has blown up.
            if divergence := divergence or self.evaluate_and_save():
                self.recovery.roll_back(divergence)
                self.source.seek(self.progress.now.data)
        self.recovery.refuse_empty_run()
        self.evaluator.evaluate()
        self.result.deliver()
        self.checkpointer.finish()

    def learn_from_next_batch(self) -> Divergence | None:
        result = None
        with self.progress.clock():
            # All the micro-batches of one update. Their count of targets is 0 if a rollback says to skip them.
            batch: GlobalBatch = self.source.next(skip=self.recovery.skipped_batches)
            if batch.count:
                # The schedule's learning rate, lowered a little by each rollback.
                set_rate(self.updater.optimizer, self.progress.rate_factor(batch) * self.recovery.rate_factor)
                batch = self.augmenter.vary(batch, self.progress.share)
                result = self.updater.update(batch.micro_batches, batch.count)
                if divergence := self.recovery.judge_update(batch, result):
                    return divergence
            self.progress.advance(batch, result.sums if result and result.applied else None)
        self.average.update()
        self.reporter.log(batch, result)
        return None

    def evaluate_and_save(self) -> Divergence | None:
        if self.evaluator.is_due():
            is_finite = self.evaluator.evaluate()
            if divergence := self.recovery.judge_held_out(is_finite, self.evaluator.count):
                return divergence
        if self.evaluator.point_is_due():
            self.evaluator.add_point()
        if self.progress.finished:
            return self.recovery.judge_final_weights()
        if self.checkpointer.is_due() or self.evaluator.found_new_best:
            if divergence := self.recovery.judge_weights():
                return divergence
            self.checkpointer.save()
        elif self.checkpointer.extra_is_due():
            self.checkpointer.save(is_extra=True)
        return None
