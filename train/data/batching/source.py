"""The source of updates: it owns the lanes and the epochs, and tells the loop what to train on next."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

from accelerate.utils import gather_object

from mindling.errors import MindlingError
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.lanes import LanePosition, Stream

Part = TypeVar("Part")
PLAN_SAMPLE_BYTES = 1 << 20


class SourceError(MindlingError):
    """The next batch cannot be made. All that came before it is sound."""


def gather_or_stop(ours: Part | str) -> list[Part]:
    """Every process's part. A text is a failure: one process alone may fail, and all have to stop and save."""
    parts: list[Part] = gather_object([ours])
    if failures := [part for part in parts if isinstance(part, str)]:
        raise SourceError(failures[0])
    return parts


@dataclass(frozen=True)
class DataPosition:
    """How far a run has come in its data."""

    lanes: list[LanePosition]
    batch_index: int = 0
    """Global batches taken so far. It runs ahead of the step when an update is skipped."""
    epoch: int = 0
    epochs_done: float = 0.0
    kept: dict[str, Any] | None = None
    """As JSON, what the source has made and will hand out again: GRPO's replies, under --num_iterations."""

    @property
    def share_of_epoch(self) -> float:
        return self.epochs_done - self.epoch


@dataclass(frozen=True)
class GlobalBatch:
    """The data of one update. The numbers cover all processes, so that all of them decide alike."""

    index: int
    micro_batches: list[Batch]
    """This process's part."""
    count: int
    """What the loss is averaged over: targets, or for DPO pairs. With 0, there is nothing to train on."""
    tokens: int
    real_positions: int
    total_positions: int
    position_after: DataPosition
    waited_seconds: float
    tokens_by_source: tuple[int, ...] = ()


class UpdateSource(Protocol):
    def seek(self, position: DataPosition) -> None:
        """Make the batch at `position` the next one. This comes before the first `next`, and after each rollback."""

    def next(self, skip: Collection[int] = ()) -> GlobalBatch:
        """The next batch. If its index is in `skip`, it is passed with a count of 0."""

    def peek(self) -> Batch:
        """One real micro-batch, the same on every process. The position does not move."""

    def updates_per_epoch(self) -> int:
        """An estimate, for the plan that a run shows at its start."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class _Part:
    """What one process tells the others about its part of a batch."""

    sizes: tuple[int, int, int, int]
    lanes: dict[int, LanePosition]
    share_done: float
    tokens_by_source: list[tuple[int, ...]]


@dataclass
class FileSource:
    """Updates from the user's files, epoch after epoch."""

    stream: Stream
    count: Callable[[Batch], int]
    position: DataPosition = field(init=False)

    def seek(self, position: DataPosition) -> None:
        if position.lanes[0].order != self.stream.order:
            share = position.share_of_epoch + self.stream.head_start.share
            lanes = self.stream.carried_over(position.epoch, share, position.lanes)
            position = replace(position, lanes=lanes)
        self.position = position
        self.stream.seek(position.epoch, position.lanes)

    def next(self, skip: Collection[int] = ()) -> GlobalBatch:
        started, before = time.perf_counter(), self.position
        try:
            if self.stream.epoch != before.epoch:
                self.seek(before)
            micro_batches = self.stream.next_micro_batches()
            ours: _Part | str = self._part(micro_batches)
        except (MindlingError, OSError) as error:
            ours = str(error)
        waited, parts = time.perf_counter() - started, gather_or_stop(ours)
        count, tokens, real, total = map(sum, zip(*(part.sizes for part in parts), strict=True))

        lanes = {index: position for part in parts for index, position in part.lanes.items()}
        share_done = min(part.share_done for part in parts)  # An epoch lasts as long as its slowest lane.
        epochs_done = max(0.0, before.epoch + share_done - self.stream.head_start.share)
        after = DataPosition([lanes[i] for i in sorted(lanes)], before.batch_index + 1, before.epoch, epochs_done)
        if share_done == 1:
            if not count and before.batch_index == 0 and not self.stream.head_start.share:
                raise MindlingError("The data holds nothing to train on. `mindling inspect` shows why.")
            after = replace(
                after, epoch=before.epoch + 1, lanes=[replace(lane, pool=0, offset=0) for lane in after.lanes]
            )
        self.position = after
        count = 0 if before.batch_index in skip else count
        by_source = tuple(map(sum, zip(*(each for part in parts for each in part.tokens_by_source), strict=True)))
        return GlobalBatch(before.batch_index, micro_batches, count, tokens, real, total, after, waited, by_source)

    def peek(self) -> Batch:
        ours = [lane.pool.batches[lane.position.offset] for lane in self.stream.lanes if not lane.finished()]
        return max(gather_object(ours[:1]), key=self.count, default=self.stream.empty_batch)

    def updates_per_epoch(self) -> int:
        """Exact for small data. For more, the pools that have not been tokenized are judged by some that have."""
        maker, lanes, block_bytes = self.stream.maker, self.stream.lanes, self.stream.maker.reader.blocks.block_bytes
        count = -(-PLAN_SAMPLE_BYTES // (maker.pool_bytes * self.stream.lane_count))
        known = [
            [lane.pool if n == lane.position.pool else maker.pool(ids, 0) for n, ids in enumerate(lane.plan[:count])]
            for lane in lanes
        ]
        sizes = gather_object([(len(pool.batches), pool.rows.size_bytes) for pools in known for pool in pools])
        batches_per_byte = sum(batches for batches, _ in sizes) / max(1, sum(size for _, size in sizes))
        lengths = [
            sum(len(pool.batches) for pool in pools) + batches_per_byte * block_bytes * sum(map(len, lane.plan[count:]))
            for lane, pools in zip(lanes, known, strict=True)
        ]
        return round(float(max(gather_object(lengths))))

    def close(self) -> None:
        self.stream.close()

    def _part(self, micro_batches: list[Batch]) -> _Part:
        sizes = (
            sum(map(self.count, micro_batches)),
            sum(len(batch.targets) for batch in micro_batches),
            sum(batch.real_positions for batch in micro_batches),
            sum(batch.total_positions for batch in micro_batches),
        )
        lanes = self.stream.lanes
        share_done = min((lane.share_done() for lane in lanes), default=1.0)
        by_source = [batch.tokens_by_source for batch in micro_batches if batch.tokens_by_source]
        return _Part(sizes, {lane.index: lane.position for lane in lanes}, share_done, by_source)
