"""Rotary scaling, which lets a model read further than it was trained to.

Beyond the trained length, the pairs that turn slowly reach angles that the model has never seen. So those are slowed
down by the factor, until the longer text turns them no further than the trained one did. The pairs that turn quickly
tell neighbours apart, and are left alone. YaRN and Llama 3 differ in how they blend the pairs in between.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from mindling.errors import MindlingError

if TYPE_CHECKING:
    from torch import Tensor

    from mindling.model.config import ModelConfig

TURN_KEYS = {"yarn": ("beta_fast", "beta_slow"), "llama3": ("high_freq_factor", "low_freq_factor")}


@dataclass(frozen=True)
class RopeScaling:
    """The settings, and their spelling in a config.json."""

    rope_type: str
    factor: float
    original_max_position_embeddings: int
    """The trained length."""
    attention_factor: float = 1.0
    """YaRN makes queries and keys this much longer, so that attention stays sharp over more positions."""
    fast_turns: float = 32.0
    """A pair that goes round at least this often over the trained length is left alone."""
    slow_turns: float = 1.0
    """One that goes round at most this often is slowed by the whole factor."""

    @classmethod
    def yarn(cls, factor: float, trained_length: int) -> Self:
        return cls("yarn", factor, trained_length, usual_attention_factor(factor))

    @classmethod
    def from_transformers(cls, given: dict[str, Any], positions: int) -> Self | None:
        if (kind := rope_type_of(given)) == "default":
            return None
        fast, slow = TURN_KEYS[kind]
        usual = {"original_max_position_embeddings": positions, "beta_fast": 32, "beta_slow": 1}
        values = usual | {key: value for key, value in given.items() if value is not None}
        for key in ("factor", "original_max_position_embeddings", fast, slow, *({"attention_factor"} & values.keys())):
            if not isinstance(values.get(key), int | float) or not 0 < values[key] < math.inf:
                raise MindlingError(
                    f"The model's rotary scaling needs a number above 0 for {key}. Fix its config.json."
                )
        factor = float(values["factor"])
        sharpness = values.get("attention_factor", usual_attention_factor(factor)) if kind == "yarn" else 1
        length = int(values["original_max_position_embeddings"])
        return cls(kind, factor, length, float(sharpness), float(values[fast]), float(values[slow]))

    def to_transformers(self) -> dict[str, Any]:
        return {
            "rope_type": self.rope_type,
            "factor": float(self.factor),
            "original_max_position_embeddings": self.original_max_position_embeddings,
            **dict(zip(TURN_KEYS[self.rope_type], (self.fast_turns, self.slow_turns), strict=True)),
            **({"attention_factor": self.attention_factor} if self.rope_type == "yarn" else {}),
        }


def usual_attention_factor(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def rope_type_of(given: dict[str, Any]) -> str:
    return str(given.get("rope_type", given.get("type", "default")))


def slowdown(config: "ModelConfig", frequencies: "Tensor") -> "Tensor":
    """What each pair's frequency is multiplied by: from 1 for the fastest to 1 / factor for the slowest."""
    import torch  # Not at the top: a model's config is read for `--help`, which should not wait for torch.

    scaling = config.rope_scaling
    assert scaling is not None
    if scaling.rope_type == "llama3":
        turns = frequencies * scaling.original_max_position_embeddings / (2 * math.pi)
        slowed = (scaling.fast_turns - turns) / (scaling.fast_turns - scaling.slow_turns)
    else:

        def pair_with(turns: float) -> float:
            """Which pair goes round this often over the trained length."""
            wavelength = scaling.original_max_position_embeddings / turns
            return config.head_size / 2 * math.log(wavelength / (2 * math.pi)) / math.log(config.rope_theta)

        first = max(math.floor(pair_with(scaling.fast_turns)), 0)
        last = min(math.ceil(pair_with(scaling.slow_turns)), config.head_size - 1)
        slowed = (torch.arange(len(frequencies), device=frequencies.device) - first) / (last - first or 0.001)
    return 1 - slowed.clamp(0, 1) * (1 - 1 / scaling.factor)
