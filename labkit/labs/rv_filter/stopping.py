"""The three stopping rules, as functions of a run's history."""

from collections.abc import Sequence
from statistics import fmean

_BASELINE_STEPS, _LOW_STEPS, _LOW_SHARE = 10, 10, 0.1
_FAILED_VALIDATIONS, _LEAST_SUCCESS = 5, 0.01
_EMPTY_STEPS = 5


def stop_reason(spreads: Sequence[float | None], successes: Sequence[float]) -> str | None:
    """Why to stop now, if at all.

    spreads: each step's mean reward deviation before filtering; None where it kept nothing.
    successes: of the validations since training began.
    """
    if list(spreads[-_EMPTY_STEPS:]) == [None] * _EMPTY_STEPS:
        return f"nothing was kept for {_EMPTY_STEPS} steps"
    recent = successes[-_FAILED_VALIDATIONS:]
    if len(recent) == _FAILED_VALIDATIONS and max(recent) < _LEAST_SUCCESS:
        return f"success stayed under {_LEAST_SUCCESS:.0%}"
    known = [spread for spread in spreads if spread is not None]
    if len(known) >= _BASELINE_STEPS + _LOW_STEPS:
        baseline = fmean(known[:_BASELINE_STEPS])
        if max(known[-_LOW_STEPS:]) < _LOW_SHARE * baseline:
            return "reward variance vanished"
    return None
