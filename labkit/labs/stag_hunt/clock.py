"""CPU time spent learning.

A run's total would also charge it for loading torch, which only a worker's first run does, and
which takes about as long as reaching the plateau.
"""

import contextlib
import time
from collections.abc import Iterator


class Clock:
    def __init__(self) -> None:
        self.seconds = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        started = time.process_time()
        yield
        self.seconds = round(self.seconds + time.process_time() - started, 6)

    def state_dict(self) -> dict[str, float]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.seconds = state["seconds"]
