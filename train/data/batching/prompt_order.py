"""The order of GRPO's prompts. Reading them costs little beside answering them, so every process reads them all."""

from dataclasses import replace
from typing import Any

from mindling.train.data.batching.lanes import Stream
from mindling.train.data.batching.source import DataPosition
from mindling.train.data.files.blocks import BlockIds, seeded
from mindling.train.data.rows.reader import Rows


class PromptOrder:
    """It goes through a stream's shuffled blocks as a single lane, whose position is the first in a `DataPosition`."""

    def __init__(self, stream: Stream) -> None:
        self.stream, self.reader = stream, stream.maker.reader
        self.plans: dict[int, list[BlockIds]] = {}
        self.pools: dict[tuple[int, int], tuple[list[Any], Rows, int]] = {}
        """Only the latest of each is kept."""

    def take(self, count: int, position: DataPosition) -> tuple[list[Any], DataPosition]:
        """Fewer at the end of an epoch."""
        epoch, lane, plan, taken = position.epoch, position.lanes[0], self._plan(position.epoch), list[Any]()
        if lane.order != self.stream.order:
            lane = lane.carried_over(
                self.stream.order, position.share_of_epoch, len(plan), lambda pool: len(self._pool(epoch, pool)[0])
            )
        share = 0.0
        while len(taken) < count and lane.pool < len(plan):
            records, rows, dropped = self._pool(epoch, lane.pool)
            if epoch == 0 == lane.offset:
                self.reader.report(rows.problems if self.stream.owned.start == 0 else [])
                self.reader.report_unused(rows.unused, rows.left_out)
                lane = replace(lane, bad_rows=lane.bad_rows + len(rows.problems), dropped=lane.dropped + dropped)
            end = lane.offset + count - len(taken)
            taken += records[lane.offset : end]
            lane = replace(lane, offset=end) if end < len(records) else replace(lane, pool=lane.pool + 1, offset=0)
            share = (lane.pool + lane.offset / max(len(records), 1)) / len(plan)
        epochs_done = epoch + share
        if lane.pool == len(plan):
            epoch, lane = epoch + 1, replace(lane, pool=0)
        return taken, replace(position, lanes=[lane, *position.lanes[1:]], epoch=epoch, epochs_done=epochs_done)

    def fits(self, record: Any) -> bool:
        maker = self.stream.maker
        return bool(self.reader.format.encode([record], maker.tokenizer, maker.max_seq_len).examples)

    def prompts_per_epoch(self) -> float:
        """Judging by the first pool."""
        plan = self._plan(0)
        return len(self._pool(0, 0)[0]) * sum(map(len, plan)) / len(plan[0])

    def _plan(self, epoch: int) -> list[BlockIds]:
        if epoch not in self.plans:
            (dealt,) = self.stream.deal(epoch, lanes=1)
            self.plans = {epoch: self.reader.blocks.cut(dealt, self.stream.maker.pool_bytes)}
        return self.plans[epoch]

    def _pool(self, epoch: int, pool: int) -> tuple[list[Any], Rows, int]:
        """The records to train on, all that was read, and how many were too long."""
        if (epoch, pool) not in self.pools:
            maker, rows = self.stream.maker, self.reader.read(self._plan(epoch)[pool])
            ours = [record for record in rows.records if not self.reader.is_held_out(record, maker.held_out)]
            fit = list(filter(self.fits, ours))
            shuffled = [fit[index] for index in seeded(self.stream.seed, epoch, pool).permutation(len(fit))]
            self.pools = {(epoch, pool): (shuffled, rows, len(ours) - len(fit))}
        return self.pools[epoch, pool]
