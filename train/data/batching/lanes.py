"""The stream of micro-batches in one epoch.

The shuffled blocks are dealt into shards, the *lanes*, one for each micro-batch of an update. A lane works through its
blocks a pool at a time, and an update takes one micro-batch from every lane. Process r of N owns lanes r, r + N, and so
on. So the updates depend on the number of lanes but not on the number of processes, no process tokenizes another's
share, and two integers say where a lane stands.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.mixture import Mixture
from mindling.train.data.batching.pools import BatchMaker, Pool
from mindling.train.data.batching.workers import PoolWorkers
from mindling.train.data.files.blocks import BlockIds


@dataclass(frozen=True)
class LanePosition:
    """Where a lane stands, and what it has had to leave out of the first epoch."""

    pool: int = 0
    offset: int = 0
    bad_rows: int = 0
    dropped: int = 0
    truncated: int = 0
    order: int = 0
    """Which of the run's orders of data `pool` and `offset` count in. A migration begins another."""

    def carried_over(self, order: int, share: float, pools: int, size_of: Callable[[int], int]) -> "LanePosition":
        """The place that lies as far into an epoch of another order, so that the schedule goes on without a jump."""
        pool = int(share * pools)
        return replace(self, order=order, pool=pool, offset=int((share * pools - pool) * size_of(pool)))


@dataclass(frozen=True)
class HeadStart:
    """How far the model had read this very text, in the run that made it. A new run goes on in that run's order."""

    passes: float = 0.0
    seed: int | None = None

    @property
    def epoch(self) -> int:
        return int(self.passes)

    @property
    def share(self) -> float:
        """Of that epoch."""
        return self.passes - self.epoch


class Lane:
    """Its position is always that of its next micro-batch. Only making a lane and `take` wait for data, or move it."""

    def __init__(self, stream: "Stream", index: int, plan: list[BlockIds], position: LanePosition) -> None:
        self.stream, self.index, self.plan, self.position = stream, index, plan, position
        self._open_pool()

    def take(self) -> Batch:
        if self.finished():
            return self.stream.empty_batch
        if self.position.offset == 0:
            self._count_left_out()
        batch = self.pool.batches[self.position.offset]
        self.position = replace(self.position, offset=self.position.offset + 1)
        if self.position.offset == len(self.pool.batches):
            self.position = replace(self.position, pool=self.position.pool + 1, offset=0)
            self._open_pool()
        return batch

    def finished(self) -> bool:
        return self.position.pool >= len(self.plan)

    def share_done(self) -> float:
        if self.finished():
            return 1.0
        return (self.position.pool + self.position.offset / self.batches_in_pool()) / len(self.plan)

    def batches_in_pool(self) -> int:
        return 0 if self.finished() else len(self.pool.batches)

    def _open_pool(self) -> None:
        """Wait for the pool that holds the next micro-batch, passing any that holds none."""
        while not self.finished():
            self.pool = self.stream.fetch(self.index, self.plan, self.position.pool)
            if self.position.offset < len(self.pool.batches):
                return
            if not self.pool.batches:
                self._count_left_out()
            self.position = replace(self.position, pool=self.position.pool + 1, offset=0)

    def _count_left_out(self) -> None:
        if self.stream.epoch == 0:
            self.stream.maker.reader.report(self.pool.rows.problems)
            self.stream.maker.reader.report_unused(self.pool.rows.unused, self.pool.rows.left_out, every_process=True)
            self.position = replace(
                self.position,
                bad_rows=self.position.bad_rows + len(self.pool.rows.problems),
                dropped=self.position.dropped + self.pool.too_long["dropped"],
                truncated=self.position.truncated + self.pool.too_long["truncated"],
            )


