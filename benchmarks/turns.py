"""Timing contestants side by side.

Each lives in a process of its own, so that its memory, its threads and its allocator settings are its own. They take
turns, an update each, so that a noisy machine slows all alike.
"""

import multiprocessing
import os
import resource
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from statistics import quantiles
from unittest.mock import patch

import torch

from benchmarks.corpus import DEVICE, wait_for_device

# Called with the tokens of the update just made; it returns when it is this contestant's turn again.
Turn = Callable[[int], None]
# OpenMP's own default, which importing Mindling would change for its rivals too.
SPINNING = {"GOMP_SPINCOUNT": "300000"}


@dataclass(frozen=True)
class Contestant:
    train: Callable[[Turn], None]
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Speed:
    tokens_per_s: float
    quartiles: list[float]
    memory_gb: float


@contextmanager
def started(contestants: Mapping[str, Contestant]) -> Iterator[dict[str, Connection]]:
    """Start-up, compiling and the first update are not timed."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    try:
        for name, contestant in contestants.items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(theirs, contestant.train)))
            with patch.dict(os.environ, contestant.environment):
                processes[-1].start()
            theirs.close()
            pipes[name].recv()
        yield pipes
    finally:
        for process in processes:
            process.kill()


def take_turns(pipes: Mapping[str, Connection], rounds: int) -> dict[str, Speed]:
    turns: dict[str, list[tuple[int, float, float]]] = {name: [] for name in pipes}
    for _ in range(rounds + 1):
        for name, pipe in pipes.items():
            pipe.send(None)
            turns[name].append(pipe.recv())
    speeds = {}
    for name, (_, *timed) in turns.items():
        tokens, seconds, peaks = zip(*timed, strict=True)
        speeds[name] = Speed(sum(tokens) / sum(seconds), quantiles([n / s for n, s, _ in timed]), peaks[-1])
    return speeds


def _serve(pipe: Connection, train: Callable[[Turn], None]) -> None:
    began = time.perf_counter()

    def turn(tokens: int) -> None:
        nonlocal began
        wait_for_device()
        on_gpu = DEVICE.type == "cuda"
        peak = (
            torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        )
        pipe.send((tokens, time.perf_counter() - began, peak / 2**30))
        pipe.recv()
        began = time.perf_counter()

    train(turn)
