"""Reading metrics.jsonl, and drawing it."""

import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from mindling.figures import HELD_OUT, SAMPLED_SHARE, Figure, figure_named
from mindling.files import atomic_write
from mindling.train.options.settings import saved_settings

Row = dict[str, Any]
Axis = Literal["step", "tokens", "seconds"]

# What the trainer itself logs, whatever the objective.
PANELS = {
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale",
    "tokens_per_s": "Tokens a second",
}
# Figures that are lists: the title, and what each of the lines stands for.
LISTS = {
    "tokens_by_source": ("Tokens by source", "source"),
    "val_loss_by_source": ("Held-out loss by source", "source"),
    "expert_shares": ("Each expert's share of the tokens", "expert"),
    "busiest_expert_by_layer": ("The busiest expert's share", "layer"),
}
LINE_STYLES = ("-", "--", "-.", ":")
COLUMNS = 3
# matplotlib's own font has no Chinese for the name of a file or a run. Windows, macOS and Linux have one of these.
CHINESE_FONTS = ("Microsoft YaHei", "Hiragino Sans GB", "Noto Sans CJK SC", "Noto Sans CJK JP")


def read_metrics(path: Path) -> list[Row]:
    return [row for line in path.read_bytes().splitlines() if (row := parse_row(line))]


def parse_row(line: bytes) -> Row | None:
    """None for a line that a kill has cut short, or that someone else has added."""
    with suppress(ValueError):
        if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
            return row
    return None


def source_names(run: Path) -> list[str]:
    """The entries of --data_path, without the folders above them, since the curves may be published."""
    paths = [Path(entry) for entry in saved_settings(run).get("data_path", ())]
    names = [path.name for path in paths]
    if len(set(names)) == len(names) and not any("*" in name for name in names):
        return names
    return [f"{path.parent.name}/{path.name}" for path in paths]


class Line(NamedTuple):
    points: list[tuple[int, float]]
    is_joined: bool
    label: str = ""


class Panel(NamedTuple):
    title: str
    lines: list[Line]


def panels_of(rows: Sequence[Row], declared: Sequence[Figure], sources: Sequence[str] = ()) -> dict[str, Panel]:
    """By their keys. A figure that was never measured has none."""
    panels = {}
    for key, title in _titles(rows, declared).items():
        if key in LISTS:
            lists = [row for row in rows if isinstance(row.get(key), list)]
            steps, columns = [row["step"] for row in lists], list(zip(*(row[key] for row in lists), strict=False))
            labels = [f"{LISTS[key][1]} {number}" for number in range(1, len(columns) + 1)]
            if LISTS[key][1] == "source" and len(sources) == len(columns):
                labels = list(sources)
            lines = [
                _line(list(zip(steps, values, strict=True)), label)
                for values, label in zip(columns, labels, strict=True)
            ]
        else:
            whole = _line([(row["step"], row.get(key)) for row in rows if row.get(SAMPLED_SHARE, 1) == 1])
            sampled = _line([(row["step"], row.get(key)) for row in rows if row.get(SAMPLED_SHARE, 1) != 1])
            # A sample may be easier than the whole, so a line between the two would show a change that is none.
            lines = [sampled, whole._replace(is_joined=False)] if sampled.points else [whole]
            title += " (line: a sample)" * bool(sampled.points)
        if lines := [line for line in lines if line.points]:
            panels[key] = Panel(title, lines)
    return panels


def _line(values: list[tuple[int, Any]], label: str = "") -> Line:
    points = [(step, value) for step, value in values if isinstance(value, int | float) and math.isfinite(value)]
    return Line(points, len(points) > 2, label)  # A line from the start to the end would pass for a curve.


