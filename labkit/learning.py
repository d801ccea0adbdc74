"""The pieces of PPO, and the decays of a rate, that labs with their own learners share."""

import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def advantages(rewards: Any, values: Any, discounts: Any, gae_lambda: float) -> Any:
    """Generalised advantage estimates, from arrays or tensors whose first axis is time.

    values: has one more step than the others.
    discounts: each step's gamma, or 0 where an episode ends.
    """
    estimates = rewards + discounts * values[1:] - values[:-1]
    for step in reversed(range(len(rewards) - 1)):
        estimates[step] += gae_lambda * discounts[step] * estimates[step + 1]
    return estimates


def clipped_loss(ratio: "Tensor", gains: "Tensor", low: float, high: float) -> "Tensor":
    """PPO's policy loss for each sample, with the ratio clipped at 1 - low and 1 + high."""
    return (ratio * -gains).maximum(ratio.clamp(1 - low, 1 + high) * -gains)


def linear_decay(progress: float) -> float:
    """From 1 to 0, as progress goes from 0 to 1."""
    return 1 - progress


def cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
