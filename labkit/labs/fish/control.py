"""The two ways to put a school before PPO, as stable-baselines3 environments."""

import abc
from typing import Any, NamedTuple

import numpy as np

from labkit.labs.fish import inputs
from labkit.labs.fish.school import School
from labkit.labs.fish.settings import Settings
from labkit.runs.sb3 import BatchedEnv


class Transition(NamedTuple):
    observations: np.ndarray  # (slots, inputs), after any restart
    rewards: np.ndarray
    dones: np.ndarray
    truncated: np.ndarray  # the slots that ran out of time, and
    last_observations: np.ndarray  # what each of those saw last


def next_living(alive: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """In each arena, the first living fish after the one `shown`, going round."""
    wait = (np.arange(alive.shape[1]) - shown[:, None] - 1) % alive.shape[1]
    return np.where(alive, wait, alive.shape[1]).argmin(axis=1)


class SchoolEnv(BatchedEnv):
    """Its size follows the school's. `reset` only looks: `School.restart` begins a phase."""

    def __init__(self, school: School, settings: Settings) -> None:
        self.school = school
        self._settings = settings
        super().__init__(len(self.living()), *inputs.spaces_of(settings))

    @abc.abstractmethod
    def living(self) -> np.ndarray:
        """Which slots' next transitions are a living fish's."""

    @abc.abstractmethod
    def advance(self, actions: np.ndarray) -> Transition:
        """`step` without a dict for each slot, which would cost more than the physics."""

    def step(self, actions: np.ndarray) -> Any:
        step = self.advance(actions)
        infos: list[dict[str, Any]] = [{} for _ in step.dones]
        for slot, last in zip(step.truncated, step.last_observations, strict=True):
            infos[slot] = {"terminal_observation": last, "TimeLimit.truncated": True}
        return step.observations, step.rewards, step.dones, infos

    def state_dict(self) -> dict[str, Any]:
        return {"school": self.school.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.school.load_state_dict(state["school"])

    def _inputs(self, seen: np.ndarray) -> np.ndarray:
        return inputs.prepare(self._settings, seen.reshape(-1, seen.shape[-1]))


class PerFishEnv(SchoolEnv):
    """A slot for each fish. A dead one's is done, with no reward, until its arena restarts."""

    def living(self) -> np.ndarray:
        return self.school.arenas.alive.flatten()

    def reset(self) -> np.ndarray:
        return self._inputs(self.school.arenas.observe())

    def advance(self, actions: np.ndarray) -> Transition:
        seen, rewards, alive, over = self.school.step(actions.reshape(self._settings.num_envs, -1))
        ending = np.repeat(over, alive.shape[1])
        truncated = np.flatnonzero(ending & alive.ravel())
        last = self._inputs(seen.reshape(alive.size, -1)[truncated])
        if over.any():
            seen[over] = self.school.arenas.observe(over)
        rewards = rewards.ravel() * self._settings.reward_scale
        return Transition(self._inputs(seen), rewards, ending | ~alive.ravel(), truncated, last)


class SharedEnv(SchoolEnv):
    """The original's scheme: a slot for each arena. It sees one living fish after another, its
    action goes to the whole school, and its reward is the mean over all fish, dead included."""

    def __init__(self, school: School, settings: Settings) -> None:
        super().__init__(school, settings)
        self._shown = np.zeros(settings.num_envs, np.int64)

    def living(self) -> np.ndarray:
        return np.ones(self._settings.num_envs, bool)

    def reset(self) -> np.ndarray:
        self._shown[:] = 0
        return self._inputs(self.school.arenas.observe()[:, 0])

    def advance(self, actions: np.ndarray) -> Transition:
        everyone = np.broadcast_to(actions[:, None], self.school.arenas.alive.shape)
        seen, rewards, alive, over = self.school.step(everyone)
        self._shown = next_living(alive, self._shown)
        view = seen[np.arange(len(seen)), self._shown]
        truncated = np.flatnonzero(over & alive.any(axis=1))
        last = self._inputs(view[truncated])
        if over.any():
            self._shown[over], view[over] = 0, self.school.arenas.observe(over)[:, 0]
        mean_rewards = rewards.mean(axis=1) * self._settings.reward_scale
        return Transition(self._inputs(view), mean_rewards, over, truncated, last)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "shown": self._shown}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._shown = state["shown"]


def make_env(settings: Settings, seed: int) -> SchoolEnv:
    kind = PerFishEnv if settings.control == "per_fish" else SharedEnv
    return kind(School(settings, seed), settings)
