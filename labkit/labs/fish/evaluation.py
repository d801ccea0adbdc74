"""Playing whole episodes with a fixed policy, and the metrics of their deaths."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from labkit.envs.fish import physics
from labkit.envs.fish.arena import Arenas, Senses
from labkit.envs.fish.scripted import Policy
from labkit.envs.fish.starts import Start

HISTOGRAM_BIN = 25  # steps
_BLIND = Senses(neighbor_features=False)


@dataclasses.dataclass(frozen=True)
class Episodes:
    start: Start
    seeds: Sequence[int]
    num_fish: int
    steps: int

    def begin(self, senses: Senses = _BLIND) -> Arenas:
        return Arenas.seeded(self.start, self.seeds, self.num_fish, senses)

    def __getitem__(self, which: slice) -> "Episodes":
        return dataclasses.replace(self, seeds=self.seeds[which])

    def batches(self, fish: int = 4096) -> list["Episodes"]:
        """Parts of about so many fish, which bounds memory."""
        size = max(fish // self.num_fish, 1)
        return [self[first : first + size] for first in range(0, len(self.seeds), size)]


def play(episodes: Episodes, policy: Policy, senses: Senses) -> tuple[np.ndarray, np.ndarray]:
    """Death steps (episodes, fish), 0 for survivors; and actions (steps, episodes, fish)."""
    arenas = episodes.begin(senses)
    deaths = np.zeros(arenas.alive.shape, np.int64)
    actions = np.full((episodes.steps, *deaths.shape), physics.HOLD, np.int8)
    for step, chosen in enumerate(actions, 1):
        living = np.flatnonzero(arenas.alive)
        if not len(living):
            break
        seen = arenas.observe().reshape(deaths.size, -1).take(living, axis=0)
        chosen.ravel()[living] = policy(seen)
        deaths[arenas.move(chosen)] = step
    return deaths, actions


def replay(episodes: Episodes, actions: np.ndarray, index: int) -> Iterator[Arenas]:
    """Every state of one played episode. It repeats the actions, since a network's arithmetic can
    differ in the last bit with the size of its batch."""
    arenas = episodes[index : index + 1].begin()
    yield arenas
    for chosen in actions[:, index : index + 1]:
        if not arenas.alive.any():
            return
        arenas.move(chosen)
        yield arenas


def by_episode(deaths: np.ndarray) -> pd.DataFrame:
    died = deaths > 0
    return pd.DataFrame(
        {
            "avg_final_survival": 1 - died.mean(axis=1),
            "early_death_fraction_100": (died & (deaths < 100)).mean(axis=1),
            "early_death_fraction_150": (died & (deaths < 150)).mean(axis=1),
            "step_one_death_fraction": (deaths == 1).mean(axis=1),
        }
    )


def summary(deaths: np.ndarray, steps: int) -> dict[str, Any]:
    episodes = by_episode(deaths)
    p10, p25 = np.percentile(np.where(deaths > 0, deaths, steps), [10, 25]).tolist()
    first = first_deaths(deaths)
    return {
        **episodes.mean().to_dict(),
        "min_final_survival": float(episodes["avg_final_survival"].min()),
        "death_p10": p10,
        "death_p25": p25,
        "first_death": float(first.mean()) if len(first) else None,
    }


def first_deaths(deaths: np.ndarray) -> np.ndarray:
    """The earliest death step of each episode that has a death."""
    return np.ma.masked_equal(deaths, 0).min(axis=1).compressed()


def death_histogram(deaths: np.ndarray, steps: int) -> pd.DataFrame:
    """Fish by death step, from `from_step` on. The last bin holds the survivors too."""
    edges = np.arange(0, steps, HISTOGRAM_BIN)
    fish, _ = np.histogram(np.where(deaths > 0, deaths, steps), [*edges, steps])
    survivors = np.where(edges == edges[-1], (deaths == 0).sum(), 0)
    return pd.DataFrame({"from_step": edges, "fish": fish, "survivors": survivors})
