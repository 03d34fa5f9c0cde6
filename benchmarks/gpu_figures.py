"""The figures that have targets on a GPU. `gpu_check` runs these."""

import json
import re
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice
from statistics import fmean
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import ours, throughput, turns
from benchmarks.baseline import Baseline, Recipe
from benchmarks.corpus import Corpus, CorpusOptions, wait_for_device
from benchmarks.gpu_checks import ON_GPU, PRESET, VARIANTS, Finding, fast_path_refusals, last, run_variant
from mindling.model.config import PRESETS
from mindling.train.options import PretrainOptions

SHAPE = PRESETS[PRESET]
SHIPPED = Recipe() if ON_GPU else Recipe(rows=2, accumulation=2)
TUNINGS = [Recipe(1e-3, 32, 1), Recipe(5e-4, 16, 1), Recipe(1e-3, 32, 2)] if ON_GPU else [Recipe(1e-3, 1, 1)]
# Shares of the race's length to try, shortest first. A run anneals to its end, so each is a run of its own.
LENGTHS = (0.1, 0.2, 0.35, 0.6, 1.0)
MINIMIND_BYTES = 1.6e9 + 1.2e9


class Counted(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += function.namespace != "profiler"
        return function(*args, **(kwargs or {}))


class Figures:
    def __init__(self, options: CorpusOptions, race_tokens: int) -> None:
        self.options, self.corpus, self.race_tokens = options, Corpus.prepare(options), race_tokens
        self.flags = ours.corpus_flags(self.corpus, SHAPE)

    def operations(self) -> Finding:
        if not ON_GPU:
            return "needs a GPU; tests/test_simulated_card.py counts launches without one", None
        settings = PretrainOptions(
            preset="26m", accumulation_steps=4, dtype="float16", optimizer="muon", cuda_graphs=True
        )
        with ours.training_parts(self.corpus, settings) as (updater, source):
            for batch in (source.next(), source.next()):  # The first also makes the optimizer's state.
                with Counted() as counted:  # type: ignore[no-untyped-call]
                    updater.update(batch.micro_batches, batch.count)
        return f"{counted.operations + len(batch.micro_batches)} with graphs and Muon (target: under 150)", None

    def whole_run(self, variant: str) -> Finding:
        """Mindling's clock runs from the start of its process to its end. The baseline's counts its updates alone."""
        size = ["--batch_size", 16 if ON_GPU else 2, "--accumulation_steps", 4 if ON_GPU else 1]
        length = ["--epochs", self.race_tokens / self.options.tokens]
        started = time.perf_counter()
        rows, said = run_variant(self.corpus.folder / "speed-run", [*self.flags, *size, *length], variant)
        seconds, tokens, training = time.perf_counter() - started, last(rows, "tokens"), last(rows, "train_seconds")
        theirs = self.race_tokens / self._baseline(SHIPPED)[0]
        waiting = fmean(row["data_wait_fraction"] for row in rows if "data_wait_fraction" in row)
        bytes_per_token = (self.corpus.folder / "train.jsonl").stat().st_size / self.options.tokens
        preparing = sum(map(int, re.findall(r" in (\d+) s; the loss", said)))
        found = [
            f"{tokens / seconds / theirs:.2f}x the baseline by the wall clock (target: 4x on an H100, else 3x)",
            f"{tokens / training / theirs:.2f}x and {tokens / training:,.0f} tokens/s while training",
            f"{seconds - training:.0f} s not training, {preparing} s of it compiling and recording",
            f"{last(rows, 'memory_gb'):.2f} GB (target: under 4)",
            f"waits for data {waiting:.1%} (target: under 3%)",
            f"MiniMind's 2.8 GB would take {MINIMIND_BYTES / bytes_per_token * training / tokens / 3600:.2f} hours",
        ]
        if refusals := fast_path_refusals(said):
            return refusals, False if ON_GPU else None
        return "; ".join(found), None

    def against_rivals(self) -> Finding:
        options = throughput.Options(data_path=(), work_dir=self.options.work_dir, tokens=self.options.tokens)
        if not ON_GPU:
            options = replace(options, batch_size=1, accumulation_steps=1, rounds=2)
        contestants = {
            "compiled": throughput.entered(throughput.mindling, options),
            "with graphs": throughput.entered(throughput.mindling, options, cuda_graphs=True),
            "Trainer": throughput.entered(throughput.trainer, options),
            "nanoGPT": throughput.entered(throughput.nanogpt, options),
        }
        with turns.started(contestants) as pipes:
            compiled, graphs, *theirs = (each.tokens_per_s for each in turns.take_turns(pipes, options.rounds).values())
        found = [f"{compiled / speed:.2f}x compiled, {graphs / speed:.2f}x with graphs too" for speed in theirs]
        return f"the Trainer: {found[0]} (target: 1.5x); nanoGPT's way: {found[1]}", None

    def race(self, tuned: bool) -> Finding:
        recipe = min(TUNINGS, key=lambda each: self._baseline(each)[1]) if tuned else SHIPPED
        seconds, target = self._baseline(recipe)
        for share in LENGTHS:
            flags = [*self.flags, "--config", "fast", "--epochs", share * self.race_tokens / self.options.tokens]
            loss, ours_seconds = self._stored(f"fast {share}", lambda: self._fast_run(flags))  # noqa: B023
            if loss <= target:
                goal = 6 if tuned else 10
                return f"{seconds / ours_seconds:.1f}x sooner at {target:.3f}, against {recipe} (target: {goal}x)", None
        return f"ends at {loss:.3f}, short of {target:.3f} with {recipe}", None

    def _fast_run(self, flags: list[object]) -> tuple[float, float]:
        fastest = VARIANTS["compiled graphs" if ON_GPU else "plain"]
        rows, _ = ours.pretrain(self.corpus.folder / "speed-run", [*flags, *fastest])
        return last(rows, "val_loss"), last(rows, "train_seconds")

    def _baseline(self, recipe: Recipe) -> tuple[float, float]:
        """The seconds of its updates over the whole race, and its held-out loss."""

        def train() -> tuple[float, float]:
            baseline = Baseline(SHAPE, recipe)
            batches = baseline.batches(self.corpus.cut_rows())
            count, started = round(len(batches) * self.race_tokens / self.options.tokens), time.perf_counter()
            for step, batch in enumerate(islice(cycle(batches), count)):
                baseline.update(batch, step / count)
            wait_for_device()
            return time.perf_counter() - started, self.corpus.held_out_loss(baseline.as_gpt())

        return self._stored(str(recipe), train)

    def _stored(self, name: str, measure: Callable[[], tuple[float, float]]) -> tuple[float, float]:
        """Several lines need the same run, and each line has a process of its own."""
        path = self.corpus.folder / f"figure {name} of {self.race_tokens}.json"
        if not path.exists():
            path.write_text(json.dumps(measure()))
        first, second = json.loads(path.read_text())
        return first, second
