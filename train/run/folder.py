"""The run folder: choosing it, holding it, and what a resumed run takes from it instead of from its flags."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from mindling.console import say
from mindling.errors import MindlingError
from mindling.files import atomic_write, set_aside, write_error
from mindling.locate import (
    RECIPE,
    STARTING_MODEL,
    TEACHER_MODEL,
    checkpoint_folders,
    is_hub_name,
    is_run_folder,
    made_by_run,
)
from mindling.manifest import MANIFEST
from mindling.model.folder import LoadedModel, find_base, require_function_of, save_model
from mindling.model.record import read_stages
from mindling.train.checkpoint.files import journal_path, newest_whole, read_state
from mindling.train.hardware.processes import on_first_process
from mindling.train.options import TrainOptions
from mindling.train.options.settings import RUNS, read_toml, saved_settings
from mindling.train.run.initial_model import InitialModel
from mindling.train.run.stage import Stage

RUN_CONTENTS = (
    "config.toml",
    "metrics.jsonl",
    "samples.jsonl",
    "checkpoints",
    "model",
    "adapter",
    "best",
    STARTING_MODEL,
    TEACHER_MODEL,
    "curves.png",
    "verdict.json",
    RECIPE,
)


def refuse_occupied(options: TrainOptions) -> None:
    folder = options.out_dir
    is_run = folder is not None and is_run_folder(folder)
    if options.resume and not is_run and not options.data_path:
        where = f"There is no {options.stage} run under {RUNS}/" if folder is None else f"{folder} holds no run"
        raise MindlingError(f"{where} to resume. Give its folder to --out_dir, or leave out --resume for a new run.")
    if folder is None:
        return
    if folder.exists() and not folder.is_dir():
        raise MindlingError(f"--out_dir {folder} is a file. Name a folder.")
    found = [name for name in RUN_CONTENTS if (folder / name).exists()]
    if found and not is_run:
        raise MindlingError(
            f"{folder} is not a Mindling run that --resume could continue, and a new run would overwrite its "
            f"{found[0]}. Use another --out_dir."
        )
    if found and not options.resume:
        raise MindlingError(
            f"{folder} already holds a run ({found[0]}). Add --resume to continue it, or use another --out_dir."
        )
    base = Path(options.model).expanduser().resolve() if options.model else None
    if base and folder.resolve() in (base, base / "model") and not checkpoint_folders(folder):
        raise MindlingError(f"--out_dir {folder} is --model itself, which has to stay as it is. Use another --out_dir.")


def new_folder(stage: str) -> Path:
    name = f"{stage}-{time.strftime('%Y%m%d-%H%M%S')}"
    candidates = (RUNS / (name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(folder for folder in candidates if not folder.exists())


def lock_of(folder: Path) -> FileLock:
    return FileLock(folder / ".lock")


def refuse_held(folder: Path) -> None:
    if Path((lock := lock_of(folder)).lock_file).exists():
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise _busy(folder) from None
        lock.release()


def _busy(folder: Path) -> MindlingError:
    return MindlingError(f"Another run is writing to {folder}. Stop it, or use another --out_dir.")


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process dies, so a killed run never blocks its own resumption."""
    lock = lock_of(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise _busy(folder) from None
    except OSError as error:
        raise write_error(folder, error) from error
    try:
        for leftover in [*folder.glob("checkpoints/.step-*"), *folder.glob(".*.removed")]:
            shutil.rmtree(leftover, ignore_errors=True)
        yield
    finally:
        lock.release()


@contextmanager
def opened(options: TrainOptions) -> Iterator[tuple[Path, Path | None]]:
    """Hold the run's folder, and yield it with the checkpoint to resume from, if there is one."""
    with ExitStack() as stack:
        folder = on_first_process(lambda: options.out_dir or new_folder(options.stage))
        on_first_process(lambda: stack.enter_context(held(folder)))
        if not folder.is_dir():
            raise MindlingError(f"This machine cannot see {folder}. All machines need --out_dir on one shared disk.")
        checkpoint = on_first_process(lambda: newest_whole(folder))
        if checkpoint is None and (folder / "model").is_dir():
            raise MindlingError(f"{folder} has finished, and has no checkpoint left. Build on it with --model instead.")
        if checkpoint is None and options.resume:
            on_first_process(lambda: journal_path(folder).unlink(missing_ok=True))
            say(f"{folder} has no checkpoint to resume, so the run starts from the beginning.")
        yield folder, checkpoint


def write_config(settings: dict[str, Any], folder: Path) -> None:
    path = folder / "config.toml"
    if path.exists() and path.read_bytes() != tomli_w.dumps(read_toml(path)).encode(errors="surrogateescape"):
        # Comments, or a layout of the user's own. It is copied, since a run must never be without its config.toml.
        with atomic_write(copy := folder / ".config.toml.edited") as aside:
            aside.write_bytes(path.read_bytes())
        say(f"config.toml was edited by hand, and is kept as {set_aside(copy, folder / 'config-edited.toml')}.")
    with atomic_write(path) as aside:
        aside.write_bytes(tomli_w.dumps(settings).encode(errors="surrogateescape"))


@dataclass(frozen=True)
class EarlierRun:
    checkpoint: Path
    state: dict[str, Any]
    config: dict[str, Any]

    @property
    def folder(self) -> Path:
        return self.checkpoint.parent.parent

    @property
    def identity(self) -> dict[str, Any]:
        return dict(self.state["identity"])

    def had(self, flag: str, name: str | None) -> bool:
        """Whether `name` is the path or the Hub id that this flag was given before."""
        return (
            name is not None
            and flag in self.config
            and Path(name).expanduser().resolve() == Path(self.config[flag]).resolve()
        )

    def copy_of_teacher(self, name: str | None) -> Path | None:
        copy = self.folder / TEACHER_MODEL
        return copy if self.had("teacher", name) and copy.is_dir() else None


def earlier_run(options: TrainOptions) -> EarlierRun | None:
    if not options.resume or options.out_dir is None or not (checkpoint := newest_whole(options.out_dir, quiet=True)):
        return None
    return EarlierRun(checkpoint, read_state(checkpoint), saved_settings(options.out_dir))


def initial_model_of(stage: Stage, earlier: EarlierRun | None) -> InitialModel:
    """A resumed run needs neither --model nor --tokenizer, which may have changed or gone."""
    options = stage.options
    if earlier is None:
        return stage.initial_model(options)
    # The checkpoint of an adapter has no config.json. Its base is checked when that is loaded.
    if (earlier.checkpoint / "config.json").is_file():
        require_function_of(earlier.checkpoint)
    if earlier.had("tokenizer", options.tokenizer):
        options = replace(options, tokenizer=str(earlier.checkpoint))
    if not earlier.had("model", options.model):
        return stage.initial_model(options)
    if stage.needs_initial_weights or earlier.identity.get("--lora_rank"):
        return stage.initial_model(replace(options, model=_base_of(earlier, str(options.model))))
    initial = stage.initial_model(replace(options, model=str(earlier.checkpoint)))
    return replace(initial, stages=initial.stages[:-1], fingerprint=earlier.identity["starting model"])


def keep_base(stage: Stage, initial: InitialModel, folder: Path, resumed: bool) -> str | None:
    """Where the starting weights will stay, for an adapter or a reference. Call it before they are changed.

    The run gets its own copy of weights that another run may prune or replace. An adapter also gets one of a model
    that it stretches, since `peft` takes the rotary scaling from the base's config.
    """
    options, base, copy = stage.options, initial.loaded, folder / STARTING_MODEL
    is_adapter = bool(getattr(options, "lora_rank", 0))
    if base is None or not (is_adapter or stage.needs_initial_weights):
        return None
    if not (_may_go(base) or (is_adapter and options.rope_scaling_factor)):
        return options.model if is_hub_name(str(options.model)) else str(base.folder.absolute())
    _write_copy(base, copy, resumed)
    return str(copy.absolute())


def keep_teacher(teacher: LoadedModel | None, folder: Path, resumed: bool) -> None:
    if teacher and _may_go(teacher):
        _write_copy(teacher, folder / TEACHER_MODEL, resumed)


def _may_go(model: LoadedModel) -> bool:
    """Whether another run may prune or replace these weights."""
    place = model.folder.resolve()
    is_result = made_by_run(place.name) and is_run_folder(place.parent)
    return is_result or (place / MANIFEST).exists() or bool(model.base_folders)


def _write_copy(model: LoadedModel, copy: Path, resumed: bool) -> None:
    def write() -> None:
        if not (resumed and copy.is_dir()):
            with atomic_write(copy) as aside:
                save_model(aside, model.model, model.tokenizer, model.stages, own_sampling=model.own_sampling)

    on_first_process(write)


def _base_of(earlier: EarlierRun, name: str) -> str:
    if (copy := earlier.folder / STARTING_MODEL).is_dir():
        return str(copy)
    stages = read_stages(earlier.checkpoint) or read_stages(earlier.checkpoint / "adapter")
    try:
        return name if is_hub_name(name) else str(find_base(name, earlier.checkpoint, stages).folder)
    except MindlingError as error:
        raise MindlingError(f"This run needs the weights that it began with. {error} Give them to --model.") from error
