"""The limits that end a run. The first one that is reached does."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

LIMITS = ("epochs", "max_steps", "max_tokens", "max_minutes")


@dataclass(frozen=True, kw_only=True)
class Length:
    """None means that the run has no such limit. It has at least one."""

    epochs: float | None = None
    max_steps: int | None = None
    max_tokens: int | None = None
    max_minutes: float | None = None

    @classmethod
    def of_run(cls, settings: Mapping[str, Any]) -> Self:
        """From a run's config.toml. Earlier releases wrote no limit for a run of one pass."""
        limits = {name: settings[name] for name in LIMITS if name in settings}
        return cls(**limits) if limits else cls(epochs=1)

    def share_of_run(self, steps: int, epochs: float, tokens: int, seconds: float) -> float:
        """From 0 to 1."""
        shares = self._shares(steps, epochs, tokens)
        if self.max_minutes:
            shares.append(seconds / 60 / self.max_minutes)
        return min(1.0, max(shares))

    def share_of_plan(self, steps: int, epochs: float, tokens: int) -> float:
        """The same without the clock. A run that was given only a time has no other plan, so its share is 1."""
        return min(1.0, max(self._shares(steps, epochs, tokens), default=1.0))

    def _shares(self, steps: int, epochs: float, tokens: int) -> list[float]:
        counts = [(steps, self.max_steps), (epochs, self.epochs), (tokens, self.max_tokens)]
        return [done / limit for done, limit in counts if limit]
