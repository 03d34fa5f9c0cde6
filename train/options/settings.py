"""Where a run's options come from. Later wins: the sample's recipe, the resumed run, `--config`, the flags."""

import difflib
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import tomli_w
from pydantic import TypeAdapter, ValidationError

from mindling.errors import MindlingError
from mindling.locate import is_run_folder
from mindling.model.config import EXPERT_FLAGS, SHAPE_FLAGS
from mindling.program import parse_flags
from mindling.train.options.stages import STAGE_OPTIONS, TrainOptions

Options = TypeVar("Options", bound=TrainOptions)

RECIPES = Path(__file__).parent.parent / "recipes"
STAGES = set(STAGE_OPTIONS)
RUNS = Path("runs")
ABOUT_THE_COMMAND = ("out_dir", "resume", "config", "end_by")
ABOUT_THE_MACHINE = ("accumulation_steps", "num_workers", "num_threads", "device", "compile", "cuda_graphs")
# Setting one of the left-hand options puts the sample recipe's right-hand ones out of use.
SAMPLE_YIELDS = {
    ("epochs", "max_steps", "max_minutes"): ("epochs", "max_steps"),
    ("optimizer", "lora_rank"): ("learning_rate",),
    ("warmup_fraction",): ("warmup_steps",),
    ("model", "tokenizer", "teacher"): ("vocab_size",),
    ("model",): ("preset",),
}
TYPE_NAMES = {"int_type": "a whole number", "bool_type": "true or false", "string_type": "text in quotes"}


def parse_options(kind: type[Options], args: Sequence[str] | None) -> Options:
    words = sys.argv[1:] if args is None else args
    if {"-h", "--help"} & set(words):
        from mindling.train.options.help import help_text

        print(help_text(kind))
        sys.exit(0)
    flags = parse_flags(kind, args, f"mindling {kind.stage}")
    # A flag counts as given even if it has its default value, which the parsed options cannot show.
    typed = {word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")}
    return options_from(kind, {key: value for key, value in asdict(flags).items() if {key, f"no_{key}"} & typed})


def with_settings(options: Options) -> Options:
    """What the command line would make of the same choices. Every stage begins with this."""
    return options_from(type(options), {name: getattr(options, name) for name in options.given})


def options_from(kind: type[Options], flags: dict[str, Any]) -> Options:
    flags = checked_values(kind, {key: _as_text(value) for key, value in flags.items()}, kind.__name__, kind.stage)
    config = read_config(kind, flags["config"]) if flags.get("config") else {}
    if "preset" in config and flags.get("preset", config["preset"]) != config["preset"]:
        # They spell out the other preset.
        config = {key: config[key] for key in config if key not in SHAPE_FLAGS + EXPERT_FLAGS}
    given = config | flags
    earlier = _resumed_settings(kind, given) if given.get("resume") else {}
    defaults = asdict(kind())
    chosen = earlier | config | {key: value for key, value in flags.items() if value != defaults[key]}
    values = _sample_settings(kind, chosen) | earlier | given
    if "batch_size" in given:
        values.setdefault("min_updates", 0)
    values["fit"] = tuple(setting for setting in values.get("fit", ()) if setting not in given)
    return kind(**given).filled(**values)


def _resumed_settings(kind: type[TrainOptions], given: dict[str, Any]) -> dict[str, Any]:
    folder = given.get("out_dir") or newest_run(kind.stage)
    if folder is None or not ((folder / "config.toml").is_file() and is_run_folder(folder)):
        return {}
    saved = read_config(kind, str(folder / "config.toml"))
    return {key: saved[key] for key in saved if key not in ABOUT_THE_MACHINE} | {"out_dir": folder}


def _sample_settings(kind: type[TrainOptions], chosen: dict[str, Any]) -> dict[str, Any]:
    """Without data of the user's, those of the built-in sample's settings that `chosen` leaves in use."""
    if chosen.get("data_path"):
        return {}
    unused = {key for causes, keys in SAMPLE_YIELDS.items() if chosen.keys() & causes for key in keys}
    return {key: value for key, value in read_config(kind, kind.sample_recipe).items() if key not in unused}


def read_config(kind: type[TrainOptions], name: str) -> dict[str, Any]:
    path = Path(name) if Path(name).is_file() else RECIPES / f"{name}.toml"
    if not path.is_file():
        recipes = ", ".join(sorted(recipe.stem for recipe in RECIPES.glob("*.toml")))
        raise MindlingError(f"--config {name} is neither a file nor a built-in recipe ({recipes}).")
    values = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
    # A table that is named after a stage holds settings for that stage alone.
    tables = {
        key: values.pop(key) for key in list(values) if isinstance(values[key], dict) and key in STAGES | {kind.stage}
    }
    values |= {key.replace("-", "_"): value for key, value in tables.get(kind.stage, {}).items()}
    if (stage := values.pop("stage", kind.stage)) != kind.stage:
        raise MindlingError(f"{path} belongs to a {stage} run, not to {kind.stage}. To build on that run, use --model.")
    return checked_values(kind, values, str(path), kind.stage)


def checked_values(kind: type, values: dict[str, Any], where: str, owner: str) -> dict[str, Any]:
    """Values from a TOML file, in the types of the dataclass `kind`. The last two arguments are for the messages."""
    hints, known, checked = get_type_hints(kind), [field.name for field in fields(kind)], {}
    for key, value in values.items():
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


def config_values(options: TrainOptions) -> dict[str, Any]:
    values = {"stage": options.stage} | asdict(options)
    return {key: value for key, value in values.items() if value is not None and key not in ABOUT_THE_COMMAND}


def config_text(options: TrainOptions) -> str:
    return tomli_w.dumps(config_values(options))


def newest_run(stage: str) -> Path | None:
    return max((config.parent for config in RUNS.glob(f"{stage}-*/config.toml")), default=None)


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
