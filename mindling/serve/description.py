"""The model's entry in /v1/models. Beside OpenAI's keys, it holds all that the chat page knows of the model."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindling.errors import MindlingError
from mindling.locate import is_run_folder
from mindling.model.folder import LoadedModel, weights_fingerprint
from mindling.model.sampling import Sampling
from mindling.train.options.settings import saved_settings
from mindling.train.report.prompts import is_beginning, usual_prompts

MOST_PROMPTS = 6


def describe(name: str, loaded: LoadedModel, context: int, defaults: Sampling) -> dict[str, Any]:
    chat_format = loaded.chat_format
    switch = chat_format.switch if chat_format else None
    details = {
        "chat": chat_format is not None,
        "fingerprint": weights_fingerprint(loaded.model),
        "parameters": sum(weight.numel() for weight in loaded.model.parameters()),
        "context": context,
        "stages": [stage["stage"] for stage in loaded.stages if "stage" in stage],
        "sample_prompts": _sample_prompts(loaded),
        "defaults": {
            "temperature": defaults.temperature,
            "top_p": defaults.top_p,
            "repetition_penalty": defaults.repetition_penalty,
            "max_tokens": min(defaults.max_new_tokens, context),
            "enable_thinking": switch.unset == switch.on if switch else None,
        },
    }
    standard = {"id": _public_name(name), "object": "model", "created": int(time.time()), "owned_by": "mindling"}
    return standard | {"mindling": details}


def _public_name(model: str) -> str:
    """Clients see this, so it is no path of this machine."""
    path = Path(model).expanduser().resolve()
    if not path.exists():
        return model
    return path.parent.name if path.name == "model" else path.name


def _sample_prompts(loaded: LoadedModel) -> list[str]:
    """Every client sees these, so they are never the held-out rows that a run shows by itself."""
    given = [prompt for prompt in _given_to_its_run(loaded.folder) if prompt.strip()]
    if not loaded.chat_format:
        given = list(filter(is_beginning, given))
    return list(dict.fromkeys(given))[:MOST_PROMPTS] or usual_prompts(loaded)


def _given_to_its_run(folder: Path) -> list[str]:
    """The deepest model in a run is checkpoints/STEP/adapter."""
    for run in filter(is_run_folder, folder.resolve().parents[:3]):
        with suppress(MindlingError):  # A model is worth serving without its prompts.
            prompts = saved_settings(run).get("sample_prompts", ())
            return [str(each).encode(errors="replace").decode() for each in prompts]
    return []
