"""The fish arena's rewards, for any number of fish at once."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from labkit.errors import InputError

CAPTURE = -50.0
SCALE = 0.1  # of every term but capture
LIVING = 2.0
UNSEEN = 5.0


class Situation(NamedTuple):
    """Each fish after a step. All arrays have one shape."""

    alive: np.ndarray
    captured: np.ndarray  # on this step
    sees_predator: np.ndarray
    predator_distance: np.ndarray  # as a share of the vision radius; 0 if unseen
    wall_gap: np.ndarray
    crowding: np.ndarray  # neighbours over the neighbour count K, uncapped
    divergence: np.ndarray


def distance_term(sees_predator: np.ndarray, predator_distance: np.ndarray) -> np.ndarray:
    """Pays up to twice as much at the edge of vision as out of sight, which lures fish there."""
    return np.where(sees_predator, 10 * predator_distance, UNSEEN)


def wall_term(wall_gap: np.ndarray) -> np.ndarray:
    return 2 * np.minimum(wall_gap - 1, 0)


def density_term(crowding: np.ndarray, target: float) -> np.ndarray:
    return np.minimum(target - crowding, 0)


@dataclasses.dataclass(frozen=True)
class FishReward:
    """`survival` pays what `original` does to a fish that is alone and sees nothing."""

    kind: Literal["original", "survival"] = "original"
    divergence_coef: float = 0.0
    density_coef: float = 0.0
    density_target: float = 0.4
    #: From the situation and the usual rewards to those that are paid.
    own: Callable[[Situation, np.ndarray], Any] | None = None

    @property
    def needs_neighbors(self) -> bool:
        return self.own is not None or self._pays_for_neighbors

    def __call__(self, now: Situation) -> np.ndarray:
        usual = self._usual(now)
        if self.own is None:
            return usual
        # Copies, so that it can't change the arena by accident.
        paid = np.asarray(self.own(Situation(*map(np.copy, now)), usual), np.float32)
        if paid.shape != usual.shape or not np.isfinite(paid).all():
            raise InputError(
                "reward_function: it must return finite numbers in the shape of the usual "
                f"rewards, {usual.shape}."
            )
        return paid * (now.alive | now.captured)  # the dead earn nothing

    @property
    def _pays_for_neighbors(self) -> bool:
        return self.kind == "original" and bool(self.divergence_coef or self.density_coef)

    def _usual(self, now: Situation) -> np.ndarray:
        terms: np.ndarray | float = UNSEEN
        if self.kind == "original":
            terms = distance_term(now.sees_predator, now.predator_distance)
            terms += wall_term(now.wall_gap)
            if self._pays_for_neighbors:
                terms += self.divergence_coef * now.divergence
                terms += self.density_coef * density_term(now.crowding, self.density_target)
        living = np.asarray(SCALE * (LIVING + terms), np.float32)
        return now.alive * living + now.captured * np.float32(CAPTURE)
