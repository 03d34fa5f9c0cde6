"""A figure: one number that a run reports, with what the display, the curves and the model card need to know of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

HELD_OUT = "val_"
"""Goes before a figure's name when it is measured on held-out data."""
SAMPLED_SHARE = "val_share"
"""Marks a row of metrics.jsonl that only fills the curve. It is the share of the held-out rows that was measured."""


@dataclass(frozen=True)
class Figure:
    name: str
    """Its key in metrics.jsonl."""
    label: str
    template: str = "{label} {value:.4f}"
    """How it is written on the screen."""
    lower_is_better: bool = True
    derived: bool = False
    """Worked out from the other figures at an evaluation, instead of being summed over every micro-batch."""


def figure_named(name: str, declared: Iterable[Figure] = ()) -> Figure:
    """A figure that nobody declared is still shown, under its name."""
    name = name.removeprefix(HELD_OUT)
    return next((figure for figure in declared if figure.name == name), Figure(name, name.replace("_", " ")))


def recorded_figures(stage: Mapping[str, Any]) -> list[Figure]:
    """The figures in one stage of a model's record. Older records have none."""
    return [Figure(name, str(label)) for name, label in stage.get("figures", {}).items()]


def describe_figures(values: Mapping[str, float], declared: Iterable[Figure]) -> str:
    figures = ((figure_named(name, declared), value) for name, value in values.items())
    return ", ".join(figure.template.format(label=figure.label, value=value) for figure, value in figures)
