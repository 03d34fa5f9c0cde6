"""Write docs/options.md from the options dataclasses: `python docs/write_options.py`."""

import importlib
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from docstring_parser import parse_from_object

from mindling.cli import COMMANDS
from mindling.commands.evaluate import JudgingOptions
from mindling.commands.running import LoadingOptions, RunningOptions
from mindling.model.sampling import Sampling
from mindling.train.options import STAGE_OPTIONS, DistillOptions, TuneOptions, groups
from mindling.train.options.data import DataOptions, MixtureOptions
from mindling.train.options.stages import AnswerOptions

PAGE = Path(__file__).with_name("options.md")
SHARED = {
    DataOptions: "Data",
    MixtureOptions: "Mixture",
    groups.RunOptions: "Run",
    groups.BatchOptions: "Batch",
    groups.ScheduleOptions: "Schedule",
    groups.OptimizerOptions: "Optimizer",
    groups.PrecisionOptions: "Precision",
    groups.GuardOptions: "Guard",
    groups.ReportOptions: "Report",
    groups.CheckpointOptions: "Checkpoint",
    groups.MachineOptions: "Machine",
    TuneOptions: "Fine-tuning",
    AnswerOptions: "Answer",
    Sampling: "Sampling",
    RunningOptions: "Running",
    LoadingOptions: "Loading",
    JudgingOptions: "Judging",
}
INTRODUCTION = """# Options

<!-- Written by docs/write_options.py. Edit the dataclasses, then run it. -->

Every flag of every command. `--snake_case` and `--kebab-case` both work, and `--no_FLAG` turns a switch off.
`mindling pretrain`, `sft`, `dpo`, `distill` and `grpo` are the scripts in `train/`.
[training.md](training.md) explains the choices.
Bad usage or input exits with code 2, and a run that cannot be saved from divergence with code 3.
"""


def options_of(command: str) -> type:
    return STAGE_OPTIONS.get(command) or importlib.import_module(COMMANDS[command][0]).Options


def page() -> str:
    titles = {options_of(command): f"`mindling {command}`" for command in COMMANDS}
    titles |= {kind: f"{name} flags" for kind, name in SHARED.items()}
    return "\n".join([INTRODUCTION, *(line for kind, title in titles.items() for line in section(kind, title))])


def section(kind: type, title: str) -> Iterator[str]:
    yield f"## {title}\n"
    shared = [f"[{SHARED[base].lower()}](#{SHARED[base].lower()}-flags)" for base in SHARED if base in kind.__mro__[1:]]
    if kind not in SHARED:
        yield f"{kind.__doc__}\n"
    if shared and kind not in SHARED:
        yield f"Takes these flags too: {', '.join(shared)}.\n"
    if kind is DistillOptions:
        yield "For a new student, it takes the flags of [`mindling pretrain`](#mindling-pretrain) too.\n"
    meanings = {entry.arg_name: entry.description for entry in parse_from_object(kind).params}
    if own := [field for field in fields(kind) if field.name in meanings]:
        yield "| Flag | Default | Meaning |\n|---|---|---|"
        for field in own:
            hint = get_type_hints(kind)[field.name]
            name = field.name.upper() if field.name in ("runs", "plan") else f"--{field.name}"
            choices = f" Choices: {code(found)}." if (found := list(choices_of(hint))) else ""
            yield f"| `{name}` | {default(field)} | {meanings[field.name]}{choices} |"
        yield ""


def choices_of(hint: Any) -> Iterator[str]:
    if get_origin(hint) is Literal:
        yield from get_args(hint)
    else:
        yield from (choice for part in get_args(hint) for choice in choices_of(part))


def default(field: Field[Any]) -> str:
    if field.default is MISSING:
        return "required"
    if isinstance(field.default, bool):
        return "on" if field.default else "off"
    return (
        ""
        if field.default in (None, "", ())
        else code(field.default if type(field.default) is tuple else [field.default])
    )


def code(values: Iterable[Any]) -> str:
    return ", ".join(f"`{value:g}`" if isinstance(value, float) else f"`{value}`" for value in values)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
