"""Policies that learn nothing. Each maps observations (fish, features) to actions (fish,)."""

from collections.abc import Callable

import numpy as np

from labkit.envs.fish import physics

Policy = Callable[[np.ndarray], np.ndarray]
_LOOK_AHEAD = 1.0  # time units of the predator's straight travel
_CRUISING_SPEED = 1.0


def scripted_policy(name: str, generator: np.random.Generator) -> Policy:
    policies: dict[str, Policy] = {
        "hold": lambda seen: np.full(len(seen), physics.HOLD),
        "brake": lambda seen: np.full(len(seen), physics.BRAKE),
        "random": lambda seen: generator.integers(len(physics.ACTIONS), size=len(seen)),
        "flee": flee,
    }
    return policies[name]


def flee(seen: np.ndarray) -> np.ndarray:
    """Swim away from the nearest point of the predator's coming path; slow down if it's unseen."""
    speed = np.sqrt(seen[:, 2] ** 2 + seen[:, 3] ** 2) * physics.MAX_SPEED
    actions = np.where(speed > _CRUISING_SPEED, physics.BRAKE, physics.HOLD)
    alert = np.flatnonzero(seen[:, 5] > 0)

    def vector(first: int, unit: float) -> np.ndarray:
        return (seen[alert, first] + 1j * seen[alert, first + 1]) * unit

    predator, travel = vector(6, physics.VISION), vector(8, physics.MAX_SPEED)
    time = -(predator * travel.conj()).real / np.maximum(np.abs(travel) ** 2, 1e-12)
    away = -(predator + travel * np.clip(time, 0, _LOOK_AHEAD))
    heading = np.where(speed[alert] > physics.AT_REST, vector(2, 1), 1)
    turn = np.angle(away * heading.conj())
    side = np.where(turn > 0, physics.LEFT, physics.RIGHT)
    actions[alert] = np.where(np.abs(turn) <= physics.TURN, physics.ACCELERATE, side)
    return actions
