"""Merging the settings that were given. train/recipe.py then chooses whatever they leave open."""

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from mindling.errors import MindlingError
from mindling.locate import is_run_folder
from mindling.model.config import EXPERT_FLAGS, SHAPE_FLAGS
from mindling.train.options import groups
from mindling.train.options.flags import typed_flags
from mindling.train.options.length import LIMITS
from mindling.train.options.stages import STAGE_OPTIONS, PretrainOptions, SFTOptions, TrainOptions
from mindling.train.options.stored import REMOVED, upgraded

Options = TypeVar("Options", bound=TrainOptions)

RECIPES = Path(__file__).parent.parent / "recipes"
RUNS = Path("runs")
# A run does not save these,
ABOUT_THE_COMMAND = ("out_dir", "resume", "data_was_mended", "config", "end_by", "within_minutes")
# and does not load these when it is resumed, since that may be on another machine.
ABOUT_THE_MACHINE = ("accumulation_steps", "num_workers", "num_threads", "device", "compile", "cuda_graphs")
# What a resumed run may change. Any other setting decides which examples each update holds, or what the saved state
# means, so run/identity.py refuses a change of it. Of its own flags, a stage names such ones in `kept_on_resume`.
FREE_GROUPS = (
    groups.ScheduleOptions,
    groups.OptimizerOptions,
    groups.PrecisionOptions,
    groups.GuardOptions,
    groups.ReportOptions,
    groups.CheckpointOptions,
    groups.MachineOptions,
)
MAY_CHANGE_ON_RESUME = {
    *(field.name for group in FREE_GROUPS for field in fields(group) if field.name != "optimizer"),
    *("out_dir", "resume", "data_was_mended", "config", "push_to_hub", "strict", "max_skipped"),
    *("token_splitting", "token_renaming", "fixed_answers"),
    # What these lead to is compared, instead of how they are spelled.
    *("data_path", "encoding", "text_unit", "val_path", "val_fraction", "model", "tokenizer"),
    # These have had their effect.
    *("accumulation_steps", "fit_to_data", "zero_init"),
}
KEPT_ON_RESUME = {field.name for kind in (PretrainOptions, SFTOptions) for field in fields(kind)} - MAY_CHANGE_ON_RESUME
# Setting one of the left-hand options puts the sample recipe's right-hand ones out of use.
SAMPLE_YIELDS = {
    LIMITS: ("epochs", "max_steps"),
    ("optimizer", "lora_rank"): ("learning_rate",),
}
# A given number of steps says nothing of their size, and the usual size would take long on so small a sample.
SAMPLE_STEP = {"max_seq_len": 128, "batch_size": 8, "accumulation_steps": 1}
TYPE_NAMES = {"int_type": "a whole number", "bool_type": "true or false", "string_type": "text in quotes"}


def parse_options(kind: type[Options], args: Sequence[str] | None) -> Options:
    return options_from(kind, typed_flags(kind, args))


def with_settings(options: Options) -> Options:
    """The way in from Python: the fields that were named count as flags. Parsed options come out as they went in."""
    return options_from(type(options), {name: getattr(options, name) for name in options.given})


def options_from(kind: type[Options], flags: dict[str, Any]) -> Options:
    """The one merge. What none of its four sources sets has its default, and a default of None means: choose for me."""
    flags = checked_values(kind, {key: _as_text(value) for key, value in flags.items()}, kind.__name__, kind.stage)
    config_file, from_recipes = read_configs(kind, flags.get("config", ()))
    spells_a_shape = "preset" in config_file or config_file.keys() >= set(SHAPE_FLAGS)
    if spells_a_shape and "preset" in flags and flags["preset"] != config_file.get("preset"):
        of_the_shape = (*SHAPE_FLAGS, *EXPERT_FLAGS, "architecture")
        config_file = {key: config_file[key] for key in config_file if key not in of_the_shape}
    saved = _resumed_settings(kind, config_file | flags) if (config_file | flags).get("resume") else {}
    # A built-in recipe was applied when the run began, so on resuming it does not override what the run has saved.
    already_applied = from_recipes & saved.keys()
    # The optimizer is let through, so that a change of it is refused by name instead of being ignored.
    ignored = already_applied - {"optimizer"}
    config_file = {key: value for key, value in config_file.items() if key not in ignored}
    given = config_file | flags
    sample = _sample_settings(kind, saved | config_file, flags)

    values = sample | saved | config_file | flags  # The later wins.
    return kind(**given).filled(**values)


def _resumed_settings(kind: type[TrainOptions], given: dict[str, Any]) -> dict[str, Any]:
    newest = max((config.parent for config in RUNS.glob(f"{kind.stage}-*/config.toml")), default=None)
    folder = given.get("out_dir") or newest
    if folder is None or not ((folder / "config.toml").is_file() and is_run_folder(folder)):
        return {}
    saved = read_config(kind, str(folder / "config.toml"))
    return {key: saved[key] for key in saved if key not in ABOUT_THE_MACHINE} | {"out_dir": folder}


