"""A panel of the curves, for a page to draw as SVG. That takes milliseconds, where matplotlib takes a second."""

import math

from mindling.train.report.curves import Line

MOST_POINTS = 300
MOST_INTERVALS = 4


class Chart:
    def __init__(self, title: str, lines: list[Line], last_step: int) -> None:
        self.title, self.lines, self.last_step = title, lines, max(last_step, 1)
        values = [value for line in lines for _, value in line.points]
        self.ticks = round_ticks(min(values), max(values))
        self.labels = labels_of(self.ticks)

    def placed(self, line: Line, width: int, height: int) -> list[tuple[float, float]]:
        low, high = self.ticks[0], self.ticks[-1]
        stride = 1 + len(line.points) // MOST_POINTS
        return [
            (round(width * step / self.last_step, 1), round(height * (high - value) / (high - low), 1))
            for step, value in line.points[::-stride]  # Backwards, so that the latest point is among them.
        ]


def round_ticks(low: float, high: float) -> list[float]:
    """Evenly spaced multiples of 1, 2 or 5 times a power of ten, from `low` or below it to `high` or above it."""
    if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-30):
        margin = abs(low) / 10 or 1
        low, high = low - margin, high + margin
    least = (high - low) / MOST_INTERVALS
    power = 10.0 ** math.floor(math.log10(least))
    interval = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
    return [number * interval for number in range(math.floor(low / interval), math.ceil(high / interval) + 1)]


def labels_of(ticks: list[float]) -> list[str]:
    """With as many digits as it takes to tell the ticks apart."""
    decimals = -math.floor(math.log10(ticks[1] - ticks[0]) + 1e-6)  # The difference may be a hair too small.
    if abs(decimals) > 9:
        return [f"{tick:.8g}" for tick in ticks]
    return [f"{tick:,.{max(decimals, 0)}f}" for tick in ticks]
