"""A checkpoint: a model folder, plus the training state, plus a manifest that shows any damage to either."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors.torch import load_file
from torch.optim import Optimizer

from mindling.console import warn
from mindling.errors import MindlingError
from mindling.files import read_json, remove, write_json, written_aside
from mindling.locate import checkpoint_folders, checkpoint_step
from mindling.model.folder import read_weights
from mindling.model.gpt import GPT
from mindling.model.lora import load_adapter, lora_layers
from mindling.model.tensor_files import save_tensors

FORMAT_VERSION = 1
MANIFEST, STATE, TENSORS = "checkpoint.json", "training_state.json", "training_state.safetensors"


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:06d}"


def write_checkpoint(
    folder: Path,
    write_model: Callable[[Path], None],
    tensors: dict[str, torch.Tensor],
    state: Mapping[str, Any],
    val_loss: float | None,
) -> None:
    with written_aside(folder) as aside:
        write_model(aside)
        save_tensors(tensors, aside / TENSORS)
        write_json(aside / STATE, state)
        files = {path.relative_to(aside).as_posix(): _digest(path) for path in aside.rglob("*") if path.is_file()}
        write_json(aside / MANIFEST, {"format_version": FORMAT_VERSION, "val_loss": val_loss, "files": files})


def read_state(folder: Path) -> dict[str, Any]:
    return dict(read_json(folder / STATE))


def training_tensors(model: GPT, optimizer: Optimizer | None) -> dict[str, torch.Tensor]:
    """The random state, and the optimizer's state under the names of its weights."""
    tensors = {"random/cpu": torch.get_rng_state()}
    if model.device.type == "cuda":
        tensors["random/cuda"] = torch.cuda.get_rng_state(model.device)
    for name, weight in model.named_parameters():
        state = optimizer.state.get(weight, {}) if optimizer else {}
        tensors |= {f"optimizer/{name}/{part}": value.cpu().contiguous() for part, value in state.items()}
    return tensors


def restore_weights(folder: Path, model: GPT) -> None:
    if lora_layers(model):
        load_adapter(folder / "adapter", model)
    else:
        model.load_state_dict(read_weights(folder))


def restore_tensors(folder: Path, model: GPT, optimizer: Optimizer) -> None:
    tensors = load_file(folder / TENSORS)
    torch.set_rng_state(tensors["random/cpu"].clone())
    if model.device.type == "cuda" and "random/cuda" in tensors:
        torch.cuda.set_rng_state(tensors["random/cuda"].clone(), model.device)
    names = {weight: name for name, weight in model.named_parameters()}
    index = {names[w]: i for i, w in enumerate(w for group in optimizer.param_groups for w in group["params"])}
    state: dict[int, dict[str, torch.Tensor]] = {}
    for key, value in tensors.items():
        if key.startswith("optimizer/"):
            _, name, part = key.split("/")
            state.setdefault(index[name], {})[part] = value.clone()
    # The groups' settings stay those of the present flags.
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


def newest_whole(run: Path) -> Path | None:
    folders = checkpoint_folders(run)
    newest = next(filter(_is_whole, reversed(folders)), None)
    if folders and newest is None:
        raise MindlingError(f"No checkpoint in {run} is whole. Restore one from a copy, or use another --out_dir.")
    return newest


def whole_steps(run: Path) -> list[int]:
    return [checkpoint_step(folder) for folder in checkpoint_folders(run) if _is_whole(folder)]


def _is_whole(folder: Path) -> bool:
    if damage := _find_damage(folder):
        warn(f"Passing over the damaged checkpoint {folder}: {damage}.")
    return not damage


def _find_damage(folder: Path) -> str | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise MindlingError(
                f"{folder} has checkpoint format version {manifest['format_version']}, which is newer than the "
                f"{FORMAT_VERSION} that this Mindling reads. Upgrade Mindling to resume it."
            )
        changed = [name for name, digest in manifest["files"].items() if _digest(folder / name) != digest]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        return f"a file is missing or unreadable ({error})"
    return f"{changed[0]} is not as it was written" if changed else None


def prune(run: Path, keep: int, trusted_step: int) -> None:
    """Keep the newest few, the best, and the newest that is known to be good."""
    folders = checkpoint_folders(run)
    trusted = [folder for folder in folders if checkpoint_step(folder) <= trusted_step]
    evaluated = {folder: loss for folder in folders if (loss := _val_loss(folder)) is not None}
    best = sorted(evaluated, key=evaluated.__getitem__)
    for folder in set(folders) - {*folders[-keep:], *best[:1], *trusted[-1:]}:
        remove(folder)


def discard_after(run: Path, step: int) -> None:
    """Later checkpoints are damaged, or belong to a course that the run has left."""
    for folder in reversed(checkpoint_folders(run)):
        if checkpoint_step(folder) > step:
            remove(folder)


def _val_loss(folder: Path) -> float | None:
    try:
        return float(json.loads((folder / MANIFEST).read_bytes())["val_loss"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
