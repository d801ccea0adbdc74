"""Goal+WM: keeping the world and opponent models up to date, and playing inside them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from labkit.envs.stag_hunt.game import legal_actions, live_players, observe
from labkit.envs.stag_hunt.rules import PLAYERS, Rules
from labkit.envs.stag_hunt.scripts import Move
from labkit.labs.stag_hunt.agent import ABSENT, Agent, Thought
from labkit.labs.stag_hunt.arena import SEAT_ORDER, Outcome, View
from labkit.labs.stag_hunt.kernels import sample_actions
from labkit.labs.stag_hunt.layers import adam, descend, world_model_adam
from labkit.labs.stag_hunt.model_loss import model_loss
from labkit.labs.stag_hunt.networks import ILLEGAL
from labkit.labs.stag_hunt.rollout import Rollout, play, take
from labkit.labs.stag_hunt.settings import Settings
from labkit.world_model.imagination import imagined_step
from labkit.world_model.stag_hunt import as_trajectories
from labkit.world_model.trajectories import Trajectories, WindowSampler

_OPPONENT_BATCHES, _OPPONENT_BATCH_SIZE = 4, 256


class Dream:
    """Imagined games, each turned so that its learner sits first. The others are its guesses."""

    def __init__(
        self, agent: Agent, rules: Rules, boards: np.ndarray, rng: np.random.Generator
    ) -> None:
        """boards: (learners, batch, columns)."""
        assert agent.world is not None and agent.opponents is not None
        self._world, self._opponents = agent.world, agent.opponents
        self._rules, self._rng = rules, rng
        self._shape = boards.shape[:2]
        self._boards = boards.reshape(-1, boards.shape[-1]).copy()
        self._live = np.ones(len(self._boards), bool)

    def view(self) -> View:
        seen, masks = (
            observe(self._boards, self._rules, 1),
            legal_actions(self._boards, self._rules),
        )
        return View(*map(self._by_learner, (seen[0], masks[0], self._live)))

    @torch.inference_mode()
    def step(self, chosen: np.ndarray, view: View, thought: Thought) -> Outcome:
        rules, boards, live = self._rules, self._boards, self._live
        logits = self._opponents(torch.from_numpy(view.observations), thought.goals).flatten(0, 1)
        guesses, _ = sample_actions(logits.numpy(), _others_masks(boards, rules), self._rng)
        actions = np.column_stack([chosen.ravel(), guesses])
        seen = np.where(live_players(boards), actions, ABSENT)

        said = imagined_step(self._world, *map(torch.from_numpy, (boards[live], actions[live])))
        rewards, dones = np.zeros(len(boards), np.float32), ~live
        boards[live] = said.states.numpy()
        most = max(rules.stag_reward / 2, rules.hare_reward)
        rewards[live] = said.rewards[:, 0].clamp(0, most).numpy()
        dones[live] = said.dones[:, 0].numpy()
        dones |= ~live_players(boards)[:, 0]
        self._live = ~dones
        return Outcome(*map(self._by_learner, (seen, rewards, dones)))

    def _by_learner(self, flat: np.ndarray) -> np.ndarray:
        return flat.reshape(*self._shape, *flat.shape[1:])


def _others_masks(boards: np.ndarray, rules: Rules) -> np.ndarray:
    """(games, others, actions)."""
    return legal_actions(boards, rules)[1:].swapaxes(0, 1)


def boards_as_seen(moves: list[Move], seats: int, learners: int) -> np.ndarray:
    """(steps, learners, batch, columns), as in a rollout: each board with its observer first."""
    boards = np.stack([move.boards for move in moves])
    turned = np.repeat(boards[:, None], seats, 1)
    turned[..., :PLAYERS] = boards[..., SEAT_ORDER[:seats]].swapaxes(1, 2)
    return turned.reshape(len(moves), learners, -1, boards.shape[-1])


class Imagination:
    """All learners share one world model, as the game is public. Opponent models are private."""

    def __init__(self, agent: Agent, settings: Settings) -> None:
        assert agent.world is not None and agent.opponents is not None
        self._agent, self._world, self._opponents = agent, agent.world, agent.opponents
        self._settings, self._loss = settings, model_loss(settings)
        self._world_optimizer = world_model_adam(agent.world, settings.wm_learning_rate)
        self._opponent_optimizer = adam(agent.opponents, settings.opponent_learning_rate)
        self._replay: list[Trajectories] = []
        self._steps_per_branch = float(settings.imagine_steps)

    def update(
        self, real: Rollout, moves: list[Move], rng: np.random.Generator
    ) -> tuple[Rollout | None, dict[str, float]]:
        """Learn from a real rollout, and imagine more like it if the world model is good enough."""
        fresh = as_trajectories(moves)
        accuracy = self._accuracy(fresh)  # before it trains on them, so they are held out
        trusted = accuracy > self._settings.wm_min_accuracy or not self._settings.wm_min_accuracy
        boards = boards_as_seen(moves, self._agent.seats, self._agent.learners)
        log = {"model_accuracy": accuracy} | self._train_world(fresh, trusted, rng)
        log |= self._train_opponents(real, boards, rng)
        imagined = self._imagine(real, boards, rng) if trusted else None
        real_steps = real.live[:-1].sum()
        imagined_steps = 0 if imagined is None else imagined.live[:-1].sum()
        return imagined, log | {"real_share": float(real_steps / (real_steps + imagined_steps))}

    def _accuracy(self, fresh: Trajectories) -> float:
        states, actions, following = (field.flatten(0, 1) for field in fresh[:3])
        said = imagined_step(self._world, states, actions)
        return float((said.states == following).all(1).float().mean())

    def _train_world(
        self, fresh: Trajectories, trusted: bool, rng: np.random.Generator
    ) -> dict[str, float]:
        s = self._settings
        self._replay = [*self._replay, fresh][-s.wm_replay_updates :]
        replay = Trajectories(*(torch.cat(field, 1) for field in zip(*self._replay, strict=True)))
        sampler, losses = WindowSampler(replay, s.wm_window), []
        for _ in range(s.wm_update_batches if trusted else s.wm_warmup_batches):
            windows = sampler.sample(s.wm_batch_size, rng)
            terms = self._loss(self._world, windows)
            losses.append(torch.stack(list(terms.values())).sum())
            descend(self._world_optimizer, losses[-1])
        return {"model_loss": torch.stack(losses).mean().item()} if losses else {}

    def _train_opponents(
        self, real: Rollout, boards: np.ndarray, rng: np.random.Generator
    ) -> dict[str, float]:
        logs: list[Tensor] = []
        for _ in range(_OPPONENT_BATCHES):
            rows = real.draw_rows(_OPPONENT_BATCH_SIZE, rng)
            logits = self._opponents(take(real.observations, rows), take(real.goals, rows))
            masks = _others_masks(take(boards, rows.ravel()).numpy(), self._settings.rules)
            logits = logits.where(torch.from_numpy(masks).reshape(logits.shape), ILLEGAL)
            logits, taken = logits.flatten(1, 2).mT, take(real.actions, rows)[..., 1:].flatten(1)
            losses = functional.cross_entropy(logits, taken, ignore_index=ABSENT, reduction="none")
            present = (taken != ABSENT).sum(1).clamp(min=1)
            loss = losses.sum(1) / present
            descend(self._opponent_optimizer, loss)
            logs.append(torch.stack([loss.detach(), (logits.argmax(1) == taken).sum(1) / present]))
        loss_mean, accuracy = torch.stack(logs).mean((0, 2)).tolist()
        return {"opponent_loss": loss_mean, "opponent_accuracy": accuracy}

    def _imagine(self, real: Rollout, boards: np.ndarray, rng: np.random.Generator) -> Rollout:
        """As many branches as, at the last ones' mean length, make up the imagined share."""
        s, learners = self._settings, self._agent.learners
        wanted = real.live[:-1].sum() / learners * (1 / s.real_ratio - 1)
        rows = real.draw_rows(max(round(wanted / self._steps_per_branch), 1), rng)
        dream = Dream(self._agent, s.rules, take(boards, rows).numpy(), rng)
        imagined = play(self._agent, dream, take(real.memory, rows).numpy(), s.imagine_steps, rng)
        self._steps_per_branch = float(imagined.live[:-1].sum() / rows.size)
        return imagined

    def state_dict(self) -> dict[str, Any]:
        return {
            "world_optimizer": self._world_optimizer.state_dict(),
            "opponent_optimizer": self._opponent_optimizer.state_dict(),
            "replay": [list(part) for part in self._replay],
            "steps_per_branch": self._steps_per_branch,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._world_optimizer.load_state_dict(state["world_optimizer"])
        self._opponent_optimizer.load_state_dict(state["opponent_optimizer"])
        self._replay = [Trajectories(*part) for part in state["replay"]]
        self._steps_per_branch = state["steps_per_branch"]
