"""A lookup by spelling: the least that a bot has to beat. One by meaning does far better, as docs/bots.md shows."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from mindling.train.answers.questions import Question

# Each character of the known questions takes about a hundred bytes while they are indexed.
MOST_CHARACTERS = 1_000_000


class Lookup:
    """Answers a question as the data answers the one that is spelled most like it."""

    def __init__(self, known: Sequence[Question]) -> None:
        starts = accumulate((len(each.text) for each in known), initial=0)
        self.known = [each for each, start in zip(known, starts, strict=False) if start < MOST_CHARACTERS]
        self.index = SpellingIndex([each.text for each in self.known])

    def answer(self, question: str) -> str:
        """Empty if no known question has anything in common with it."""
        nearest = self.index.nearest(question)
        return "" if nearest is None else self.known[nearest].answer


class SpellingIndex:
    """Finds the most similar of some texts, by TF-IDF on runs of 3 to 5 characters."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.size = len(texts)
        # A run that few texts have says the most about which one is meant.
        having = Counter(run for text in texts for run in _runs_in(text))
        self.rarity = {run: 1 + math.log((1 + len(texts)) / (1 + number)) for run, number in having.items()}
        numbers, weights = defaultdict[str, list[int]](list), defaultdict[str, list[float]](list)
        for number, text in enumerate(texts):
            for run, weight in self._unit_vector(text).items():
                numbers[run].append(number)
                weights[run].append(weight)
        self.postings = {run: (np.array(numbers[run]), np.array(weights[run])) for run in numbers}
        """For each run, the texts that have it, and its weight in each."""

    def nearest(self, text: str) -> int | None:
        """None if it has nothing in common with any."""
        similarities = np.zeros(self.size)
        for run, weight in self._unit_vector(text).items():
            numbers, their_weights = self.postings[run]
            similarities[numbers] += weight * their_weights
        return int(similarities.argmax()) if similarities.any() else None

    def _unit_vector(self, text: str) -> dict[str, float]:
        weights = {run: count * self.rarity[run] for run, count in _runs_in(text).items() if run in self.rarity}
        length = math.hypot(*weights.values())
        return {run: weight / length for run, weight in weights.items()}


def _runs_in(text: str) -> Counter[str]:
    text = f" {' '.join(text.lower().split())} "
    return Counter(text[at : at + size] for size in (3, 4, 5) for at in range(len(text) - size + 1))
