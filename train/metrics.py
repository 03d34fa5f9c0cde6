"""metrics.jsonl, and the same rows sent to the trackers."""

import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import TensorBoardTracker
from accelerate.utils import is_tensorboard_available

from mindling.console import say
from mindling.errors import MindlingError
from mindling.files import write_error, written_aside
from mindling.train.curves import read_metrics
from mindling.train.options import TrainOptions
from mindling.train.settings import config_values


def refuse_missing_trackers(options: TrainOptions) -> None:
    """Accelerate would leave the tracker out without a word."""
    if options.use_tensorboard and not is_tensorboard_available():
        raise MindlingError("--use_tensorboard needs TensorBoard. Run `pip install tensorboard`.")


def trackers(options: TrainOptions, folder: Path) -> list[Any]:
    tensorboard = [TensorBoardTracker("tensorboard", folder)] if options.use_tensorboard else []
    return [*tensorboard, "wandb"] if options.use_wandb else tensorboard


class Metrics:
    """Only the first process writes; on the others, every method does nothing."""

    def __init__(self, accelerator: Accelerator, options: TrainOptions, folder: Path) -> None:
        self.accelerator, self.options, self.folder = accelerator, options, folder
        self.path = folder / "metrics.jsonl"

    def start_trackers(self) -> None:
        if not self.accelerator.is_main_process or not self.accelerator.log_with:
            return
        settings = {key: str(v) if isinstance(v, tuple) else v for key, v in config_values(self.options).items()}
        wandb = self._wandb_settings() if self.options.use_wandb else {}
        self.accelerator.init_trackers(self.options.wandb_project, init_kwargs={"wandb": wandb | {"config": settings}})
        if self.options.use_wandb:
            # wandb drops a row whose `step=` goes backwards, as after a rollback. So our step is a column instead.
            self.accelerator.get_tracker("wandb", unwrap=True).define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if not self.accelerator.is_main_process:
            return
        row = {"step": step, **values}
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")
        except OSError as error:
            raise write_error(self.path, error) from error
        for tracker in self.accelerator.trackers:
            if tracker.name == "wandb":
                tracker.log(row)
            else:
                tracker.log(dict(values), step=step)

    def event(self, step: int, event: str, detail: str) -> None:
        say(f"step {step}: {event.replace('_', ' ')}: {detail}")
        self.log(step, {"event": event, "detail": detail})

    def rewind(self, step: int) -> None:
        """Drop the figures of steps that will be run again. Incidents stay, since they did happen."""
        if self.accelerator.is_main_process and self.path.exists():
            rows = [row for row in read_metrics(self.path) if row["step"] <= step or "event" in row]
            with written_aside(self.path) as aside:
                aside.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")

    def close(self) -> None:
        # Not `end_training`, which would also wait for processes that may have died.
        for tracker in self.accelerator.trackers:
            tracker.finish()

    def _wandb_settings(self) -> dict[str, Any]:
        import wandb

        id_file = self.folder / "wandb_id.txt"
        if not id_file.exists():
            with written_aside(id_file) as aside:
                aside.write_text(secrets.token_hex(8))
        settings = {"id": id_file.read_text().strip(), "name": self.folder.resolve().name, "dir": self.folder}
        mode = os.environ.get("WANDB_MODE", "online")
        if mode == "online" and not _has_wandb_key():
            say(
                f"wandb has no key, so it logs offline. After `wandb login`, run `wandb sync {self.folder}/wandb/off*`."
            )
            mode = "offline"
        quiet = wandb.Settings(silent=mode != "online", console="off")
        return settings | {"mode": mode, "settings": quiet, "resume": "allow" if mode == "online" else None}


def _has_wandb_key() -> bool:
    """Looked up here, because wandb's own check asks its server, or the user."""
    from requests.utils import get_netrc_auth

    server = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
    return bool(
        os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE") or get_netrc_auth(server)
    )
