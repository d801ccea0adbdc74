"""How a batch is run, as opposed to what it runs."""

import dataclasses
import os
import re

from labkit.errors import InputError, suggestion

_RERUN = ("failed", "stale", "all")
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


@dataclasses.dataclass(frozen=True)
class Controls:
    jobs: int | None = None
    time_limit: str | float | None = None
    max_runs: int | None = None
    rerun: str | None = None
    fail_fast: bool = False
    scheduler: str | None = None

    def __post_init__(self) -> None:
        for name, count in (("jobs", self.jobs), ("max-runs", self.max_runs)):
            if count is not None and (type(count) is not int or count < 1):
                raise InputError(f"--{name}: expected a whole number of at least 1, not {count!r}.")
        if self.rerun is not None and self.rerun not in _RERUN:
            raise InputError(f"--rerun: no choice '{self.rerun}'. {suggestion(self.rerun, _RERUN)}")
        self.seconds()

    def seconds(self) -> float:
        """The time limit."""
        if self.time_limit is None:
            return float("inf")
        match = re.fullmatch(r"(\d+\.?\d*)\s*([smh]?)", str(self.time_limit).strip().lower())
        if not match or not float(match[1]):
            raise InputError(f"--time-limit: expected 90s, 25m, 2h or so, not {self.time_limit!r}.")
        return float(match[1]) * _UNIT_SECONDS[match[2]]


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
