"""The reward: a weighted sum, or the user's own function."""

import math
import numbers
from typing import NamedTuple

import numpy as np

from labkit.errors import InputError
from labkit.labs.rag.actions import ALL_ACTIONS, Action
from labkit.labs.rag.settings import RewardSettings
from labkit.runs import load_function


class Outcome(NamedTuple):
    """What a `reward_function` is given: one answer to one question."""

    em: float
    f1: float
    latency: float
    answer: str
    question: str
    gold: str
    action: Action


def rewards(settings: RewardSettings, *fields: np.ndarray) -> np.ndarray:
    """`fields` are those of `Outcome`, with actions as numbers, in arrays that broadcast."""
    if settings.reward_function is None:
        em, f1, latency = settings.weights
        return em * fields[0] + f1 * fields[1] - latency * fields[2]
    function = load_function(settings.reward_function)

    def reward(*values: object) -> float:
        outcome = Outcome(*values[:-1], ALL_ACTIONS[values[-1]])  # type: ignore[arg-type, call-arg, call-overload]
        value = function(outcome)
        if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
            raise InputError(f"reward_function: it must return a number, but gave {value!r}.")
        return float(value)

    return np.frompyfunc(reward, len(fields), 1)(*fields).astype(float)
