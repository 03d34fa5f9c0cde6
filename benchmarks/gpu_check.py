"""Every check and measurement that needs a GPU, in one command.

Each runs by itself, so one that fails does not stop the rest. It exits 1 if any failed; a missed target is only shown.
"""

import json
import re
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import tyro
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import ours, throughput, turns
from benchmarks.baseline import Baseline, Recipe
from benchmarks.corpus import DEVICE, Corpus, CorpusOptions, hardware, print_table, wait_for_device
from mindling.model.config import PRESETS
from mindling.train.options import PretrainOptions
from mindling.train.report.curves import read_metrics

ON_GPU = DEVICE.type == "cuda"
PRESET = "26m" if ON_GPU else "tiny"
VARIANTS = {
    "plain": ["--no_compile"],
    "compiled": ["--compile"],
    "graphs": ["--no_compile", "--cuda_graphs"],
    "compiled graphs": ["--compile", "--cuda_graphs"],
    "fp16 accumulation": ["--compile", "--cuda_graphs"],
}
# A GeForce card multiplies faster if it also adds in fp16. No flag offers that until its loss has been seen on a card.
SETUPS = {"fp16 accumulation": "torch.backends.cuda.matmul.allow_fp16_accumulation = True"}
# What was found, and whether it passed. A figure, or a check that could not run, has None.
Finding = tuple[str, bool | None]
Rows = list[dict[str, Any]]
SHAPE = PRESETS[PRESET]
SHIPPED = Recipe() if ON_GPU else Recipe(rows=2, accumulation=2)
TUNINGS = [Recipe(1e-3, 32, 1), Recipe(5e-4, 16, 1), Recipe(1e-3, 32, 2)] if ON_GPU else [Recipe(1e-3, 1, 1)]
# Shares of the race's length to try, shortest first. A run anneals to its end, so each is a run of its own.
LENGTHS = (0.1, 0.2, 0.35, 0.6, 1.0)
MINIMIND_BYTES = 1.6e9 + 1.2e9


