"""Signs that do not stop a run, but that deserve one warning when they last."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mindling.train.objectives.base import Diagnosis, Totals

WARNING_STEPS = 50


class Readings(NamedTuple):
    grad_norm: float
    dynamic_scale: float | None
    memory_share: float
    lowest_grad_norm: float


@dataclass(frozen=True)
class Symptom:
    shows_in: Callable[[Readings], bool]
    advice: str
    steps: int = WARNING_STEPS
    """How many updates in a row must show it."""


SYMPTOMS = {
    "low scale": Symptom(
        lambda now: now.dynamic_scale is not None and now.dynamic_scale < 1000,
        "The loss scale stays under 1,000, so small gradients are lost. "
        "Lower --learning_rate, or use --dtype bfloat16.",
    ),
    "large gradient": Symptom(
        # DPO's loss sums over whole answers, so its norm is this large from the start, and soundly so.
        lambda now: now.grad_norm > 10 * max(1, now.lowest_grad_norm),
        "The gradient norm stays over 10. Lower --learning_rate, or lengthen the warm-up.",
    ),
    "no gradient": Symptom(
        # Exactly 0 is GRPO with equal rewards, which has a diagnosis of its own.
        lambda now: 0 < now.grad_norm < 1e-5,
        "The gradient norm has collapsed toward zero. Either the data is learned by heart and the run can end, "
        "or fp16 loses the gradients: use a larger loss scale, or --dtype bfloat16.",
    ),
    "full memory": Symptom(
        lambda now: now.memory_share > 0.8,
        "Over 80% of the GPU's memory is in use. Lower --batch_size, or add --gradient_checkpointing.",
        steps=1,
    ),
}


class Symptoms:
    def __init__(self) -> None:
        self.streaks: Counter[str] = Counter()
        self.warned: set[str] = set()
        self.lowest_grad_norm = math.inf

    def observe(self, grad_norm: float, dynamic_scale: float | None, memory_share: float) -> list[str]:
        """Take one update's readings, and return the advice that is newly due."""
        self.lowest_grad_norm = min(self.lowest_grad_norm, grad_norm)
        now = Readings(grad_norm, dynamic_scale, memory_share, self.lowest_grad_norm)
        self.streaks = Counter({name: self.streaks[name] + 1 for name, each in SYMPTOMS.items() if each.shows_in(now)})
        due = [name for name, streak in self.streaks.items() if streak >= SYMPTOMS[name].steps]
        new = [name for name in due if name not in self.warned]
        self.warned.update(new)
        return [SYMPTOMS[name].advice for name in new]


class Diagnoses:
    """The same for an objective's own figures. These are noisy, so their means over several updates are judged."""

    def __init__(self, diagnoses: Sequence[Diagnosis]) -> None:
        self.open = {each: deque[Totals](maxlen=each.updates) for each in diagnoses}
        self.updates = 0

    def observe(self, update: Totals, is_last: bool) -> Iterator[str]:
        self.updates += 1
        for diagnosis, latest in list(self.open.items()):
            latest.append(update)
            is_due = self.updates % diagnosis.updates == 0 or (is_last and diagnosis.also_at_end)
            if is_due and (advice := diagnosis.advice(sum(latest, Totals()).means)):
                del self.open[diagnosis]
                yield advice
