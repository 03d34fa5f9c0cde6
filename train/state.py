"""How far a run has come. With the weights, the optimizer and the guard, it is all that resuming needs."""

from dataclasses import dataclass, field
from typing import Any, Self

from mindling.train.data.lanes import Place


@dataclass
class Totals:
    """Sums over some updates, on all processes."""

    sums: dict[str, float] = field(default_factory=dict)
    count: int = 0
    real_positions: int = 0
    total_positions: int = 0

    def add(self, other: "Totals") -> None:
        self.sums = {name: self.sums.get(name, 0.0) + value for name, value in other.sums.items()}
        self.count += other.count
        self.real_positions += other.real_positions
        self.total_positions += other.total_positions

    @property
    def means(self) -> dict[str, float]:
        return {name: value / self.count for name, value in self.sums.items()}

    @property
    def pad_fraction(self) -> float:
        return 1 - self.real_positions / max(self.total_positions, 1)


@dataclass
class RunState:
    places: list[Place]
    """One for each lane."""
    step: int = 0
    window: int = 0
    """Windows of data used. It runs ahead of `step` when an update is skipped."""
    epoch: int = 0
    epochs_done: float = 0.0
    tokens: int = 0
    seconds: float = 0.0
    whole_run: Totals = field(default_factory=Totals)
    since_log: Totals = field(default_factory=Totals)
    held_out: dict[str, float] = field(default_factory=dict)
    evaluated_step: int = -1
    best_loss: float | None = None

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        totals: dict[str, Any] = {name: Totals(**saved[name]) for name in ("whole_run", "since_log")}
        places: dict[str, Any] = {"places": [Place(**place) for place in saved["places"]]}
        return cls(**saved | totals | places)