class Checks:
    """What has to work on a GPU."""

    def __init__(self, options: CorpusOptions) -> None:
        self.corpus = Corpus.prepare(options)
        small = [] if ON_GPU else ["--batch_size", 1, "--accumulation_steps", 1, "--max_seq_len", 32, "--max_steps", 6]
        data = ["--data_path", self.corpus.folder / "train.jsonl", "--tokenizer", self.corpus.folder]
        sizes = ["--max_steps", 40, "--log_interval", 1, "--save_interval", 2 + 18 * ON_GPU, "--val_fraction", 0.002]
        self.flags = [*data, "--preset", PRESET, *sizes, *small, "--dtype", "float16"]

    def plain(self, dtype: str = "float16") -> Rows:
        """Several checks compare with this run, so it is kept."""
        folder = self.corpus.folder / f"check-{dtype}"
        if not (folder / "model").is_dir():
            ours.pretrain(folder, [*self.flags, *VARIANTS["plain"], "--dtype", dtype])
        return read_metrics(folder / "metrics.jsonl")

    def precision(self, dtype: str) -> Finding:
        if dtype == "bfloat16" and ON_GPU and not torch.cuda.is_bf16_supported(including_emulation=False):
            return "this card has no bf16", None
        half, full = self.plain(dtype), self.plain("float32")
        loss, speed, memory = ((last(half, key), last(full, key)) for key in ("val_loss", "tokens_per_s", "memory_gb"))
        found = f"held-out loss {loss[0]:.3f} against {loss[1]:.3f}; {speed[0] / speed[1]:.2f}x the speed"
        return f"{found} in {memory[0] / memory[1]:.0%} of the memory", abs(loss[0] - loss[1]) < 0.1

    def attention(self) -> Finding:
        settings = PretrainOptions(preset=PRESET, accumulation_steps=1, dtype="float16" if ON_GPU else "float32")  # type: ignore[arg-type]
        with (
            ours.training_parts(self.corpus, settings) as (updater, source),
            profile(activities=[ProfilerActivity.CPU]) as seen,
        ):
            batch = source.next()
            updater.update(batch.micro_batches, batch.count)
        names = {event.key for event in seen.key_averages() if event.key.startswith("aten::_scaled_dot_product")}
        return ", ".join(sorted(names)), bool(names) and not any("math" in name or "cudnn" in name for name in names)

    def fast_path(self, variant: str) -> Finding:
        rows, said = run_variant(self.corpus.folder / "check-run", self.flags, variant)
        if refusals := fast_path_refusals(said):
            return refusals, False if ON_GPU else None
        gap = self._gap(rows)
        return f"held-out loss differs by {gap:.4f}", gap < 0.05

    def out_of_memory(self, variant: str) -> Finding:
        if not ON_GPU:
            return "needs a GPU", None
        # A real shortage: torch's allocator is allowed 60% of what the run took when it had room.
        allowed = 0.6 * last(self.plain(), "memory_gb") * 2**30 / torch.cuda.get_device_properties(0).total_memory
        limit = f"torch.cuda.set_per_process_memory_fraction({allowed})"
        rows, said = ours.pretrain(self.corpus.folder / "check-run", [*self.flags, *VARIANTS[variant]], limit)
        incidents, gap = [row["detail"] for row in rows if row.get("event") == "out_of_memory"], self._gap(rows)
        found = (
            f"{'; '.join(incidents) or 'no shortage'}; held-out loss differs by {gap:.4f} {fast_path_refusals(said)}"
        )
        return found, bool(incidents) and gap < 0.05 and not fast_path_refusals(said)

    def resume(self) -> Finding:
        folder = self.corpus.folder / f"check-resume-{time.time_ns()}"
        words = ours.pretrain_command(folder, [*self.flags, *VARIANTS["plain"], "--resume"])
        with subprocess.Popen(words, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and len(list(folder.glob("checkpoints/step-*"))) < 2:
                time.sleep(0.01)
            process.kill()
        subprocess.run(words, capture_output=True, check=True)
        rows = read_metrics(folder / "metrics.jsonl")
        resumed, gap = any(row.get("event") == "resume" for row in rows), self._gap(rows)
        same_tokens = last(rows, "tokens") == last(self.plain(), "tokens")
        return f"held-out loss differs by {gap:.4f}", resumed and gap < 0.05 and same_tokens

    def _gap(self, rows: Rows) -> float:
        return abs(last(rows, "val_loss") - last(self.plain(), "val_loss"))


def run_variant(folder: Path, flags: list[object], variant: str) -> tuple[Rows, str]:
    return ours.pretrain(folder, [*flags, *VARIANTS[variant]], SETUPS.get(variant, ""))


def fast_path_refusals(said: str) -> str:
    return " ".join(line for line in said.splitlines() if line.startswith("Training without"))


def last(rows: Rows, key: str) -> float:
    return float([row[key] for row in rows if key in row][-1])


class Counted(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += function.namespace != "profiler"
        return function(*args, **(kwargs or {}))


class Measurements:
    """What has a target on a GPU."""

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
        preparing = sum(map(int, re.findall(r" in (\d+) s\. A check", said)))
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


@dataclass(frozen=True, kw_only=True)
class Options(CorpusOptions):
    """Check precision, attention, the fast path, memory recovery and resume on this GPU, and measure its speed."""

    rehearse: bool = False
    """Without a GPU: run what a CPU can, on the tiny model, to try this script."""
    only: tuple[str, ...] = ()
    """Run only the lines whose names contain one of these words."""
    race_tokens: int = 50_000_000
    """The length of the race. A shorter text is gone over several times, by all contestants alike."""
    minutes_each: float = 20
    """A line that takes longer than this has failed."""
    line: str | None = None
    """Run this one line in this process, and print its result as JSON."""


def lines(options: Options) -> dict[str, Callable[[], Finding]]:
    checks, measurements = Checks(options), Measurements(options, options.race_tokens)
    return {
        "fp16 against fp32": partial(checks.precision, "float16"),
        "bf16 against fp32": partial(checks.precision, "bfloat16"),
        "attention kernel": checks.attention,
        **{f"{name} against plain": partial(checks.fast_path, name) for name in VARIANTS if name != "plain"},
        "out of memory": partial(checks.out_of_memory, "plain"),
        "out of memory, with graphs": partial(checks.out_of_memory, "graphs"),
        "resume": checks.resume,
        "operations in an update": measurements.operations,
        **{f"speed, {name}": partial(measurements.whole_run, name) for name in VARIANTS},
        "speed against the Trainer and nanoGPT": measurements.against_rivals,
        "race, baseline as shipped": partial(measurements.race, tuned=False),
        "race, baseline tuned": partial(measurements.race, tuned=True),
    }


def run_apart(name: str, options: Options) -> Finding:
    """In a process of its own, since after an error in CUDA nothing more works in that process."""
    words = [sys.executable, "-m", "benchmarks.gpu_check", *sys.argv[1:], "--line", name]
    log = options.work_dir / f"{name.replace(',', '').replace(' ', '-')}.log"
    try:
        with log.open("w") as errors:
            result = subprocess.run(words, stdout=subprocess.PIPE, stderr=errors, timeout=60 * options.minutes_each)
        found, passed = json.loads(result.stdout.splitlines()[-1])
    except (subprocess.TimeoutExpired, ValueError, IndexError):
        return f"it crashed or ran out of time; see {log}", False
    return found, passed


def run_here(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1][:200]}", False


def main() -> None:
    options = tyro.cli(Options, use_underscores=True)
    if not ON_GPU and not options.rehearse:
        sys.exit("torch finds no GPU; `mindling doctor` may say why. --rehearse tries this check on a CPU.")
    Corpus.prepare(options)
    if options.line is not None:
        print(json.dumps(run_here(lines(options)[options.line])))
        return
    print(f"{hardware()}\n", flush=True)
    verdicts, table = {True: "passed", False: "FAILED", None: ""}, []
    for name in lines(options):
        if not options.only or any(word in name for word in options.only):
            started = time.perf_counter()
            found, passed = run_apart(name, options)
            table.append([name, found, verdicts[passed]])
            print(f"{name} ({time.perf_counter() - started:.0f} s): {found} {verdicts[passed]}", file=sys.stderr)
    print_table(["Line", "Found", ""], table)
    sys.exit(any(verdict == "FAILED" for *_, verdict in table))


if __name__ == "__main__":
    main()
