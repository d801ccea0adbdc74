"""Training the subgoal module: its prior on scripted games, and its inference in hindsight."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from labkit.envs.stag_hunt.game import StagHunt, live_players, observe
from labkit.envs.stag_hunt.rules import ACTIONS, NH, NS, PLAYERS
from labkit.envs.stag_hunt.scripts import scripted_moves
from labkit.labs.stag_hunt.agent import Agent
from labkit.labs.stag_hunt.arena import SEAT_ORDER
from labkit.labs.stag_hunt.layers import adam, descend, mlp
from labkit.labs.stag_hunt.networks import Gaussian, Prior
from labkit.labs.stag_hunt.rollout import Rollout, take
from labkit.labs.stag_hunt.settings import Settings

_PRIOR_GAMES, _PRIOR_BATCH, _PRIOR_RATE, _PRIOR_KL_WEIGHT = 2000, 128, 0.002, 0.001


def pretrain_prior(
    prior: Prior, settings: Settings, rng: np.random.Generator, generator: torch.Generator
) -> float:
    """On games of 0 to 4 stag hunters among hare hunters. Returns the last tenth's mean loss."""
    observations, actions = _scripted_steps(settings, rng)
    rebuilds = settings.prior_target == "observation"
    outputs = observations.shape[1] - 1 if rebuilds else PLAYERS * ACTIONS
    decoder = mlp(1, settings.subgoal_dim, 128, outputs)
    optimizer = adam(torch.nn.ModuleList([prior, decoder]), _PRIOR_RATE)
    unit, losses = Gaussian(torch.zeros(()), torch.zeros(())), []
    for _ in range(settings.prior_batches):
        rows = torch.from_numpy(rng.integers(len(observations), size=_PRIOR_BATCH))
        seen = observations[rows]
        code = prior.code(prior.features(seen))
        said = decoder(code.sample(generator)[None])[0]
        if rebuilds:
            error = functional.binary_cross_entropy_with_logits(said, seen[:, :-1])
        else:
            error = functional.cross_entropy(said.view(-1, ACTIONS), actions[rows].ravel())
        loss = error + _PRIOR_KL_WEIGHT * code.kl(unit).mean()
        descend(optimizer, loss)
        losses.append(loss.item())
    return float(np.mean(losses[-max(len(losses) // 10, 1) :]))


def _scripted_steps(settings: Settings, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Live players' observations, and everyone's actions from the observer on."""
    games = min(_PRIOR_GAMES, 2 * settings.prior_batches)
    stag_hunters = rng.integers(PLAYERS + 1, size=(games, 1))
    scripts = rng.permuted(np.where(np.arange(PLAYERS) < stag_hunters, NS, NH), axis=1)
    observations, actions = [], []
    for move in scripted_moves(StagHunt(settings.rules, games, rng), scripts):
        live = live_players(move.boards).T
        observations.append(observe(move.boards, settings.rules)[live])
        actions.append(move.actions.T[SEAT_ORDER].swapaxes(1, 2)[live])
    return torch.from_numpy(np.concatenate(observations)), torch.from_numpy(np.concatenate(actions))


def candidate_rows(rollout: Rollout, rows: np.ndarray, horizon: int) -> np.ndarray:
    """(..., horizon): the rows of the observations that follow each of `rows`.

    They stop at the player's last live observation, or the rollout's, which then repeats.
    """
    stride = rollout.live[0].size
    stops = np.concatenate([rollout.dones.ravel(), np.ones(stride, bool)])
    found = []
    for _ in range(horizon):
        rows = rows + stride * ~stops[rows]
        found.append(rows)
    return np.stack(found, -1)


@torch.no_grad()
def hindsight_targets(
    agent: Agent, rollout: Rollout, rows: np.ndarray, settings: Settings
) -> Gaussian:
    """p(g | o*), where o* is the coming observation whose code the critic values most, or least."""
    assert agent.prior is not None
    candidates = candidate_rows(rollout, rows, settings.subgoal_horizon)
    codes = agent.prior.code(take(rollout.features, candidates))
    values = agent.policy.values_of(take(rollout.observations, rows), codes.mean)
    best = values.argmax(-1) if settings.subgoal_target == "max" else values.argmin(-1)
    return Gaussian(*(part.take_along_dim(best[..., None, None], 2)[:, :, 0] for part in codes))


class SubgoalTrainer:
    def __init__(self, agent: Agent, settings: Settings, generator: torch.Generator) -> None:
        assert agent.inference is not None
        self._agent, self._inference = agent, agent.inference
        self._settings, self._generator = settings, generator
        self._optimizer = adam(agent.inference, settings.subgoal_learning_rate)

    def update(self, rollout: Rollout, rng: np.random.Generator) -> dict[str, float]:
        """A few batches of live steps, each from its stored GRU state."""
        s, logs = self._settings, []
        for _ in range(s.subgoal_batches):
            rows = rollout.draw_rows(s.subgoal_batch_size, rng)
            features = take(rollout.features, rows)
            goal, context = self._inference(features, take(rollout.memory, rows))
            rebuilt = self._inference.rebuild(goal.sample(self._generator), context)
            error = (rebuilt - features).square().mean((1, 2))
            kl = goal.kl(hindsight_targets(self._agent, rollout, rows, s)).mean(1)
            loss = error + s.subgoal_kl_weight * kl
            descend(self._optimizer, loss)
            logs.append(torch.stack([loss, error, kl]).detach())
        names = ("subgoal_loss", "subgoal_reconstruction", "subgoal_kl")
        return dict(zip(names, torch.stack(logs).mean((0, 2)).tolist(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state)
