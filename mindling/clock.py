"""A clock that stands still while the machine sleeps, or while the program is suspended.

The system's own clocks do not agree on this. So a thread looks at the time every second, and if it finds that far more
has passed, nothing can have been running meanwhile.
"""

import os
import threading
import time
from functools import cache

TICK_SECONDS = 1
# A busy machine can keep a thread waiting for a moment, but not for this long.
SHORTEST_SLEEP_SECONDS = 10


class WakingClock:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.last_seen = time.monotonic()
        self.slept = 0.0

    def read(self) -> float:
        with self.lock:
            now = time.monotonic()
            if now - self.last_seen > SHORTEST_SLEEP_SECONDS:
                self.slept += now - self.last_seen
            self.last_seen = now
            return now - self.slept

    def keep_watch(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            self.read()


def waking_seconds() -> float:
    """Only the difference between two readings has a meaning."""
    return _clock_of(os.getpid()).read()


@cache
def _clock_of(process_id: int) -> WakingClock:
    """A forked process has lost its parent's threads, so it gets a clock of its own."""
    clock = WakingClock()
    threading.Thread(target=clock.keep_watch, name="waking clock", daemon=True).start()
    return clock
