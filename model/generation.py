"""Generating from one prompt or from many. `generator.py` does the work."""

import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from mindling.model.generator import Generator, Request, rows_that_fit
from mindling.model.gpt import GPT
from mindling.model.replies import ReplyReader
from mindling.model.sampling import Sampling
from mindling.tokenizer.bpe import Tokenizer

USUAL_ROWS, FIRST_ROOM = 32, 2048


def text_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    # In training a space is part of the next word's token, so a prompt that ends with one is unlike any that it saw.
    ids = tokenizer.encode(text.rstrip(" "))
    return [tokenizer.start_id, *ids] if tokenizer.has_start_token or not ids else ids


def continue_text(
    model: GPT, tokenizer: Tokenizer, prompt: str, sampling: Sampling, cuda_graphs: bool = False
) -> Iterator[str]:
    """Stream the text that follows `prompt`, in whole characters."""
    reader = ReplyReader(tokenizer, after=prompt)
    ids = generate(model, text_prompt(tokenizer, prompt), sampling, tokenizer.stop_ids, cuda_graphs)
    yield from filter(None, (reader.read([token]).raw for token in ids))
    yield from filter(None, [reader.read([], final=True).raw])


def generate(
    model: GPT, prompt: Sequence[int], sampling: Sampling, stop_ids: Collection[int] = (), cuda_graphs: bool = False
) -> Iterator[int]:
    """Yield the ids that follow `prompt`, up to but not including a stop token."""
    text, left, draws = list(prompt), sampling.max_new_tokens, random.Random(sampling.seed)
    while left:
        # A limit of a million is seldom reached, so the cache is made anew at twice the size when it is full.
        generator = Generator(model, 1, len(text) + min(left, max(len(text), FIRST_ROOM)), cuda_graphs)
        request = generator.add(Request(text, sampling, stop_ids))
        request.random = draws
        while not request.finish:
            generator.step()
            if request.finish == "stop":
                return
            yield request.tokens[-1]
        text, left = text + request.tokens, left - len(request.tokens)


def generate_batch(
    model: GPT, requests: Sequence[Request], rows: int = USUAL_ROWS, cuda_graphs: bool = False
) -> Iterator[Request]:
    """Yield each request as it finishes, with its `tokens`. Put those with the same prompt side by side."""
    if not requests:
        return
    capacity = max(len(each.prompt) + each.sampling.max_new_tokens for each in requests)
    generator = Generator(model, rows_that_fit(model, capacity, min(rows, len(requests))), capacity, cuda_graphs)
    yield from generator.complete(requests)


def samples_of(prompt: Sequence[int], sampling: Sampling, stop_ids: Collection[int], count: int) -> list[Request]:
    """Requests for several samples of one prompt, which differ even with a seed."""
    seeds = [None if sampling.seed is None else sampling.seed + (index << 64) for index in range(count)]
    return [Request(prompt, replace(sampling, seed=seed), stop_ids) for seed in seeds]
