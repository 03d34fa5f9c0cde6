"""The owner of a run's checkpoints. All processes call it alike, and the first one touches the files."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from mindling.locate import checkpoint_folders, checkpoint_step
from mindling.manifest import TENSORS
from mindling.train.checkpoint import files, tensors
from mindling.train.checkpoint.average import WeightAverage
from mindling.train.checkpoint.files import Rollback, journal_path, read_rollback, write_rollback
from mindling.train.checkpoint.results import ModelWriter, result_step
from mindling.train.checkpoint.tensors import Snapshots
from mindling.train.hardware.processes import on_first_process
from mindling.train.progress import USUAL_INTERVAL, RunProgress
from mindling.train.update import WeightUpdater

LONGEST_UNSAVED_SECONDS = 300
# As a share of the steps so far. So a long run spends ever less of its time on saving.
SMALLEST_GAP = 1 / 16


class Resumable(Protocol):
    """A part of the run whose state is saved as JSON."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


@dataclass
class Checkpointer:
    interval: int | None
    """In steps, if the user has set it."""
    keep: int
    folder: Path
    identity: dict[str, Any]
    """What must not change when the run is resumed."""
    parts: Mapping[str, Resumable]
    progress: RunProgress
    updater: WeightUpdater
    average: WeightAverage
    writer: ModelWriter
    trusted_step: Callable[[int], int]
    """At a given step, the newest step whose weights are known to be sound. Its checkpoint is never pruned."""

    def __post_init__(self) -> None:
        self.snapshots, self.thread = Snapshots(), ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self.writing: Future[float] | None = None
        """On the first process, the write that is under way. Its result is the seconds that it took."""
        self.unconfirmed = False
        """On all processes: a write was started, and has not yet been seen to succeed."""
        self.saved_at_seconds = 0.0

    def is_due(self) -> bool:
        """Regular checkpoints go by steps, so that a rollback finds the same ones on any machine."""
        progress, step = self.progress, self.progress.step
        if self.interval is not None:
            return progress.due(self.interval)
        saved_step = progress.now.saved_step or 0
        # Even in a short run, a rollback then undoes at most half of what has been learned.
        has_doubled = step >= 2 * saved_step and (step >= USUAL_INTERVAL or progress.tenths > 0)
        is_far_enough = step - saved_step >= SMALLEST_GAP * step
        return (progress.stepped and has_doubled) or (progress.due(USUAL_INTERVAL) and is_far_enough)

    def extra_is_due(self) -> bool:
        unsaved_seconds = self.progress.seconds_here - self.saved_at_seconds
        return self.interval is None and self.progress.stepped and unsaved_seconds > LONGEST_UNSAVED_SECONDS

    def save(self, is_extra: bool = False) -> None:
        """Take a snapshot and start writing it, unless this step is saved already or its weights are unsound.

        An extra checkpoint is one that the clock or a Ctrl-C has asked for. It serves only to resume from. No rollback
        goes to it and no regular one makes room for it, so it cannot change the course of the run.
        """

        def start() -> None:
            if not self.path(self.progress.step).exists() and self.weights_are_finite():
                self._start_writing(self.trusted_step(self.progress.step), is_extra)

        self.wait()
        if not is_extra:
            self.progress.now.saved_step = self.progress.step
        with self.progress.saving.timed(), self.updater.parallelism.gathered():
            on_first_process(start)
        self.unconfirmed, self.saved_at_seconds = True, self.progress.seconds_here

    def save_and_wait(self) -> int:
        """For a run that has to stop. Returns the step of the newest checkpoint."""
        self.save(is_extra=True)
        self.wait()
        return on_first_process(lambda: checkpoint_step(checkpoint_folders(self.folder)[-1]))

    def raise_if_write_failed(self) -> None:
        if self.unconfirmed and on_first_process(lambda: self.writing is None or self.writing.done()):
            self.wait()

    def wait(self) -> None:
        """Until the write that is under way has ended. If it failed, all processes raise its error."""
        if self.unconfirmed:
            self.unconfirmed, writing, self.writing = False, self.writing, None
            self.progress.saving.last_seconds += on_first_process(lambda: writing.result() if writing else 0.0)

    def finish(self) -> None:
        """The checkpoint that says "finished" comes after the results, so that it vouches for them."""
        self.wait()
        self.progress.now.saved_step = self.progress.step
        with self.updater.parallelism.gathered():
            on_first_process(lambda: self._start_writing(trusted_step=self.progress.step))
        self.unconfirmed = True
        self.wait()

    def close(self) -> None:
        """However the run ends, a checkpoint that is being written is completed first."""
        self.thread.shutdown()

    def path(self, step: int) -> Path:
        return files.checkpoint_path(self.folder, step)

    def finished_step(self) -> int:
        """The latest step so far at which the run has finished, or 0."""
        steps = on_first_process(lambda: [result_step(folder) or 0 for folder in self.folder.glob("model*")])
        return max((step for step in steps if step <= self.progress.step), default=0)

    def note_rollback(self, rollback: Rollback) -> None:
        on_first_process(lambda: write_rollback(self.folder, rollback))

    def weights_are_finite(self) -> bool:
        return bool(torch.nn.utils.get_total_norm(self.writer.model.parameters()).isfinite())

    def whole_steps(self) -> list[int]:
        self.wait()
        return on_first_process(lambda: files.whole_steps(self.folder))

    def discard_after(self, step: int) -> None:
        on_first_process(lambda: files.discard_after(self.folder, step))

    def restore_weights(self, step: int) -> Path:
        checkpoint = self.path(step)
        tensors.restore_weights(checkpoint, self.writer.model)
        return checkpoint

    def restore_state(self, checkpoint: Path) -> Rollback | None:
        """Everything but the weights, which a resumed run loads before Accelerate prepares the model.

        Returns the rollback that the run has taken since that checkpoint was saved, if there is one.
        """
        saved = files.read_state(checkpoint)
        with self.updater.parallelism.gathered() as optimizer:
            tensors.restore_tensors(checkpoint, self.writer.model, optimizer)
        self.average.restore(tensors.read_average(checkpoint))
        for name, part in self.parts.items():
            part.restore(saved[name])
        if self.progress.now.saved_step is None:
            self.progress.now.saved_step = self.progress.step
        self.discard_after(self.progress.step)
        rollback = on_first_process(lambda: read_rollback(self.folder))
        if rollback is not None and rollback.came_after(saved):
            return rollback
        # The run may have been killed between saving and pruning, and a later rollback must find the same choice.
        trusted_step, ranked_from = self.trusted_step(self.progress.step), self.progress.now.ranked_from_step
        on_first_process(lambda: files.prune(self.folder, self.keep, trusted_step, ranked_from))
        return None

    def _start_writing(self, trusted_step: int, is_extra: bool = False) -> None:
        now, optimizer = self.progress.now, self.updater.optimizer
        training = tensors.live_training_tensors(self.writer.model, optimizer, self.average.so_far)
        model_files = self.snapshots.take(self.writer.tensor_files() | {TENSORS: training})
        training_tensors, record = model_files.pop(TENSORS), self.writer.record(now)
        state = {"identity": self.identity} | {name: part.state() for name, part in self.parts.items()}
        score = self.updater.objective.score(now.held_out) if now.held_out and now.evaluated_step == now.step else None
        folder, ranked_from = self.path(now.step), now.ranked_from_step

        def write() -> float:
            started = time.perf_counter()
            write_model = partial(self.writer.write_into_checkpoint, files=model_files, record=record)
            files.write_checkpoint(folder, write_model, training_tensors, state, score, is_extra)
            journal_path(self.folder).unlink(missing_ok=True)
            files.prune(self.folder, self.keep, trusted_step, ranked_from)
            return time.perf_counter() - started

        self.writing = self.thread.submit(write)
