"""What a run's result is worth, in plain words, and the one thing that would help it most."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mindling.figures import HELD_OUT, figure_named
from mindling.files import read_json
from mindling.locate import VERDICT
from mindling.text import counted, share_or_times
from mindling.train.objectives import Objective
from mindling.train.progress import RunProgress
from mindling.train.report.baselines import Baselines, Marks, Quiz
from mindling.train.report.evaluation import FEWEST_ROWS, HeldOutSize

TOO_FEW_UPDATES = 50
# Up to about here, another pass over the same data still teaches a model something (arXiv 2509.14786).
FEW_PASSES = 16
# A held-out figure moves about this much between evaluations that are close together.
NOISE = 0.01
# The share of its own questions that a model has to know, and of the lookup's right answers that it has to match.
KNOWS_ITS_OWN, MATCHES_LOOKUP = 0.8, 0.9
MORE_WORDINGS = "more wordings of each question, since one wording teaches a string and several teach the fact"


class Verdict(NamedTuple):
    is_poor: bool
    finding: str
    advice: str = ""
    """What would help most."""
    weights: str = ""
    """Which weights are the result, and on what evidence."""

    @property
    def sentences(self) -> list[str]:
        opening = "The model is poor. " if self.is_poor else ""
        advice = f"What would help most is {self.advice}." if self.advice else ""
        return [each for each in (opening + self.finding, advice, self.weights) if each]


def read_verdict(run: Path) -> Verdict | None:
    """A run has none before it has finished, or if an earlier release made it."""
    return Verdict(**read_json(run / VERDICT)) if (run / VERDICT).is_file() else None


@dataclass(frozen=True)
class Evidence:
    progress: RunProgress
    objective: Objective
    baselines: Baselines
    size: HeldOutSize
    data: str
    """What the run trains on, as in "more text"."""
    before: Mapping[str, float]
    after: Mapping[str, float]
    """The held-out figures before training, and those of the result. Either may be empty."""
    marks: Marks

    def verdict(self) -> Verdict:
        verdict, progress = self._on_the_model(), self.progress
        if not progress.was_cut_short:
            return verdict
        read = share_or_times(progress.now.data.epochs_done, "the data")
        remark = f"The time limit ended the run early, at {progress.share_of_plan:.0%} of its plan. It had read {read}."
        return verdict._replace(finding=f"{verdict.finding} {remark}")

    def _on_the_model(self) -> Verdict:
        quiz, own = self.baselines.quiz, self.marks.own
        if quiz and quiz.has_fixed_answers and own:
            return self._on_answers(quiz)
        verdict = self._on_held_out() if self.after else self._without_held_out()
        remarks = []
        if self.after and not self.size.is_enough:
            remarks.append("That is only a rough guide, with so little held out.")
        if own:
            remarks.append(
                f"It repeats {_share(own)} of its own replies word for word, which free-form chats need not."
            )
        elif quiz and quiz.has_fixed_answers:
            remarks.append("The run could not check its answers, which matter more. `mindling eval --answers` does.")
        return verdict._replace(finding=" ".join([verdict.finding, *remarks]))

    def _on_answers(self, quiz: Quiz) -> Verdict:
        own, new = self.marks
        finding = f"Of the questions that it was trained on, it gets {_share(own)} right, word for word."
        knows_its_own, lookup = sum(own) >= KNOWS_ITS_OWN * len(own), quiz.lookup_marks[: len(new)]
        is_poor = not knows_its_own
        if new:
            finding += (
                f" Of held-out ones it gets {_share(new)}, "
                f"where simply looking up the most similar known question gets {_share(lookup)}."
            )
        elif quiz.held_out:
            finding += " The run had no time to ask the held-out questions. `mindling eval --answers` does."
        else:
            finding += " Nothing shows how it does with other wordings, since no held-out question was asked."
        # If the lookup gets next to none, the held-out rows are facts that were never taught, and say nothing.
        if is_telling := len(new) >= FEWEST_ROWS and sum(lookup) > len(new) / 10:
            is_poor = sum(new) < MATCHES_LOOKUP * sum(lookup)
        if is_poor:
            return Verdict(True, finding, MORE_WORDINGS if knows_its_own else self._more_time())
        return Verdict(False, finding, "" if is_telling or quiz.has_wordings else MORE_WORDINGS)

    def _on_held_out(self) -> Verdict:
        objective, before, after = self.objective, self.before, self.after
        has_gained = not before or objective.score(after) < objective.score(before)
        if "val_reward_accuracy" in after and "val_reward_margin" in after:
            share, pairs = after["val_reward_accuracy"], self.size.rows
            finding = (
                f"It has moved toward the better answer in {share:.0%} of {counted(pairs, 'held-out pair')}, "
                "where chance gives 50%."
            )
            return self._beside_chance(finding, share - 0.5, spread=0.5)
        figure = figure_named(objective.ranked_by, objective.declared)
        start = f", and was {before[HELD_OUT + figure.name]:.3f} before training" if before else ""
        change = f"Its {figure.label} on {self.size} is {after[HELD_OUT + figure.name]:.3f}{start}."
        if before and "val_spread" in after:
            return self._beside_chance(change, objective.score(before) - objective.score(after), after["val_spread"])
        if self.baselines.compressed is None or not has_gained:
            return Verdict(not has_gained, change, "" if has_gained else self._cure())
        (name, theirs), ours = self.baselines.compressed, after["val_bits_per_byte"]
        finding = (
            f"It predicts held-out {'text' if self.data == 'text' else 'replies'} "
            f"{'better' if ours < theirs else 'worse'} than the file compressor {name}: "
            f"it needs {ours:.3f} bits for each byte, and {name} needs {theirs:.3f}."
        )
        has_overfitted = self._is_past_its_best() and self.progress.now.data.epochs_done > 1
        return Verdict(ours >= theirs, finding, self._cure() if ours >= theirs or has_overfitted else "")

    def _beside_chance(self, finding: str, gain: float, spread: float) -> Verdict:
        """A gain within two standard errors may be luck."""
        if gain > 2 * spread / math.sqrt(self.size.rows):
            return Verdict(False, finding)
        return Verdict(gain <= 0, f"{finding} That shows no clear gain from this run.", self._cure())

    def _without_held_out(self) -> Verdict:
        if (steps := self.progress.step) < TOO_FEW_UPDATES:
            return Verdict(True, f"It has had {counted(steps, 'update')}, too few to learn much.", self._more_time())
        return Verdict(False, "Nothing was held out, so the run cannot tell how good the model is. --val_path would.")

    def _is_past_its_best(self) -> bool:
        now = self.progress.now
        return now.best_loss is not None and self.objective.score(now.held_out) > now.best_loss + NOISE

    def _cure(self) -> str:
        now = self.progress.now
        was_improving = not self._is_past_its_best() and now.data.epochs_done < FEW_PASSES
        is_brief = now.step < TOO_FEW_UPDATES and now.data.epochs_done <= 1
        return self._more_time() if was_improving or is_brief else f"more {self.data}"

    def _more_time(self) -> str:
        """Names the limit that has ended the run."""
        length, now = self.progress.recipe, self.progress.now
        limits = {
            "--patience": self.progress.out_of_patience,
            "--max_steps": now.step >= (length.max_steps or math.inf),
            "--max_tokens": now.tokens >= (length.max_tokens or math.inf),
            "--epochs": now.data.epochs_done >= (length.epochs or math.inf),
        }
        flag = next((flag for flag, is_reached in limits.items() if is_reached), "--max_minutes")
        return f"more training, with a higher {flag}"


def _share(marks: list[bool]) -> str:
    return f"{sum(marks)} of {len(marks)} ({sum(marks) / len(marks):.0%})"
