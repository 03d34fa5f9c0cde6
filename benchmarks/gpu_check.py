"""Every check and figure that needs a GPU, in one command.

Each runs by itself, so one that fails does not stop the rest. It exits 1 if any failed; a missed target is only shown.
"""

import json
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import tyro

from benchmarks.corpus import Corpus, CorpusOptions, hardware, print_table
from benchmarks.gpu_checks import ON_GPU, VARIANTS, Checks, Finding
from benchmarks.gpu_figures import Figures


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
    checks, figures = Checks(options), Figures(options, options.race_tokens)
    return {
        "fp16 against fp32": partial(checks.precision, "float16"),
        "bf16 against fp32": partial(checks.precision, "bfloat16"),
        "attention kernel": checks.attention,
        **{f"{name} against plain": partial(checks.fast_path, name) for name in VARIANTS if name != "plain"},
        "out of memory": partial(checks.out_of_memory, "plain"),
        "out of memory, with graphs": partial(checks.out_of_memory, "graphs"),
        "resume": checks.resume,
        "operations in an update": figures.operations,
        **{f"speed, {name}": partial(figures.whole_run, name) for name in VARIANTS},
        "speed against the Trainer and nanoGPT": figures.against_rivals,
        "race, baseline as shipped": partial(figures.race, tuned=False),
        "race, baseline tuned": partial(figures.race, tuned=True),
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
        sys.exit("torch finds no GPU; `mindling doctor` may say why. --rehearse tries this script on a CPU.")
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
