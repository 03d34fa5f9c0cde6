"""Varying what the model reads, so that on many passes over a small text it learns the language and not the text.

The chances are drawn from the run's seed, the batch's number and its content. So a resumed run, or one on more
processes, draws the same.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.source import GlobalBatch
from mindling.train.data.rows.examples import Tokens

# In the rest of the run, the model learns to expect only the tokens that the tokenizer really makes.
SPLITTING_UNTIL = 0.85


@dataclass(frozen=True)
class Augmenter:
    tokenizer: Tokenizer
    seed: int
    dropout: float
    token_splitting: float

    def micro_batches(self, batch: GlobalBatch, share_of_run: float) -> list[Batch]:
        splitting = self.token_splitting if share_of_run < SPLITTING_UNTIL else 0
        if not (splitting or self.dropout):
            return batch.micro_batches
        varied = []
        for each in batch.micro_batches:
            random = np.random.default_rng([self.seed, batch.index, int(each.ids.sum())])
            if splitting and each.examples:
                examples = [tuple(self._split(row, random) for row in example) for example in each.examples]
                each = Batch.of(examples, each.ids.shape[1], pin=each.ids.is_pinned())
            varied.append(replace(each, seed=int(random.integers(2**63))))
        return varied

    def _split(self, row: Tokens, random: np.random.Generator) -> Tokens:
        """The row keeps its length, so the shapes stay. The overflow is left out this time."""
        is_start = row.ids == self.tokenizer.start_id
        if not (row.trained | is_start)[1:].all():  # In a chat, the marks of what is trained would no longer fit.
            return row
        ids = split_tokens(row.ids, self.tokenizer.halves, self.token_splitting, random)
        trained = np.ones(len(ids), dtype=np.bool_)
        trained[ids == self.tokenizer.start_id] = row.trained[is_start]  # A packed row holds several texts.
        kept = slice(len(row.ids)) if random.random() < 0.5 else slice(-len(row.ids), None)
        ids, trained = ids[kept], trained[kept]
        trained[0] = False
        return Tokens(ids, trained)


def split_tokens(
    ids: NDArray[np.int32], halves: NDArray[np.int32], chance: float, random: np.random.Generator
) -> NDArray[np.int32]:
    """Undo each token's last merge by chance, and then its halves' in turn. The text stays the same (BPE-dropout)."""
    may_split = np.ones(len(ids), dtype=np.bool_)
    while (chosen := may_split & (halves[ids, 0] >= 0) & (random.random(len(ids)) < chance)).any():
        pairs = halves[ids[chosen]]
        ids, may_split = np.repeat(ids, 1 + chosen), np.repeat(chosen, 1 + chosen)
        ids[may_split] = pairs.flatten()
    return ids
