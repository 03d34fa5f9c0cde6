"""The one generator: many texts at once, which join and leave the batch as they begin and end.

First a prompt is read (the *prefill*), and its keys and values go into a free row of the cache. After that, each *step*
adds one token to every row. Reading the weights is most of a step's cost, and the rows share it.
"""

import random
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mindling.console import say
from mindling.devices import caches_every_shape
from mindling.errors import MindlingError
from mindling.model.cache import LayerCache, RaggedCache
from mindling.model.config import ModelConfig
from mindling.model.function import edit_of, probe_config, probing
from mindling.model.gpt import GPT
from mindling.model.recording import Recorder, recordable_stream
from mindling.model.sampling import Sampling
from mindling.model.threaded import for_generating

CACHE_BYTES = 2 << 30
PREFILL_POSITIONS, SHORTEST_GRAPH = 1024, 256
# A CPU takes many seconds over a long prompt. It reads this many positions at a time, and can be stopped in between.
CPU_PIECE = 128
NOT_FINITE = -1
"""Chosen for a row whose logits are not finite."""


class DamagedWeightsError(MindlingError):
    """The logits are not finite."""


class Logprobs(NamedTuple):
    """The model's own log-probabilities at one step, before the temperature or any other setting has changed them."""

    token: int
    logprob: float
    likeliest: dict[int, float]


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    sampling: Sampling
    stop_ids: Collection[int] = ()
    tokens: list[int] = field(default_factory=list)
    """What has been generated, without the stop token."""
    finish: Literal["stop", "length", "cancelled"] | None = None
    stop_token: int | None = None
    top_logprobs: int | None = None
    """With a number, `logprobs` gets an entry for each of `tokens`, which lists that many of the likeliest."""
    logprobs: list[Logprobs] = field(default_factory=list)

    def __post_init__(self) -> None:
        # Not torch's random state, which a training run needs left alone.
        self.random = random.Random(self.sampling.seed)

    def cancel(self) -> None:
        """Any thread may call this. The row is freed at the next step."""
        self.finish = self.finish or "cancelled"


