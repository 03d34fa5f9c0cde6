"""Making pools in the background, in threads or in processes.

`tokenizers` works outside Python's lock, but parsing and grouping hold it. A CPU trains so slowly that this does not
matter. At a GPU's pace they would hold the lock for most of the time, so there they run in other processes.
"""

import os
import signal
import threading
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import suppress

import psutil
from loky import ProcessPoolExecutor

from mindling.console import say
from mindling.train.data.batching.pools import BatchMaker, Pool, Tokenized
from mindling.train.data.files.blocks import BlockIds

_worker_maker: BatchMaker


class PoolWorkers:
    def __init__(self, maker: BatchMaker, processes: int = 0) -> None:
        self.maker, self.threads = maker, ThreadPoolExecutor(max(2, processes), thread_name_prefix="tokenize")
        # loky, unlike multiprocessing, neither forks a process that has threads nor runs the user's script again.
        self.processes = None
        if processes:
            start = {"initializer": _start_worker, "initargs": (maker, os.getpid())}
            self.processes = ProcessPoolExecutor(processes, env={"USE_TORCH": "0"}, **start)
        self.use_processes = processes > 0

    def submit(self, ids: BlockIds, *seed: int) -> Future[Pool]:
        return self.threads.submit(self._make, ids, *seed)

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)
        if self.processes is not None:
            self.processes.shutdown()

    def _make(self, ids: BlockIds, *seed: int) -> Pool:
        if self.processes is not None and self.use_processes:
            try:
                return self.maker.to_tensors(self.processes.submit(_tokenize, ids, *seed).result())
            except BrokenExecutor:
                if self.use_processes:
                    self.use_processes = False
                    say("A tokenizing process has died, so threads take over its work.", every_process=True)
        return self.maker.pool(ids, *seed)


def _start_worker(maker: BatchMaker, parent: int) -> None:
    global _worker_maker
    _worker_maker = maker
    # Ctrl-C and a scheduler's SIGTERM reach the whole group of processes, and the run has yet to save.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    """A run that is killed cannot shut its workers down."""
    with suppress(psutil.NoSuchProcess):
        psutil.Process(parent).wait()
    os._exit(0)


def _tokenize(ids: BlockIds, *seed: int) -> Tokenized:
    return _worker_maker.tokenize(ids, *seed)
