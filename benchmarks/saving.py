"""How long a `26m` checkpoint stops the loop, and how long it then takes to write."""

import shutil
import time
from dataclasses import dataclass
from statistics import median

import tyro

from benchmarks.corpus import Corpus, CorpusOptions, hardware, print_table
from mindling.train.checkpoint.checkpointer import Checkpointer
from mindling.train.options import PretrainOptions
from mindling.train.pretrain import pretrain

SAVES = 8


@dataclass(frozen=True, kw_only=True)
class Options(CorpusOptions):
    """Time the checkpoints of a real run."""


def main() -> None:
    options = tyro.cli(Options, use_underscores=True)
    corpus, folder, save = Corpus.prepare(options), options.work_dir / "saving-run", Checkpointer.save
    pauses, locked_out, writes = [], [], []

    def timed_save(checkpointer: Checkpointer) -> None:
        started = time.perf_counter()
        checkpointer.weights_are_finite()  # The loop asks this first.
        save(checkpointer)
        now = time.perf_counter()
        pauses.append(now - started)
        # If the writer held Python's lock, the loop would stand still all the same.
        gaps, writing = [0.0], checkpointer.writing
        while writing is not None and not writing.done():
            time.sleep(0.001)
            gaps.append(time.perf_counter() - now)
            now += gaps[-1]
        locked_out.append(max(gaps))
        writes.append(sum(gaps))

    Checkpointer.save = timed_save  # type: ignore[method-assign, assignment]
    shutil.rmtree(folder, ignore_errors=True)
    data = {"data_path": (str(corpus.folder / "train.jsonl"),), "tokenizer": str(corpus.folder), "out_dir": folder}
    sizes = {"batch_size": 1, "accumulation_steps": 1, "max_steps": SAVES + 1, "save_interval": 1, "val_fraction": 0}
    pretrain(PretrainOptions(**data, **sizes, fit_to_data=False))  # type: ignore[arg-type]
    print(f"{hardware()}\n")
    # The checkpoint of step 0 has no optimizer state yet.
    timings = {"The loop's pause": pauses, "Longest wait for Python's lock": locked_out, "Writing": writes}
    print_table(
        ["Seconds", "The first", "Median of the rest", "Longest of the rest"],
        [[name, f"{each[1]:.3f}", f"{median(each[2:]):.3f}", f"{max(each[2:]):.3f}"] for name, each in timings.items()],
    )


if __name__ == "__main__":
    main()
