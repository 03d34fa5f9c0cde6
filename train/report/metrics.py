"""metrics.jsonl and samples.jsonl, and the figures sent to the trackers."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from mindling.console import say
from mindling.figures import Figure
from mindling.files import write_error, written_aside
from mindling.train.options import TrainOptions
from mindling.train.options.settings import config_values
from mindling.train.report.curves import draw_curves, parse_row, read_metrics
from mindling.train.report.trackers import SwanLabAxis, run_id, swanlab_settings, wandb_settings

# A row with none of these is an incident, or a note of the user's.
MEASURED = {"loss", "val_loss", "val_reward", "reply"}


class Metrics:
    """Only the first process writes; on the others, every method does nothing."""

    def __init__(self, accelerator: Accelerator, options: TrainOptions, folder: Path) -> None:
        self.accelerator, self.options, self.folder = accelerator, options, folder
        self.path = folder / "metrics.jsonl"

    def start_trackers(self) -> None:
        if not self.accelerator.is_main_process or not self.accelerator.log_with:
            return
        settings = {key: str(v) if isinstance(v, tuple) else v for key, v in config_values(self.options).items()}
        own = {"wandb": wandb_settings(self.folder)} if self.options.use_wandb else {}
        if self.options.use_swanlab:
            own["swanlab"] = swanlab_settings(self.folder, run_id(self.folder, "swanlab"))
        with_config = {name: each | {"config": settings} for name, each in own.items()}
        self.accelerator.init_trackers(self.options.wandb_project, init_kwargs=with_config)
        if self.options.use_wandb:
            # wandb drops a row whose `step=` goes backwards, as after a rollback. So our step is a column instead.
            self.accelerator.get_tracker("wandb", unwrap=True).define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if not self.accelerator.is_main_process:
            return
        _append(self.path, {"step": step, **values})
        # A tracker draws numbers, and not lists of them.
        flat = {key: value for key, value in values.items() if not isinstance(value, list)}
        for key in values.keys() - flat.keys():
            flat |= {f"{key}/{number}": each for number, each in enumerate(values[key], start=1) if each is not None}
        for tracker in self.accelerator.trackers:
            if tracker.name == "wandb":
                tracker.log({"step": step, **flat})
            elif tracker.name == "swanlab":
                SwanLabAxis(self.folder).log(tracker, step, flat)
            else:
                tracker.log(flat, step=step)

    def keep_sample(self, step: int, sample: Mapping[str, str]) -> None:
        if self.accelerator.is_main_process:
            _append(self.folder / "samples.jsonl", {"step": step, **sample})

    def event(self, step: int, event: str, detail: str) -> None:
        say(f"step {step}: {event.replace('_', ' ')}: {detail}")
        self.log(step, {"event": event, "detail": detail})

    def rewind(self, step: int) -> None:
        """Drop the figures and samples of steps that will be run again. Incidents stay, since they did happen."""
        for path in (self.path, self.folder / "samples.jsonl") if self.accelerator.is_main_process else ():
            if path.exists():
                _rewind(path, step)

    def draw(self, declared: Sequence[Figure]) -> None:
        if self.accelerator.is_main_process and self.path.exists():
            draw_curves({self.folder.name: read_metrics(self.path)}, self.folder / "curves.png", declared)

    def close(self) -> None:
        # Not `end_training`, which would also wait for processes that may have died.
        for tracker in self.accelerator.trackers:
            tracker.finish()


def _append(path: Path, row: Mapping[str, Any]) -> None:
    try:
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(json.dumps(row, ensure_ascii=path.name == "metrics.jsonl") + "\n")
    except OSError as error:
        raise write_error(path, error) from error


def _rewind(path: Path, step: int) -> None:
    lines = [(line, parse_row(line)) for line in path.read_bytes().splitlines(keepends=True)]
    if lines and not lines[-1][0].endswith(b"\n") and lines[-1][0].startswith(b'{"step"'):
        lines.pop()  # A kill has cut it short. Any other line that is not ours stays as it is.
    kept = [line for line, row in lines if row is None or row["step"] <= step or not row.keys() & MEASURED]
    with written_aside(path) as aside:
        aside.write_bytes(b"".join(line.rstrip(b"\r\n") + b"\n" for line in kept))
