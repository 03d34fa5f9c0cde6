"""The model's entry in /v1/models. Beside OpenAI's keys, it holds all that the page knows of the model."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindling.locate import is_run_folder
from mindling.model.folder import LoadedModel
from mindling.model.sampling import Sampling
from mindling.serve.engine import Engine

MOST_PROMPTS = 6


def describe(name: str, loaded: LoadedModel, engine: Engine, defaults: Sampling) -> dict[str, Any]:
    switch, context = engine.prompter.format.switch if engine.can_chat else None, engine.prompter.context
    details = {
        "chat": engine.can_chat,
        "parameters": sum(weight.numel() for weight in loaded.model.parameters()),
        "context": context,
        "stages": [stage["stage"] for stage in loaded.stages if "stage" in stage],
        "sample_prompts": _sample_prompts(loaded.folder),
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
    return model if not path.exists() else path.parent.name if path.name == "model" else path.name


def _sample_prompts(folder: Path) -> list[str]:
    """Those that the run answered at its last evaluation. The deepest model in a run is checkpoints/STEP/adapter."""
    logs = [run / "samples.jsonl" for run in folder.resolve().parents[:3] if is_run_folder(run)]
    by_step: dict[int, list[str]] = {}
    # A run that was killed may have left half a line, and a model is worth serving without its prompts.
    with suppress(OSError, ValueError):
        for line in logs[0].read_bytes().splitlines() if logs else []:
            match json.loads(line):
                case {"step": int(step), "prompt": str(prompt)} if prompt.strip():
                    by_step.setdefault(step, []).append(prompt)
    return list(dict.fromkeys(by_step[max(by_step)]))[:MOST_PROMPTS] if by_step else []
