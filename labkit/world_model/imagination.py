"""Playing on inside a model."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from labkit.world_model.model import WorldModel
from labkit.world_model.trajectories import Trajectories


class ImaginedStep(NamedTuple):
    states: Tensor
    rewards: Tensor
    dones: Tensor


@torch.no_grad()
def imagined_step(model: WorldModel, states: Tensor, actions: Tensor) -> ImaginedStep:
    """The model in place of an environment's step, with its prediction rounded to a state."""
    said = model.predict(model.encode(states), actions)
    return ImaginedStep(model.decode(said.belief), said.rewards, said.done_logits > 0)


@torch.no_grad()
def imagine(
    model: WorldModel,
    states: Tensor,
    live: Tensor,
    act: Callable[[int, Tensor], Tensor],
    steps: int,
    *,
    hard: bool = True,
) -> Trajectories:
    """`steps` steps on from `states`, with the actions that `act(step, states)` gives.

    live: (batch, agents), who is in play at first. An agent stops at its predicted done.
    hard: feed back the likeliest state. Otherwise the model reads its own uncertain belief.
    """
    belief, rows = model.encode(states), []
    for step in range(steps):
        actions = act(step, states)
        said = model.predict(belief, actions)
        following, dones = model.decode(said.belief), live & (said.done_logits > 0)
        staying = live & ~dones
        ends = live.any(-1) & ~staying.any(-1)
        rows.append((states, actions, following, said.rewards * live, dones, live, ends))
        states, live = following, staying
        belief = model.encode(states) if hard else said.belief
    return Trajectories(*map(torch.stack, zip(*rows, strict=True)))
