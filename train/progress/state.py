"""The part of a checkpoint that says how far its run has come."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from mindling.train.data.batching.lanes import LanePosition
from mindling.train.data.batching.source import DataPosition
from mindling.train.objectives.totals import Totals


@dataclass
class ResumeState:
    """With the weights, the optimizer and the guard, this is all that resuming needs."""

    data: DataPosition
    step: int = 0
    """Updates applied so far."""
    tokens: int = 0
    seconds: float = 0.0
    """Of training alone, without start-up, evaluating or saving."""
    whole_run: Totals = field(default_factory=Totals)
    since_log: Totals = field(default_factory=Totals)
    held_out: dict[str, float] = field(default_factory=dict)
    """The figures of the latest evaluation."""
    evaluated_step: int = -1
    best_loss: float | None = None
    evaluations_since_best: int = 0
    held_out_hash: int | None = None
    ranked_from_step: int = 0
    """Earlier evaluations were on other held-out rows, and cannot be compared with later ones."""
    tokens_by_source: list[int] = field(default_factory=list)
    curve_stride: int | None = None
    """The points of the curve are measured on one held-out row in this many."""

    def to_json(self) -> dict[str, Any]:
        """The checkpoint format calls the lanes `places`, and the batch index `window`."""
        saved = asdict(self)
        data = {name: value for name, value in saved.pop("data").items() if value is not None}
        return {"places": data.pop("lanes"), "window": data.pop("batch_index"), **data, **saved}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        rest: dict[str, Any] = saved | {name: Totals(**saved[name]) for name in ("whole_run", "since_log")}
        lanes = [LanePosition(**lane) for lane in rest.pop("places")]
        data = DataPosition(
            lanes, rest.pop("window"), rest.pop("epoch"), rest.pop("epochs_done"), rest.pop("kept", None)
        )
        return cls(data, **rest)
