"""One iteration of training: play, imagine, update the policy, update the subgoals."""

from typing import Any

import numpy as np
import torch

from labkit.labs.stag_hunt.agent import Agent
from labkit.labs.stag_hunt.arena import Arena
from labkit.labs.stag_hunt.imagination import Imagination
from labkit.labs.stag_hunt.layers import adam
from labkit.labs.stag_hunt.ppo import Ppo
from labkit.labs.stag_hunt.rollout import play
from labkit.labs.stag_hunt.settings import Settings
from labkit.labs.stag_hunt.subgoals import SubgoalTrainer
from labkit.learning import linear_decay


class Learner:
    def __init__(self, settings: Settings, rng: np.random.Generator) -> None:
        s = self._settings = settings
        self.rng = rng
        self.generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
        agent = self.agent = Agent(s)
        self._optimizer = adam(agent.policy, s.stage.learning_rate)
        self._ppo = Ppo(agent.policy, s)
        self._arena = Arena(s.rules, s.opponents, agent.learners, s.stage.n_envs, rng)
        self._subgoals = None if s.agent == "nogoal" else SubgoalTrainer(agent, s, self.generator)
        self._imagination = Imagination(agent, s) if s.imagines else None
        # `recent` has the number of episodes and their total return, for the latest updates.
        # `moves` counts those played in each game.
        self._carried: dict[str, Any] = {
            "memory": agent.blank_memory(s.stage.n_envs),
            "recent": [],
            "moves": 0,
        }

    def holders(self) -> dict[str, Any]:
        """What a checkpoint must hold."""
        parts = {
            "agent": self.agent,
            "optimizer": self._optimizer,
            "arena": self._arena,
            "subgoals": self._subgoals,
            "imagination": self._imagination,
            "carried": self._carried,
            "rng": self.rng,
            "generator": self.generator,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def iterate(self, progress: float = 0.0) -> dict[str, float | None]:
        """`n_envs` × `n_steps` real steps, at `progress` from 0 to 1. Returns a row of the log."""
        s, arena = self._settings, self._arena
        arena.moves, arena.finished = [], []
        real = play(self.agent, arena, self._carried["memory"], s.n_steps, self.rng)
        self._carried["memory"] = real.memory[-1]
        self._carried["moves"] += s.n_steps
        log: dict[str, float | None] = {"reward": self._trailing_mean(arena.finished)}
        if not real.live[:-1].any((0, 2)).all():  # tiny rollouts only: a learner never got to act
            return log

        rollouts = [real]
        if self._imagination:
            imagined, model_log = self._imagination.update(real, arena.moves, self.rng)
            rollouts += [] if imagined is None else [imagined]
            log |= model_log
        if s.adapts and s.adapt_anneal:
            self._optimizer.param_groups[0]["lr"] = s.stage.learning_rate * linear_decay(progress)
        epochs = s.epochs_at(self._carried["moves"] * s.stage.n_envs)
        log |= self._ppo.update(self._optimizer, rollouts, epochs, self.rng)
        if self._subgoals:
            log |= self._subgoals.update(real, self.rng)
        return log

    def _trailing_mean(self, returns: list[float]) -> float | None:
        """None until the longest first episode has ended: the early finishers are a lucky few."""
        s = self._settings
        updates = -(-s.reward_window // s.steps_per_update)
        recent = [*self._carried["recent"], (len(returns), sum(returns))][-updates:]
        self._carried["recent"] = recent
        episodes, total = map(sum, zip(*recent, strict=True))
        return (
            total / episodes if episodes and self._carried["moves"] >= s.rules.max_steps else None
        )
