"""Several models side by side: tables of metrics, and replies to the same prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindling.judge.scoring import Scores
from mindling.judge.statistics import STATISTICS, Estimate, Terms, difference, estimate, measured, written
from mindling.text import counted
from mindling.train.report.page import write_html

EXPLANATION = (
    "Brackets hold 95% intervals. Each change is against the first model, on the same rows. One whose interval "
    "includes 0 may be noise, and about one in twenty that are noise will still be marked."
)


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

    @property
    def title(self) -> str:
        rows = max((cells[0].figure.rows for cells in self.lines.values()), default=0)
        return f"{self.file}: {counted(rows, 'row')}"


@dataclass(frozen=True)
class Comparison:
    models: Sequence[str]
    tables: list[Table]
    prompts: list[str]
    replies: list[list[str]]
    """For each prompt, that of each model."""
    notes: list[str]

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
            "replies": [
                {"prompt": prompt, "replies": each} for prompt, each in zip(self.prompts, self.replies, strict=True)
            ],
            "notes": self.notes,
        }

    def write_page(self, target: Path) -> None:
        template, helpers = Path(__file__).with_name("comparison.html.jinja"), {"written": written, "zip": zip}
        write_html(template, target, title="Models side by side", it=self, statistics=STATISTICS, **helpers)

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
        for prompt, replies in zip(self.prompts, self.replies, strict=True):
            yield "\n> " + prompt.replace("\n", "\n> ")
            yield from (
                f"  [{number}] " + reply.replace("\n", "\n      ") for number, reply in enumerate(replies, start=1)
            )


def table_of(file: str, scores: list[Scores], one_tokenizer: bool) -> Table:
    """All models are judged on the same rows. With different tokenizers, those are the rows that none had to cut."""
    lines = {}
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
    return Table(file, lines)


def _cell(name: str, own: Terms, first: Terms) -> Cell | None:
    statistic = STATISTICS[name]
    if (figure := estimate(statistic, own)) is None:
        return None
    if own is first or (change := difference(statistic, first, own)) is None:
        return Cell(figure, None, None)
    if change.interval is None or change.interval[0] <= 0 <= change.interval[1]:
        return Cell(figure, change, "no clear difference")
    return Cell(figure, change, "better" if (change.value < 0) == statistic.lower_is_better else "worse")
