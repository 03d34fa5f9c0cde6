"""A model's own sampling settings, which its generation_config.json holds under the names that `transformers` uses."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mindling.errors import MindlingError
from mindling.files import read_json
from mindling.model.sampling import Sampling

GENERATION_CONFIG = "generation_config.json"
SHARED_SETTINGS = ("temperature", "top_k", "top_p", "repetition_penalty")
# Mindling does not use these, but hands them on to the programs that do.
OTHER_SETTINGS = ("min_p", "typical_p", "no_repeat_ngram_size")
GREEDY = {"do_sample": False}


def read_own_sampling(folder: Path) -> dict[str, Any]:
    file = folder / GENERATION_CONFIG
    settings = read_json(file) if file.is_file() else {}
    if not isinstance(settings, dict):
        return {}
    names = ("do_sample", *SHARED_SETTINGS, *OTHER_SETTINGS)
    return {name: settings[name] for name in names if isinstance(settings.get(name), int | float)}


def after_training(own: Mapping[str, Any]) -> dict[str, Any]:
    """A model that is trained further keeps its settings. But whether chance spoils its replies depends on the data."""
    return {} if own.get("do_sample") is False else dict(own)


def as_sampling(own: Mapping[str, Any]) -> Sampling:
    """What the model does not say, or says with a value that means nothing, is left at Mindling's default."""
    sampling = Sampling()
    for name in own.keys() & SHARED_SETTINGS:
        with suppress(MindlingError):
            sampling = replace(sampling, **{name: type(getattr(sampling, name))(own[name])})
    return replace(sampling, temperature=0) if own.get("do_sample") is False else sampling
