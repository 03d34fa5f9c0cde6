"""Runs side by side, from their own records: is a variant better than the first, or did it only draw a lucky seed?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

from tqdm import tqdm

from mindling.errors import MindlingError
from mindling.figures import figure_named
from mindling.judge.records import RunRecord
from mindling.judge.statistics import difference_of_means
from mindling.judge.variants import Variant, sources_that_differ, variants_of
from mindling.train.options import TuneOptions
from mindling.train.report.page import write_html

SHOWN_FIGURES = ("loss", "bits_per_byte", "reward", "reward_accuracy")
# Runs of the same length differ by a few tokens, since a seed decides which rows share an update.
SAME_TOKENS = 0.05
EXPLANATION = (
    "The spread is the standard deviation between seeds. Brackets hold the 95% interval of a change, by Student's t. "
    "About one in twenty changes that have no effect will still look clear by chance, so confirm a small difference "
    "with more seeds."
)


class Finding(NamedTuple):
    """One variant against the first."""

    verdict: str
    sentence: str
    figure: str | None = None
    change: float | None = None
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Experiment:
    variants: list[Variant]
    findings: list[Finding]
    """For each variant but the first."""
    notes: list[str]

    @classmethod
    def of(cls, names: Sequence[str]) -> Self:
        records = {name: RunRecord.read(name) for name in names}
        runs = [run for run in records.values() if run]
        notes = [f"{name} has not finished, so it is left out." for name, run in records.items() if run is None]
        if not runs:
            raise MindlingError("None of these runs has finished. `mindling plot` shows runs that are still going.")
        variants = variants_of(runs)
        findings = [_finding(variants[0], variant) for variant in variants[1:]]
        for number, variant in enumerate(variants, start=1):
            notes += _notes_on(variant, number)
        if any(finding.interval for finding in findings):
            notes.append(EXPLANATION)
        return cls(variants, findings, notes)

    @property
    def figures(self) -> list[str]:
        return [name for name in SHOWN_FIGURES if any(variant.has(name) for variant in self.variants)]

    @property
    def header(self) -> list[str]:
        return ["run", "seed", "tokens", "time", *(f"held-out {figure_named(name).label}" for name in self.figures)]

    def tables(self) -> dict[str, list[list[str]]]:
        """The rows of each variant, under its title."""
        return {_title(variant, number): self._rows(variant) for number, variant in enumerate(self.variants, start=1)}

    def sentences(self) -> list[str]:
        return [f"[{number}] against [1]: {each.sentence}" for number, each in enumerate(self.findings, start=2)]

    def lines(self) -> Iterator[str]:
        tables = self.tables()
        all_rows = [self.header, *(row for rows in tables.values() for row in rows)]
        widths = [max(map(len, column)) for column in zip(*all_rows, strict=True)]

        def aligned(row: list[str]) -> str:
            numbers = (cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True))
            return "  ".join(["  ", row[0].ljust(widths[0]), *numbers]).rstrip()

        yield aligned(self.header)
        for title, rows in tables.items():
            yield title
            yield from map(aligned, rows)
        yield from (f"\n{text}" for text in (*self.sentences(), *self.notes))

    def to_json(self) -> dict[str, Any]:
        variants = []
        for variant, finding in zip(self.variants, [None, *self.findings], strict=True):
            figures = [name for name in variant.runs[0].figures if variant.has(name)]
            runs = [
                {"run": run.name, "seed": run.seed, "tokens": run.tokens, "seconds": run.seconds, **run.figures}
                for run in variant.runs
            ]
            variants.append(
                {
                    "settings": variant.settings,
                    "runs": runs,
                    "mean": {name: variant.mean(name) for name in figures},
                    "spread": {name: variant.spread(name) for name in figures},
                    "against_first": finding._asdict() if finding else None,
                }
            )
        return {"variants": variants, "notes": self.notes}

    def write_page(self, target: Path) -> None:
        write_html(
            Path(__file__).with_name("experiment.html.jinja"), target, "comparison", title="Runs side by side", it=self
        )

    def _rows(self, variant: Variant) -> list[list[str]]:
        rows = []
        for run in variant.runs:
            figures = [_written(run.figures.get(name)) for name in self.figures]
            rows.append([run.name, str(run.seed), f"{run.tokens:,}", tqdm.format_interval(run.seconds), *figures])
        if len(variant.runs) > 1:
            for label, statistic in (("mean", variant.mean), ("spread", variant.spread)):
                figures = [_written(statistic(name) if variant.has(name) else None) for name in self.figures]
                rows.append([label, "", "", "", *figures])
        return rows


def _finding(first: Variant, other: Variant) -> Finding:
    figure = _figure_to_judge(first.runs + other.runs)
    if reason := _why_not_comparable(first, other, figure):
        return Finding("not comparable", f"they cannot be compared. {reason}")
    change, interval = difference_of_means(first.by_seed(figure), other.by_seed(figure))
    measured = f"Its held-out {figure_named(figure).label} differs by {change:+.4f}"
    if interval is None:
        verdict = "too few seeds"
        reading = "With one seed of each, that may be chance. Run each again with another --seed."
    elif interval[0] <= 0 <= interval[1]:
        verdict = "no clear difference"
        reading = "Runs that differ only in their seed can differ that much."
    else:
        is_better = change > 0 if figure == "reward" else change < 0
        verdict = "better" if is_better else "worse"
        reading = "That is more than a different seed would explain."
    if interval:
        measured += f" ({interval[0]:+.4f} to {interval[1]:+.4f})"
    sentence = f"{verdict}. {measured}. {reading}"
    tokens = fmean(run.tokens for run in other.runs) / fmean(run.tokens for run in first.runs)
    if abs(tokens - 1) > SAME_TOKENS:
        sentence += (
            f" It also read {tokens:.2f} times as many tokens. To rule that out, give both the same --max_tokens."
        )
    return Finding(verdict, sentence, figure, change, interval)


def _figure_to_judge(runs: list[RunRecord]) -> str:
    if all("reward" in run.figures for run in runs):
        return "reward"
    # A loss is for each token, and that of distillation depends on the teacher too.
    have_one_loss = len({run.tokenizer for run in runs}) == 1 and runs[0].settings["stage"] != "distill"
    if not have_one_loss and all("bits_per_byte" in run.figures for run in runs):
        return "bits_per_byte"
    return "loss"


def _why_not_comparable(first: Variant, other: Variant, figure: str) -> str | None:
    runs = first.runs + other.runs
    differing = {name for name, value in first.settings.items() if other.settings.get(name) != value}
    same_rows = "Train them with the same --val_path, or give this command a --data_path that none of them has seen."
    if "stage" in differing:
        return "They are of different stages. Give this command a --data_path, to measure both on the same rows."
    if not (first.has(figure) and other.has(figure)):
        return f"Not all of them held any rows out. {same_rows}"
    if any(run.held_out_hash is None for run in runs):
        if differing & {"data_path", "val_path", "val_fraction", "max_seq_len"}:
            return f"Without their checkpoints, nothing shows that they held the same rows out. {same_rows}"
    elif len({run.held_out_hash for run in runs}) > 1:
        return f"They were measured on different held-out rows, and some rows are easier than others. {same_rows}"
    if changed := sorted(differing & _settings_behind(figure, runs[0])):
        flags = " and ".join(f"--{name}" for name in changed)
        return f"{flags} changes what the figure measures. Give this command a --data_path."
    return None


def _settings_behind(figure: str, run: RunRecord) -> set[str]:
    """Those that change the figure even of the very same weights."""
    # A long text is measured whole at any length, but a long chat is cut.
    length = set() if run.settings["stage"] == "pretrain" else {"max_seq_len"}
    if "bits_per_byte" in run.figures:
        return length
    if figure == "reward":
        return {"reward", "reward_weights", "tools", "max_turns", "max_new_tokens", "thinking", "temperature"}
    # Such as DPO's, which is counted from the model that the run began with, and is scaled by the stage's own flags.
    own_flags = run.settings.keys() - {field.name for field in fields(TuneOptions)}
    return length | own_flags | {"model"}


def _notes_on(variant: Variant, number: int) -> Iterator[str]:
    if variant.repeats_a_seed:
        yield f"In [{number}], runs with the same seed count as one. Give each repeat its own --seed."
    if folders := sources_that_differ(variant.runs):
        yield (
            f"The source in {' and '.join(folders)} changed between the runs of [{number}]. They are taken as "
            "repeats. If that change is your experiment, use the same seeds before it and after it."
        )


def _title(variant: Variant, number: int) -> str:
    settings = [f"{name} = {'not set' if value is None else value}" for name, value in variant.settings.items()]
    return f"[{number}] {', '.join(settings) or 'all have the same settings'}"


def _written(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"
