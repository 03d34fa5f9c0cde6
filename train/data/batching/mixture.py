"""`--data_weights`: reading each source as often as gives it its share of the trained tokens.

An epoch holds as many tokens as all the sources together, so the weights do not change the length of a run. Each source
is an endless series of shuffled passes, and an epoch goes on in it where the one before has stopped.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mindling.errors import MindlingError
from mindling.train.data.batching.pools import BatchMaker
from mindling.train.data.files.blocks import BlockIds, Blocks, seeded

SAMPLE_BYTES = 2_000_000
MOST_BLOCKS = 50_000_000
MANY_REPEATS = 10


@dataclass(frozen=True)
class Mixture:
    shares: list[float]
    passes: list[float]
    """How often each entry of `--data_path` is read in one epoch."""

    @classmethod
    def of(cls, maker: BatchMaker, weights: Sequence[float]) -> Self:
        """A source's tokens are counted in a sample, which is always the same."""
        blocks, tokens = maker.reader.blocks, []
        for entry, name in enumerate(maker.reader.inputs.entries):
            ids = blocks.sample(SAMPLE_BYTES, entry)
            if not (found := sum(int(group.trained.sum()) for group in maker.tokenize(ids, 0)[0])):
                raise MindlingError(f"{name} has a weight, but nothing to train on. `mindling inspect` shows why.")
            tokens.append(found * len(blocks.in_order(entry)) / len(ids))
        shares = [weight / sum(weights) for weight in weights]
        passes = [share * sum(tokens) / own for share, own in zip(shares, tokens, strict=True)]
        if sum(count * len(blocks.in_order(entry)) for entry, count in enumerate(passes)) > MOST_BLOCKS:
            raise MindlingError(f"--data_weights would repeat a source {max(passes):,.0f} times. Give it less weight.")
        return cls(shares, passes)

    def deal(self, blocks: Blocks, seed: int, epoch: int, lanes: int) -> list[BlockIds]:
        """Each lane's blocks for one epoch, with every source spread evenly from its first block to its last."""
        taken = [self._of_epoch(blocks, seed, epoch, entry) for entry in range(len(self.passes))]
        dealt = []
        for lane in range(lanes):
            parts = [ids[(lane + entry) % lanes :: lanes] for entry, ids in enumerate(taken)]
            places = np.concatenate([(np.arange(len(part)) + 0.5) / max(len(part), 1) for part in parts])
            dealt.append(np.concatenate(parts)[np.argsort(places, kind="stable")])
        return dealt

    def lines(self, names: Sequence[str], epochs: float | None) -> Iterator[str]:
        for number, (name, share, passes) in enumerate(zip(names, self.shares, self.passes, strict=True), start=1):
            often = f"{passes:,.3g} times in each epoch" if passes < 100 else f"{passes:,.0f} times in each epoch"
            often += f", {passes * epochs:,.1f} in all" if epochs not in (None, 1) and epochs else ""
            caution = " (so often that it will be learned by heart)" if passes * (epochs or 1) > MANY_REPEATS else ""
            yield f"Source {number:<4}{name}: {share:.1%} of the trained tokens, read {often}{caution}"

    def _of_epoch(self, blocks: Blocks, seed: int, epoch: int, entry: int) -> BlockIds:
        ids = blocks.in_order(entry)
        start, end = (round(each * self.passes[entry] * len(ids)) for each in (epoch, epoch + 1))
        first, last = start // len(ids), end // len(ids)
        series = np.concatenate([seeded(seed, entry, number).permutation(ids) for number in range(first, last + 1)])
        return series[start - first * len(ids) : end - first * len(ids)]
