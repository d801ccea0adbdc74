"""One episode's worth of each task, behind one interface of text actions."""

import copy
import random
from collections.abc import Callable
from typing import Protocol

from labkit.envs.grids.level import MOVES, Level, slipped
from labkit.envs.webshop import Visit

_MOVE_NUMBERS = {name.lower(): number for number, name in enumerate(MOVES)}


class Game(Protocol):
    over: bool
    won: bool

    def view(self) -> str: ...

    def knows(self, action: str) -> bool: ...

    def act(self, action: str) -> float:
        """Take a known action, and return its reward."""


class GridGame:
    def __init__(self, level: Level, success_rate: float, seed: int) -> None:
        self.level, self.state = level, level.start
        self.over = self.won = False
        self._success_rate = success_rate
        self._ice = random.Random(seed) if success_rate < 1 else None

    def view(self) -> str:
        return self.level.description(self.state)

    def knows(self, action: str) -> bool:
        return action.lower() in _MOVE_NUMBERS

    def act(self, action: str) -> float:
        move = _MOVE_NUMBERS[action.lower()]
        if self._ice:
            move = slipped(move, self._success_rate, self._ice.random())
        self.state, reward = self.level.move(self.state, move)
        self.over, self.won = self.level.is_over(self.state), self.level.is_won(self.state)
        return reward


class AnswerGame:
    """A question, whose answer is right if it scores 1 or more. Each retry halves the pay."""

    def __init__(self, question: str, score: Callable[[str], float]) -> None:
        self.over = self.won = False
        self._question, self._score = question, score
        self._attempts = 0

    def view(self) -> str:
        return self._question + "\nYour last answer was wrong." * (self._attempts > 0)

    def knows(self, action: str) -> bool:
        return True

    def act(self, action: str) -> float:
        score = self._score(action)
        self.over = self.won = score >= 1
        self._attempts += 1
        return score / 2 ** (self._attempts - 1)


class ShopGame:
    def __init__(self, visit: Visit) -> None:
        self.visit = visit
        self.over = self.won = False

    def view(self) -> str:
        return self.visit.text()

    def knows(self, action: str) -> bool:
        return copy.copy(self.visit).act(action)

    def act(self, action: str) -> float:
        self.visit.act(action)
        self.over, self.won = self.visit.score is not None, self.visit.score == 1
        return float(self.won)
