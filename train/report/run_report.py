"""A run's report.html. It is a function of the files in the run's folder, whatever state the run is in."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mindling.figures import HELD_OUT, SAMPLED_SHARE, Figure, figure_named, recorded_figures
from mindling.locate import REPORT
from mindling.model.record import read_stages
from mindling.text import counted, share_or_times
from mindling.train.options.length import Length
from mindling.train.options.settings import saved_settings
from mindling.train.report.charts import Chart
from mindling.train.report.curves import Row, panels_of, read_metrics, source_names
from mindling.train.report.page import write_html
from mindling.train.report.status import Status, read_status
from mindling.train.report.verdict import Verdict, read_verdict

TEMPLATE = Path(__file__).with_name("report.html.jinja")


class HeldOutTable(NamedTuple):
    heading: str
    """Of the column beside "Before"."""
    rows: list[tuple[str, float | None, float | None]]
    """Each figure's label, and its value before and after."""


class RunSection(NamedTuple):
    name: str
    verdict: Verdict | None
    notes: list[str]
    held_out: HeldOutTable
    charts: list[Chart]


def write_run_report(run: Path) -> None:
    status, name = read_status(run) or Status("finished"), run.resolve().name
    write_html(
        TEMPLATE,
        run / REPORT,
        kind="run",
        title=f"Report of {name}",
        folder=run.absolute(),
        status=status,
        runs=[section_of(run, name, is_finished=status.state == "finished")],
        replies=_samples(run),
    )


def section_of(run: Path, name: str, is_finished: bool) -> RunSection:
    """A run that goes on after its end still has its earlier model and verdict, which say nothing of it now."""
    facts = (read_status(run) or Status()).facts
    results = read_stages(run / "model") if is_finished else []
    record = results[-1] if results else facts.get("record", {})
    rows, declared = logged(run / "metrics.jsonl"), recorded_figures(record)
    last_step = max((row["step"] for row in rows), default=0)
    panels = panels_of(rows, declared, source_names(run)).values()
    return RunSection(
        name,
        read_verdict(run) if is_finished else None,
        list(_notes(rows, record, saved_settings(run), facts.get("parameters"), is_finished)),
        _held_out(rows, declared, record.get("held_out") if is_finished else None),
        [Chart(panel.title, panel.lines, last_step) for panel in panels],
    )


def logged(path: Path) -> list[Row]:
    return read_metrics(path) if path.exists() else []


def _held_out(rows: list[Row], declared: Sequence[Figure], result: Mapping[str, float] | None) -> HeldOutTable:
    """Most measurements in the middle of a run are on a sample. Those are the latest, so they are shown, as such."""
    measured = [row for row in rows if _figures_in(row)]
    later = [row for row in measured if row["step"] > 0]
    share = 1
    if result is not None:
        heading, after = "Result", result
    elif later:
        share, after = later[-1].get(SAMPLED_SHARE, 1), _figures_in(later[-1])
        heading = f"At step {later[-1]['step']:,}" if share == 1 else f"At step {later[-1]['step']:,}, on a sample"
    else:
        heading, after = "Not measured since", {}
    at_start = {row.get(SAMPLED_SHARE, 1): _figures_in(row) for row in measured if row["step"] == 0}
    before = at_start.get(share) or at_start.get(1, {})
    lines = [(figure_named(key, declared).label, before.get(key), after.get(key)) for key in after or before]
    return HeldOutTable(heading, lines)


def _figures_in(row: Row) -> dict[str, float]:
    numbers = {key: value for key, value in row.items() if isinstance(value, int | float)}
    return {key: value for key, value in numbers.items() if key.startswith(HELD_OUT) and key != SAMPLED_SHARE}


def _notes(
    rows: list[Row], record: Mapping[str, Any], settings: Mapping[str, Any], parameters: int | None, is_finished: bool
) -> Iterator[str]:
    if "data" in record:
        model = f"A model of {parameters:,} parameters" if parameters else "A model"
        yield f"{model}, trained in {settings.get('dtype')} on {', '.join(record['data'])}."
    if last := next((row for row in reversed(rows) if row.keys() >= {"epoch", "tokens", "loss"}), None):
        yield (
            f"It has read {share_or_times(last['epoch'], 'the data')}: {last['tokens']:,} tokens "
            f"in {counted(last['step'], 'update')}. Its latest training loss is {last['loss']:.3f}."
        )
        done = Length.of_run(settings).share_of_plan(last["step"], last["epoch"], last["tokens"])
        if is_finished and done < 1:
            yield (
                f"It ended early, at {done:.0%} of its planned length, because its time ran out or --patience stopped "
                "it."
            )
    for row in rows:
        if row.get("event") == "rollback":
            yield f"Step {row['step']:,}: {row['detail']}."
        elif row.get("event") == "resume":
            yield f"It was resumed from step {row['step']:,}."


def _samples(run: Path) -> dict[str, list[tuple[str, str]]]:
    """For each prompt, the first, the middle and the latest."""
    replies = defaultdict[str, list[tuple[str, str]]](list)
    for row in logged(run / "samples.jsonl"):
        if "reply" in row:
            replies[str(row.get("prompt", ""))].append((f"Step {row['step']:,}", str(row["reply"])))
    return {key: list(dict.fromkeys([each[0], each[len(each) // 2], each[-1]])) for key, each in replies.items()}
