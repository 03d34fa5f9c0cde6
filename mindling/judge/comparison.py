"""Several models side by side: tables of metrics, and replies to the same prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindling.judge.scoring import Scores
from mindling.judge.side_by_side import Exchange
from mindling.judge.statistics import STATISTICS, Estimate, Terms, difference, estimate, measured, written
from mindling.text import counted
from mindling.train.report.page import write_html

EXPLANATION = (
    "Brackets hold 95% intervals. Each model is compared with the first one, on the same rows. If the interval of a "
    "change includes 0, the change may be due to chance. About one in twenty chance changes is still marked as clear."
)

# Which model is better goes by the first of these that tells them apart. What a model says counts before its loss.
DECIDING = ("exact_match", "chrf", "pair_accuracy", "preference_accuracy", "bits_per_byte")


class Cell(NamedTuple):
    figure: Estimate
    change: Estimate | None
    """Against the first model."""
    verdict: str | None


@dataclass(frozen=True)
class Table:
    file: str
    lines: dict[str, list[Cell]]
    """For each metric, a cell for each model."""
    leaders: dict[str, list[int]]
    """For each metric, the places of the best model and of those that are not clearly worse."""

    @property
    def title(self) -> str:
        rows = max((cells[0].figure.rows for cells in self.lines.values()), default=0)
        return f"{self.file}: {counted(rows, 'row')}"

    def conclusion(self, models: Sequence[str]) -> str:
        telling = [name for name in DECIDING if name in self.lines and len(self.leaders[name]) < len(models)]
        if not telling:
            return f"On {self.file}, no model is clearly better. More rows could show a smaller difference."
        deciding, leaders = telling[0], self.leaders[telling[0]]
        names = " and ".join(models[place] for place in leaders)
        if len(leaders) > 1:
            claim = f"{names} are the best models, with no clear difference between them"
        else:
            claim = f"{names} is the {'better' if len(models) == 2 else 'best'} model"
        sentences = [f"On {self.file}, {claim}: {self._figures(deciding)}."]
        for name in telling[1:]:
            if not set(self.leaders[name]) & set(leaders):
                sentences.append(f"But {models[self.leaders[name][0]]} leads in another way: {self._figures(name)}.")
        return " ".join(sentences)

    def _figures(self, name: str) -> str:
        """As in "exact match 80.0%, against 20.0%"."""
        statistic, leaders = STATISTICS[name], self.leaders[name]
        values = [statistic.template.format(cell.figure.value) for cell in self.lines[name]]
        ahead = " and ".join(values[place] for place in leaders)
        behind = " and ".join(value for place, value in enumerate(values) if place not in leaders)
        return f"{statistic.label} {ahead}, against {behind}"


@dataclass(frozen=True)
class Comparison:
    models: Sequence[str]
    tables: list[Table]
    exchanges: list[Exchange]
    notes: list[str]

    @property
    def conclusions(self) -> list[str]:
        if not self.tables:
            return ["Nothing was measured, so this cannot say which model is better. To find out, pass --data_path."]
        return [table.conclusion(self.models) for table in self.tables if table.lines]

    def to_json(self) -> dict[str, Any]:
        def cell_json(cell: Cell) -> dict[str, Any]:
            change = {"change": cell.change.value, "change_interval": cell.change.interval} if cell.change else {}
            return cell.figure._asdict() | change | {"verdict": cell.verdict}

        return {
            "models": self.models,
            "files": [
                {
                    "file": table.file,
                    "figures": {name: list(map(cell_json, cells)) for name, cells in table.lines.items()},
                }
                for table in self.tables
            ],
            "conclusions": self.conclusions,
            "replies": [each._asdict() for each in self.exchanges],
            "notes": self.notes,
        }

    def write_page(self, target: Path) -> None:
        template, helpers = Path(__file__).with_name("comparison.html.jinja"), {"written": written, "zip": zip}
        write_html(
            template, target, "comparison", title="Models side by side", it=self, statistics=STATISTICS, **helpers
        )

    def lines(self) -> Iterator[str]:
        yield from (f"[{number}] {name}" for number, name in enumerate(self.models, start=1))
        for table in self.tables:
            yield f"\n{table.title}"
            for name, cells in table.lines.items():
                yield f"  {STATISTICS[name].label}"
                texts = [written(name, cell.figure) for cell in cells]
                for number, (text, cell) in enumerate(zip(texts, cells, strict=True), start=1):
                    change = f"{written(name, cell.change, signed=True)}  {cell.verdict}" if cell.change else ""
                    yield f"    [{number}] {text:<{max(map(len, texts))}}   {change}".rstrip()
        yield from (f"\n{note}" for note in self.notes)
        for prompt, right, replies in self.exchanges:
            yield "\n> " + prompt.replace("\n", "\n> ")
            if right is not None:
                yield "  Right: " + right.replace("\n", "\n      ")
            for number, reply in enumerate(replies, start=1):
                yield f"  [{number}] " + reply.replace("\n", "\n      ")
        yield ""
        yield from self.conclusions


def table_of(file: str, scores: list[Scores], one_tokenizer: bool) -> Table:
    """All models are judged on the same rows. With different tokenizers, those are the rows that none had to cut."""
    lines, leaders = {}, {}
    is_whole = ~np.any([each.is_cut for each in scores], axis=0)
    for name, statistic in STATISTICS.items():
        if any(name not in each.terms for each in scores) or name == "perplexity":  # It only repeats the loss.
            continue
        if statistic.needs_one_tokenizer and not one_tokenizer:
            continue
        shared = np.all([measured(each.terms[name]) for each in scores], axis=0)
        shared &= is_whole | (one_tokenizer or name not in ("bits_per_byte", "preference_accuracy", "pair_accuracy"))
        terms = [each.terms[name][shared] for each in scores]
        if cells := [cell for own in terms if (cell := _cell(name, own, terms[0]))]:
            lines[name] = cells
            leaders[name] = _leaders(name, terms, cells)
    return Table(file, lines, leaders)


def _leaders(name: str, terms: list[Terms], cells: list[Cell]) -> list[int]:
    values = [cell.figure.value for cell in cells]
    best = values.index(min(values) if STATISTICS[name].lower_is_better else max(values))
    against_best = [_cell(name, own, terms[best]) for own in terms]
    return [place for place, cell in enumerate(against_best) if cell and cell.verdict != "worse"]


def _cell(name: str, own: Terms, first: Terms) -> Cell | None:
    statistic = STATISTICS[name]
    if (figure := estimate(statistic, own)) is None:
        return None
    if own is first or (change := difference(statistic, first, own)) is None:
        return Cell(figure, None, None)
    if change.interval is None or change.interval[0] <= 0 <= change.interval[1]:
        return Cell(figure, change, "no clear difference")
    return Cell(figure, change, "better" if (change.value < 0) == statistic.lower_is_better else "worse")
