"""Reading metrics.jsonl, and drawing it."""

import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

from mindling.figures import HELD_OUT, SAMPLED_SHARE, Figure, figure_named
from mindling.files import written_aside

Row = dict[str, Any]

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


def read_metrics(path: Path) -> list[Row]:
    return [row for line in path.read_bytes().splitlines() if (row := parse_row(line))]


def parse_row(line: bytes) -> Row | None:
    """None for a line that a kill has cut short, or that someone else has added."""
    with suppress(ValueError):
        if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
            return row
    return None


def panel_titles(rows: Sequence[Row], declared: Sequence[Figure]) -> dict[str, str]:
    """The loss or the reward, the trainer's own panels, and each other figure that the objective logs."""
    keys = dict.fromkeys(key for row in rows for key in row)
    trained = [key for key in keys if HELD_OUT + key in keys or any(key == figure.name for figure in declared)]
    titles: dict[str, str] = {}
    main = "reward" if "reward" in keys else "loss"
    for name in dict.fromkeys([main, *trained]):
        label = figure_named(name, declared).label
        titles[name] = f"Training {label}"
        if name == main or HELD_OUT + name in keys:
            titles[HELD_OUT + name] = f"Held-out {label}"
    return (
        {key: titles[key] for key in (main, HELD_OUT + main)}
        | PANELS
        | titles
        | {key: title for key, (title, _) in LISTS.items() if key in keys}
    )


def draw_curves(runs: Mapping[str, Sequence[Row]], target: Path, declared: Sequence[Figure] = ()) -> None:
    # The figure class needs no window system, unlike pyplot.
    from matplotlib.figure import Figure as Picture
    from matplotlib.ticker import MaxNLocator

    keys = {key for rows in runs.values() for row in rows for key in row}
    panels = panel_titles([row for rows in runs.values() for row in rows], declared)
    last_step = max((row["step"] for rows in runs.values() for row in rows), default=0)
    lines = -(-len(panels) // COLUMNS)
    figure = Picture(figsize=(4 * COLUMNS, 3.2 * lines), layout="constrained")
    for index, (key, title) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(lines, COLUMNS, index)
        axes.set(title=title, xlabel="step", xlim=(0, max(last_step, 1) * 1.02))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if key not in keys:
            absent = "only under fp16" if key == "loss_scale" else "not measured"
            axes.text(0.5, 0.5, absent, ha="center", color="gray", transform=axes.transAxes)
            axes.set_yticks([])
            continue
        if key in LISTS:
            _draw_list(axes, runs, key)
            continue
        for number, (name, rows) in enumerate(runs.items()):
            points = [row for row in rows if isinstance(row.get(key), int | float)]
            if sampled := [row for row in points if row.get(SAMPLED_SHARE, 1) < 1]:
                # A sample may be easier than the whole, so a line between the two would show a change that is none.
                whole = [row for row in points if row not in sampled]
                axes.plot([row["step"] for row in whole], [row[key] for row in whole], "D", color=f"C{number}", ms=4)
                axes.set(title=f"{title} (line: a sample)")
                points = sampled
            steps, values = [row["step"] for row in points], [row[key] for row in points]
            axes.plot(
                steps,
                values,
                color=f"C{number}",
                label=name.encode(errors="replace").decode(),
                marker="o" if len(steps) < 30 else "",
                ms=3,
                linestyle="-" if len(steps) > 2 else "",  # A line from the start to the end would pass for a curve.
            )
            for step in (row["step"] for row in rows if row.get("event") == "rollback"):
                axes.axvline(step, color=f"C{number}", linestyle=":")
        axes.grid(alpha=0.3)
        if key == "loss_scale":
            axes.set_yscale("log", base=2)
        elif key in ("lr", "grad_norm", "tokens_per_s"):
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        if index == 1 and len(runs) > 1:
            axes.legend()
    with written_aside(target) as aside, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The default font has no Chinese for a run's name.
        figure.savefig(aside, format=target.suffix.removeprefix(".") or "png", dpi=100)


def _draw_list(axes: Any, runs: Mapping[str, Sequence[Row]], key: str) -> None:
    """A colour for each place in the list, and a style of line for each run."""
    for style, rows in zip(cycle(LINE_STYLES), runs.values()):
        points = [row for row in rows if isinstance(row.get(key), list)]
        line = style if len(points) > 2 else ""
        for index, values in enumerate(zip(*(row[key] for row in points), strict=False)):
            label = f"{LISTS[key][1]} {index + 1}" if style == LINE_STYLES[0] else None
            axes.plot(
                [row["step"] for row in points],
                values,
                ls=line,
                marker=".",
                color=f"C{index}",
                label=label,
                ms=3 if line else 6,
            )
    axes.grid(alpha=0.3)
    if 0 < len(axes.get_legend_handles_labels()[0]) <= 10:
        axes.legend()
