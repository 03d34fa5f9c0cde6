"""The end of a run: choosing the weights that are worth using, judging them, and writing them to `model/`."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from mindling.errors import MindlingError
from mindling.figures import SAMPLED_SHARE
from mindling.files import atomic_write, write_json
from mindling.locate import VERDICT
from mindling.manifest import find_damage
from mindling.train.checkpoint.checkpointer import Checkpointer
from mindling.train.checkpoint.files import best_checkpoint, read_state
from mindling.train.checkpoint.tensors import read_average, restore_weights
from mindling.train.hardware.processes import on_first_process
from mindling.train.progress import ResumeState
from mindling.train.report.curves import read_metrics
from mindling.train.report.evaluation import Evaluator
from mindling.train.report.verdict import Evidence, Marks, Yardsticks


@dataclass(frozen=True)
class Candidate:
    state: ResumeState
    """The run as it was when these weights were made, with their own held-out figures."""
    load: Callable[[], None]
    """Puts them into the model."""
    is_average: bool = False


@dataclass
class ResultChooser:
    """All processes call it alike."""

    evaluator: Evaluator
    checkpointer: Checkpointer
    yardsticks: Yardsticks

    def deliver(self) -> None:
        average = self.checkpointer.average
        self.checkpointer.wait()
        with self.checkpointer.updater.parallelism.gathered():
            last = Candidate(self.evaluator.progress.now, partial(average.set_weights, average.copy_of_weights("cpu")))
            finalists = self._finalists(last) if self.evaluator.size.is_enough else [last]
            on_first_process(lambda: self._write(*self._best_in_the_exam(finalists)))
            last.load()  # The last checkpoint is for training on.

    def _finalists(self, last: Candidate) -> list[Candidate]:
        """The better of the last weights and their average. Before it, any earlier weights with a better figure.

        Averages are measured only here, so they add nothing to the cost of the curve.
        """
        checkpointer, now = self.checkpointer, last.state
        latest = self._or_average(last, checkpointer.average.so_far)
        checkpoint = on_first_process(lambda: best_checkpoint(checkpointer.folder, now.ranked_from_step))
        if not now.evaluations_since_best or checkpoint is None or on_first_process(lambda: find_damage(checkpoint)):
            return [latest]
        then = ResumeState.from_json(read_state(checkpoint)["run"])
        if then.step in (0, now.step):  # The weights that the run began with are no result of it.
            return [latest]
        earlier = Candidate(then, partial(restore_weights, checkpoint, checkpointer.writer.model))
        earlier = self._or_average(earlier, read_average(checkpoint) if checkpointer.average.means else {})
        return [earlier, latest] if self._score(earlier) < self._score(latest) else [latest]

    def _or_average(self, plain: Candidate, means: dict[str, Tensor]) -> Candidate:
        if not means:
            return plain
        load = partial(self.checkpointer.average.set_weights, means)
        load()
        average = Candidate(replace(plain.state, held_out=self.evaluator.measure_figures()), load, is_average=True)
        return average if self._score(average) < self._score(plain) else plain

    def _score(self, candidate: Candidate) -> float:
        figures = candidate.state.held_out
        return (
            self.evaluator.updater.objective.score(figures) if all(map(math.isfinite, figures.values())) else math.inf
        )

    def _best_in_the_exam(self, finalists: list[Candidate]) -> tuple[Candidate, Marks]:
        """The finalist with the best held-out figure, unless the stage has an exam that counts before that."""
        exam, writer = self.yardsticks.exam, self.checkpointer.writer
        if exam is None:
            return finalists[0], {}
        if not exam.is_decisive:
            finalists = finalists[:1]
        seconds = self.evaluator.progress.exam_seconds / len(finalists)
        marked = []
        for candidate in finalists:
            candidate.load()
            marks: Marks = {}
            with suppress(MindlingError, torch.OutOfMemoryError):  # The exam must not cost the run its result.
                marks = exam.take(writer.model, writer.tokenizer, seconds)
            marked.append((candidate, marks))

        def score(marks: Marks) -> int:
            """Only the questions that all had time for can be compared."""
            shared = {part: min(len(theirs.get(part, ())) for _, theirs in marked) for part in marks}
            return sum(sum(marks[part][:count]) for part, count in shared.items())

        return max(marked, key=lambda each: score(each[1]))

    def _write(self, chosen: Candidate, marks: Marks) -> None:
        folder, progress, metrics = self.checkpointer.folder, self.evaluator.progress, self.evaluator.metrics
        objective, size = self.evaluator.updater.objective, self.evaluator.size
        # Figures on other held-out rows than today's cannot be compared.
        rows = read_metrics(metrics.path) if metrics.path.exists() and not progress.now.ranked_from_step else []
        first = (row for row in rows if row["step"] == 0 and SAMPLED_SHARE not in row)
        after = chosen.state.held_out if size.rows else {}
        before = next((row for row in first if after and after.keys() <= row.keys()), {})
        verdict = Evidence(progress, objective, self.yardsticks, size, before, after, marks).verdict()
        with atomic_write(folder / VERDICT) as aside:
            write_json(aside, verdict._replace(weights=self._describe(chosen))._asdict())
        metrics.draw(objective.declared)
        chosen.load()
        in_brief = {"is_poor": verdict.is_poor, "finding": verdict.finding}  # It goes wherever the model goes.
        self.checkpointer.writer.write_results(
            folder, chosen.state, averaged=chosen.is_average, last_step=progress.step, verdict=in_brief
        )

    def _describe(self, chosen: Candidate) -> str:
        size, step, last_step = self.evaluator.size, chosen.state.step, self.evaluator.progress.step
        if not size.is_enough:
            why = f", since {size} cannot show whether earlier weights were better" if size.rows else ""
            return f"The saved model has the last weights{why}."
        weights = "the last weights" if step == last_step else f"the weights at step {step:,} of {last_step:,}"
        if chosen.is_average:
            weights = f"the running average of {weights}"
        return f"The saved model has {weights}, which did best on {size}."
