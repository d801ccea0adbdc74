"""Driving a stable-baselines3 model one update at a time, with checkpoints that aren't pickles."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

_COUNTERS = ("num_timesteps", "_n_updates", "_last_obs", "_last_episode_starts")


class BatchedEnv(VecEnv):
    """A VecEnv that is batched by nature: a subclass gives `reset` and `step`, and no more."""

    def __init__(
        self, count: int, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]
    ) -> None:
        self.render_mode = None
        super().__init__(count, observation_space, action_space)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        return self.step(self._actions)

    def close(self) -> None:
        pass

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self, attr_name, value)

    def env_method(self, method_name: str, *args: Any, **kwargs: Any) -> list[Any]:
        raise NotImplementedError("There are no separate environments to call.")

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


class Learner:
    """Give this to `Run.resume`, beside the environment's own state."""

    def __init__(self, model: OnPolicyAlgorithm) -> None:
        self.model = model
        # The default logger makes a temporary folder on every call to learn().
        model.set_logger(Logger(folder=None, output_formats=[]))

    def update(self) -> dict[str, float]:
        """One rollout and one update. Returns the model's `train/` diagnostics, less that prefix.

        Schedules passed to the model would restart at each call, so set such values between calls.
        """
        model = self.model
        model.learn(model.n_steps * model.n_envs, reset_num_timesteps=False, log_interval=None)  # type: ignore[arg-type]
        return {
            name.removeprefix("train/"): float(value)
            for name, value in model.logger.name_to_value.items()
            if name.startswith("train/")
        }

    def state_dict(self) -> dict[str, Any]:
        policy = self.model.policy
        counters = {name: getattr(self.model, name) for name in _COUNTERS}
        return {
            "policy": policy.state_dict(),
            "optimizer": policy.optimizer.state_dict(),
            **counters,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.policy.load_state_dict(state["policy"])
        self.model.policy.optimizer.load_state_dict(state["optimizer"])
        for name in _COUNTERS:
            setattr(self.model, name, state[name])
