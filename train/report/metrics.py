"""metrics.jsonl and samples.jsonl, and the trackers that get the same figures: wandb, TensorBoard and SwanLab."""

import json
import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import TensorBoardTracker
from accelerate.utils import is_swanlab_available, is_tensorboard_available

from mindling.console import say
from mindling.errors import MindlingError
from mindling.figures import Figure
from mindling.files import atomic_write, read_json, write_error, write_json
from mindling.train.options.groups import ReportOptions
from mindling.train.report.curves import draw_curves, parse_row, read_metrics, source_names

# A row with none of these is an incident, or a note of the user's.
MEASURED = {"loss", "val_loss", "val_reward", "reply"}


class Metrics:
    """Only the first process writes; on the others, every method does nothing."""

    def __init__(
        self, accelerator: Accelerator, options: ReportOptions, settings: Mapping[str, Any], folder: Path
    ) -> None:
        self.settings = settings
        self.accelerator, self.options, self.folder = accelerator, options, folder
        self.path = folder / "metrics.jsonl"

    def start_trackers(self) -> None:
        if not self.accelerator.is_main_process or not self.accelerator.log_with:
            return
        settings = {key: str(v) if isinstance(v, tuple) else v for key, v in self.settings.items()}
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
            runs = {self.folder.name: read_metrics(self.path)}
            draw_curves(runs, self.folder / "curves.png", declared, "step", source_names(self.folder))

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
    with atomic_write(path) as aside:
        aside.write_bytes(b"".join(line.rstrip(b"\r\n") + b"\n" for line in kept))


def refuse_missing_trackers(options: ReportOptions) -> None:
    """Accelerate would leave the tracker out without a word."""
    if options.use_tensorboard and not is_tensorboard_available():
        raise MindlingError("--use_tensorboard needs TensorBoard. Run `pip install tensorboard`.")
    if options.use_swanlab and not is_swanlab_available():
        raise MindlingError("--use_swanlab needs SwanLab. Run `pip install swanlab`.")


def trackers(options: ReportOptions, folder: Path) -> list[Any]:
    tensorboard = [TensorBoardTracker("tensorboard", folder)] if options.use_tensorboard else []
    return [*tensorboard, *["wandb"] * options.use_wandb, *["swanlab"] * options.use_swanlab]


def run_id(folder: Path, tracker: str) -> str:
    """The same each time that the run is resumed."""
    id_file = folder / f"{tracker}_id.txt"
    if not id_file.exists():
        with atomic_write(id_file) as aside:
            aside.write_text(secrets.token_hex(8))
    return id_file.read_text().strip()


def wandb_settings(folder: Path) -> dict[str, Any]:
    import wandb

    settings = {"id": run_id(folder, "wandb"), "name": folder.resolve().name, "dir": folder}
    mode = os.environ.get("WANDB_MODE", "online")
    if mode == "online" and not has_wandb_key():
        say(f"wandb has no key, so it logs offline. After `wandb login`, run `wandb sync {folder}/wandb/off*`.")
        mode = "offline"
    quiet = wandb.Settings(silent=mode != "online", console="off")
    return settings | {"mode": mode, "settings": quiet, "resume": "allow" if mode == "online" else None}


def has_wandb_key() -> bool:
    """Only a look at what is stored, because `wandb.login` would ask its server, or the user."""
    import wandb
    from wandb.sdk.lib.wbauth import read_netrc_auth

    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    return read_netrc_auth(host=os.environ.get("WANDB_BASE_URL") or wandb.Settings().base_url) is not None


def swanlab_settings(folder: Path, run_id: str) -> dict[str, Any]:
    import swanlab

    stored = swanlab.Settings()
    mode = stored.mode
    if mode == "online" and not stored.api_key:
        say(f"SwanLab has no key, so it logs offline. After `swanlab login`, run `swanlab sync {folder}/swanlab/run*`.")
        mode = "offline"
    return {
        "id": run_id,
        "resume": "allow",
        "name": folder.resolve().name,
        "log_dir": str(folder / "swanlab"),
        "mode": mode,
    }


class SwanLabAxis:
    """SwanLab ignores a step that it has seen, so those that are run again go on to the right of the earlier ones.

    Its own step runs ahead from then on, and each row has the true one as `step`.
    """

    def __init__(self, folder: Path) -> None:
        self.file = folder / "swanlab_axis.json"
        saved = read_json(self.file) if self.file.exists() else {}
        self.offset: int = saved.get("offset", 0)
        self.latest: dict[str, int] = saved.get("latest", {})

    def log(self, tracker: Any, step: int, values: Mapping[str, Any]) -> None:
        import swanlab

        if any(step + self.offset <= self.latest.get(key, -1) for key in values):
            self.offset = max(self.latest.values()) + 1 - step
        place = step + self.offset
        row = {key: swanlab.Text(value) if isinstance(value, str) else value for key, value in values.items()}
        row |= {"step": step} if place > self.latest.get("step", -1) else {}
        self.latest |= dict.fromkeys(row, place)
        with atomic_write(self.file) as aside:  # First, so that a kill cannot make a place be used twice.
            write_json(aside, {"offset": self.offset, "latest": self.latest})
        tracker.log(row, step=place)
