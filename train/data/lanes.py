"""The stream of micro-batches that feeds the loop.

Each epoch, the shuffled blocks are dealt to *lanes*, one for each micro-batch of an update. A lane works through its
blocks a *pool* at a time: read, tokenize, group by length, shuffle the groups. An update takes one micro-batch from
every lane, and process r of N owns lanes r, r + N, ... So the updates depend on the number of lanes but not on the
number of processes, nobody tokenizes another's share, and a lane's place is two integers.
"""

from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.batches import Batch, group_examples
from mindling.train.data.blocks import BlockIds, seeded
from mindling.train.data.reader import Problem, Reader

# About 80 micro-batches of text: enough to find close lengths, and quick to tokenize at the start.
POOL_BYTES_PER_POSITION = 256
SMALLEST_POOL, LARGEST_POOL = 128 << 10, 4 << 20


@dataclass(frozen=True)
class Place:
    """Where a lane stands, and what it has had to leave out of the first epoch."""

    pool: int = 0
    offset: int = 0
    bad_rows: int = 0
    dropped: int = 0
    truncated: int = 0


@dataclass(frozen=True)
class Pool:
    batches: list[Batch]
    problems: list[Problem]
    dropped: int
    truncated: int


@dataclass(frozen=True)
class BatchMaker:
    reader: Reader
    tokenizer: Tokenizer
    batch_size: int
    max_seq_len: int
    held_out: Collection[int] = ()
    pin_memory: bool = False

    @property
    def pool_bytes(self) -> int:
        return min(max(POOL_BYTES_PER_POSITION * self.batch_size * self.max_seq_len, SMALLEST_POOL), LARGEST_POOL)

    def pool(self, ids: BlockIds, *seed: int) -> Pool:
        rows = self.reader.read(ids)
        records = [record for record in rows.records if self.reader.content_hash(record) not in self.held_out]
        encoded = self.reader.format.encode(records, self.tokenizer, self.max_seq_len)
        groups = group_examples(encoded.examples, self.batch_size, self.max_seq_len)
        order = seeded(*seed).permutation(len(groups))
        batches = [Batch.of(groups[index], self.max_seq_len, self.pin_memory) for index in order]
        return Pool(batches, rows.problems, encoded.dropped, encoded.truncated)


class Lane:
    """One lane in one epoch. It keeps the pool in use, and has the next one made in the background."""

    def __init__(self, stream: "Stream", index: int, plan: list[BlockIds], place: Place) -> None:
        self.stream, self.index, self.plan, self.place = stream, index, plan, place
        self.pools: dict[int, Future[Pool]] = {}
        self.entered = place.pool if place.offset else -1
        self._order(place.pool)

    def finished(self) -> bool:
        """Moves past pools that are used up, so that the end is known before a batch is asked for."""
        while self.place.pool < len(self.plan):
            pool = self.pools[self.place.pool].result()
            self._order(self.place.pool + 1)
            if self.place.offset < len(pool.batches):
                return False
            self._enter(pool)
            del self.pools[self.place.pool]
            self.place = replace(self.place, pool=self.place.pool + 1, offset=0)
        return True

    def take(self) -> Batch:
        if self.finished():
            return self.stream.empty_batch
        pool = self.pools[self.place.pool].result()
        self._enter(pool)
        self.place = replace(self.place, offset=self.place.offset + 1)
        return pool.batches[self.place.offset - 1]

    def share_done(self) -> float:
        if self.finished():
            return 1.0
        return (self.place.pool + self.place.offset / self.batches_in_pool()) / len(self.plan)

    def batches_in_pool(self) -> int:
        return 0 if self.finished() else len(self.pools[self.place.pool].result().batches)

    def _enter(self, pool: Pool) -> None:
        if self.entered != self.place.pool and self.stream.epoch == 0:
            self.stream.maker.reader.report(pool.problems)
            self.place = replace(
                self.place,
                bad_rows=self.place.bad_rows + len(pool.problems),
                dropped=self.place.dropped + pool.dropped,
                truncated=self.place.truncated + pool.truncated,
            )
        self.entered = self.place.pool

    def _order(self, pool: int) -> None:
        if pool < len(self.plan) and pool not in self.pools:
            seed = (self.stream.seed, self.stream.epoch, self.index, pool)
            self.pools[pool] = self.stream.workers.submit(self.stream.maker.pool, self.plan[pool], *seed)


class Stream:
    """The lanes that one process owns."""

    def __init__(self, maker: BatchMaker, lane_count: int, seed: int, rank: int = 0, processes: int = 1) -> None:
        self.maker, self.lane_count, self.seed = maker, lane_count, seed
        self.owned = range(rank, lane_count, processes)
        self.window_size = -(-lane_count // processes)
        self.empty_batch = Batch.of([], maker.max_seq_len)
        # `tokenizers` spreads each pool over the cores, outside Python's lock. The second thread parses meanwhile.
        self.workers = ThreadPoolExecutor(2, thread_name_prefix="tokenize")
        self.epoch = 0
        self.lanes: list[Lane] = []

    def seek(self, epoch: int, places: Sequence[Place]) -> None:
        """Go straight to a place in an epoch, reading nothing that lies before it."""
        self._cancel()
        self.epoch, blocks = epoch, self.maker.reader.blocks
        order = blocks.shuffled(self.seed, epoch)
        plans = {index: blocks.cut(order[index :: self.lane_count], self.maker.pool_bytes) for index in self.owned}
        self.lanes = [Lane(self, index, plan, places[index]) for index, plan in plans.items()]

    def next_window(self) -> list[Batch]:
        """One micro-batch from each lane. Every process gets equally many, or they would wait for each other."""
        batches = [lane.take() for lane in self.lanes]
        return batches + [self.empty_batch] * (self.window_size - len(batches))

    def close(self) -> None:
        self.workers.shutdown(cancel_futures=True)

    def _cancel(self) -> None:
        for lane in self.lanes:
            for pool in lane.pools.values():
                pool.cancel()
