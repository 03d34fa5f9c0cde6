"""Varying what the model reads, so that on many passes over a small text it learns the language and not the text.

The chances are drawn from the run's seed, the batch's number and its content. So a resumed run, or one on more
processes, draws the same.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from accelerate.utils import gather_object
from numpy.typing import NDArray

from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.source import GlobalBatch
from mindling.train.data.rows.examples import Tokens

# In the rest of the run, the model learns to expect only the tokens that the tokenizer really makes.
VARYING_UNTIL = 0.85
# BPE makes the commonest tokens first. This share of the vocabulary carries the grammar, and is never renamed.
COMMON_SHARE = 0.25
# The tokens of a new name. A name that the tokenizer has never met is spelled with about as many.
SHORTEST_NAME, LONGEST_NAME = 2, 4


@dataclass(frozen=True)
class Augmenter:
    tokenizer: Tokenizer
    seed: int
    dropout: float
    token_splitting: float
    token_renaming: float

    def vary(self, batch: GlobalBatch, share_of_run: float) -> GlobalBatch:
        if not (self.token_splitting or self.token_renaming or self.dropout):
            return batch
        varies_tokens = bool(self.token_splitting or self.token_renaming) and share_of_run < VARYING_UNTIL
        varied = []
        for each in batch.micro_batches:
            random = np.random.default_rng([self.seed, batch.index, int(each.ids.sum())])
            if varies_tokens and each.examples:
                each = self._vary_tokens(each, random)
            varied.append(replace(each, seed=int(random.integers(2**63))))
        count = batch.count
        if varies_tokens and self.token_renaming:
            # It leaves fewer targets, and the loss is the mean over those that are left.
            count = sum(gather_object([len(each.targets) for each in varied]))
        return replace(batch, micro_batches=varied, count=count)

    def _vary_tokens(self, batch: Batch, random: np.random.Generator) -> Batch:
        examples = batch.examples
        if self.token_splitting:
            examples = [tuple(self._split(row, random) for row in example) for example in examples]
        if self.token_renaming:
            in_batch = np.unique(batch.ids.numpy())
            pieces = in_batch[self.tokenizer.token_bytes[in_batch] > 0]  # Special tokens stand for no text.
            examples = [tuple(self._rename(row, pieces, random) for row in example) for example in examples]
        return Batch.of(examples, batch.ids.shape[1], pin=batch.ids.is_pinned())

    def _is_plain_text(self, row: Tokens) -> bool:
        """A chat is not varied, since its marks of what is trained would no longer fit."""
        is_start = row.ids == self.tokenizer.start_id
        return bool((row.trained | is_start)[1:].all())

    def _split(self, row: Tokens, random: np.random.Generator) -> Tokens:
        """The row keeps its length, so the shapes stay. The overflow is left out this time."""
        if not self._is_plain_text(row):
            return row
        is_start = row.ids == self.tokenizer.start_id
        ids = split_tokens(row.ids, self.tokenizer.halves, self.token_splitting, random)
        trained = np.ones(len(ids), dtype=np.bool_)
        trained[ids == self.tokenizer.start_id] = row.trained[is_start]  # A packed row holds several texts.
        kept = slice(len(row.ids)) if random.random() < 0.5 else slice(-len(row.ids), None)
        ids, trained = ids[kept], trained[kept]
        trained[0] = False
        return Tokens(ids, trained)

    def _rename(self, row: Tokens, pieces: NDArray[np.int64], random: np.random.Generator) -> Tokens:
        """Give some of the rare tokens that the row repeats a new name, made of random `pieces`.

        A model that knows its text's names by heart stops looking them up in the context, and then fails on the names
        of any other text. A new name can only be predicted by copying it from earlier in the row.
        """
        if not self._is_plain_text(row):
            return row
        tokens, counts = np.unique(row.ids, return_counts=True)
        is_rare = tokens >= COMMON_SHARE * self.tokenizer.vocab_size
        is_text = self.tokenizer.token_bytes[tokens] > 0
        by_chance = random.random(len(tokens)) < self.token_renaming
        names = {}
        for token in tokens[(counts > 1) & is_rare & is_text & by_chance].tolist():
            length = random.integers(SHORTEST_NAME, LONGEST_NAME + 1)
            names[token] = random.choice(pieces, length).tolist()
        renamed = rename_tokens(row, names)
        return renamed if renamed.trained.any() else row


def rename_tokens(row: Tokens, names: Mapping[int, list[int]]) -> Tokens:
    """The row keeps its length. Nothing could predict a name where it first stands, so there it is no target."""
    ids: list[int] = []
    trained: list[bool] = []
    still_unknown = set(names)
    for token, is_trained in zip(row.ids.tolist(), row.trained.tolist(), strict=True):
        name = names.get(token, [token])
        ids += name
        trained += [is_trained and token not in still_unknown] * len(name)
        still_unknown.discard(token)
    length = len(row.ids)
    return Tokens(np.array(ids[:length], dtype=np.int32), np.array(trained[:length]))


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
