"""What a run's result is worth, in plain words: what was checked, what was not, and what would help most."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from mindling.figures import HELD_OUT, figure_named
from mindling.files import read_json
from mindling.locate import VERDICT
from mindling.model.gpt import GPT
from mindling.text import counted, share_or_times
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.objectives import Objective
from mindling.train.progress import RunProgress
from mindling.train.report.baselines import Baselines, Compressed
from mindling.train.report.caveats import Caveat
from mindling.train.report.evaluation import HeldOutSize
from mindling.train.report.next_steps import NextSteps

TOO_FEW_UPDATES = 50
# Up to about here, another pass over the same data still teaches a model something (arXiv 2509.14786).
USEFUL_PASSES = 16
# A held-out figure moves about this much between evaluations that are close together.
NOISE = 0.01
# With more of the held-out text in the training text, its loss says more about memory than about skill.
MOST_COPIED_SHARE = 0.25
# Of fewer rows, a tenth is too little to measure on.
FEWEST_ROWS_TO_SPARE = 100
# A rise of the loss by this much makes each token of a good answer a tenth less likely.
MOST_HARM = 0.1

Marks = Mapping[str, Sequence[bool]]
"""For each part of an exam, which of its questions a model got right. A time limit may leave the last ones out."""


class Verdict(NamedTuple):
    is_poor: bool
    finding: str
    advice: str = ""
    """What would help most."""
    weights: str = ""
    """Which weights are the result, and on what evidence."""
    is_harmful: bool = False
    """Whether the model that the run started from is the better one."""

    @property
    def sentences(self) -> list[str]:
        opening = "The model is poor. " if self.is_poor else ""
        advice = f"What would help most is {self.advice}." if self.advice else ""
        return [each for each in (opening + self.finding, advice, self.weights) if each]

    def with_remark(self, sentence: str) -> "Verdict":
        return self._replace(finding=f"{self.finding} {sentence}")


def read_verdict(run: Path) -> Verdict | None:
    """A run has none before it has finished, or if an earlier release made it."""
    return Verdict(**read_json(run / VERDICT)) if (run / VERDICT).is_file() else None


class Exam(Protocol):
    """A stage's own test of its finished model, beside the held-out loss."""

    @property
    def is_decisive(self) -> bool:
        """Whether it counts before the loss, in choosing the weights."""

    @property
    def facts(self) -> Mapping[str, object]:
        """For the model's record."""

    def take(self, model: GPT, tokenizer: Tokenizer, seconds: float) -> Marks: ...

    def verdict(self, marks: Marks, by_the_loss: Verdict, next_steps: NextSteps) -> Verdict: ...


@dataclass(frozen=True)
class Yardsticks:
    """All that is known before training, and that the result will be judged by."""

    data: str
    """What the run trains on, as in "more text"."""
    baselines: Baselines
    exam: Exam | None = None
    caveats: Sequence[Caveat] = ()
    began_trained: bool = False
    """Whether the run started from a model, and not from random weights."""
    plan_step: str | None = None


