"""The figures by which a finished model is judged."""

import math
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from mindling.judge.intervals import Estimate, Statistic, ratio
from mindling.text import repeated_share, words_of

LONGEST_NGRAM, RECALL_WEIGHT = 6, 2  # The usual settings of chrF, which are sacrebleu's too.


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
