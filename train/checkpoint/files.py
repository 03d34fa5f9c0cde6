"""Checkpoints on disk: writing one, finding the one to resume from, and pruning the rest.

A checkpoint is the weights in training, plus the training state, plus a manifest that shows any damage to either.
Only what Mindling made, and understands, is ever deleted.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from mindling.console import say, warn
from mindling.errors import MindlingError
from mindling.files import atomic_write, read_json, remove, set_aside, write_json
from mindling.locate import checkpoint_folders, checkpoint_step
from mindling.manifest import MANIFEST, STATE, TENSORS, digests, find_damage, read_manifest
from mindling.model.tensor_files import save_tensors

FORMAT_VERSION = 2


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:06d}"


def write_checkpoint(
    folder: Path,
    write_model: Callable[[Path], None],
    tensors: dict[str, torch.Tensor],
    state: Mapping[str, Any],
    val_loss: float | None,
    is_extra: bool = False,
) -> None:
    with atomic_write(folder, make_room=discard) as aside:
        write_model(aside)
        save_tensors(tensors, aside / TENSORS)
        write_json(aside / STATE, state)
        about = {"format_version": FORMAT_VERSION, "val_loss": val_loss, "is_extra": is_extra}
        write_json(aside / MANIFEST, about | {"files": digests(aside)})


def read_state(folder: Path) -> dict[str, Any]:
    return dict(read_json(folder / STATE))


def newest_whole(run: Path, quiet: bool = False) -> Path | None:
    """The checkpoint to resume from. One that a rollback had already left behind does not count."""
    folders, rollback = checkpoint_folders(run), read_rollback(run)
    for folder in reversed(folders):
        if _is_whole(folder, quiet) and not (
            rollback and rollback.left_behind(checkpoint_step(folder), read_state(folder))
        ):
            return folder
    if folders:
        raise MindlingError(f"No checkpoint in {run} is whole. Restore one from a copy, or use another --out_dir.")
    return None


def whole_steps(run: Path) -> list[int]:
    """Those that a rollback may go to."""
    return [checkpoint_step(folder) for folder in _regular_folders(run) if _is_whole(folder)]


def _regular_folders(run: Path) -> list[Path]:
    return [folder for folder in checkpoint_folders(run) if not read_manifest(folder).get("is_extra")]


def _is_whole(folder: Path, quiet: bool = False) -> bool:
    if isinstance(version := read_manifest(folder).get("format_version"), int) and version > FORMAT_VERSION:
        raise MindlingError(
            f"{folder} has checkpoint format version {version}, which is newer than the "
            f"{FORMAT_VERSION} that this Mindling reads. Upgrade Mindling to resume it."
        )
    if (damage := find_damage(folder)) and not quiet:
        warn(f"Passing over the damaged checkpoint {folder}: {damage}.")
    return not damage


# File managers leave these in any folder that they show.
LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def prune(run: Path, keep: int, trusted_step: int, ranked_from_step: int = 0) -> None:
    """Keep the newest few, the best, and the newest that is known to be good. Of extra ones, only the last."""
    folders, regular = checkpoint_folders(run), _regular_folders(run)
    trusted = [folder for folder in regular if checkpoint_step(folder) <= trusted_step]
    kept = {*folders[-1:], *regular[-keep:], best_checkpoint(run, ranked_from_step), *trusted[-1:]}
    for folder in sorted(set(folders) - kept):
        discard(folder)


def best_checkpoint(run: Path, from_step: int) -> Path | None:
    folders = [folder for folder in _regular_folders(run) if checkpoint_step(folder) >= from_step]
    scores = {folder: read_manifest(folder).get("val_loss") for folder in folders}
    evaluated = {folder: score for folder, score in scores.items() if isinstance(score, int | float)}
    return min(evaluated, key=evaluated.__getitem__, default=None)


def discard_after(run: Path, step: int) -> None:
    """Later checkpoints are damaged, or belong to a course that the run has left."""
    for folder in reversed(checkpoint_folders(run)):
        if checkpoint_step(folder) > step:
            discard(folder)


def discard(folder: Path) -> None:
    """Delete a checkpoint that is as it was written. Any other may be worth mending, or may hold the user's files."""
    present = {
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file() and path.name not in LITTER
    }
    reason = find_damage(folder)
    if not reason and (others := present - {MANIFEST, *read_manifest(folder)["files"]}):
        reason = f"it holds {min(others)}, which Mindling did not write"
    if reason:
        say(f"Moved {folder.name} to {set_aside(folder, folder.parent / 'set-aside' / folder.name)}: {reason}.")
    else:
        remove(folder)


@dataclass(frozen=True)
class Rollback:
    step: int
    """The checkpoint that the run goes back to."""
    retries: dict[str, Any]
    seconds: float

    def came_after(self, state: dict[str, Any]) -> bool:
        """Whether the checkpoint with this state was saved before the rollback."""
        return bool(state["guard"]["remedies"].get("serial", 0) < self.retries["serial"])

    def left_behind(self, step: int, state: dict[str, Any]) -> bool:
        return step > self.step and self.came_after(state)


def journal_path(run: Path) -> Path:
    """It exists from a rollback until the next checkpoint, which takes over what it says."""
    return run / "checkpoints" / "rollback.json"


def write_rollback(run: Path, rollback: Rollback) -> None:
    with atomic_write(journal_path(run)) as aside:
        write_json(aside, asdict(rollback))


def read_rollback(run: Path) -> Rollback | None:
    return Rollback(**read_json(journal_path(run))) if journal_path(run).is_file() else None
