"""Setting up Weights & Biases, TensorBoard and SwanLab."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate.tracking import TensorBoardTracker
from accelerate.utils import is_swanlab_available, is_tensorboard_available

from mindling.console import say
from mindling.errors import MindlingError
from mindling.files import read_json, write_json, written_aside
from mindling.train.options.groups import ReportOptions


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
        with written_aside(id_file) as aside:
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
        with written_aside(self.file) as aside:  # First, so that a kill cannot make a place be used twice.
            write_json(aside, {"offset": self.offset, "latest": self.latest})
        tracker.log(row, step=place)
