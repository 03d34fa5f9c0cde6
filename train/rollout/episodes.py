"""An episode: the model's whole reply to one prompt. With tools, that can be several turns, with results between."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mindling.model.generation import generate_batch
from mindling.model.generator import Generator, Request, rows_that_fit
from mindling.model.gpt import GPT
from mindling.model.replies import Reply, ReplyReader
from mindling.model.sampling import Sampling
from mindling.tokenizer.chat import ChatFormat
from mindling.tokenizer.turns import Chat, Message
from mindling.train.data.rows.tasks import SHORTEST_REPLY, Task
from mindling.train.options import GRPOOptions
from mindling.train.rollout.user_code import Tools

# Generating keeps no activations, so it has room for several micro-batches' rows.
ROWS_AT_ONCE = 64


@dataclass
class Episode:
    task: Task
    ids: list[int]
    """From the prompt on, exactly as they were sampled. Tokenizing the text again could give other ids."""
    seed: int | None = None
    """None takes the likeliest token."""
    written: list[bool] = field(init=False)
    """For each id, whether the model chose it. Only those are trained."""
    turns: list[Reply | Message] = field(default_factory=list)
    """The model's turns, and the tools' results."""
    stopped: bool = False
    """Whether it came to an end by itself."""

    def __post_init__(self) -> None:
        self.prompt_length, self.written = len(self.ids), [False] * len(self.ids)

    @property
    def replies(self) -> list[Reply]:
        return [turn for turn in self.turns if isinstance(turn, Reply)]

    def extend(self, ids: list[int], written: bool) -> None:
        self.ids, self.written = self.ids + ids, self.written + [written] * len(ids)


@dataclass
class Player:
    model: GPT
    format: ChatFormat
    tools: Tools
    options: GRPOOptions
    max_seq_len: int
    kept: Generator | None = None
    """A generator that holds recorded graphs. They read the weights where they lie, and so outlast an update."""

    def play(self, episodes: Sequence[Episode]) -> None:
        """Each round, all the episodes that are not over take a turn, in one batch."""
        waiting = list(episodes)
        for turn in range(self.options.max_turns):
            requests = [self._request(episode, turn) for episode in waiting]
            self._generate(requests)
            for episode, request in zip(waiting, requests, strict=True):
                self._note(episode, request)
            may_go_on = bool(self.tools.functions) and turn + 1 < self.options.max_turns
            waiting = [episode for episode in waiting if may_go_on and self._answer_calls(episode)]

    @property
    def opening(self) -> str:
        return self.format.opening(self.options.thinking)

    def _generate(self, requests: list[Request]) -> None:
        if not (self.options.cuda_graphs and self.model.device.type == "cuda"):
            list(generate_batch(self.model, requests, ROWS_AT_ONCE))  # Its cache is free again for the update.
            return
        length = self.max_seq_len
        rows = rows_that_fit(self.model, length, ROWS_AT_ONCE)
        # One that fails has unfinished requests in it, and is not kept.
        generator, self.kept = self.kept or Generator(self.model, rows, length, cuda_graphs=True), None
        list(generator.complete(requests))
        self.kept = generator

    def _room(self, episode: Episode) -> int:
        options = self.options
        return min(options.max_new_tokens - sum(episode.written), self.max_seq_len - len(episode.ids))

    def _request(self, episode: Episode, turn: int) -> Request:
        # No top-k or top-p: the loss takes the tokens to come from the model's whole distribution.
        sampling = Sampling(max_new_tokens=self._room(episode), temperature=0, top_p=1)
        if episode.seed is not None:
            sampling = replace(sampling, temperature=self.options.temperature, seed=episode.seed + (turn << 64))
        return Request(episode.ids, sampling, self.format.tokenizer.stop_ids)

    def _note(self, episode: Episode, request: Request) -> None:
        # The decision to stop is one of the model's choices too.
        episode.extend(request.tokens + ([] if request.stop_token is None else [request.stop_token]), written=True)
        episode.stopped = request.finish == "stop"
        reply = ReplyReader(self.format.tokenizer, self.opening).read(request.tokens, final=True)
        # A thought that the template has opened belongs to the reply.
        episode.turns.append(replace(reply, raw=("" if "</think>" in self.opening else self.opening) + reply.raw))

    def _answer_calls(self, episode: Episode) -> bool:
        """Whether there were any, and the model has room to go on after their results."""
        if not (episode.stopped and episode.replies[-1].calls):
            return False
        results = tuple(Message("tool", self.tools.run(call)) for call in episode.replies[-1].calls)
        next_turn = replace(self.format, default_system=None).prompt(Chat(results), self.opening)
        ids = self.format.tokenizer.encode("\n") + next_turn
        if self._room(episode) < 1 or len(episode.ids) + len(ids) + SHORTEST_REPLY > self.max_seq_len:
            episode.stopped = False
            return False
        episode.extend(ids, written=False)
        episode.turns += results
        return True
