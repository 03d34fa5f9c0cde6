"""The metrics by which a finished model is judged, and their 95% intervals: how far each could move with other rows.

A metric is a function of sums over rows, so each row is kept as its terms of those sums. A row of NaN was not measured.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindling.text import repeated_share, words_of

Terms = NDArray[np.float64]
"""(rows, sums)."""
Z, MOST_GROUPS = 1.959964, 200
# Student's t for 1 to 4 degrees of freedom, where the series below is too low.
SMALL_T = (12.706, 4.303, 3.182, 2.776)
LONGEST_NGRAM, RECALL_WEIGHT = 6, 2  # The usual settings of chrF, which are sacrebleu's too.


def ratio(sums: Terms) -> float:
    return float(sums[0] / max(sums[1], 1))


@dataclass(frozen=True)
class Statistic:
    label: str
    template: str
    lower_is_better: bool
    value: Callable[[Terms], float] = ratio
    is_yes_or_no: bool = False
    """Whether each row is either 1 or 0 out of 1."""
    highest: float = math.inf
    needs_one_tokenizer: bool = False
    shown_as: Callable[[float], float] = float
    """Applied to the value and to both ends of its interval."""


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None
    """None for a single row."""
    rows: int


def estimate(statistic: Statistic, terms: Terms) -> Estimate | None:
    terms = terms[measured(terms)]
    if not (rows := len(terms)):
        return None
    value = statistic.value(terms.sum(axis=0))
    if statistic.is_yes_or_no:
        # Wilson's interval, which does not shrink to a point at 0 of 25.
        centre, half = value + Z**2 / (2 * rows), Z * math.sqrt(value * (1 - value) / rows + Z**2 / (4 * rows**2))
        low, high = ((centre + sign * half) / (1 + Z**2 / rows) for sign in (-1, 1))
        return Estimate(value, (min(max(low, 0), value), max(min(high, 1), value)), rows)
    if (margin := _jackknife_margin(statistic.value, terms)) is None:
        return Estimate(statistic.shown_as(value), None, rows)
    low, value, high = map(statistic.shown_as, (max(0, value - margin), value, min(statistic.highest, value + margin)))
    return Estimate(value, (low, high), rows)


def difference(statistic: Statistic, first: Terms, second: Terms) -> Estimate | None:
    """`second` minus `first` on the same rows. A row that is hard for both then adds no noise."""
    both = measured(first) & measured(second)
    if not (rows := int(both.sum())):
        return None
    width, terms = first.shape[1], np.hstack([first[both], second[both]])

    def gap(sums: Terms) -> float:
        return statistic.value(sums[width:]) - statistic.value(sums[:width])

    value = gap(terms.sum(axis=0))
    if statistic.is_yes_or_no:
        # Only the rows that changed count. Half a row is added to each outcome, or a few rows would seem certain.
        gains, losses = (float((terms[:, width] - terms[:, 0] == change).sum()) + 0.5 for change in (1, -1))
        count = rows + 2
        centre, half = (gains - losses) / count, Z * math.sqrt(gains + losses - (gains - losses) ** 2 / count) / count
        return Estimate(value, (min(max(centre - half, -1), value), max(min(centre + half, 1), value)), rows)
    margin = _jackknife_margin(gap, terms)
    return Estimate(
        value,
        None if margin is None else (max(value - margin, -statistic.highest), min(value + margin, statistic.highest)),
        rows,
    )


def difference_of_means(first: Sequence[float], second: Sequence[float]) -> tuple[float, tuple[float, float] | None]:
    """`second` minus `first`, for repeats with different seeds. One of each gives no interval.

    Two or three repeats say too little about a spread, so the two sides are taken to have the same one.
    """
    change = float(np.mean(second) - np.mean(first))
    freedom = len(first) + len(second) - 2
    if freedom == 0:
        return change, None
    variance = sum(len(values) * float(np.var(values)) for values in (first, second)) / freedom
    margin = _student_t(freedom) * math.sqrt(variance * (1 / len(first) + 1 / len(second)))
    return change, (change - margin, change + margin)


def measured(terms: Terms) -> NDArray[np.bool_]:
    return ~np.isnan(terms[:, 0])


def _jackknife_margin(value: Callable[[Terms], float], terms: Terms) -> float | None:
    """Leave out each group of rows in turn, and see how much the metric moves."""
    if (groups := min(len(terms), MOST_GROUPS)) < 2:
        return None
    total = terms.sum(axis=0)
    without = np.array([value(total - terms[group::groups].sum(axis=0)) for group in range(groups)])
    return _student_t(groups - 1) * math.sqrt((groups - 1) * without.var())


def _student_t(freedom: int) -> float:
    if freedom <= len(SMALL_T):
        return SMALL_T[freedom - 1]
    return Z + (Z**3 + Z) / (4 * freedom) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * freedom**2)


def _share(label: str, lower_is_better: bool = False, is_yes_or_no: bool = True) -> Statistic:
    return Statistic(label, "{:.1%}", lower_is_better, is_yes_or_no=is_yes_or_no, highest=1)


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def _ngram_counts(reply: str, wanted: str) -> list[float]:
    """For each length, the runs of characters in the reply, in the wanted answer and in both. Spaces are left out."""
    texts, counts = ["".join(text.split()) for text in (reply, wanted)], list[float]()
    for n in range(1, LONGEST_NGRAM + 1):
        written, needed = (Counter(text[at : at + n] for at in range(len(text) - n + 1)) for text in texts)
        counts += [written.total() if needed else 0, needed.total(), (written & needed).total()]
    return counts


def _chrf(sums: NDArray[np.float64]) -> float:
    """An F-score of the precision and the recall, each averaged over the lengths."""
    written, needed, shared = sums.reshape(-1, 3)[sums[::3] > 0].T
    if not shared.any():
        return 0.0
    precision, recall = np.mean(shared / written), np.mean(shared / needed)
    return float(100 * (1 + RECALL_WEIGHT**2) * precision * recall / (RECALL_WEIGHT**2 * precision + recall))


STATISTICS = {
    "loss": Statistic("loss", "{:.4f}", True, needs_one_tokenizer=True),
    "perplexity": Statistic("perplexity", "{:,.2f}", True, needs_one_tokenizer=True, shown_as=_perplexity),
    "bits_per_byte": Statistic("bits per byte", "{:.4f}", True, lambda sums: ratio(sums) / math.log(2)),
    "preference_accuracy": _share("prefers the chosen answer"),
    "pair_accuracy": _share("prefers the good sentence"),
    "reward_accuracy": _share("reward accuracy"),
    "exact_match": _share("exact match"),
    "chrf": Statistic("chrF", "{:.1f}", False, _chrf, highest=100),
    "stopped": _share("stops by itself"),
    "repetition": _share("repetition", lower_is_better=True, is_yes_or_no=False),
}


def answer_terms(reply: str, wanted: str, stopped: bool) -> dict[str, list[float]]:
    return {
        "exact_match": [words_of(reply) == words_of(wanted), 1],
        "chrf": _ngram_counts(reply, wanted),
        "stopped": [stopped, 1],
        "repetition": [repeated_share(reply), 1],
    }


def written(name: str, found: Estimate, signed: bool = False) -> str:
    template = STATISTICS[name].template.replace("{:", "{:+" if signed else "{:")
    interval = f" ({' to '.join(map(template.format, found.interval))})" if found.interval else ""
    return template.format(found.value) + interval