def _titles(rows: Sequence[Row], declared: Sequence[Figure]) -> dict[str, str]:
    """The loss or the reward, the trainer's own panels, and each other figure that the objective logs."""
    keys = dict.fromkeys(key for row in rows for key in row)
    trained = [key for key in keys if HELD_OUT + key in keys or any(key == figure.name for figure in declared)]
    titles: dict[str, str] = {}
    main = "reward" if "reward" in keys else "loss"
    for name in dict.fromkeys([main, *trained]):
        label = figure_named(name, declared).label
        titles |= {name: f"Training {label}", HELD_OUT + name: f"Held-out {label}"}
    lists = {key: title for key, (title, _) in LISTS.items()}
    return {key: titles[key] for key in (main, HELD_OUT + main)} | PANELS | titles | lists


def draw_curves(
    runs: Mapping[str, Sequence[Row]],
    target: Path,
    declared: Sequence[Figure] = (),
    by: Axis = "step",
    sources: Sequence[str] = (),
) -> None:
    # The figure class needs no window system, unlike pyplot.
    from matplotlib.figure import Figure as Picture
    from matplotlib.font_manager import get_font_names
    from matplotlib.ticker import EngFormatter, MaxNLocator

    runs = {name: _placed_by(by, rows) for name, rows in runs.items()}
    panels = panels_of([row for rows in runs.values() for row in rows], declared)
    by_run = {name: panels_of(rows, declared, sources) for name, rows in runs.items()}
    last_step = max((row["step"] for rows in runs.values() for row in rows), default=0)
    fonts = ["DejaVu Sans", *(name for name in CHINESE_FONTS if name in get_font_names())]
    height = max(1, -(-len(panels) // COLUMNS))
    figure = Picture(figsize=(4 * COLUMNS, 3.2 * height), layout="constrained")
    for index, (key, panel) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(height, COLUMNS, index)
        axes.set(title=panel.title, xlabel=by, xlim=(0, max(last_step, 1) * 1.02))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if by == "tokens":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))  # 2M, and not 2000000.
        for number, (name, own) in enumerate(by_run.items()):
            _draw_run(axes, own[key].lines if key in own else [], name, number)
            for step in (row["step"] for row in runs[name] if row.get("event") == "rollback"):
                axes.axvline(step, color=f"C{number}", linestyle=":")
        axes.grid(alpha=0.3)
        if key == "loss_scale":
            axes.set_yscale("log", base=2)
        elif key in ("lr", "grad_norm", "tokens_per_s"):
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        if (index == 1 and len(runs) > 1) or (key in LISTS and 0 < len(axes.get_legend_handles_labels()[0]) <= 10):
            axes.legend(prop={"family": fonts})
    with atomic_write(target) as aside, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The machine may have none of the Chinese fonts.
        figure.savefig(aside, format=target.suffix.removeprefix(".") or "png", dpi=100)


def _placed_by(axis: Axis, rows: Sequence[Row]) -> Sequence[Row]:
    """The rows with their tokens or seconds in place of their step. Only those of training have both in the file."""
    if axis == "step":
        return rows
    key = "tokens" if axis == "tokens" else "train_seconds"
    known = {0: 0} | {row["step"]: row[key] for row in rows if isinstance(row.get(key), int | float)}
    steps = sorted(known)
    places = np.interp([row["step"] for row in rows], steps, [known[step] for step in steps])
    return [row | {"step": place} for row, place in zip(rows, places.tolist(), strict=True)]


def _draw_run(axes: Any, lines: list[Line], name: str, number: int) -> None:
    """A run has its colour. But where each place in a list has a colour, the run has a style of line."""
    for place, line in enumerate(lines):
        colour, style = (place, LINE_STYLES[number % len(LINE_STYLES)]) if line.label else (number, "-")
        label = line.label * (number == 0) if line.label else name * (place == 0)
        # To matplotlib, $ begins a formula, and a label that begins with _ is to be left out.
        label = re.sub("^_", " _", label.encode(errors="replace").decode().replace("$", r"\$"))
        marker = "o" if len(line.points) < 30 or not line.is_joined else ""
        steps, values = zip(*line.points, strict=True)
        axes.plot(steps, values, color=f"C{colour}", label=label, marker=marker, ms=3, ls=style * line.is_joined)
