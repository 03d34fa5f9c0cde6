"""The loader alone, from the file to finished batches, against `tokenizers` alone on text already in memory."""

import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from statistics import median

import psutil
import tyro

from benchmarks.corpus import SEQUENCE, Corpus, CorpusOptions, hardware, print_table
from mindling.train.data.batching.lanes import LanePosition, Stream
from mindling.train.data.batching.pools import BatchMaker
from mindling.train.data.rows.documents import Documents
from mindling.train.data.rows.reader import Reader
from mindling.train.hardware.cpu import cores_per_process
from mindling.train.options.data import DataOptions
from mindling.train.run.data import MOST_WORKERS

LANES, ROUNDS = 4, 3


@dataclass(frozen=True, kw_only=True)
class Options(CorpusOptions):
    """Time the loader against the tokenizer that it calls."""


def main() -> None:
    corpus = Corpus.prepare(tyro.cli(Options, use_underscores=True))
    texts, reader = corpus.texts(), Reader.open([str(corpus.folder / "train.jsonl")], Documents(), DataOptions())

    def tokenizers_alone() -> int:
        return sum(map(len, corpus.tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)))

    def loader(stream: Stream) -> int:
        stream.seek(stream.epoch + 1, [LanePosition()] * LANES)
        tokens = 0
        while not all(lane.finished() for lane in stream.lanes):
            tokens += sum(len(batch.targets) for batch in stream.next_micro_batches())
        return tokens

    maker, workers = BatchMaker(reader, corpus.tokenizer, 16, SEQUENCE), min(MOST_WORKERS, cores_per_process())
    with closing(Stream(maker, LANES, 0)) as threads, closing(Stream(maker, LANES, 0, workers=workers)) as processes:
        contestants: dict[str, Callable[[], int]] = {
            "tokenizers alone": tokenizers_alone,
            "the loader, in threads": partial(loader, threads),
            f"the loader, in {workers} processes": partial(loader, processes),
        }
        rates: dict[str, list[float]] = {name: [] for name in contestants}
        costs: dict[str, list[float]] = {name: [] for name in contestants}
        for _ in range(ROUNDS + 1):
            for name, run in contestants.items():
                started, used = time.perf_counter(), python_seconds()
                tokens = run()
                rates[name].append(tokens / (time.perf_counter() - started))
                costs[name].append((python_seconds() - used) / tokens)
    print(f"{hardware()}\n")
    limit = median(rates["tokenizers alone"][1:])  # The first round starts the workers.
    print_table(
        ["", "Tokens/s", "Share", "Python's lock at 3M tokens/s"],
        [
            [n, f"{median(r[1:]):,.0f}", f"{median(r[1:]) / limit:.0%}", f"{median(costs[n][1:]) * 3e6:.0%}"]
            for n, r in rates.items()
        ],
    )


def python_seconds() -> float:
    """The processor time of this process's Python threads, which is the most that they can have held the lock."""
    ours = {thread.native_id for thread in threading.enumerate()}
    return float(sum(each.user_time + each.system_time for each in psutil.Process().threads() if each.id in ours))


if __name__ == "__main__":
    main()
