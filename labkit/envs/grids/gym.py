"""The two grids as Gymnasium environments. Each reset draws a new level."""

import random
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from labkit.envs.grids.frozen_lake import generate_lake
from labkit.envs.grids.level import MOVES, Level, slipped
from labkit.envs.grids.sokoban import generate_room
from labkit.errors import InputError


class GridEnv(gymnasium.Env[np.ndarray, int]):
    """Actions are up, down, left and right. A cell's value is its symbol's place in the legend."""

    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self,
        generate: Callable[[random.Random], Level],
        success_rate: float,
        render_mode: str | None,
    ) -> None:
        if not 0 <= success_rate <= 1:
            raise InputError(f"success_rate must be from 0 to 1, but is {success_rate}.")
        self.render_mode = render_mode
        self._generate, self._success_rate = generate, success_rate
        self._level = generate(random.Random(0))
        self._state = self._level.start
        self._codes = {symbol: code for code, symbol in enumerate(self._level.legend)}
        shape = (self._level.size, self._level.size)
        self.observation_space = gymnasium.spaces.Box(0, len(self._codes) - 1, shape, np.int64)
        self.action_space: gymnasium.Space[Any] = gymnasium.spaces.Discrete(len(MOVES))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._level = self._generate(random.Random(int(self.np_random.integers(2**63))))
        self._state = self._level.start
        return self._observation(), {"success": False}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise InputError(f"An action is 0, 1, 2 or 3, not {action!r}.")
        level, reward = self._level, 0.0
        if not level.is_over(self._state):
            move = slipped(int(action), self._success_rate, self.np_random.random())
            self._state, reward = level.move(self._state, move)
        info = {"success": level.is_won(self._state)}
        return self._observation(), reward, level.is_over(self._state), False, info

    def render(self) -> Any:
        return self._level.drawing(self._state) if self.render_mode == "ansi" else None

    def _observation(self) -> np.ndarray:
        rows = self._level.drawing(self._state).split()
        return np.array([[self._codes[symbol] for symbol in row] for row in rows], dtype=np.int64)


class SokobanEnv(GridEnv):
    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(generate_room, 1.0, render_mode)


class FrozenLakeEnv(GridEnv):
    """A move succeeds with chance `success_rate`, and otherwise slips to either side."""

    def __init__(self, success_rate: float = 1.0, render_mode: str | None = None) -> None:
        super().__init__(generate_lake, success_rate, render_mode)
