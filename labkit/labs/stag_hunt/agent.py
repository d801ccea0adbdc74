"""An agent's networks, and how they turn what it sees into a decision."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from labkit.envs.stag_hunt.rules import ACTIONS, PLAYERS
from labkit.labs.stag_hunt.networks import CONTEXT, ActorCritic, Inference, OpponentModel, Prior
from labkit.labs.stag_hunt.settings import Settings
from labkit.world_model.stag_hunt import StagHuntModel

ABSENT = ACTIONS  # in place of the action of a player that has left
_ONE_HOT = np.eye(ACTIONS + 1, ACTIONS, dtype=np.float32)


class Thought(NamedTuple):
    """Each is (learners, batch, ...). Without subgoals the last three have no columns."""

    logits: Tensor
    values: Tensor
    goals: Tensor
    features: Tensor
    context: Tensor


class Agent(nn.Module):
    """The learners of one run: four, or one that plays every seat, or one that plays the first."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        s, inputs = settings, settings.rules.observation_size
        self.seats = 1 if s.adapts else PLAYERS
        self.learners = 1 if s.shared_network else self.seats
        goal_dim = 0 if s.agent == "nogoal" else s.subgoal_dim
        self.policy = ActorCritic(self.learners, inputs, goal_dim, s.hidden_units, s.hare_bias)
        self.prior = Prior(inputs, goal_dim) if goal_dim else None
        self.inference = Inference(self.learners, inputs, goal_dim) if goal_dim else None
        self.opponents = OpponentModel(self.learners, inputs, goal_dim) if s.imagines else None
        self.world = StagHuntModel(s.rules) if s.imagines else None

    def load_first_learner(self, weights: Mapping[str, Tensor]) -> None:
        own = self.state_dict()
        self.load_state_dict({name: weights[name][: len(own[name])] for name in own})

    def blank_memory(self, games: int) -> np.ndarray:
        """(learners, batch, memory). A batch is a learner's seats, each over all the games."""
        size = 0 if self.inference is None else self.inference.history_size + CONTEXT
        return np.zeros((self.learners, games * self.seats // self.learners, size), np.float32)

    @torch.inference_mode()
    def think(self, observations: np.ndarray, memory: np.ndarray) -> Thought:
        seen = torch.from_numpy(observations)
        goals = features = context = seen[..., :0]
        if self.prior is not None and self.inference is not None:
            features = self.prior.features(seen)
            (goals, _), context = self.inference(features, torch.from_numpy(memory))
        logits, values = self.policy(seen, goals)
        return Thought(logits, values, goals, features, context)

    def think_where(
        self, live: np.ndarray, observations: np.ndarray, memory: np.ndarray
    ) -> Thought:
        """As `think`, but only rows that are `live` are sure to be filled in."""
        width = max(live.sum(1).max(), 1)
        if self.inference is None or width > 0.8 * live.shape[1]:  # not worth the copying
            return self.think(observations, memory)
        rows = np.arange(len(live))[:, None], np.argsort(~live, 1, kind="stable")[:, :width]
        fields = []
        for packed in self.think(observations[rows], memory[rows]):
            fields.append(np.zeros((*live.shape, *packed.shape[2:]), np.float32))
            fields[-1][rows] = packed.numpy()
        return Thought(*map(torch.from_numpy, fields))

    def remember(
        self, observations: np.ndarray, actions: np.ndarray, thought: Thought, dones: np.ndarray
    ) -> np.ndarray:
        """The next memory. `actions` holds all four players', from the observer on."""
        if self.inference is None:
            return observations[..., :0]
        chosen = _ONE_HOT.take(actions, 0).reshape(*dones.shape, -1)
        memory = np.concatenate([observations, chosen, thought.context.numpy()], -1)
        memory[dones] = 0
        return memory
