"""Reading metrics.jsonl, and drawing it."""

import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindling.files import written_aside

Row = dict[str, Any]

PANELS = {
    "loss": "Training loss",
    "val_loss": "Held-out loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale",
    "tokens_per_s": "Tokens a second",
}
DPO_PANELS = {
    "reward_margin": "Reward margin",
    "val_reward_margin": "Held-out margin",
    "val_reward_accuracy": "Held-out accuracy",
}


def read_metrics(path: Path) -> list[Row]:
    rows = []
    for line in path.read_bytes().splitlines():
        # A kill can cut the last line short.
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def draw_curves(runs: Mapping[str, Sequence[Row]], target: Path) -> None:
    # The figure class needs no window system, unlike pyplot.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    keys = {key for rows in runs.values() for row in rows for key in row}
    panels = PANELS | (DPO_PANELS if "reward_margin" in keys else {})
    last_step = max((row["step"] for rows in runs.values() for row in rows), default=0)
    figure = Figure(figsize=(12, 3.2 * len(panels) / 3), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(len(panels) // 3, 3).flat, panels.items(), strict=True):
        axes.set(title=title, xlabel="step", xlim=(0, max(last_step, 1) * 1.02))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if key not in keys:
            absent = "only under fp16" if key == "loss_scale" else "not measured"
            axes.text(0.5, 0.5, absent, ha="center", color="gray", transform=axes.transAxes)
            axes.set_yticks([])
            continue
        for number, (name, rows) in enumerate(runs.items()):
            steps, values = [row["step"] for row in rows if key in row], [row[key] for row in rows if key in row]
            axes.plot(
                steps,
                values,
                color=f"C{number}",
                label=name.encode(errors="replace").decode(),
                marker="o" if len(steps) < 30 else "",
                ms=3,
            )
            for step in (row["step"] for row in rows if row.get("event") == "rollback"):
                axes.axvline(step, color=f"C{number}", linestyle=":")
        axes.grid(alpha=0.3)
        if key == "loss_scale":
            axes.set_yscale("log", base=2)
        elif key in ("lr", "grad_norm", "tokens_per_s"):
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        if key == "loss" and len(runs) > 1:
            axes.legend()
    with written_aside(target) as aside, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The default font has no Chinese for a run's name.
        figure.savefig(aside, format=target.suffix.removeprefix(".") or "png", dpi=100)
