"""Reading a plan: its steps, the settings that each one gets, and how one step's result reaches the next."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from importlib.resources import files
from pathlib import Path
from typing import Any

from mindling.errors import MindlingError
from mindling.train.options import STAGE_OPTIONS, TrainOptions
from mindling.train.options.bounds import Bounded, Count, Positive
from mindling.train.options.settings import checked_values, is_built_in, read_configs

LAUNCH_KEYS = ("launch_config", "num_processes")
ON_THE_HUB, ON_MODELSCOPE = "hf://datasets/jingyaogong/", "ms://gongjy/"
BUILT_IN = ("demo", "minimind", "minimind-modelscope")


@dataclass(frozen=True, kw_only=True)
class PlanSettings(Bounded):
    """The keys at the top of a plan that are no flag of a stage."""

    out_dir: str = "out"
    max_minutes: Positive | None = None
    launch_config: str | None = None
    num_processes: Count | None = None


@dataclass(frozen=True)
class Step:
    name: str
    command: str
    kind: type
    """The command's options."""
    values: dict[str, Any]
    """Its flags. All paths are relative to the plan's folder, in which it runs."""
    launch: PlanSettings
    result: Path | None
    """The folder or file that it writes."""

    @property
    def trains(self) -> bool:
        return self.command in STAGE_OPTIONS

    @property
    def models(self) -> dict[str, str]:
        """The models and the tokenizer that it opens, by flag. A teacher at an endpoint is only a name."""
        keys = ("model", "tokenizer") if "teacher_url" in self.values else ("model", "teacher", "tokenizer")
        return {key: self.values[key] for key in keys if key in self.values}

    @property
    def data(self) -> list[str]:
        return [*self.values.get("data_path", ()), *filter(None, [self.values.get("val_path")])]


@dataclass(frozen=True)
class Plan:
    name: str
    settings: PlanSettings
    steps: list[Step]

    @property
    def out_dir(self) -> Path:
        return Path(self.settings.out_dir).expanduser()

    @property
    def replies(self) -> Path:
        """Teachers' replies are kept outside the steps' results, so that `--redo` does not pay for them again."""
        return self.out_dir / "teacher-replies.jsonl"

    def writer_of(self, data: str) -> Step | None:
        """The step that synthesizes this file or folder."""
        path, writers = Path(data).expanduser().resolve(), (s for s in self.steps if s.command == "synthesize")
        return next((step for step in writers if step.result and path.is_relative_to(step.result.resolve())), None)

    def made_by(self, name: str | None) -> Step | None:
        """The step whose result has this path."""
        return next((step for step in self.steps if name and step.result == Path(name)), None)

    def built_on(self, makers: Sequence[Step]) -> list[Step]:
        """The steps that take a result of the `makers`, directly or by way of another step."""
        found, results = list[Step](), list[Path]()
        for step in self.steps:
            taken = [Path(name) for name in (*step.models.values(), *step.data)]
            if any(path.expanduser().resolve().is_relative_to(result) for path in taken for result in results):
                found.append(step)
            if step.result and step in (*makers, *found):
                results.append(step.result.resolve())
        return found


def built_in_text(name: str) -> str:
    text = files("mindling.plan").joinpath(f"built_in/{name.removesuffix('-modelscope')}.toml").read_text("utf-8")
    return text.replace(ON_THE_HUB, ON_MODELSCOPE) if name.endswith("-modelscope") else text


def plan_of(name: str, content: dict[str, Any], other_commands: Mapping[str, type]) -> Plan:
    """`other_commands` are those that a plan can run beside the stages, each with its options."""
    tables = {key: _snake_case(value) for key, value in content.items() if isinstance(value, dict)}
    shared = _snake_case({key: value for key, value in content.items() if key not in tables})
    own = {field.name: shared.pop(field.name) for field in fields(PlanSettings) if field.name in shared}
    plan = Plan(name, PlanSettings(**checked_values(PlanSettings, own, name, "a plan")), [])
    if not tables:
        raise MindlingError(f"{name} has no steps. Add a table for each, such as [pretrain].")
    for title, table in tables.items():
        plan.steps.append(_step(plan, title, table, shared, {**STAGE_OPTIONS, **other_commands}))
    taken = {key for step in plan.steps if step.trains for key in _flags_of(step.kind)}
    if strays := {key: value for key, value in shared.items() if key not in taken}:
        checked_values(next((s.kind for s in plan.steps if s.trains), PlanSettings), strays, name, "any of its stages")
    results = [step.result for step in plan.steps if step.result]
    if twice := [path for path in results if results.count(path) > 1]:
        raise MindlingError(f"Two steps of {name} would write {twice[0]}. Give one of them another place.")
    return plan


