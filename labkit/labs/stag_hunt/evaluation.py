"""Scoring frozen weights on fresh, complete episodes, with sampled actions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from labkit.envs.stag_hunt.drawing import draw_board
from labkit.envs.stag_hunt.rules import HUNT_STAG, PLAYERS, SCRIPTS, TIME, Rules
from labkit.envs.stag_hunt.scripts import Move, scripted_returns
from labkit.labs.stag_hunt.agent import Agent
from labkit.labs.stag_hunt.arena import Arena
from labkit.labs.stag_hunt.kernels import sample_actions
from labkit.labs.stag_hunt.settings import MIXED

_CHUNK = 2048  # games at a time, which bounds memory


class Score(NamedTuple):
    mean: float
    standard_error: float
    stag_rate: float


def evaluate(
    agent: Agent, rules: Rules, opponents: str, episodes: int, rng: np.random.Generator
) -> Score:
    returns, stags = np.zeros(episodes), np.zeros(episodes, bool)
    for start in range(0, episodes, _CHUNK):
        for games, move in _play_out(agent, rules, opponents, min(_CHUNK, episodes - start), rng):
            earned = move.rewards[:, : agent.seats]
            returns[start + games] += earned.mean(1)
            on_stag = move.actions[:, : agent.seats] == HUNT_STAG
            stags[start + games] |= (on_stag & (earned > 0)).any(1)
    return Score(returns.mean(), returns.std(ddof=1) / episodes**0.5, stags.mean())


def scripted_scores(
    rules: Rules, opponents: str, episodes: int, rng: np.random.Generator
) -> dict[str, float]:
    """What each script gets in the learners' place."""
    scores = {}
    for own, name in enumerate(SCRIPTS):
        others = {"self": (name,), "mix": MIXED}.get(opponents, (opponents,))
        teams = np.array([[own] + [SCRIPTS.index(kind)] * (PLAYERS - 1) for kind in others])
        returns = scripted_returns(rules, np.resize(teams, (episodes, PLAYERS)), episodes, rng)
        scores[name] = float((returns if opponents == "self" else returns[:, 0]).mean())
    return scores


def clip_frames(
    agent: Agent, rules: Rules, opponents: str, games: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """The next few games, one after the other, until the learners have left each."""
    for game in range(1, games + 1):
        moves = [move for _, move in _play_out(agent, rules, opponents, 1, rng)]
        boards = [moves[0].boards, *(move.next_boards for move in moves), moves[-1].next_boards]
        for (board,) in boards:
            earned = sum((move.rewards[0] for move in moves[: board[TIME]]), np.zeros(PLAYERS))
            scores = ", ".join(f"{total:.2g}" for total in earned)
            yield np.array(draw_board(board, title=f"game {game}, step {board[TIME]}: {scores}"))


def _play_out(
    agent: Agent, rules: Rules, opponents: str, count: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, Move]]:
    """Each move, with the numbers of the games that it is of: those that still have a learner."""
    arena = Arena(rules, opponents, agent.learners, count, rng, endless=False)
    games, memory = np.arange(count), agent.blank_memory(count)
    while len(games):
        view = arena.view()
        thought = agent.think(view.observations, memory)
        chosen, _ = sample_actions(thought.logits.numpy(), view.masks, rng)
        outcome = arena.step(chosen, view, thought)
        yield games, arena.moves.pop()
        going_on = np.asarray(~outcome.dones.reshape(agent.seats, -1).all(0))
        memory = agent.remember(view.observations, outcome.actions, thought, outcome.dones)
        memory = memory[:, np.tile(going_on, agent.seats // agent.learners)]
        games = games[going_on]
        arena.keep(going_on)