class Stream:
    """The lanes that one process owns. Each lane's next pool is made in the background while it uses this one."""

    def __init__(
        self,
        maker: BatchMaker,
        lane_count: int,
        seed: int,
        rank: int = 0,
        processes: int = 1,
        *,
        workers: int = 0,
        epochs: float = 0,
        mixture: Mixture | None = None,
        order: int = 0,
        head_start: HeadStart | None = None,
    ) -> None:
        """`workers` are processes that tokenize. Up to `epochs`, each epoch's first pools are made ahead of time."""
        self.maker, self.lane_count, self.seed, self.mixture = maker, lane_count, seed, mixture
        self.head_start = head_start or HeadStart()
        if self.head_start.seed is not None:
            self.seed = self.head_start.seed
        self.owned, self.order = range(rank, lane_count, processes), order
        self.micro_batches_each = -(-lane_count // processes)
        self.empty_batch = Batch.of([], maker.max_seq_len)
        self.workers, self.epochs = PoolWorkers(maker, workers), epochs
        # Enough pools to keep every worker busy, however few lanes this process has.
        self.pools_ahead = max(1, -(-workers // max(1, len(self.owned))))
        self.prefetched: dict[tuple[int, int, int], Future[Pool]] = {}
        """By epoch, lane and pool."""
        self.epoch = 0
        self.lanes: list[Lane] = []

    def seek(self, epoch: int, positions: Sequence[LanePosition]) -> None:
        """Go straight to a position in an epoch, reading nothing that lies before it."""
        for key in [key for key in self.prefetched if key[0] != epoch or key[2] != positions[key[1]].pool]:
            self.prefetched.pop(key).cancel()
        self.epoch, plans = epoch, self._plans(epoch)
        for index, plan in plans.items():
            self._prefetch(epoch, index, plan, positions[index].pool)
        self.lanes = [Lane(self, index, plan, positions[index]) for index, plan in plans.items()]

    def carried_over(self, epoch: int, share: float, positions: Sequence[LanePosition]) -> list[LanePosition]:
        """For positions that were saved in another order of data."""
        moved = list(positions)
        for index, plan in self._plans(epoch).items():
            moved[index] = moved[index].carried_over(self.order, share, len(plan), partial(self._batches_in, plan))
        return moved

    def next_micro_batches(self) -> list[Batch]:
        """One from each lane. Every process gets equally many, or they would wait for each other."""
        batches = [lane.take() for lane in self.lanes]
        return batches + [self.empty_batch] * (self.micro_batches_each - len(batches))

    def fetch(self, lane: int, plan: list[BlockIds], pool: int) -> Pool:
        for wanted in range(pool, pool + self.pools_ahead + 1):
            self._prefetch(self.epoch, lane, plan, wanted)
        if pool == len(plan) - 1 and self.epoch + 1 < self.epochs:
            self._prefetch(self.epoch + 1, lane, self._plans(self.epoch + 1)[lane], 0)
        return self.prefetched.pop((self.epoch, lane, pool)).result()

    def close(self) -> None:
        self.workers.close()

    def deal(self, epoch: int, lanes: int) -> list[BlockIds]:
        """An epoch's shuffled blocks, shared among this many lanes."""
        blocks, epoch = self.maker.reader.blocks, self.head_start.epoch + epoch
        if self.mixture is not None:
            return self.mixture.deal(blocks, self.seed, epoch, lanes)
        order = blocks.shuffled(self.seed, epoch)
        return [order[index::lanes] for index in range(lanes)]

    def _plans(self, epoch: int) -> dict[int, list[BlockIds]]:
        """The blocks of each pool of each lane."""
        dealt = self.deal(epoch, self.lane_count)
        return {index: self.maker.reader.blocks.cut(dealt[index], self.maker.pool_bytes) for index in self.owned}

    def _batches_in(self, plan: list[BlockIds], pool: int) -> int:
        return len(self.maker.pool(plan[pool], 0).batches)

    def _prefetch(self, epoch: int, lane: int, plan: list[BlockIds], pool: int) -> None:
        if pool < len(plan) and (key := (epoch, lane, pool)) not in self.prefetched:
            self.prefetched[key] = self.workers.submit(plan[pool], self.seed, self.head_start.epoch + epoch, lane, pool)
