"""How a model folder says that it was trained with edited code. One that says nothing has the stock function.

`function.py` finds out what the code computes. This file needs no torch, so records can be compared without it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mindling.errors import MindlingError
from mindling.files import read_json

Fingerprint = list[float]
# Rounding moves a fingerprint by about a hundredth of this.
TOLERANCE = 5e-4
# No other program knows this type, so none of them takes the model for a Llama.
EDITED_TYPE = "mindling_edited"
CODE_FOLDER = "code"


def are_same(first: Fingerprint | None, second: Fingerprint | None) -> bool:
    """None stands for the stock function."""
    if first is None or second is None:
        return first is second
    return len(first) == len(second) and all(abs(a - b) <= TOLERANCE for a, b in zip(first, second, strict=True))


def marked_as_edited(settings: Mapping[str, Any], fingerprint: Fingerprint) -> dict[str, Any]:
    """The config.json of an edited model, from that of the stock model with the same shape."""
    edited = {"from_model_type": settings["model_type"], "fingerprint": fingerprint}
    return {**settings, "architectures": ["EditedGPT"], "model_type": EDITED_TYPE, "edited": edited}


def read_settings(folder: Path) -> tuple[Any, Fingerprint | None]:
    """A config.json as the stock model of that shape would have it, and the fingerprint if the model is edited."""
    settings = read_json(folder / "config.json")
    if not isinstance(settings, dict) or settings.get("model_type") != EDITED_TYPE:
        return settings, None
    match settings.get("edited"):
        case {"from_model_type": str(kind), "fingerprint": list(found)} if all(type(n) is float for n in found):
            return settings | {"model_type": kind}, found
    raise MindlingError(f"{folder / 'config.json'} is an edited model's, but has lost its fingerprint. Copy it again.")
