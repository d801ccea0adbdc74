"""Trivial policies, which a trained model must beat. Each gives its success by problem."""

import collections
import random
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from scipy import sparse

from labkit.envs.grids.level import MOVES, Level, slips
from labkit.envs.webshop import BUY, Visit
from labkit.labs.rv_filter.problems import Problems

_BEAM = 256


def best_fixed_moves(problems: Problems, length: int, success_rate: float) -> list[float]:
    """One sequence of moves for every level, found by beam search on training levels."""
    generator = random.Random("blind")
    training = _Chain([problems.draw(generator) for _ in problems.validation], success_rate)
    beam, sequences = training.start[:, None], [()]
    gains = np.stack([step.T @ training.won for step in training.steps])  # (moves, states)
    for _ in range(length):
        wins = gains @ beam
        best = np.argsort(-wins, axis=None, kind="stable")[:_BEAM]
        moves, parents = np.unravel_index(best, wins.shape)
        following = np.empty((len(beam), len(best)), dtype=beam.dtype)
        for move, step in enumerate(training.steps):
            following[:, moves == move] = step @ beam[:, parents[moves == move]]
        beam = following
        sequences = [(*sequences[p], m) for m, p in zip(moves, parents, strict=True)]
    return success_of_moves(problems.validation, sequences[0], success_rate)


def success_of_moves(
    levels: Sequence[Level], moves: Iterable[int], success_rate: float
) -> list[float]:
    """Each level's exact chance of being won."""
    chain = _Chain(levels, success_rate)
    chances = chain.start
    for move in moves:
        chances = chain.steps[move] @ chances
    return np.bincount(chain.level_of, chances * chain.won).tolist()


class _Chain:
    """All states of all levels side by side, with each move as a matrix over them."""

    def __init__(self, levels: Sequence[Level], success_rate: float) -> None:
        states = [(n, state) for n, level in enumerate(levels) for state in level.distances()]
        index = {state: number for number, state in enumerate(states)}
        self.level_of = np.array([n for n, _ in states])
        self.start = np.array([s == levels[n].start for n, s in states], dtype=np.float32)
        self.won = np.array([levels[n].is_won(s) for n, s in states], dtype=np.float32)
        exact = []
        for move in range(len(MOVES)):
            after = [
                index[n, s if levels[n].is_over(s) else levels[n].move(s, move)[0]]
                for n, s in states
            ]
            places = (after, np.arange(len(states)))
            ones = np.ones(len(states), dtype=np.float32)
            exact.append(sparse.csr_array((ones, places), shape=(len(states), len(states))))
        self.steps: list[sparse.csr_array] = [
            sum(chance * exact[actual] for actual, chance in slips(move, success_rate))
            for move in range(len(MOVES))
        ]


def best_constant(answers: Iterable[Hashable]) -> list[float]:
    """The commonest right answer, in hindsight, so that no constant answer does better."""
    answers = list(answers)
    commonest = collections.Counter(answers).most_common(1)[0][0]
    return [float(answer == commonest) for answer in answers]


def buys_first_result(visit: Visit) -> float:
    """Search for the instruction, and buy the first result with the first value of each option."""
    visit.act(f"search[{visit.goal.instruction}]")
    for product in visit.listed[:1]:
        for label in (product.asin, *(values[0] for values in product.options.values()), BUY):
            visit.act(f"click[{label}]")
    return float(visit.score == 1)
