"""A run's recipe with the reason for each setting: as the run prints it, and as it keeps it in recipe.json."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mindling.files import atomic_write, read_json, write_json
from mindling.locate import RECIPE
from mindling.train.options import TrainOptions
from mindling.train.options.facts import TimeLimit
from mindling.train.options.settings import saved_settings
from mindling.train.recipe import Recipe

WIDTH = 110


def explained(options: TrainOptions, recipe: Recipe) -> dict[str, dict[str, Any]]:
    """The settings that are in use. One that is switched off, or that the stage lacks, needs no reason."""
    return {
        name: {"value": value, "reason": recipe.reasons[name]}
        for name, value in recipe.settings().items()
        if value is not None and recipe.reasons[name] and hasattr(options, name)
    }


def describe(options: TrainOptions, recipe: Recipe) -> str:
    """The settings are spelled as flags, so that any of them can be copied and changed."""
    by_reason = defaultdict[str, list[str]](list)
    for name, each in explained(options, recipe).items():
        by_reason[each["reason"]].append(_as_flag(name, each["value"]))
    lines = ["The recipe. To change a setting, give its flag with another value:"]
    for reason, flags in by_reason.items():
        lines += textwrap.wrap(
            " ".join(flags), WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
        )
        lines.append(f"      {reason}")
    return "\n".join(lines).replace("=", " ")


def _as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no_{name}"
    # With `=`, a line is never broken between a flag and its value.
    return f"--{name}={value:g}" if isinstance(value, float) else f"--{name}={value}"


def write_reasons(folder: Path, options: TrainOptions, recipe: Recipe, time: TimeLimit | None) -> None:
    measured = asdict(time) if time else _read(folder).get("sized_for")
    with atomic_write(folder / RECIPE) as aside:
        write_json(aside, {"settings": explained(options, recipe), "sized_for": measured})


def stored_reasons(folder: Path, values: Mapping[str, Any]) -> dict[str, str]:
    """For those of the `values` that are still what they were. A setting that is not in use has an empty one."""
    stored = _read(folder).get("settings", {})
    config = saved_settings(folder) if stored else {}
    unused = {name: "" for name, value in values.items() if name not in stored and config.get(name) == value}
    return unused | {name: each["reason"] for name, each in stored.items() if values.get(name) == each["value"]}


def _read(folder: Path) -> dict[str, Any]:
    """A run of 0.1.0 has no such file."""
    return dict(read_json(folder / RECIPE)) if (folder / RECIPE).is_file() else {}
