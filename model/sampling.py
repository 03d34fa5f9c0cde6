"""The settings that choose each generated token. Free of torch, so that `--help` can show them quickly."""

from dataclasses import dataclass

from mindling.errors import MindlingError


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_new_tokens: int = 256
    """Stop after this many tokens."""
    temperature: float = 0.8
    """Higher is more varied. 0 always takes the likeliest token, and is the default for a model trained on an FAQ."""
    top_k: int = 0
    """Choose each token from only this many of the likeliest ones. 0 allows all."""
    top_p: float = 0.95
    """Choose among the likeliest tokens that together hold this probability."""
    repetition_penalty: float = 1.0
    """Above 1, tokens already in the text become less likely."""
    presence_penalty: float = 0.0
    """Above 0, a token becomes less likely once the reply has used it. From -2 to 2."""
    frequency_penalty: float = 0.0
    """Above 0, a token becomes less likely each time that the reply uses it. From -2 to 2."""
    seed: int | None = None
    """Makes the output repeatable."""

    def __post_init__(self) -> None:
        rules = {
            "--max_new_tokens must be at least 1": self.max_new_tokens >= 1,
            "--temperature must be 0 or more": self.temperature >= 0,
            "--top_k must be 0 or more": self.top_k >= 0,
            "--top_p must be above 0 and at most 1": 0 < self.top_p <= 1,
            "--repetition_penalty must be above 0": self.repetition_penalty > 0,
            "--presence_penalty must be from -2 to 2": abs(self.presence_penalty) <= 2,
            "--frequency_penalty must be from -2 to 2": abs(self.frequency_penalty) <= 2,
        }
        for rule, holds in rules.items():
            if not holds:
                raise MindlingError(f"{rule}.")

    @property
    def has_penalty(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)
