"""Recorded play, and windows cut from it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Trajectories(NamedTuple):
    """Every field is (steps, columns, ...). A column holds one episode, or several end to end."""

    states: Tensor
    actions: Tensor
    next_states: Tensor
    rewards: Tensor  # (steps, columns, agents); a single agent keeps the last axis too
    dones: Tensor  # (steps, columns, agents): true on an agent's last step
    live: Tensor  # (steps, columns, agents): who acted. A step with nobody live is padding.
    ends: Tensor  # (steps, columns): true on an episode's last step

    @property
    def valid(self) -> Tensor:
        return self.live.any(-1)

    def first_episodes(self) -> "Trajectories":
        """With all that follows each column's first ending turned into padding."""
        endings = self.ends.long()
        ended_before = endings.cumsum(0) > endings
        return self._replace(live=self.live & ~ended_before[..., None])


class WindowSampler:
    """Draws runs of `length` steps. Steps past an episode's end, or its column's, are padding."""

    def __init__(self, data: Trajectories, length: int, start_share: float = 0.5) -> None:
        """start_share: of windows that begin where an episode or a column does."""
        if length < 1 or not 0 <= start_share <= 1:
            raise ValueError("A window needs a length from 1, and a start_share from 0 to 1.")
        valid = data.valid
        if not valid.any():
            raise ValueError("There are no steps to cut windows from.")
        firsts = torch.cat([torch.ones_like(data.ends[:1]), data.ends[:-1]])
        self._data, self._length, self._start_share = data, length, start_share
        self._anywhere = valid.nonzero()
        self._starts = (valid & firsts).nonzero() if (valid & firsts).any() else self._anywhere

    def sample(self, count: int, rng: np.random.Generator) -> Trajectories:
        from_start = round(count * self._start_share)
        pools = ((self._starts, from_start), (self._anywhere, count - from_start))
        first, column = torch.cat([pool[rng.integers(len(pool), size=n)] for pool, n in pools]).T
        steps = first + torch.arange(self._length)[:, None]
        last = len(self._data.ends) - 1
        windows = Trajectories(*(field[steps.clamp(max=last), column] for field in self._data))
        return windows._replace(live=windows.live & (steps <= last)[..., None]).first_episodes()
