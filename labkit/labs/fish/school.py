"""The training arenas: they restart finished episodes, and keep their statistics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from labkit.envs.fish.arena import Arenas
from labkit.envs.fish.starts import Velocity
from labkit.labs.fish import prewarm, seeds
from labkit.labs.fish.settings import Settings
from labkit.rewards.fish import FishReward

RECENT_EPISODES = 100

# Of each arena's current episode. `number` counts from 0 in each phase; first_death is 0 for none.
_PROGRESS = np.dtype(
    [("number", int), ("limit", int), ("first_death", int), ("total", float), ("prewarmed", bool)]
)


class Step(NamedTuple):
    """One step, before any restart."""

    seen: np.ndarray  # (arenas, fish, features)
    rewards: np.ndarray
    alive: np.ndarray
    over: np.ndarray  # (arenas,)


class School:
    """Set `start`, `reward` and `prewarm_velocities` between iterations."""

    def __init__(self, settings: Settings, seed: int) -> None:
        self.start, self.reward = settings.start, FishReward()
        self.prewarm_velocities: Sequence[Velocity] = ()
        self.arenas = Arenas(settings.num_envs, settings.curriculum[0].fish, settings.senses)
        self._settings = settings
        self._generator = np.random.default_rng(seed)
        self._progress = np.zeros(settings.num_envs, _PROGRESS)
        self._recent: list[list[float]] = []  # survival, survivors, return, first death
        self._finished = self._hits = 0

    def restart(self, num_fish: int) -> None:
        s = self._settings
        self.arenas = Arenas(s.num_envs, num_fish, s.senses)
        for arena in range(s.num_envs):
            self._begin(arena, 0)
        if s.stagger_arenas:
            self._progress["limit"] = np.ceil(
                np.arange(s.num_envs, 0, -1) * s.episode_steps / s.num_envs
            )

    def step(self, actions: np.ndarray) -> Step:
        arenas, progress = self.arenas, self._progress
        seen, rewards, captured = arenas.step(actions, self.reward)
        progress["total"] += rewards.sum(axis=1)
        over = arenas.steps >= progress["limit"]
        for arena in set((np.flatnonzero(captured) // captured.shape[1]).tolist()):
            progress["first_death"][arena] = progress["first_death"][arena] or arenas.steps[arena]
            over[arena] |= not arenas.alive[arena].any()
        step = Step(seen, rewards, arenas.alive.copy(), over)
        for arena in np.flatnonzero(over).tolist():
            self._record(arena)
            self._begin(arena, progress["number"][arena] + 1)
        return step

    def take_statistics(self) -> dict[str, float | None]:
        """Means over the latest episodes, and counts since the last call."""
        survival, alive, returns, first = np.reshape(self._recent, (-1, 4)).T
        first = first[first > 0]
        finished, hits = self._finished, self._hits
        self._finished = self._hits = 0
        curves = {"survival_rate": survival, "final_alive": alive, "return": returns}
        return {
            **{name: values.mean() if len(values) else None for name, values in curves.items()},
            "first_death": first.mean() if len(first) else None,
            "first_death_p10": float(np.percentile(first, 10)) if len(first) else None,
            "episodes": finished,
            "prewarm_hits": hits,
            "prewarm_hit_share": hits / finished if finished else None,
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "arenas": self.arenas.state_dict(),
            "generator": self._generator.bit_generator.state,
            "progress": {name: self._progress[name] for name in _PROGRESS.names or ()},
            "recent": self._recent,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.arenas.load_state_dict(state["arenas"])
        self._generator.bit_generator.state = state["generator"]
        for name, values in state["progress"].items():
            self._progress[name] = values
        self._recent = state["recent"]

    def _begin(self, arena: int, number: int) -> None:
        s = self._settings
        velocity = prewarm.queued(
            self.prewarm_velocities, s.tail_seed_prewarm_iterations, s.num_envs, arena, number
        )
        self.arenas.begin(arena, self.start, seeds.training(self._generator), velocity)
        self._progress[arena] = (number, s.episode_steps, 0, 0, velocity is not None)

    def _record(self, arena: int) -> None:
        episode, alive = self._progress[arena], self.arenas.alive[arena]
        if episode["limit"] < self._settings.episode_steps:  # cut short by the stagger
            return
        row = [alive.mean(), alive.sum(), episode["total"] / len(alive), episode["first_death"]]
        self._recent = [*self._recent, list(map(float, row))][-RECENT_EPISODES:]
        self._finished += 1
        self._hits += int(episode["prewarmed"])
