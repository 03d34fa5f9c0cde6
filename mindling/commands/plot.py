"""`mindling plot`: the curves of one run, or of several side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from mindling.errors import MindlingError
from mindling.figures import recorded_figures
from mindling.model.record import RECORD_FILE, read_stages
from mindling.program import parse_flags
from mindling.train.report.curves import Axis, draw_curves, read_metrics, source_names


@dataclass(frozen=True, kw_only=True)
class Options:
    """Draw the curves of one run, or of several side by side. A run may still be going."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Run folders."""
    by: Axis = "step"
    """The horizontal axis. Use tokens if the runs differ in batch size, and seconds if they differ in speed."""
    out: Path | None = None
    """The picture. By default curves.png: in the run's folder, or for several runs in the current one."""


def main(args: Sequence[str]) -> None:
    print(plot(parse_flags(Options, args, "mindling plot")))


def plot(options: Options) -> Path:
    if not options.runs:
        raise MindlingError("Name at least one run folder: mindling plot RUN [RUN ...].")
    for run in options.runs:
        if not (run / "metrics.jsonl").is_file():
            raise MindlingError(f"{run} has no metrics.jsonl. Name a run folder, as given to --out_dir.")
    target = options.out or (options.runs[0] if len(options.runs) == 1 else Path()) / "curves.png"
    if target.suffix not in (".png", ".svg", ".pdf"):
        raise MindlingError(f"--out {target} must end in .png, .svg or .pdf.")
    short = len({run.resolve().name for run in options.runs}) == len(options.runs)
    names = [run.resolve().name if short else str(run) for run in options.runs]
    rows = {name: read_metrics(run / "metrics.jsonl") for name, run in zip(names, options.runs, strict=True)}
    records = [max(run.glob(f"**/{RECORD_FILE}"), default=run / RECORD_FILE) for run in options.runs]
    stages = [stage for record in records for stage in read_stages(record.parent)[-1:]]
    declared = [figure for stage in stages for figure in recorded_figures(stage)]
    first, *others = map(source_names, options.runs)
    draw_curves(rows, target, declared, options.by, sources=first if all(each == first for each in others) else ())
    return target
