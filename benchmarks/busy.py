"""Training on a CPU that has other work to do, as a laptop's has."""

import subprocess
import sys
from dataclasses import dataclass, replace
from typing import Literal

import tyro

from benchmarks import throughput
from benchmarks.corpus import hardware, print_table
from benchmarks.turns import SPINNING, started, take_turns


@dataclass(frozen=True, kw_only=True)
class Options(throughput.Options):
    """Time the default threads against one thread, and against threads that spin, beside 0, 1 and 2 busy processes."""

    model: Literal["26m", "small"] = "small"
    compile: bool = False
    """Short runs are not compiled, and have more operations at which threads wait for each other."""


def main(options: Options) -> None:
    default = throughput.entered(throughput.mindling, options, compile=options.compile)
    contestants = {
        "Default threads": default,
        "One thread": replace(default, environment={"OMP_NUM_THREADS": "1"}),
        "Threads that spin": replace(default, environment=SPINNING),
    }
    rows, busy = [], list[subprocess.Popen[bytes]]()
    try:
        with started(contestants) as pipes:
            for count in range(3):
                busy += [subprocess.Popen([sys.executable, "-c", "while True: pass"])] if count else []
                speeds = [speed.tokens_per_s for speed in take_turns(pipes, options.rounds).values()]
                rows.append([count, *(f"{speed:,.0f} ({speed / speeds[1]:.2f}x)" for speed in speeds)])
    finally:
        for process in busy:
            process.kill()
    print(f"{hardware()}; tokens a second\n")
    print_table(["Busy processes", *contestants], rows)


if __name__ == "__main__":
    main(tyro.cli(Options, use_underscores=True))
