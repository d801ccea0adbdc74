"""How far ahead a model's predictions hold."""

from typing import NamedTuple

import pandas as pd
from torch import Tensor

from labkit.world_model.imagination import imagine
from labkit.world_model.model import WorldModel
from labkit.world_model.trajectories import Trajectories


class Evaluation(NamedTuple):
    """`by_horizon` has the columns horizon, episodes, exact and wrong_share.

    episodes: those that last that long. exact: the share of them whose whole state is right.
    wrong_share: the share of wrong numbers in their states.
    """

    by_horizon: pd.DataFrame
    reward_error: float | None  # mean absolute, on steps where an agent earned something
    done_f1: float | None
    imagined: Trajectories


def evaluate_by_horizon(model: WorldModel, episodes: Trajectories, *, hard: bool) -> Evaluation:
    """Replay each column's first episode from its first state, with the recorded actions alone."""
    real = episodes.first_episodes()
    imagined = imagine(
        model,
        real.states[0],
        real.live[0],
        lambda step, _: real.actions[step],
        len(real.ends),
        hard=hard,
    )
    valid = real.valid
    wrong = (imagined.next_states != real.next_states).reshape(*valid.shape, -1).double()
    counts = valid.sum(1)
    table = pd.DataFrame(
        {
            "horizon": range(1, len(valid) + 1),
            "episodes": counts.numpy(),
            "exact": (((wrong.sum(-1) == 0) & valid).double().sum(1) / counts).numpy(),
            "wrong_share": ((wrong.mean(-1) * valid).sum(1) / counts).numpy(),
        }
    )
    errors = (imagined.rewards - real.rewards)[real.live & (real.rewards != 0)].abs()
    return Evaluation(
        table[table["episodes"] > 0],
        float(errors.mean()) if len(errors) else None,
        _f1(imagined.dones[real.live], real.dones[real.live]),
        imagined,
    )


def _f1(said: Tensor, truth: Tensor) -> float | None:
    positives = int(said.sum() + truth.sum())
    return 2 * int((said & truth).sum()) / positives if positives else None
