"""What a run's own files say about it. No weights are read, so it does not matter which code it was trained with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mindling.figures import HELD_OUT
from mindling.files import read_json
from mindling.locate import checkpoint_folders
from mindling.manifest import STATE
from mindling.model.edits import Fingerprint, read_settings
from mindling.model.record import read_stages
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.options.settings import saved_settings
from mindling.train.report.curves import read_metrics


@dataclass(frozen=True)
class RunRecord:
    name: str
    settings: dict[str, Any]
    """Those of config.toml."""
    shape: dict[str, Any]
    """The model's config.json."""
    function: Fingerprint | None
    source: dict[str, str]
    """A digest of each folder of the source that trained it. Runs of the first release have none."""
    tokenizer: str
    contents: dict[str, Any]
    """What the run's inputs held, by which a resumed run knows them. Empty if its checkpoints have been deleted."""
    held_out_hash: int | None
    tokens: int
    seconds: float
    figures: dict[str, float]
    """Those of the delivered weights, on the held-out rows."""

    @property
    def seed(self) -> int:
        return int(self.settings["seed"])

    @classmethod
    def read(cls, name: str) -> Self | None:
        """None for a run that has not reached its end."""
        folder = Path(name).expanduser()
        model, metrics = folder / "model", folder / "metrics.jsonl"
        stages = read_stages(model)
        rows = [row for row in read_metrics(metrics) if "train_seconds" in row] if metrics.is_file() else []
        if not stages:
            return None
        stage, last_row = stages[-1], rows[-1] if rows else {}
        # If it has gone on since, then config.toml and the model no longer belong together.
        if last_row.get("step", 0) > stage.get("last_step", stage["steps"]):
            return None
        states = [each / STATE for each in checkpoint_folders(folder) if (each / STATE).is_file()]
        state = read_json(states[-1]) if states else {}
        shape, function = read_settings(model)
        return cls(
            name=name,
            settings=saved_settings(folder),
            shape=shape,
            function=function,
            source=stage.get("source", {}),
            tokenizer=Tokenizer.load(model).fingerprint,
            contents=state.get("identity", {}),
            held_out_hash=state.get("run", {}).get("held_out_hash"),
            tokens=last_row.get("tokens", stage["tokens"]),
            seconds=last_row.get("train_seconds", 0.0),
            figures={key.removeprefix(HELD_OUT): value for key, value in stage["held_out"].items()},
        )
