"""Driving a stable-baselines3 model one update at a time, with checkpoints that aren't pickles."""

import collections
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

__all__ = ["Learner", "ResumableEnv"]

_COUNTERS = ("num_timesteps", "_n_updates", "_last_obs", "_last_episode_starts")
_RECENT_EPISODES = 100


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


class ResumableEnv(DummyVecEnv):
    """Copies of any Gymnasium environment whose episodes follow from their seed and actions.

    Its checkpoint holds those two, and a resume plays each unfinished episode again.
    """

    def __init__(self, make: Callable[[], gymnasium.Env[Any, Any]], count: int, seed: int) -> None:
        self._returns: collections.deque[float] = collections.deque(maxlen=_RECENT_EPISODES)
        self._recorded = [_Recorded(make(), [seed, n], self._returns) for n in range(count)]
        super().__init__([lambda env=env: env for env in self._recorded])  # type: ignore[misc]

    @property
    def mean_return(self) -> float | None:
        """Of the last 100 episodes."""
        return float(np.mean(self._returns)) if self._returns else None

    def state_dict(self) -> dict[str, Any]:
        episodes = [(env.key, env.episode, env.actions) for env in self._recorded]
        return {"episodes": episodes, "returns": list(self._returns)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for env, episode in zip(self._recorded, state["episodes"], strict=True):
            env.replay(*episode)
        self._returns.clear()
        self._returns.extend(state["returns"])


class _Recorded(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Any, key: list[int], returns: "collections.deque[float]") -> None:
        super().__init__(env)
        self.key, self.episode = key, 0
        self.actions: list[Any] = []
        self._returns, self._total = returns, 0.0

    def reset(self, **ignored: Any) -> Any:
        self.episode, self.actions, self._total = self.episode + 1, [], 0.0
        seed = np.random.SeedSequence([*self.key, self.episode]).generate_state(1)[0]
        return self.env.reset(seed=int(seed))

    def step(self, action: Any) -> Any:
        self.actions.append(np.copy(action) if isinstance(action, np.ndarray) else action)
        result = _, reward, terminated, truncated, _ = self.env.step(action)
        self._total += float(reward)
        if terminated or truncated:
            self._returns.append(self._total)
        return result

    def replay(self, key: list[int], episode: int, actions: list[Any]) -> None:
        self.key, self.episode = key, episode - 1
        self.reset()
        for action in actions:
            self.step(action)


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