def _sample_settings(kind: type[TrainOptions], from_files: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Without data of the user's, those of the built-in sample's settings that the other sources leave in use."""
    defaults = asdict(kind())
    chosen = from_files | {key: value for key, value in flags.items() if value != defaults[key]}
    if chosen.get("data_path"):
        return {}
    unused = {key for causes, keys in SAMPLE_YIELDS.items() if chosen.keys() & causes for key in keys}
    recipe = (SAMPLE_STEP if "max_steps" in chosen else {}) | read_config(kind, kind.sample_recipe)
    return {key: value for key, value in recipe.items() if key not in unused}


def is_built_in(name: str) -> bool:
    return not Path(name).is_file()


def read_configs(kind: type[TrainOptions], names: Sequence[str]) -> tuple[dict[str, Any], set[str]]:
    """Their values, of which the later win, and the names of those values that come from a built-in recipe."""
    values, from_recipes = dict[str, Any](), set[str]()
    for name in names:
        own = read_config(kind, name)
        for recipe in own.pop("config", ()):  # A file may build on recipes, as a plan's step does.
            if not is_built_in(recipe):
                raise MindlingError(f"{name} names the file {recipe} as its config. Give both to --config instead.")
            values |= (built_on := read_config(kind, recipe))
            from_recipes |= built_on.keys()
        values |= own
        if is_built_in(name):
            from_recipes |= own.keys()
        else:
            from_recipes -= own.keys()
    return values, from_recipes


def read_config(kind: type[TrainOptions], name: str) -> dict[str, Any]:
    path = RECIPES / f"{name}.toml" if is_built_in(name) else Path(name)
    if not path.is_file():
        recipes = ", ".join(sorted(recipe.stem for recipe in RECIPES.glob("*.toml")))
        raise MindlingError(f"--config {name} is neither a file nor a built-in recipe ({recipes}).")
    values = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
    # A table that is named after a stage holds settings for that stage alone.
    stages = {*STAGE_OPTIONS, kind.stage}
    tables = {key: values.pop(key) for key in list(values) if isinstance(values[key], dict) and key in stages}
    values |= {key.replace("-", "_"): value for key, value in tables.get(kind.stage, {}).items()}
    if "stage" in values:  # A run wrote it.
        values = upgraded(values)
    if (stage := values.pop("stage", kind.stage)) != kind.stage:
        raise MindlingError(f"{path} belongs to a {stage} run, not to {kind.stage}. To build on that run, use --model.")
    return checked_values(kind, values, str(path), kind.stage)


def checked_values(kind: type, values: dict[str, Any], where: str, owner: str) -> dict[str, Any]:
    """Values from a TOML file, in the types of the dataclass `kind`. The last two arguments are for the messages."""
    hints, known, checked = get_type_hints(kind), [field.name for field in fields(kind)], {}
    for key, value in values.items():
        if key in REMOVED:
            raise MindlingError(f"{where} sets {key}, which is gone. {REMOVED[key]}")
        if key not in known:
            guess = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(key, known, n=1))
            raise MindlingError(f"{where} sets {key}, which {owner} does not have.{guess}")
        try:
            checked[key] = _as_type(value, hints[key])
        except ValidationError as error:
            fault = error.errors()[0]
            wanted = TYPE_NAMES.get(fault["type"]) or fault["msg"].removeprefix("Input should be ")
            raise MindlingError(f"{where} sets {key} to {value!r}, but it must be {wanted}.") from None
    return checked


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig", errors="surrogateescape"))
    except ValueError as error:
        raise MindlingError(f"{path} is not valid TOML: {error}.") from None


def saved_settings(run: Path) -> dict[str, Any]:
    """What a run last wrote into its config.toml, if it still has one."""
    return read_toml(run / "config.toml") if (run / "config.toml").is_file() else {}


def effective_values(options: TrainOptions, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Every flag of the stage, with the value that the recipe has `chosen` for it."""
    return {name: chosen.get(name, value) for name, value in asdict(options).items()}


def config_values(options: TrainOptions, chosen: Mapping[str, Any]) -> dict[str, Any]:
    values = {"stage": options.stage} | effective_values(options, chosen)
    return {key: value for key, value in values.items() if value is not None and key not in ABOUT_THE_COMMAND}


def _as_text(value: Any) -> Any:
    """Python's callers may give a `Path` wherever the command line takes the name of a file."""
    if isinstance(value, list | tuple):
        return tuple(map(_as_text, value))
    return str(value) if isinstance(value, Path) else value


def _as_type(value: Any, hint: Any) -> Any:
    if get_origin(hint) is tuple:
        value = tuple(value) if isinstance(value, list | tuple) else (value,)
    # Strictly, so that "3" does not pass for a number. But TOML can only spell a path as text.
    return TypeAdapter(hint).validate_python(value, strict=Path not in (hint, *get_args(hint)))
