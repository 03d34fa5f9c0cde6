"""GRPO's source of updates. It takes some prompts, lets the model answer each several times, and scores the replies."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any, TypeVar, cast

import numpy as np
import torch
import xxhash
from accelerate.utils import gather_object
from numpy.typing import NDArray

from mindling.errors import MindlingError
from mindling.model.generator import DamagedWeightsError
from mindling.model.gpt import GPT
from mindling.tokenizer.chat import ChatFormat
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.lanes import Stream
from mindling.train.data.batching.prompt_order import PromptOrder
from mindling.train.data.batching.rollouts import Rollout, RolloutBatch
from mindling.train.data.batching.source import DataPosition, GlobalBatch, SourceError, gather_or_stop
from mindling.train.data.rows.tasks import Task, Tasks
from mindling.train.objectives.base import Totals
from mindling.train.objectives.policy import log_probs_of
from mindling.train.options import GRPOOptions
from mindling.train.rollout.episodes import Episode, Player
from mindling.train.rollout.rewards import Rewards
from mindling.train.rollout.user_code import Tools

Item = TypeVar("Item")
# For a point of the curve.
SAMPLED_PROMPTS = 32
MOST_HELD_OUT = 256


class RolloutSource:
    """An update has room for lanes * batch_size replies. Each process writes those of its own lanes.

    A reply's seed depends only on its place in the run, so neither a resume nor the number of processes changes it.
    """

    def __init__(self, stream: Stream, model: GPT, rewards: Rewards, tools: Tools, options: GRPOOptions) -> None:
        self.stream, self.order, self.rewards, self.options = stream, PromptOrder(stream), rewards, options
        self.player = Player(model, ChatFormat.of(stream.maker.tokenizer), tools, options, stream.maker.max_seq_len)
        self.tasks, self.rows = cast(Tasks, stream.maker.reader.format), stream.maker.batch_size
        self.prompts_per_update = stream.lane_count * self.rows // options.num_generations

    def seek(self, position: DataPosition) -> None:
        self.position = position

    def next(self, skip: Collection[int] = ()) -> GlobalBatch:
        before = after = self.position
        uses, rollouts = 1, []
        if before.kept:
            uses, rollouts = before.kept["uses"] + 1, [Rollout(**each) for each in before.kept["rollouts"]]
        else:
            try:
                tasks, after = self.order.take(self.prompts_per_update, before)
            except (MindlingError, OSError) as error:
                raise SourceError(str(error)) from error
            if not tasks and before.batch_index == 0:
                raise MindlingError("The data holds no prompt to train on. `mindling inspect` shows why.")
            rollouts = self._sample(tasks, before.batch_index) if before.batch_index not in skip else []
        rollouts = [] if before.batch_index in skip else rollouts
        is_used_again = bool(rollouts) and uses < self.options.num_iterations
        kept = {"uses": uses, "rollouts": list(map(asdict, rollouts))} if is_used_again else None
        self.position = replace(after, batch_index=before.batch_index + 1, kept=kept)

        batches = self._micro_batches(rollouts)
        ours = sum(batch.total_positions for batch in batches)
        tokens, real = sum(sum(each.written) for each in rollouts), sum(len(each.ids) - 1 for each in rollouts)
        sizes = len(rollouts), tokens, real, sum(gather_object([ours]))
        return GlobalBatch(before.batch_index, list(batches), *sizes, self.position, waited_seconds=0.0)

    def held_out(self, tasks: Sequence[Task]) -> "HeldOutPrompts":
        in_order = sorted(tasks, key=self.stream.maker.reader.content_hash)
        return HeldOutPrompts(self, list(islice(filter(self.order.fits, in_order), MOST_HELD_OUT)))

    def measure(self, tasks: Sequence[Task]) -> Totals:
        """The rewards of the likeliest reply to each prompt."""
        places = range(self.stream.owned.start, len(tasks), self.stream.owned.step)
        _, figures = self._play_and_score({place: self._episode(tasks[place], None) for place in places})
        sums = {name: math.fsum(each[name] for each in figures) for name in figures[0]}
        return Totals(sums | {"squared reward": math.fsum(each["reward"] ** 2 for each in figures)}, len(figures))

    def peek(self) -> Batch:
        return RolloutBatch.of_rollouts([], self.player.max_seq_len)

    def updates_per_epoch(self) -> int:
        return math.ceil(self.order.prompts_per_epoch() / self.prompts_per_update) * self.options.num_iterations

    def close(self) -> None:
        self.stream.close()

    def _sample(self, tasks: list[Task], batch_index: int) -> list[Rollout]:
        """The rollouts of all processes, group after group."""
        options, size = self.options, self.options.num_generations
        if not tasks:
            return []
        places = [place for place in range(len(tasks) * size) if place // self.rows in self.stream.owned]
        seeds = {place: xxhash.xxh3_64_intdigest(f"{options.seed} {batch_index} {place}".encode()) for place in places}
        played, figures = self._play_and_score({at: self._episode(tasks[at // size], seeds[at]) for at in places})

        groups = np.array([each["reward"] for each in figures]).reshape(len(tasks), size)
        advantages, is_equal = advantages_of(groups).flatten(), (np.ptp(groups, axis=1) == 0).repeat(size)
        # The update divides by the number of replies. These weights turn that into a mean over each reply's tokens and
        # then over the replies, or into a mean over all tokens, in which a long reply has more say.
        lengths = np.array([sum(written) for _, written in played])
        weights = 1 / (lengths if options.loss_type == "grpo" else np.full(len(played), lengths.mean()))
        columns = zip(played, advantages.tolist(), weights.tolist(), figures, is_equal.tolist(), strict=True)
        rollouts = [
            Rollout(ids, written, advantage, weight, each | {"equal_groups": tied})
            for (ids, written), advantage, weight, each, tied in columns
        ]
        return self._with_old_log_probs(rollouts) if options.num_iterations > 1 else rollouts

    def _episode(self, task: Task, seed: int | None) -> Episode:
        return Episode(task, self.tasks.prompt_ids(task, self.player.format), seed)

    def _play_and_score(self, ours: dict[int, Episode]) -> tuple[list[Any], list[dict[str, float]]]:
        """Each episode's tokens and figures, from all processes, in the order of their places."""
        episodes, names = list(ours.values()), [f"reward_{name}" for name in self.rewards.names]

        def work() -> dict[int, Any]:
            try:
                self.player.play(episodes)
                scores = self.rewards.score(episodes, self.position.batch_index)
            except DamagedWeightsError:
                # NaN reaches the guard, which goes back to sound weights.
                scores = np.full((len(episodes), len(names)), np.nan)
                for episode in episodes:
                    episode.extend([] if episode.turns else [self.player.format.end_id], written=True)
            figures = [
                {"reward": float(row @ self.rewards.weights), **dict(zip(names, row.tolist(), strict=True))}
                | {"reply_tokens": sum(episode.written)}
                for episode, row in zip(episodes, scores, strict=True)
            ]
            return {at: ((e.ids, e.written), each) for (at, e), each in zip(ours.items(), figures, strict=True)}

        everyones = _gathered(work)
        return [tokens for tokens, _ in everyones], [figures for _, figures in everyones]

    @torch.no_grad()
    def _with_old_log_probs(self, rollouts: list[Rollout]) -> list[Rollout]:
        model, temperature = self.player.model, self.options.temperature
        ours = {
            lane: batch.with_old_log_probs(log_probs_of(model, batch.to(model.device), temperature))
            for lane, batch in zip(self.stream.owned, self._micro_batches(rollouts), strict=False)
        }
        return [rollout for lane in _gathered(lambda: ours) for rollout in lane]

    def _micro_batches(self, rollouts: list[Rollout]) -> list[RolloutBatch]:
        """Every process gets equally many, even if some are empty."""
        parts = [rollouts[lane * self.rows : (lane + 1) * self.rows] for lane in self.stream.owned]
        parts += [[]] * (self.stream.micro_batches_each - len(parts))
        return [RolloutBatch.of_rollouts(part, self.player.max_seq_len) for part in parts]


