"""stable-baselines3's PPO, with rollouts fit for thousands of slots of which some are dead.

The loss and the update are its own. Collection gives the same rollouts as its own would, without a
Python loop over the slots.
"""

import time
from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.type_aliases import RolloutBufferSamples

from labkit.labs.fish.control import SchoolEnv
from labkit.labs.fish.policy import Network, network_options
from labkit.labs.fish.settings import Settings


class LivingBuffer(RolloutBuffer):
    """Serves only the transitions that `choose` picked."""

    chosen: np.ndarray

    def choose(self, living: np.ndarray, most: int | None) -> None:
        """Those of living fish, or `most` of them at random. `living` is (steps, slots)."""
        self.chosen = np.flatnonzero(living)
        if most is not None and len(self.chosen) > most:
            self.chosen = self.chosen[torch.randperm(len(self.chosen))[:most].numpy()]

    def get(self, batch_size: int | None = None) -> Generator[RolloutBufferSamples, None, None]:
        numbers = (self.values, self.log_probs, self.advantages, self.returns)
        columns = [torch.from_numpy(self.observations).flatten(0, 1)]
        columns += [torch.from_numpy(column).flatten() for column in (self.actions, *numbers)]
        order = torch.from_numpy(self.chosen)[torch.randperm(len(self.chosen))]
        # Even batches: a remainder of a few rows would take a whole, noisy step.
        for rows in order.tensor_split(max(round(len(order) / (batch_size or len(order))), 1)):
            yield RolloutBufferSamples(*(column.index_select(0, rows) for column in columns))


class SchoolPPO(PPO):
    policy: Network
    rollout_buffer: LivingBuffer

    def __init__(self, env: SchoolEnv, s: Settings) -> None:
        super().__init__(
            Network,
            env,
            n_steps=s.n_steps,
            batch_size=s.n_steps,  # replaced below: its check assumes that every slot is alive
            n_epochs=s.n_epochs,
            gamma=s.gamma,
            gae_lambda=s.gae_lambda,
            clip_range=s.clip_range,
            vf_coef=s.vf_coef,
            max_grad_norm=s.max_grad_norm,
            rollout_buffer_class=LivingBuffer,
            policy_kwargs=network_options(s),
            device="cpu",  # the arenas are there, and every step would cross to the GPU and back
        )
        self.batch_size = s.batch_size
        self.rollout_seconds = 0.0
        self._school_env = env
        self._most_transitions = s.max_transitions_per_iteration

    def prepare(self, learning_rate: float, ent_coef: float, *, restarted: bool) -> None:
        """Call before each update. The school may have changed size, as it does between phases."""
        env = self._school_env
        self.lr_schedule, self.ent_coef = lambda _: learning_rate, ent_coef
        self.n_envs = env.num_envs = self.rollout_buffer.n_envs = len(env.living())
        if restarted:
            self._last_obs = None

    @torch.no_grad()
    def collect_rollouts(
        self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int
    ) -> bool:
        began, value_of = time.process_time(), self._value_of
        rollout_buffer.reset()
        living = np.empty((n_rollout_steps, env.num_envs), bool)
        seen: Any = self._last_obs
        starts = self._last_episode_starts
        for row in living:
            row[:] = env.living()
            actions, values, log_probs = self.policy(torch.from_numpy(seen))
            step = env.advance(actions.numpy())
            if len(step.truncated):  # time ran out, not life: the future still counts
                step.rewards[step.truncated] += (
                    self.gamma * value_of(step.last_observations).numpy()
                )
            rollout_buffer.add(seen, actions.numpy(), step.rewards, starts, values, log_probs)
            seen, starts = step.observations, step.dones
        self._last_obs, self._last_episode_starts = seen, starts
        self.num_timesteps += living.size
        rollout_buffer.compute_returns_and_advantage(value_of(seen), starts)
        rollout_buffer.choose(living, self._most_transitions)
        self.rollout_seconds = time.process_time() - began
        return True

    def _value_of(self, observations: np.ndarray) -> torch.Tensor:
        return self.policy.predict_values(torch.from_numpy(observations)).flatten()
