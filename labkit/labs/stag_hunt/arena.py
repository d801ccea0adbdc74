"""Real games, as the learners meet them."""

from typing import Any, NamedTuple

import numpy as np

from labkit.envs.stag_hunt.game import StagHunt, legal_actions, live_players, observe
from labkit.envs.stag_hunt.rules import PLAYERS, SCRIPTS, Rules
from labkit.envs.stag_hunt.scripts import Move, scripted_actions
from labkit.labs.stag_hunt.agent import ABSENT, Thought
from labkit.labs.stag_hunt.settings import MIXED

#: Row s lists the seats as seat s sees them: itself, then the others in turn.
SEAT_ORDER = (np.arange(PLAYERS)[:, None] + np.arange(PLAYERS)) % PLAYERS


class View(NamedTuple):
    """Each is (learners, batch, ...)."""

    observations: np.ndarray
    masks: np.ndarray
    live: np.ndarray


class Outcome(NamedTuple):
    """Each is (learners, batch, ...)."""

    actions: np.ndarray  # of all four players, from the observer on
    rewards: np.ndarray
    dones: np.ndarray


class Arena:
    """Learners hold all four seats in self-play, and otherwise the first.

    An episode is over once no learner is left in it: what scripts do afterwards changes no
    learner's return. It is then dealt again, if `endless`.
    """

    def __init__(
        self,
        rules: Rules,
        opponents: str,
        learners: int,
        games: int,
        rng: np.random.Generator,
        *,
        endless: bool = True,
    ) -> None:
        self.game = StagHunt(rules, games, rng)
        self.seats = PLAYERS if opponents == "self" else 1
        self.moves: list[Move] = []
        self.finished: list[float] = []  # the learners' mean return, of each episode that ended
        self._learners, self._endless = learners, endless
        names = {"self": (), "mix": MIXED}.get(opponents, (opponents,))
        self._choices = np.array([SCRIPTS.index(name) for name in names])
        self._scripts = np.zeros((games, 1), np.int64)
        self._returns = np.zeros(games)
        self._draw_scripts(np.ones(games, bool))

    def view(self) -> View:
        boards, rules = self.game.boards, self.game.rules
        return View(
            self._by_learner(observe(boards, rules, self.seats)),
            self._by_learner(legal_actions(boards, rules)),
            self._by_learner(live_players(boards).T),
        )

    def step(self, chosen: np.ndarray, view: View, thought: Thought) -> Outcome:
        game, seats = self.game, self.seats
        before = game.boards.copy()
        if seats == PLAYERS:
            actions = np.ascontiguousarray(chosen.reshape(seats, -1).T)
        else:
            actions = scripted_actions(game, self._scripts)
            actions[:, 0] = chosen[0]
        rewards, dones = game.step(actions)
        self.moves.append(Move(before, actions, game.boards.copy(), rewards, dones))

        live = live_players(before).T
        self._returns += rewards.T[:seats].sum(0) / seats
        over = (live == dones.T)[:seats].all(0)
        if self._endless and over.any():
            self.finished += self._returns[over].tolist()
            self._returns[over] = 0
            game.deal(over)
            self._draw_scripts(over)
        seen = np.where(live, actions.T, ABSENT)[SEAT_ORDER[:seats]].swapaxes(1, 2)
        # Done also while it waits for the others, so that its memory is blank at the next deal.
        return Outcome(*map(self._by_learner, (seen, rewards.T, dones.T | ~live)))

    def keep(self, games: np.ndarray) -> None:
        """Drop all other games."""
        self.game.boards = self.game.boards[games]
        self._scripts, self._returns = self._scripts[games], self._returns[games]

    def state_dict(self) -> dict[str, Any]:
        return {"boards": self.game.boards, "scripts": self._scripts, "returns": self._returns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.game.boards, self._scripts = state["boards"], state["scripts"]
        self._returns = state["returns"]

    def _draw_scripts(self, games: np.ndarray) -> None:
        if len(self._choices):
            picks = self.game.rng.integers(len(self._choices), size=games.sum())
            self._scripts[games, 0] = self._choices[picks]

    def _by_learner(self, by_seat: np.ndarray) -> np.ndarray:
        return by_seat[: self.seats].reshape(self._learners, -1, *by_seat.shape[2:])
