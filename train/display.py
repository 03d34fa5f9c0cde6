"""What a run shows while it trains: a bar on a terminal, and plain lines in a file."""

import time
from collections.abc import Mapping

from tqdm import tqdm

from mindling.console import SECONDS_BETWEEN_PLAIN_LINES, is_first_process, say, terminal

LABELS = {
    "loss": "loss {:.4f}",
    "perplexity": "perplexity {:,.2f}",
    "bits_per_byte": "{:.4f} bits per byte",
    "reward_margin": "margin {:.3f}",
    "reward_accuracy": "accuracy {:.1%}",
}


def describe(figures: Mapping[str, float]) -> str:
    named = {name.removeprefix("val_"): value for name, value in figures.items()}
    return ", ".join(label.format(named[name]) for name, label in LABELS.items() if name in named)


class Display:
    def __init__(self) -> None:
        self.bar = None
        self.last_line = time.monotonic()
        if is_first_process() and (stream := terminal()):
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self.bar = tqdm(total=1.0, file=stream, bar_format=layout, dynamic_ncols=True, leave=False, miniters=0)

    def show(self, step: int, progress: float, loss: float, speed: float, seconds_left: float, logged: bool) -> None:
        status = f"step {step}, loss {loss:.3f}, {speed:,.0f} tokens/s, {tqdm.format_interval(seconds_left)} left"
        if self.bar is not None:
            self.bar.set_description_str(status, refresh=False)
            self.bar.update(progress - self.bar.n)
        elif logged or time.monotonic() - self.last_line > 3 * SECONDS_BETWEEN_PLAIN_LINES:
            self.last_line = time.monotonic()
            say(f"{progress:4.0%} {status}")

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
