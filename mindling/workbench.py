"""The commands that judge and share a model, as Python calls. Any flag of a command is a keyword of its call."""

from pathlib import Path
from typing import Any

from mindling.commands import compare as compare_command
from mindling.commands import evaluate as evaluate_command
from mindling.commands import export as export_command
from mindling.commands import plot as plot_command
from mindling.train.options.settings import checked_values


def evaluate(model: str | Path, *data_path: str | Path, **flags: Any) -> dict[str, Any]:
    """What `mindling eval --json` prints."""
    values = _checked(evaluate_command.Options, "evaluate", model=model, data_path=data_path, **flags)
    return evaluate_command.evaluate(evaluate_command.Options(**values)).figures


def compare(*models: str | Path, **flags: Any) -> dict[str, Any]:
    """What `mindling compare --json` prints."""
    values = _checked(compare_command.Options, "compare", model=models, **flags)
    return compare_command.compare(compare_command.Options(**values)).to_json()


def plot(*runs: str | Path, **flags: Any) -> Path:
    """Draw the curves, and return the picture's path."""
    values = _checked(plot_command.Options, "plot", runs=runs, **flags)
    return plot_command.plot(plot_command.Options(**values))


def export(model: str | Path, out: str | Path, **flags: Any) -> Path:
    """Write a model folder, or with `format="gguf"` a GGUF file, and return its path."""
    values = _checked(export_command.Options, "export", model=model, out=out, **flags)
    return export_command.export(export_command.Options(**values))


def _checked(kind: type, name: str, **values: Any) -> dict[str, Any]:
    """As the command line would: a path may be given as a text, and one value in place of a list."""
    given = {key: _as_text(value) for key, value in values.items() if value is not None}
    return checked_values(kind, given, f"This call of {name}", name)


def _as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_text(each) for each in value]
    return str(value) if isinstance(value, Path) else value
