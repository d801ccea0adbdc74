"""What the networks are fed: the observation, and optionally the same from the fish's own view."""

import math
from typing import Any

import numba
import numpy as np
from gymnasium import spaces

from labkit.envs.fish import physics
from labkit.labs.fish.settings import Settings

_EGOCENTRIC = 9


def spaces_of(settings: Settings) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    size = settings.senses.size + _EGOCENTRIC * (settings.policy_inputs == "egocentric")
    return spaces.Box(-np.inf, np.inf, (size,), np.float32), spaces.Discrete(len(physics.ACTIONS))


def prepare(settings: Settings, seen: np.ndarray) -> np.ndarray:
    """(fish, features) to (fish, inputs)."""
    if settings.policy_inputs == "raw":
        return seen
    prepared = np.empty((len(seen), seen.shape[1] + _EGOCENTRIC), np.float32)
    _add_own_view(seen, physics.AT_REST / physics.MAX_SPEED, prepared)
    return prepared


@numba.njit(cache=True, error_model="numpy")
def _add_own_view(seen: np.ndarray, at_rest: float, prepared: np.ndarray) -> None:
    """Heading, speed, and three vectors as (ahead, left): own position, the predator's, and its
    velocity. It is nothing new, but actions turn relative to the heading, and a small network is
    slow to learn that rotation."""
    size = seen.shape[1]
    for fish in range(len(seen)):
        for feature in range(size):
            prepared[fish, feature] = seen[fish, feature]
        vx, vy = seen[fish, 2], seen[fish, 3]
        speed = math.sqrt(vx * vx + vy * vy)
        hx, hy = (vx / speed, vy / speed) if speed > at_rest else (1.0, 0.0)
        prepared[fish, size], prepared[fish, size + 1], prepared[fish, size + 2] = hx, hy, speed
        for source, target in ((0, size + 3), (6, size + 5), (8, size + 7)):
            x, y = seen[fish, source], seen[fish, source + 1]
            prepared[fish, target], prepared[fish, target + 1] = x * hx + y * hy, y * hx - x * hy