@dataclass(frozen=True)
class HeldOutPrompts:
    source: RolloutSource
    tasks: list[Task]

    @property
    def size(self) -> tuple[int, int]:
        return len(self.tasks), len(self.tasks)

    @property
    def sample_share(self) -> float:
        return len(self._sample) / max(1, len(self.tasks))

    @property
    def _sample(self) -> list[Task]:
        return self.tasks[:: max(1, len(self.tasks) // SAMPLED_PROMPTS)]

    def measure(self) -> list[Totals]:
        return [self.source.measure(self.tasks)]

    def measure_sample(self) -> Totals:
        return self.source.measure(self._sample)


def advantages_of(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """(prompts, replies). The 1e-4 makes a group of equal rewards come out as zeros, and not as 0 / 0."""
    centred = rewards - rewards[:, :1]  # Equal rewards become exactly zero, however their mean would round.
    spread = centred.std(axis=1, ddof=1, keepdims=True)
    return cast(NDArray[np.float64], (centred - centred.mean(axis=1, keepdims=True)) / (spread + 1e-4))


def _gathered(work: Callable[[], dict[int, Item]]) -> list[Item]:
    """The results of all processes, by their keys. If one process fails, all of them stop."""
    try:
        ours: dict[int, Item] | str = work()
    except SourceError as error:
        ours = str(error)
    merged = {key: item for part in gather_or_stop(ours) for key, item in part.items()}
    return [merged[key] for key in sorted(merged)]