@dataclass(frozen=True)
class Evidence:
    progress: RunProgress
    objective: Objective
    yardsticks: Yardsticks
    size: HeldOutSize
    before: Mapping[str, float]
    after: Mapping[str, float]
    """The held-out figures before training, and those of the result. Either may be empty."""
    marks: Marks

    @property
    def next_steps(self) -> NextSteps:
        return NextSteps(self.progress, self.yardsticks.plan_step)

    def verdict(self) -> Verdict:
        verdict = self._on_held_out() if self.after else self._without_held_out()
        if self.after and not self.size.is_enough:
            verdict = verdict.with_remark("That is only a rough guide, because so little data was held out.")
        if exam := self.yardsticks.exam:
            verdict = exam.verdict(self.marks, verdict, self.next_steps)
        if remark := self._how_much_was_read():
            verdict = verdict.with_remark(remark)
        for caveat in self.yardsticks.caveats:
            verdict = verdict.with_remark(caveat.finding)
            # A model that has learned its fixed answers has overcome whatever stood in the way.
            if caveat.advice and (verdict.is_poor or not (exam and exam.is_decisive)):
                verdict = verdict._replace(advice=caveat.advice)
        return verdict

    def _how_much_was_read(self) -> str:
        progress, passes = self.progress, self.progress.now.data.epochs_done
        read = share_or_times(passes, "the data")
        if progress.was_cut_short:
            done = f"after {progress.share_of_plan:.0%} of the training that it would otherwise have had"
            return f"The time limit ended the run early, {done}. It had read {read}."
        return f"The run has read only {read}." if passes < 0.9 else ""

    def _on_held_out(self) -> Verdict:
        objective, before, after = self.objective, self.before, self.after
        if "val_reward_accuracy" in after and "val_reward_margin" in after:
            return self._on_pairs()
        figure = figure_named(objective.ranked_by, objective.declared)
        start = f", and was {before[HELD_OUT + figure.name]:.3f} before training" if before else ""
        change = f"Its {figure.label} on {self.size} is {after[HELD_OUT + figure.name]:.3f}{start}."
        gain = objective.score(before) - objective.score(after) if before else math.inf
        if before and "val_spread" in after:
            verdict = self._beside_chance(change, gain, after["val_spread"])
            return verdict.with_remark("Nothing but that reward was checked, so read some replies.")
        if gain <= 0:
            return Verdict(True, change, self._cure(), is_harmful=self.yardsticks.began_trained and gain < -NOISE)
        if self.yardsticks.baselines.copied_share > MOST_COPIED_SHARE:
            return self._on_copied_text(change)
        compressed = self.yardsticks.baselines.compressed
        verdict = self._beside_compressor(compressed) if compressed else Verdict(False, change, self._cure())
        unchecked = "grammatical or makes sense" if self.yardsticks.data == "text" else "true or of any help"
        return verdict.with_remark(f"Nothing has checked whether what it writes is {unchecked}.")

    def _beside_compressor(self, compressed: Compressed) -> Verdict:
        (name, theirs), ours = compressed, self.after["val_bits_per_byte"]
        finding = (
            f"It predicts held-out {'text' if self.yardsticks.data == 'text' else 'replies'} "
            f"{'better' if ours < theirs else 'worse'} than the file compressor {name}: it needs {ours:.3f} bits for "
            f"each byte, and {name} needs {theirs:.3f}. Fewer bits are better."
        )
        return Verdict(ours >= theirs, finding, self._cure())

    def _on_copied_text(self, change: str) -> Verdict:
        if too_few := self._after_too_few_updates():
            return too_few
        finding = (
            f"{change} But about {self.yardsticks.baselines.copied_share:.0%} of the held-out text is in the training "
            "text too, as when the data repeats itself or holds two editions of one work. So the run cannot tell how "
            "the model does on new text."
        )
        return Verdict(False, finding, f"to keep only one copy of each text, or else {self._run_with_other_rows()}")

    def _on_pairs(self) -> Verdict:
        share, data = self.after["val_reward_accuracy"], self.yardsticks.data
        finding = (
            f"It has moved toward the better answer in {share:.0%} of {counted(self.size.rows, 'held-out pair')}, "
            "where chance gives 50%."
        )
        verdict = self._beside_chance(finding, share - 0.5, spread=0.5)._replace(advice=f"more {data}")
        if "val_chosen_loss" not in self.before:
            return verdict.with_remark("Nothing has checked whether it still writes as well as before.")
        # DPO asks only that the worse answer fall further than the better one. Both may fall, and the model with them.
        if self._rise_of("val_chosen_loss") > MOST_HARM:
            harm = f"Its loss on the better answers {self._change_of('val_chosen_loss')}, so it writes them less well."
        elif self._rise_of("val_loss") > NOISE:
            harm = (
                f"But its DPO loss {self._change_of('val_loss')}. So on the pairs that it gets wrong, it strongly "
                "favors the worse answer."
            )
        else:
            kept = f"Its loss on the better answers {self._change_of('val_chosen_loss')}, so it has forgotten little."
            return verdict.with_remark(f"{kept} Nothing has checked its own replies.")
        advice = f"to use the model that this run started from, or {self.next_steps.lower_rate()}"
        return Verdict(True, f"{verdict.finding} {harm}", advice, is_harmful=True)

    def _rise_of(self, figure: str) -> float:
        return self.after[figure] - self.before[figure]

    def _change_of(self, figure: str) -> str:
        return f"is {self.after[figure]:.3f}, and was {self.before[figure]:.3f} before this run"

    def _beside_chance(self, finding: str, gain: float, spread: float) -> Verdict:
        """A gain within two standard errors may be luck."""
        if gain > 2 * spread / math.sqrt(self.size.rows):
            return Verdict(False, finding, self._cure())
        return Verdict(gain <= 0, f"{finding} That shows no clear gain from this run.", self._cure())

    def _without_held_out(self) -> Verdict:
        if too_few := self._after_too_few_updates():
            return too_few
        finding = (
            "Nothing was held out, so the run cannot tell how good the model is, "
            f"or whether it has only learned its {self.yardsticks.data} by heart."
        )
        if self.yardsticks.baselines.rows >= FEWEST_ROWS_TO_SPARE and not self.progress.recipe.val_fraction:
            return Verdict(False, finding, f"to measure it, by {self.next_steps.run_with('val_fraction', 0.1)}")
        return Verdict(
            False, finding, f"to measure it on other {self.yardsticks.data}, by {self._run_with_other_rows()}"
        )

    def _run_with_other_rows(self) -> str:
        return self.next_steps.run_with("val_path", "FILE")

    def _after_too_few_updates(self) -> Verdict | None:
        """A trained model can learn much from a few updates, but random weights cannot."""
        if self.yardsticks.began_trained or self.progress.step >= TOO_FEW_UPDATES:
            return None
        finding = f"It has had {counted(self.progress.step, 'update')}, too few to learn much."
        return Verdict(True, finding, self.next_steps.more_training())

    def _cure(self) -> str:
        now = self.progress.now
        is_past_its_best = now.best_loss is not None and self.objective.score(now.held_out) > now.best_loss + NOISE
        # The falling rate improves the loss at the end of any run, even of one that is close to reciting.
        enough_passes = min(USEFUL_PASSES, self.progress.recipe.most_passes)
        was_improving = not is_past_its_best and now.data.epochs_done < enough_passes
        has_unread_data = now.data.epochs_done < 1
        is_brief = now.step < TOO_FEW_UPDATES and now.data.epochs_done <= 1
        if was_improving or is_brief:
            return self.next_steps.more_training()
        if has_unread_data:  # The model has got worse on data that was all new to it, so it was not reciting.
            return self.next_steps.lower_rate()
        return f"more {self.yardsticks.data}"
