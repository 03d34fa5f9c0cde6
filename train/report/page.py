"""report.html, of a run or of a plan: one file that loads nothing and runs nothing."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader

from mindling.console import is_first_process, printable, say
from mindling.errors import MindlingError
from mindling.figures import SAMPLED_SHARE, Figure, figure_named, recorded_figures
from mindling.files import atomic_write, set_aside
from mindling.locate import REPORT
from mindling.text import counted
from mindling.train.options.length import Length
from mindling.train.options.settings import saved_settings
from mindling.train.report.curves import Line, Row, panels_of, read_metrics
from mindling.train.report.verdict import Verdict, read_verdict

TEMPLATE = Path(__file__).with_name("report.html.jinja")
MARK, RUN_MARK = b'<meta name="generator" content="Mindling">', b'<meta name="application-name" content="run">'
MOST_POINTS = 300
# While a run trains, its report is written this often, unless that would take more than this share of the time.
SECONDS_BETWEEN_WRITES, WRITING_SHARE = 10, 0.005


def has_mark(page: Path, mark: bytes = MARK) -> bool:
    if not page.is_file():
        return False
    with page.open("rb") as file:
        return mark in file.read(1000)


@cache
def _templates(folder: Path) -> Environment:
    loader = FileSystemLoader([folder, TEMPLATE.parent])
    return Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def write_html(template: Path, target: Path, **values: object) -> None:
    """Whatever text is among the values stays text."""
    page = _templates(template.parent).get_template(template.name).render(**values)
    with atomic_write(target) as aside:
        aside.write_text(printable(page), encoding="utf-8", errors="backslashreplace")


class Chart:
    """A panel of the curves, for the page to draw as SVG. That takes milliseconds, where matplotlib takes a second."""

    def __init__(self, title: str, lines: list[Line], last_step: int) -> None:
        self.title, self.lines, self.last_step = title, lines, max(last_step, 1)
        values = [value for line in lines for _, value in line.points]
        self.low, self.range = min(values), max(values) - min(values) or 1

    def label_at(self, height: float) -> str:
        value = self.low + height * self.range
        return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"

    def placed(self, line: Line, width: int, height: int) -> list[tuple[float, float]]:
        return [
            (round(width * step / self.last_step, 1), round(height * (1 - (value - self.low) / self.range), 1))
            for step, value in line.points[:: -(1 + len(line.points) // MOST_POINTS)]
        ]


class RunSection(NamedTuple):
    name: str
    verdict: Verdict | None
    notes: list[str]
    held_out: list[tuple[str, float | None, float]]
    """Each figure's label, and its value before and after."""
    charts: list[Chart]


def section_of(run: Path, name: str, record: Mapping[str, Any], parameters: int, is_finished: bool) -> RunSection:
    """`record` is the run's stage in the record of its model."""
    rows, declared, settings = logged(run / "metrics.jsonl"), recorded_figures(record), saved_settings(run)
    before = {key: value for row in rows if row["step"] == 0 and SAMPLED_SHARE not in row for key, value in row.items()}
    held_out = [(figure_named(key, declared).label, before.get(key), now) for key, now in record["held_out"].items()]
    notes = [f"{parameters:,} parameters, trained in {settings.get('dtype')} on {', '.join(record['data'])}."]
    notes += _notes(rows, settings, is_finished)
    verdict = read_verdict(run) if is_finished else None
    return RunSection(name, verdict, notes, held_out, _charts(rows, declared))


def logged(path: Path) -> list[Row]:
    return read_metrics(path) if path.exists() else []


def _charts(rows: list[Row], declared: Sequence[Figure]) -> list[Chart]:
    last_step = max((row["step"] for row in rows), default=0)
    return [Chart(panel.title, panel.lines, last_step) for panel in panels_of(rows, declared).values()]


def _notes(rows: list[Row], settings: dict[str, Any], is_finished: bool) -> Iterator[str]:
    if last := next((row for row in reversed(rows) if "epoch" in row and "tokens" in row), None):
        yield f"{counted(last['step'], 'update')} on {last['tokens']:,} tokens, or {last['epoch']:.3g} x the data."
        done = Length.of_run(settings).share_of_plan(last["step"], last["epoch"], last["tokens"])
        if is_finished and done < 1:
            yield f"It ended early, at {done:.0%} of its planned length, because its time or its patience ran out."
    yield from (f"Step {row['step']:,}: {row['detail']}." for row in rows if row.get("event") == "rollback")


@dataclass
class RunReport:
    """The page in a run's folder. Only the first process writes it."""

    folder: Path
    parameters: int
    next_write: float = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.next_write

    def write(self, record: Mapping[str, Any], status: str = "", is_live: bool = False) -> None:
        """A run that has not finished has a `status` in place of its verdict."""
        started, target, name = time.monotonic(), self.folder / REPORT, self.folder.resolve().name
        if is_first_process():
            # A page that cannot be written must not end a run.
            with suppress(MindlingError, OSError):
                if target.exists() and not has_mark(target, RUN_MARK):
                    kept = set_aside(target, target.with_stem("report-earlier"))
                    say(f"{target} is not this run's own, and is now {kept}.")
                section = section_of(self.folder, name, record, self.parameters, is_finished=not status)
                shown = {"runs": [section], "replies": self._samples(), "status": status, "is_live": is_live}
                write_html(TEMPLATE, target, title=f"Report of {name}", **shown)
        self.next_write = started + max(SECONDS_BETWEEN_WRITES, (time.monotonic() - started) / WRITING_SHARE)

    def _samples(self) -> dict[str, list[tuple[str, str]]]:
        """For each prompt, the first, the middle and the latest."""
        replies = defaultdict[str, list[tuple[str, str]]](list)
        for row in (row for row in logged(self.folder / "samples.jsonl") if "reply" in row):
            replies[str(row.get("prompt", ""))].append((f"Step {row['step']:,}", str(row["reply"])))
        return {key: list(dict.fromkeys([each[0], each[len(each) // 2], each[-1]])) for key, each in replies.items()}
