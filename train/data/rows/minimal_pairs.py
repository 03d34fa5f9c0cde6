"""Minimal pairs, for `mindling eval`: two sentences with no prompt, of which only the first is good language."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.rows.by_columns import ByColumns
from mindling.train.data.rows.examples import BadRowError, Encoded, Tokens, require_text
from mindling.train.data.rows.fields import Fields, Taken
from mindling.train.data.rows.markers import turns_in

MINIMAL_PAIRS = "minimal_pairs"
BLIMP_KEYS = ("sentence_good", "sentence_bad")  # ZhoBLiMP has them too.
UNSPACED_SCRIPT = re.compile("[\u0e00-\u0e7f\u3040-\u9fff]")  # Thai, Japanese and Chinese.


class MinimalPair(NamedTuple):
    good: str
    bad: str


class MinimalPairs(ByColumns[MinimalPair]):
    stage, needs = MINIMAL_PAIRS, ("chosen", "rejected")

    def parse_fields(self, fields: Fields) -> MinimalPair:
        if any(fields.keys_of(role) for role in ("prompt", "input", "messages")):
            raise BadRowError("the row has a prompt, and a minimal pair has none")
        is_blimp = fields.has(*BLIMP_KEYS)
        good = fields.take("chosen") or fields.pop(BLIMP_KEYS[0])
        bad = fields.take("rejected") or fields.pop(BLIMP_KEYS[1])
        if good is None or bad is None:
            keys = " and ".join(map(repr, BLIMP_KEYS))
            raise BadRowError(f"a minimal pair needs {keys}, or 'chosen' and 'rejected' ({fields.keys_found()})")
        if is_blimp:
            fields.left.clear()  # Its other keys are labels, and parts of the same two sentences.
        return MinimalPair(_sentence(good), _sentence(bad))

    def describe(self, row: Any) -> str:
        fields = Fields.of_row(row, self.columns)
        self.parse_fields(fields)
        return fields.keys_taken()

    def texts(self, record: MinimalPair) -> list[str]:
        return list(record)

    def encode(self, records: Sequence[MinimalPair], tokenizer: Tokenizer, max_seq_len: int) -> Encoded:
        """As lm-eval has it: the start token, a space in a language that uses spaces, the sentence, and no end."""
        encoded = Encoded()
        for pair in records:
            space = "" if UNSPACED_SCRIPT.search(pair.good) else " "
            good, bad = tokenizer.encode_batch([space + sentence for sentence in pair])
            if max(len(good), len(bad)) >= max_seq_len:
                encoded.dropped += 1  # The part that is cut off might be the one that differs.
            else:
                encoded.examples.append((_after_start(good, tokenizer), _after_start(bad, tokenizer)))
        return encoded


def _sentence(taken: Taken) -> str:
    text = require_text(taken.value, repr(taken.key))
    if not text.strip():
        raise BadRowError(f"{taken.key!r} is empty")
    if turns_in(text):
        raise BadRowError(f"{taken.key!r} is a conversation, not a sentence")
    return text


def _after_start(ids: list[int], tokenizer: Tokenizer) -> Tokens:
    return Tokens(np.array([tokenizer.start_id, *ids], dtype=np.int32), np.array([False] + [True] * len(ids)))
