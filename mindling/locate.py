"""Finding the folder that `--model` or `--tokenizer` names: a run, a checkpoint, a model folder or a Hub id."""

import os
import re
import tomllib
from contextlib import suppress
from pathlib import Path

from mindling.console import warn
from mindling.errors import MindlingError
from mindling.hubs import HUB_ID, MODELSCOPE, download_model
from mindling.manifest import MANIFEST, STATE, TENSORS, find_damage, read_manifest

STARTING_MODEL, TEACHER_MODEL, PLAN_FILE = "starting-model", "teacher-model", "plan.json"
REPORT, VERDICT, RECIPE = "report.html", "verdict.json", "recipe.json"
RUN_ENTRIES = (
    r"config(-edited.*)?\.toml|(metrics|samples)\.jsonl|curves\.png|checkpoints|(model|adapter|best)(-step-.*)?"
    r"|report(-earlier.*)?\.html|(verdict|recipe)\.json"
    rf"|{STARTING_MODEL}|{TEACHER_MODEL}|tensorboard|(wandb|swanlab)(_id\.txt|_axis\.json)?"
)
TOKENIZER_FILES = ("config.json", "tokenizer*.json", "special_tokens_map.json", "chat_template.jinja")
SMALL_FILES = (*TOKENIZER_FILES, "*config.json", "training_record.json")
MODEL_FILES = (*SMALL_FILES, "*model*.safetensors", "*.safetensors.index.json")
PICKLED_FILES = ("pytorch_model*.bin", "pytorch_model.bin.index.json")


def locate(name: str | Path, flag: str = "--model", hub_files: tuple[str, ...] = MODEL_FILES) -> Path:
    path = Path(name).expanduser()
    if is_hub_name(str(name)):
        return download_model(str(name), flag, hub_files)
    if not path.exists():
        raise MindlingError(f"{flag} {name} does not exist. Give a run folder, a model folder or a Hub id (USER/NAME).")
    if (path / "model" / "config.json").is_file():
        return path / "model"
    checkpoint = path.parent if path.name == "adapter" else path
    if checkpoints := checkpoint_folders(path):
        path = _newest_with_whole_model(checkpoints, f"{flag} {name}")
    elif (checkpoint / MANIFEST).exists() and (damage := _damage_to_model(checkpoint)):
        raise MindlingError(
            f"{flag} {name} is a damaged checkpoint: {damage}. Use another, or if you made that change on purpose, "
            f"use a copy without its {MANIFEST}."
        )
    # The checkpoint of a LoRA run holds only the adapter.
    only_adapter = not (path / "config.json").exists() and (path / "adapter" / "adapter_config.json").is_file()
    return path / "adapter" if only_adapter else path


def is_hub_name(name: str) -> bool:
    path = Path(name).expanduser()
    # `runs/typo` looks like a Hub id too, but a mistyped path should not reach the network.
    is_hub_id = re.fullmatch(HUB_ID, name) and not (path.parent.is_dir() or path.parts[0] in ("runs", "out"))
    return not path.exists() and bool(is_hub_id or name.startswith(MODELSCOPE))


def portable_name(name: str) -> str:
    """A model's name for a file that others may get: a Hub id, or a path that does not spell out the home folder.

    The path starts from the working folder, which is where `peft` looks. So it also holds after the project has moved.
    """
    path, here = Path(name), Path.cwd()
    if not path.is_absolute():
        return name
    if cached := re.search(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+$", path.as_posix()):
        return f"{cached[1]}/{cached[2]}"
    for home in (Path.home(), Path.home().resolve()):
        if path.is_relative_to(home) and not here.is_relative_to(home.resolve()):
            return f"~/{path.relative_to(home).as_posix()}"
    with suppress(ValueError):  # On Windows, no relative path leads to another drive.
        relative = Path(os.path.relpath(path.resolve(), here)).as_posix()
        return relative if relative.startswith("../") else f"./{relative}"  # `models/base` could be a Hub id.
    return name


def starting_model_named(run: Path) -> str | None:
    """The `--model` of the run in this folder, if there is one."""
    with suppress(OSError, ValueError):
        model = _config_of(run).get("model")
        return model if isinstance(model, str) else None
    return None


def _config_of(run: Path) -> dict[str, object]:
    return tomllib.loads((run / "config.toml").read_text(encoding="utf-8-sig", errors="surrogateescape"))


def _newest_with_whole_model(checkpoints: list[Path], name: str) -> Path:
    for checkpoint in reversed(checkpoints):
        if not (damage := _damage_to_model(checkpoint)):
            return checkpoint
        warn(f"Passing over the damaged checkpoint {checkpoint}: {damage}.")
    raise MindlingError(f"{name} has no finished model, and none of its checkpoints is whole. Restore one from a copy.")


def _damage_to_model(checkpoint: Path) -> str | None:
    return find_damage(checkpoint, ignoring=(STATE, TENSORS))


def is_run_folder(folder: Path) -> bool:
    """Whether Mindling has run here. Other trainers use the same names, and people write a config.toml by hand."""
    if any((each / STATE).exists() or "format_version" in read_manifest(each) for each in checkpoint_folders(folder)):
        return True
    try:
        config = _config_of(folder)
    except (OSError, ValueError):
        return False
    return config.keys() >= {"stage", "num_workers", "num_threads", "rollback_lr_factor"}


def is_plan_folder(folder: Path) -> bool:
    """Whether it is the out_dir of a plan."""
    return (folder / PLAN_FILE).is_file() and b'"mindling_plan"' in (folder / PLAN_FILE).read_bytes()


def made_by_run(name: str) -> bool:
    """Whether a run writes a file or folder of this name into its folder."""
    return bool(re.fullmatch(RUN_ENTRIES, name))


def checkpoint_folders(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    folders = [path for path in (run / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(folders, key=checkpoint_step)


def checkpoint_step(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))
