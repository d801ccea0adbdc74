"""The actor-critic, the subgoal module's networks and the opponent model.

The subgoal module follows "Opponent Modeling based on Subgoal Inference" (NeurIPS 2024).
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from labkit.envs.stag_hunt.rules import ACTIONS, HUNT_HARE, PLAYERS
from labkit.labs.stag_hunt.layers import Dense, GruCell, SparseDense, mlp

FEATURES, CONTEXT = 32, 32
ILLEGAL = -1e9  # a logit; finite, so that 0 * log 0 stays 0


class ActorCritic(nn.Module):
    def __init__(
        self, learners: int, inputs: int, goal_dim: int, units: int, hare_bias: float
    ) -> None:
        super().__init__()
        self.first = SparseDense(learners, inputs, units)
        # The first layer's columns for the subgoal. Kept apart, they let the critic rank several
        # subgoals while it reads the observation once.
        self.goal = (
            Dense(learners, goal_dim, units, (2 * goal_dim / inputs) ** 0.5) if goal_dim else None
        )
        self.second = Dense(learners, units, units)
        self.heads = Dense(learners, units, ACTIONS + 1, 0.01)
        self.heads.bias.data[..., HUNT_HARE] = hare_bias

    def forward(self, observations: Tensor, goals: Tensor) -> tuple[Tensor, Tensor]:
        """Unmasked logits, and values."""
        first = self.first(observations)
        said = self._finish(first if self.goal is None else first + self.goal(goals))
        return said[:, :ACTIONS].mT, said[:, ACTIONS]

    def values_of(self, observations: Tensor, goals: Tensor) -> Tensor:
        """(learners, batch, candidates), for goals of (learners, batch, candidates, goal_dim)."""
        assert self.goal is not None
        by_goal = self.goal(goals.flatten(1, 2)).unflatten(1, goals.shape[1:3])
        first = by_goal + self.first(observations)[:, :, None]
        return self._finish(first.flatten(1, 2))[:, ACTIONS].reshape(goals.shape[:3])

    def _finish(self, first: Tensor) -> Tensor:
        """(learners, outputs, batch): with so few outputs, products are far faster this way."""
        hidden = self.second(first.relu_()).relu_()
        return torch.baddbmm(self.heads.bias.mT, self.heads.weight.mT, hidden.mT)


class Gaussian(NamedTuple):
    mean: Tensor
    log_variance: Tensor

    @classmethod
    def of(cls, output: Tensor) -> "Gaussian":
        mean, log_variance = output.chunk(2, -1)
        return cls(mean, log_variance.clamp(-12, 6))

    def sample(self, generator: torch.Generator) -> Tensor:
        noise = torch.randn(self.mean.shape, generator=generator)
        return self.mean + (0.5 * self.log_variance).exp() * noise

    def kl(self, other: "Gaussian") -> Tensor:
        """KL(self ‖ other), summed over the last axis."""
        log_ratio = self.log_variance - other.log_variance
        distance = (self.mean - other.mean).square() * (-other.log_variance).exp()
        return 0.5 * (log_ratio.exp() + distance - log_ratio - 1).sum(-1)


class Prior(nn.Module):
    """p(g | o): a variational autoencoder's encoder, which all learners share once it is frozen."""

    def __init__(self, inputs: int, goal_dim: int) -> None:
        super().__init__()
        self.first = SparseDense(1, inputs - 1, 128)
        self.second = Dense(1, 128, FEATURES, 1)
        self.head = Dense(1, FEATURES, 2 * goal_dim, 1)

    def features(self, observations: Tensor) -> Tensor:
        """x, from the planes alone: time is left out."""
        planes = observations.flatten(0, -2)[None, :, :-1]
        features = self.second(self.first(planes).relu_()).tanh()
        return features.reshape(*observations.shape[:-1], FEATURES)

    def code(self, features: Tensor) -> Gaussian:
        output = self.head(features.reshape(1, -1, FEATURES))
        return Gaussian.of(output.reshape(*features.shape[:-1], -1))


class Inference(nn.Module):
    """q(g | x, c): a conditional autoencoder, whose context c is a GRU's summary of the episode."""

    def __init__(self, learners: int, inputs: int, goal_dim: int) -> None:
        super().__init__()
        self.history_size = inputs + PLAYERS * ACTIONS
        self.gru = GruCell(learners, self.history_size, CONTEXT)
        self.encoder = mlp(learners, FEATURES + CONTEXT, 64, 2 * goal_dim)
        self.decoder = mlp(learners, goal_dim + CONTEXT, 64, FEATURES)

    def forward(self, features: Tensor, memory: Tensor) -> tuple[Gaussian, Tensor]:
        """The subgoal and the context. `memory` is the last observation, actions and context."""
        context = self.gru(*memory.split([self.history_size, CONTEXT], -1))
        return Gaussian.of(self.encoder(torch.cat([features, context], -1))), context

    def rebuild(self, goals: Tensor, context: Tensor) -> Tensor:
        return self.decoder(torch.cat([goals, context], -1))


class OpponentModel(nn.Module):
    """What each of the other players will do, given the observation, its time and the subgoal."""

    def __init__(self, learners: int, inputs: int, goal_dim: int, units: int = 128) -> None:
        super().__init__()
        self.first = SparseDense(learners, inputs, units)
        self.goal = Dense(learners, goal_dim, units, (2 * goal_dim / inputs) ** 0.5)
        self.heads = Dense(learners, units, (PLAYERS - 1) * ACTIONS, 0.01)

    def forward(self, observations: Tensor, goals: Tensor) -> Tensor:
        """Unmasked logits, (learners, batch, others, actions)."""
        hidden = (self.first(observations) + self.goal(goals)).relu_()
        return self.heads(hidden).unflatten(-1, (PLAYERS - 1, ACTIONS))
