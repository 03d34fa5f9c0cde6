"""What a resumed run takes from its own folder, instead of from what its flags name."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mindling.errors import MindlingError
from mindling.files import written_aside
from mindling.locate import STARTING_MODEL, is_hub_name, is_run_folder, made_by_run
from mindling.manifest import MANIFEST
from mindling.model.folder import find_base, save_model
from mindling.model.record import read_stages
from mindling.train.checkpoint.files import newest_whole, read_state
from mindling.train.hardware.processes import on_first_process
from mindling.train.options import TrainOptions
from mindling.train.options.settings import saved_settings
from mindling.train.run.initial_model import InitialModel
from mindling.train.run.stage import Stage


@dataclass(frozen=True)
class EarlierRun:
    checkpoint: Path
    identity: dict[str, Any]
    config: dict[str, Any]

    def had(self, flag: str, name: str | None) -> bool:
        """Whether `name` is the path or the Hub id that this flag was given before."""
        return (
            name is not None
            and flag in self.config
            and Path(name).expanduser().resolve() == Path(self.config[flag]).resolve()
        )


def earlier_run(options: TrainOptions) -> EarlierRun | None:
    if not options.resume or options.out_dir is None or not (checkpoint := newest_whole(options.out_dir, quiet=True)):
        return None
    return EarlierRun(checkpoint, read_state(checkpoint)["identity"], saved_settings(options.out_dir))


def initial_model_of(stage: Stage, earlier: EarlierRun | None) -> InitialModel:
    """A resumed run needs neither --model nor --tokenizer, which may have changed or gone."""
    options = stage.options
    if earlier is None:
        return stage.initial_model(options)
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
    place = base.folder.resolve()
    is_result = made_by_run(place.name) and is_run_folder(place.parent)
    may_go = is_result or (place / MANIFEST).exists() or bool(base.base_folders)
    if not (may_go or (is_adapter and options.rope_scaling_factor)):
        return options.model if is_hub_name(str(options.model)) else str(base.folder.absolute())

    def write() -> None:
        if not (resumed and copy.is_dir()):
            with written_aside(copy) as aside:
                save_model(aside, base.model, base.tokenizer, base.stages)

    on_first_process(write)
    return str(copy.absolute())


def _base_of(earlier: EarlierRun, name: str) -> str:
    if (copy := earlier.checkpoint.parent.parent / STARTING_MODEL).is_dir():
        return str(copy)
    stages = read_stages(earlier.checkpoint) or read_stages(earlier.checkpoint / "adapter")
    try:
        return name if is_hub_name(name) else str(find_base(name, earlier.checkpoint, stages).folder)
    except MindlingError as error:
        raise MindlingError(f"This run needs the weights that it began with. {error} Give them to --model.") from error
