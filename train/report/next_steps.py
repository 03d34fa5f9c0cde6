"""What a verdict tells its user to do: in flags, or for a step of a plan, in the plan's keys."""

import math
from dataclasses import dataclass

from mindling.text import to_two_digits
from mindling.train.progress import RunProgress

# A plan gives each stage the name of its step in this variable.
PLAN_STEP = "MINDLING_PLAN_STEP"
# A much smaller change of a setting would not show in the figures.
FACTOR = 4


@dataclass(frozen=True)
class NextSteps:
    progress: RunProgress
    plan_step: str | None = None
    """The name of the run's table, if it is a step of a plan."""

    def setting(self, name: str, value: str | float) -> str:
        """As in "run it again with ...", where a plan's text values need their quotes."""
        if self.plan_step is None:
            return f"--{name} {value}"
        spelled = f'"{value}"' if isinstance(value, str) else value
        return f"{name} = {spelled} under [{self.plan_step}]"

    def run_with(self, name: str, value: str | float) -> str:
        if self.plan_step is None:
            return f"a new run with {self.setting(name, value)}"
        return self._redone(self.setting(name, value))

    def lower_rate(self) -> str:
        return self.run_with("learning_rate", to_two_digits(self.progress.recipe.learning_rate / FACTOR))

    def more_training(self) -> str:
        """Names the limit that has ended the run."""
        length, now = self.progress.recipe, self.progress.now
        reached = {
            "patience": self.progress.patience if self.progress.out_of_patience else None,
            "max_steps": length.max_steps if now.step >= (length.max_steps or math.inf) else None,
            "max_tokens": length.max_tokens if now.tokens >= (length.max_tokens or math.inf) else None,
            "epochs": length.epochs if now.data.epochs_done >= (length.epochs or math.inf) else None,
        }
        for name, limit in reached.items():
            if limit:
                return f"more training, with {self._higher(name, limit)}"
        return f"more training, with {self._more_time()}"

    def _higher(self, name: str, limit: float) -> str:
        value = f"{FACTOR * limit:.12g}"
        if self.plan_step is None:
            return f"a higher --{name}, such as {value}"
        return self._redone(f"a higher {name} under [{self.plan_step}], such as {value}")

    def _more_time(self) -> str:
        progress, minutes = self.progress, self.progress.recipe.max_minutes
        if self.plan_step is not None:
            return self._redone("a higher max_minutes in the plan")
        if minutes and progress.now.seconds >= 60 * minutes:
            return self._higher("max_minutes", minutes)
        return "a later --end_by or a higher --within_minutes"

    def _redone(self, change: str) -> str:
        return f"{change}, and then running the plan again with --redo {self.plan_step}"
