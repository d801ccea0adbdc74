"""What the two grid games share."""

import abc
from collections import deque
from collections.abc import Mapping, Sequence
from typing import ClassVar

MOVES = ("Up", "Down", "Left", "Right")
STEPS = ((-1, 0), (1, 0), (0, -1), (0, 1))
_SIDEWAYS = ((2, 3), (2, 3), (0, 1), (0, 1))

#: The cells of whatever moves, the player's first. A cell is row x size + column.
State = tuple[int, ...]


class Level(abc.ABC):
    size: ClassVar[int]
    legend: ClassVar[Mapping[str, str]]  # symbol -> meaning; the first two are the background
    start: State

    @abc.abstractmethod
    def move(self, state: State, move: int) -> tuple[State, float]:
        """The next state and the reward."""

    @abc.abstractmethod
    def is_won(self, state: State) -> bool: ...

    @abc.abstractmethod
    def symbol(self, state: State, cell: int) -> str: ...

    @abc.abstractmethod
    def things(self, state: State) -> Mapping[str, Sequence[int]]:
        """The cells of everything but walls and floor, by name."""

    def is_over(self, state: State) -> bool:
        return self.is_won(state)

    def drawing(self, state: State) -> str:
        starts = range(0, self.size**2, self.size)
        return "\n".join(
            "".join(self.symbol(state, start + column) for column in range(self.size))
            for start in starts
        )

    def description(self, state: State) -> str:
        lines = [
            f"{name}: {', '.join(str(divmod(cell, self.size)) for cell in cells) or 'none'}"
            for name, cells in self.things(state).items()
        ]
        return "\n".join(["Positions as (row, column), from zero:", *lines, self.drawing(state)])

    def distances(self) -> dict[State, int]:
        """The fewest moves to each state that play can reach."""
        found, waiting = {self.start: 0}, deque([self.start])
        while waiting:
            state = waiting.popleft()
            for move in () if self.is_over(state) else range(len(MOVES)):
                if (after := self.move(state, move)[0]) not in found:
                    found[after] = found[state] + 1
                    waiting.append(after)
        return found

    def shortest_solution(self) -> int | None:
        return min((n for state, n in self.distances().items() if self.is_won(state)), default=None)


def slips(move: int, success_rate: float) -> list[tuple[int, float]]:
    """The moves that an intended one may turn into, with their chances."""
    return [(move, success_rate), *((side, (1 - success_rate) / 2) for side in _SIDEWAYS[move])]


def slipped(move: int, success_rate: float, uniform: float) -> int:
    if uniform < success_rate:
        return move
    return _SIDEWAYS[move][uniform >= (1 + success_rate) / 2]
