"""The user's Python functions, which flags name as FILE.py:FUNCTION: loading them, and offering them as tools."""

import asyncio
import importlib.util
import inspect
import json
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from mindling.errors import MindlingError
from mindling.model.replies import ToolCall


class UserCode:
    """Each file is run once, so that its functions share what it sets up, such as a reward model."""

    def __init__(self) -> None:
        self.modules: dict[Path, ModuleType] = {}

    def function(self, flag: str, spec: str) -> Callable[..., Any]:
        file, _, name = spec.rpartition(":")
        if not (path := Path(file).expanduser().absolute()).is_file() or path.suffix != ".py":
            raise MindlingError(f"{flag} {spec} names no Python file. Write it as FILE.py:FUNCTION.")
        if path not in self.modules:
            self.modules[path] = _run_file(path, f"mindling_user_{len(self.modules)}_{path.stem}")
        if not callable(found := getattr(self.modules[path], name, None)):
            names = [key for key, value in vars(self.modules[path]).items() if inspect.isfunction(value)]
            raise MindlingError(
                f"{flag} {spec}: the file has no function {name}. It has: {', '.join(names) or 'none'}."
            )
        return found  # type: ignore[no-any-return]


def with_absolute_file(spec: str) -> str:
    file, _, name = spec.rpartition(":")
    return f"{Path(file).expanduser().absolute()}:{name}" if file else spec


def call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    result = function(**arguments)
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def described(error: BaseException) -> str:
    """With its place, since the user gets no traceback."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if place.filename == __file__ else f" ({Path(place.filename).name}, line {place.lineno})"
    return f"{type(error).__name__}: {error}{where}"


def _run_file(path: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # As a script can, it may import the files beside it.
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise MindlingError(f"Could not load {path}: {described(error)}. Mend the file.") from error
    return module


class Tools:
    def __init__(self, specs: Sequence[str], code: UserCode) -> None:
        self.functions = {spec.rpartition(":")[2]: code.function("--tools", spec) for spec in specs}
        if len(self.functions) < len(specs):
            raise MindlingError(
                "Two --tools functions have the same name, so the model could not tell them apart. Rename one."
            )
        self.descriptions = tuple(_description(name, function) for name, function in self.functions.items())

    def run(self, asked: ToolCall) -> str:
        """A bad call is the model's mistake and no fault of the run, so the model gets to read the error."""
        try:
            if asked.name not in self.functions:
                raise LookupError(f"there is no tool named {asked.name}")
            result = call(self.functions[asked.name], json.loads(asked.arguments))
        except Exception as error:
            result = {"error": str(error) or type(error).__name__}
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        return text.encode(errors="replace").decode()


def _description(name: str, function: Callable[..., Any]) -> str:
    """In OpenAI's form, from the function's docstring and its type hints."""
    try:
        parameters = TypeAdapter(function).json_schema()  # type: ignore[arg-type]
    except (PydanticUserError, NameError) as error:
        raise MindlingError(f"--tools cannot describe {name}. Give its arguments types such as str or int.") from error
    # Every word here takes up the model's context.
    parameters.pop("additionalProperties", None)
    for each in parameters.get("properties", {}).values():
        each.pop("title", None)
    described = {"name": name, "description": inspect.getdoc(function) or "", "parameters": parameters}
    return json.dumps({"type": "function", "function": described}, ensure_ascii=False)