def rows_that_fit(model: GPT, capacity: int, wanted: int) -> int:
    config = model.config
    each = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_size * capacity * 4
    return max(1, min(wanted, CACHE_BYTES // each))


class Generator:
    """On a CPU it may keep the weights in another layout, so there make a new one after they have changed."""

    @torch.inference_mode()
    def __init__(
        self, model: GPT, rows: int, capacity: int, cuda_graphs: bool = False, trusts_cache: bool = False
    ) -> None:
        """Up to `rows` texts at a time, each of up to `capacity` tokens with its prompt."""
        config, weight = model.config, model.output_weight
        self.uses_cache = trusts_cache or _cache_works(config)
        self.model, self.output_layer = for_generating(model, rows) if self.uses_cache else (model, model.logits)
        self.rows, self.capacity, self.device = rows, capacity, model.device
        self.waiting, self.active = deque[Request](), list[Request]()
        """The active requests have the first rows of the cache, in this order."""
        shape = (config.num_hidden_layers, 2, rows, config.num_key_value_heads, capacity, config.head_size)
        self.cache = weight.new_zeros(shape)
        self.seen = weight.new_zeros((rows, config.vocab_size), dtype=torch.bool)
        self.counts = weight.new_zeros((rows, config.vocab_size), dtype=torch.float32)
        # A graph reads and writes fixed addresses. Each row has its last token and that token's position.
        self.inputs = weight.new_zeros((rows, 2), dtype=torch.int64)
        self.settings = weight.new_zeros((rows, len(settings_of(Sampling(), 0))), dtype=torch.float32)
        self.chosen = weight.new_zeros(rows, dtype=torch.int64)
        self.logits = torch.zeros_like(self.counts)
        self.cuda_graphs = cuda_graphs and not config.num_experts  # Routing changes the sizes at every step.
        self.recorder: Recorder | None = None
        self.replays: dict[tuple[int, int, bool, bool], Callable[[], None]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.active)

    def add(self, request: Request) -> Request:
        if not 0 < len(request.prompt) < self.capacity:
            raise MindlingError(f"A prompt needs from 1 to {self.capacity - 1:,} tokens, not {len(request.prompt):,}.")
        self.waiting.append(request)
        return request

    def complete(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yield each request as it finishes."""
        for request in requests:
            self.add(request)
        while self.is_busy:
            yield from (request for request in self.step() if request.finish)

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Start waiting prompts if there is room, or else extend every row. Returns those that have moved on."""
        self._free_finished_rows()
        if self.is_busy and not self.uses_cache:
            moved, chosen = self._recompute()
        elif self.waiting and len(self.active) < self.rows:
            moved, chosen = self._prefill()
        elif self.active:
            moved, chosen = list(self.active), self._decode()
        else:
            return []
        # This is the only wait for the device, unless a request asks for its logprobs.
        for request, token in zip(moved, chosen.tolist(), strict=True):
            if token == NOT_FINITE:
                self.cache.zero_()  # A mask does not hide NaN from the next text in these rows.
                raise DamagedWeightsError(
                    "The model's output is not finite, so its weights are damaged. Use an earlier checkpoint."
                )
            if token in request.stop_ids:
                request.finish, request.stop_token = request.finish or "stop", token
                continue
            request.tokens.append(token)
            if request.top_logprobs is not None:
                logits = self.logits[self.active.index(request)]
                request.logprobs.append(_logprobs_of(logits, token, request.top_logprobs))
            if len(request.tokens) >= min(request.sampling.max_new_tokens, self.capacity - len(request.prompt)):
                request.finish = request.finish or "length"
        return moved

    def _free_finished_rows(self) -> None:
        """The last row moves into each gap, so that a step computes no empty rows."""
        self.waiting = deque(request for request in self.waiting if not request.finish)
        for row in reversed([row for row, request in enumerate(self.active) if request.finish]):
            if (last := self.active.pop()) and row < len(self.active):
                self.active[row], length = last, len(last.prompt) + len(last.tokens)
                self.cache[:, :, row, :, :length] = self.cache[:, :, len(self.active), :, :length]
                self.seen[row], self.counts[row] = self.seen[len(self.active)], self.counts[len(self.active)]

    def _recompute(self) -> tuple[list[Request], Tensor]:
        """Read each whole text again for its next token. That is slow, but right for any code."""
        while self.waiting and len(self.active) < self.rows:
            self.active.append(self.waiting.popleft())
        requests, rows = list(self.active), slice(len(self.active))
        for row, request in enumerate(requests):
            ids = torch.tensor([*request.prompt, *request.tokens], device=self.device)
            self.logits[row] = self.model(ids[None])[0, -1]
            self.seen[row] = ids.bincount(minlength=self.seen.shape[1]) > 0
            self.counts[row] = ids[len(request.prompt) :].bincount(minlength=self.counts.shape[1])
        settings = [settings_of(each.sampling, each.random.random()) for each in requests]
        self.settings[rows] = torch.tensor(settings)
        return requests, choose(self.logits[rows], self.settings[rows], self.seen[rows], self.counts[rows])

    def _prefill(self) -> tuple[list[Request], Tensor]:
        """Short prompts share a pass, padded on the right. Requests with the same prompt read it only once."""
        first, prompts = len(self.active), dict[tuple[int, ...], int]()
        while self.waiting and len(self.active) < self.rows:
            if (prompt := tuple(self.waiting[0].prompt)) not in prompts:
                if prompts and (len(prompts) + 1) * max(map(len, [prompt, *prompts])) > PREFILL_POSITIONS:
                    break
                prompts[prompt] = len(prompts)
            self.active.append(self.waiting.popleft())
        rows, width = slice(first, len(self.active)), max(map(len, prompts))
        # Padding with a prompt's own last token leaves `seen` right.
        ids = torch.tensor([[*each, *[each[-1]] * (width - len(each))] for each in prompts], device=self.device)
        caches, sources = self.model.new_cache(width), [prompts[tuple(each.prompt)] for each in self.active[rows]]
        if (states := self._read(ids, caches, self.active[rows])) is None:
            return [], self.chosen[:0]
        hidden = states[list(prompts.values()), [len(each) - 1 for each in prompts]]
        logits = self.output_layer(hidden).float()[sources]
        for layer, cache in zip(self.cache, caches, strict=True):
            layer[0, rows, :, :width], layer[1, rows, :, :width] = cache.keys[sources], cache.values[sources]
        self.seen[rows].zero_().scatter_(1, ids[sources], True)
        self.counts[rows] = 0
        self.logits[rows] = logits
        requests = self.active[rows]
        settings = torch.tensor(
            [settings_of(each.sampling, each.random.random()) for each in requests], device=self.device
        )
        return requests, choose(logits, settings, self.seen[rows], all_greedy=_all_greedy(requests))

    def _read(self, ids: Tensor, caches: list[LayerCache], requests: list[Request]) -> Tensor | None:
        """The hidden states (prompts, positions, hidden), or None once all the `requests` have been cancelled."""
        states = []
        for piece in ids.split(CPU_PIECE if ids.is_cpu else PREFILL_POSITIONS, dim=1):
            if all(request.finish for request in requests):
                return None
            states.append(self.model.hidden_states(piece, caches))
        return torch.cat(states, dim=1)

    def _decode(self) -> Tensor:
        active, count = self.active, len(self.active)
        inputs = [[each.tokens[-1], len(each.prompt) + len(each.tokens) - 1] for each in active]
        self.inputs[:count] = torch.tensor(inputs)
        self.settings[:count] = torch.tensor([settings_of(each.sampling, each.random.random()) for each in active])
        length = 1 + max(position for _, position in inputs)
        if penalised := any(each.sampling.has_penalty for each in active):
            # Not in `_forward`, which a graph's rehearsal would run a second time.
            self.counts.scatter_add_(1, self.inputs[:count, :1], self.counts.new_ones(count, 1))
        kinds = _all_greedy(active), penalised
        rows = count
        if self.cuda_graphs or caches_every_shape(self.device):
            # Both need few sizes, so they are rounded up. The extra rows compute what nobody reads.
            rows = min(self.rows, 1 << (count - 1).bit_length())
            length = min(self.capacity, max(SHORTEST_GRAPH, 1 << (length - 1).bit_length()))
            self.inputs[count:] = 0
        if self.cuda_graphs:
            self._replay((rows, length, *kinds))
        else:
            self._forward(rows, length, *kinds)
        return self.chosen[:count]

    def _forward(self, rows: int, length: int, all_greedy: bool, penalised: bool) -> None:
        ids, positions = self.inputs[:rows, :1], self.inputs[:rows, 1:]
        is_filled = torch.arange(length, device=self.device) <= positions
        mask = torch.where(is_filled, 0.0, -torch.inf).to(self.cache.dtype)[:, None, None]  # (rows, 1, 1, length)
        caches = [RaggedCache(keys, values, positions, mask) for keys, values in self.cache[:, :, :rows, :, :length]]
        logits = self.output_layer(self.model.hidden_states(ids, caches, positions)[:, 0]).float()
        self.logits[:rows] = logits
        seen = self.seen[:rows].scatter_(1, ids, True)
        marks, counts = (seen, self.counts[:rows]) if penalised else (None, None)
        self.chosen[:rows] = choose(logits, self.settings[:rows], marks, counts, all_greedy)

    def _replay(self, key: tuple[int, int, bool, bool]) -> None:
        if key not in self.replays:
            try:
                self.replays[key] = self._record(key)
            except RuntimeError as error:
                say(f"Generating without CUDA graphs ({str(error).strip().splitlines()[0]}).")
                self.cuda_graphs = False
                return self._forward(*key)
        return self.replays[key]()

    def _record(self, key: tuple[int, int, bool, bool]) -> Callable[[], None]:
        """A step can be run twice with the same result, so rehearsing it does no harm."""
        self.recorder = self.recorder or Recorder(self.device)
        if self.device.type == "cuda":
            torch.cuda.synchronize()  # The recording is on another stream.
        with recordable_stream(self.device, wanted=True):
            self.recorder.rehearse(lambda: self._forward(*key))
            return self.recorder.record(lambda: self._forward(*key))


def _cache_works(config: ModelConfig) -> bool:
    """An edit may need more of the earlier positions than their keys and values, or may not know where it stands."""
    edit = edit_of(config)
    return edit is None or _cache_works_for(probe_config(config), tuple(edit.fingerprint))


@lru_cache
def _cache_works_for(config: ModelConfig, fingerprint: tuple[float, ...]) -> bool:
    """`fingerprint` only tells one edit from another."""
    try:
        works = _steps_agree_with_forward(config)
    except Exception:  # The plain pass has run already, so it is the cache that the edit cannot cope with.
        works = False
    if not works:
        say(
            "With this edit of the model, the key-value cache would give wrong results. Generating without it, which "
            "is slower."
        )
    return works


def _steps_agree_with_forward(config: ModelConfig) -> bool:
    sampling = Sampling(temperature=0, max_new_tokens=4)
    with probing(config) as (model, ids):
        text = ids[0].tolist()
        prompts = text[:5], text[: -sampling.max_new_tokens]
        generator = Generator(model, len(prompts), len(text), trusts_cache=True)
        for request in generator.complete(Request(prompt, sampling, top_logprobs=10) for prompt in prompts):
            logits = model(torch.tensor([[*request.prompt, *request.tokens]]))[0, len(request.prompt) - 1 : -1]
            for step, expected in zip(request.logprobs, logits.log_softmax(dim=1), strict=True):
                if any(abs(logprob - expected[token]) > 1e-3 for token, logprob in step.likeliest.items()):
                    return False
    return True


def _logprobs_of(logits: Tensor, token: int, count: int) -> Logprobs:
    logprobs = logits.log_softmax(dim=0)
    values, tokens = logprobs.topk(count)
    return Logprobs(token, logprobs[token].item(), dict(zip(tokens.tolist(), values.tolist(), strict=True)))


def _all_greedy(requests: list[Request]) -> bool:
    return all(request.sampling.temperature == 0 for request in requests)


def settings_of(sampling: Sampling, draw: float) -> list[float]:
    """`draw` is random, from 0 to below 1. Each row brings its own, so that its text does not depend on the others."""
    penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
    return [sampling.temperature, sampling.top_k or torch.inf, sampling.top_p, *penalties, draw]


def choose(
    logits: Tensor, settings: Tensor, seen: Tensor | None, counts: Tensor | None = None, all_greedy: bool = False
) -> Tensor:
    """Logits (rows, vocabulary) to ids (rows,). Each row has settings of its own, and it all stays on the device.

    Only the penalties need `seen`, which marks the tokens of each row's prompt and reply, and `counts`, which says how
    often its reply has used each.
    """
    temperature, top_k, top_p, repetition, presence, frequency, draw = settings[:, :, None].unbind(dim=1)
    is_finite = logits.sum(dim=1).isfinite()
    if seen is not None:
        logits = torch.where(seen, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    if counts is not None:
        logits = logits - presence * (counts > 0) - frequency * counts
    chosen = logits.argmax(dim=1)
    if not all_greedy:
        logits, tokens = logits.sort(dim=1, descending=True)
        ranks = torch.arange(logits.shape[1], device=logits.device)
        weights = ((logits - logits[:, :1]) / temperature.clamp(min=1e-30)).exp() * (ranks < top_k)
        likelier = weights.cumsum(dim=1) - weights
        totals = (weights * (likelier <= top_p * weights.sum(dim=1, keepdim=True))).cumsum(dim=1)
        # The token on whose stretch of the running total the draw falls.
        rank = (totals < draw * totals[:, -1:]).sum(dim=1, keepdim=True)
        chosen = torch.where(temperature[:, 0] == 0, chosen, tokens.gather(1, rank)[:, 0])
    return torch.where(is_finite, chosen, NOT_FINITE)