def _step(plan: Plan, title: str, table: dict[str, Any], shared: dict[str, Any], kinds: Mapping[str, type]) -> Step:
    where, command = f"[{title}] in {plan.name}", table.pop("command", title)
    if not isinstance(command, str) or command not in kinds:
        raise MindlingError(
            f"{where} is not a command that a plan can run. The commands are {', '.join(kinds)}. "
            'A step with a name of its own needs a line such as command = "sft".'
        )
    if not re.fullmatch(r"\w[\w-]*", title) or title == "earlier":
        raise MindlingError(f"{where} needs another name, of letters and digits, since its folder gets that name.")
    kind, trains = kinds[command], command in STAGE_OPTIONS
    launch = {key: getattr(plan.settings, key) for key in LAUNCH_KEYS}
    if trains:
        launch |= checked_values(PlanSettings, {key: table.pop(key) for key in LAUNCH_KEYS if key in table}, where, "")
        # A model or a tokenizer at the top is where the plan starts from.
        starts = not any(step.trains for step in plan.steps)
        usable = _flags_of(kind) - (set() if starts else {"model", "tokenizer"})
        table = {key: value for key, value in shared.items() if key in usable} | table
    if "resume" in table:
        raise MindlingError(f"{where} sets resume, which a plan does by itself. Leave it out.")
    values = checked_values(kind, table, where, command)
    if trains and "config" in values:
        values = _with_config_files(kind, values)
    if command == "synthesize" and values.get("dry_run"):
        raise MindlingError(f"{where} sets dry_run. Leave it out: `mindling run --dry_run` counts the requests.")
    values = _with_data(plan, command, _with_inputs(plan, command, values))
    if key := {"export": "out", "eval": "out", "push": None}.get(command, "out_dir"):
        name = f"{'model' if title == 'export' else title}.gguf" if values.get("format") == "gguf" else title
        values[key] = Path(values.get(key) or plan.out_dir / (f"{title}.json" if command == "eval" else name))
        values[key] = values[key].expanduser()
    return Step(title, command, kind, values, PlanSettings(**launch), values[key] if key else None)


def _with_config_files(kind: type[TrainOptions], values: dict[str, Any]) -> dict[str, Any]:
    """A file's values become the step's own. A built-in recipe stays a name, since a later release may improve it."""
    names = values.pop("config")
    from_configs, from_recipes = read_configs(kind, names)
    from_files = {key: value for key, value in from_configs.items() if key not in from_recipes}
    recipes = tuple(filter(is_built_in, names))
    return from_files | values | ({"config": recipes} if recipes else {})


def _with_inputs(plan: Plan, command: str, values: dict[str, Any]) -> dict[str, Any]:
    """By default a step takes the latest model, and a new model the latest tokenizer. Either can name another step."""
    results = {step.name: str(step.result) for step in plan.steps if step.trains or step.command == "tokenizer"}
    if "teacher_url" not in values:
        named = (key for key in ("model", "teacher", "tokenizer") if values.get(key) in results)
        values = values | {key: results[values[key]] for key in named}
    models = [str(step.result) for step in plan.steps if step.trains]
    tokenizers = [str(step.result) for step in plan.steps if step.command == "tokenizer"]
    # The teacher is not its own student.
    if models and command not in ("tokenizer", "synthesize") and values.get("teacher") != models[-1]:
        values.setdefault("model", models[-1])
    if tokenizers and command == "pretrain" and not values.get("model"):
        values.setdefault("tokenizer", tokenizers[-1])
    return {key: value for key, value in values.items() if (key, value) != ("model", "")}


def _with_data(plan: Plan, command: str, values: dict[str, Any]) -> dict[str, Any]:
    """By default SFT trains on the latest synthesized chats, and `eval` asks the wordings that they hold out."""
    written = [step.result for step in plan.steps if step.command == "synthesize" and step.result]
    if written and command in ("sft", "eval"):
        values = {"data_path": (str(written[-1] / "validation.jsonl" if command == "eval" else written[-1]),)} | values
    return values


def _flags_of(kind: type) -> set[str]:
    return {field.name for field in fields(kind)}


def _snake_case(table: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in table.items()}
