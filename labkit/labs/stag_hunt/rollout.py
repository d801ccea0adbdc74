"""Playing, in real games or imagined ones, and keeping what the learners saw and did."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from labkit.labs.stag_hunt.agent import Agent, Thought
from labkit.labs.stag_hunt.arena import Outcome, View
from labkit.labs.stag_hunt.kernels import sample_actions


class World(Protocol):
    def view(self) -> View: ...

    def step(self, chosen: np.ndarray, view: View, thought: Thought) -> Outcome: ...


class Rollout(NamedTuple):
    """Each is (steps, learners, batch, ...). The first seven hold the step after the last too.

    A step's *row* is its index once those three axes are flattened.
    """

    observations: np.ndarray
    masks: np.ndarray
    live: np.ndarray
    memory: np.ndarray
    features: np.ndarray
    goals: np.ndarray
    values: np.ndarray
    log_probs: np.ndarray
    actions: np.ndarray  # of all four players, from the learner on
    rewards: np.ndarray
    dones: np.ndarray  # on a player's last step, and until its next episode

    def rows(self) -> list[np.ndarray]:
        """For each learner, the rows of the steps on which it acted."""
        acted = self.live[:-1]
        rows = np.arange(acted.size).reshape(acted.shape)
        return [rows[:, n][acted[:, n]] for n in range(acted.shape[1])]

    def draw_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(learners, count). Only for rollouts in which every learner acted."""
        return np.stack([own[rng.integers(len(own), size=count)] for own in self.rows()])


def take(field: np.ndarray, rows: np.ndarray) -> Tensor:
    """Some rows of a rollout's field, or of anything with its three first axes."""
    flat = field.reshape(np.prod(field.shape[:3]), *field.shape[3:])
    return torch.from_numpy(flat.take(rows, 0))


def play(
    agent: Agent, world: World, memory: np.ndarray, steps: int, rng: np.random.Generator
) -> Rollout:
    """To play on, pass the rollout's last memory."""
    seen, done = [], []
    for step in range(steps + 1):
        view = world.view()
        thought = agent.think_where(view.live, view.observations, memory)
        kept = (thought.features, thought.goals, thought.values)
        seen.append((*view, memory, *(tensor.numpy() for tensor in kept)))
        if step < steps:
            chosen, log_probs = sample_actions(thought.logits.numpy(), view.masks, rng)
            outcome = world.step(chosen, view, thought)
            memory = agent.remember(view.observations, outcome.actions, thought, outcome.dones)
            done.append((log_probs, *outcome))
    return Rollout(*map(np.stack, (*zip(*seen, strict=True), *zip(*done, strict=True))))
