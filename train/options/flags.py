"""A stage's command line. tyro parses it and writes its `--help`, from a copy of the options that has no defaults."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, fields, make_dataclass
from functools import cache
from typing import Annotated, Any, get_type_hints

import tyro
from docstring_parser import parse_from_object

from mindling.errors import MindlingError
from mindling.program import parse_flags
from mindling.train.options.stages import TrainOptions
from mindling.train.options.stored import REMOVED


def typed_flags(kind: type[TrainOptions], args: Sequence[str] | None) -> dict[str, Any]:
    """Only those that were typed. One with its default value is among them, since it has to win over a recipe."""
    for word in sys.argv[1:] if args is None else args:
        if word.startswith("--") and (name := word[2:].partition("=")[0].replace("-", "_")) in REMOVED:
            raise MindlingError(f"--{name} is gone. {REMOVED[name]}")
    hashable: type = kind
    sections = asdict(parse_flags(_in_sections(hashable), args, f"mindling {kind.stage}")).values()
    return {name: value for section in sections for name, value in section.items() if value is not None}


@cache
def _in_sections(kind: type[TrainOptions]) -> type[Any]:
    """Every flag is None unless it is typed. Those that matter most come first, and the others in their groups."""
    groups = [group for group in reversed(kind.__mro__) if "__dataclass_fields__" in vars(group)]
    meanings = {entry.arg_name: entry.description for group in groups for entry in parse_from_object(group).params}
    defaults, hints = {field.name: field.default for field in fields(kind)}, get_type_hints(kind)
    sections = defaultdict(list)
    for name in dict.fromkeys([*kind.main_flags, *defaults]):
        owner = next(group for group in groups if name in vars(group).get("__annotations__", ()))
        title = "main" if name in kind.main_flags else owner.__name__.removesuffix("Options").lower() or kind.stage
        flag = tyro.conf.arg(help=meanings.get(name), help_behavior_hint=_hint(defaults[name]), prefix_name=False)
        sections[title].append((name, Annotated[hints[name] | None, flag], None))
    # An empty docstring keeps a dataclass from showing its signature as one.
    parts = [(title, make_dataclass(title, flags, namespace={"__doc__": " "})) for title, flags in sections.items()]
    about = f"{kind.__doc__}\n\n`accelerate launch train/{kind.stage}.py` takes the same flags."
    return make_dataclass(kind.stage, parts, namespace={"__doc__": about})


def _hint(default: Any) -> str:
    shown = " ".join(default) if isinstance(default, tuple) else default
    return "" if shown in (None, "") or shown is False else f"(default: {shown})"
