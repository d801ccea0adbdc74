"""PPO over the stored outcomes. An episode is one question and one decision."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy

from labkit.labs.rag.actions import ACTIONS
from labkit.labs.rag.outcomes import Outcomes
from labkit.labs.rag.settings import Settings
from labkit.runs import Run, StoredRun
from labkit.runs.sb3 import BatchedEnv, Learner


class PpoPolicy:
    """Takes its likeliest action. Observations are standardised as on the training questions."""

    def __init__(self, network: ActorCriticPolicy, scaler: dict[str, np.ndarray]) -> None:
        self.network = network
        self._scaler = scaler

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        return self.network.predict(_standardise(observations, self._scaler), deterministic=True)[0]


class QuestionEnv(BatchedEnv):
    """Episodes are independent, so a whole rollout is one step of this many environments."""

    def __init__(self, outcomes: Outcomes, observations: np.ndarray, count: int, seed: int) -> None:
        super().__init__(count, *_spaces(observations.shape[1]))
        self.episodes: dict[str, np.ndarray] = {}
        self._outcomes = outcomes
        self._observations = observations
        self._generator = np.random.default_rng(seed)
        self._asked = np.zeros(count, dtype=np.int64)

    def reset(self) -> np.ndarray:
        self._asked = self._generator.integers(len(self._outcomes), size=self.num_envs)
        return self._observations[self._asked]

    def step(self, actions: np.ndarray) -> Any:
        sample = self._generator.integers(self._outcomes.reward.shape[2], size=self.num_envs)
        self.episodes = {
            name: getattr(self._outcomes, name)[self._asked, actions, sample]
            for name in ("reward", "em", "f1", "latency")
        } | {"action": actions}
        rewards = self.episodes["reward"].astype(np.float32)
        return self.reset(), rewards, np.ones(self.num_envs, bool), [{}] * self.num_envs

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self._generator.bit_generator.state, "asked": self._asked}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator.bit_generator.state = state["generator"]
        self._asked = state["asked"]


def train_ppo(run: Run, train: Outcomes, held_out: Outcomes) -> PpoPolicy:
    """`held_out` is only watched, for the evaluation curve: nothing is chosen by it."""
    settings: Settings = run.settings
    spread = train.observations.std(axis=0)
    scaler = {"mean": train.observations.mean(axis=0), "scale": np.where(spread > 1e-9, spread, 1)}
    env = QuestionEnv(train, _standardise(train.observations, scaler), settings.n_steps, run.seed)
    model = PPO(
        "MlpPolicy",
        env,
        n_steps=1,
        batch_size=min(settings.batch_size, settings.n_steps),
        n_epochs=settings.n_epochs,
        learning_rate=settings.learning_rate,
        gamma=settings.gamma,
        ent_coef=settings.ent_coef,
        device="cpu",  # a network this small is slower on a GPU
    )
    learner, policy = Learner(model), PpoPolicy(model.policy, scaler)
    watched = held_out[: settings.curve_episodes]

    def evaluate(step: int) -> None:
        scores = watched.scores(policy(watched.observations))
        run.log_eval(step, **{f"avg_{name}": values.mean() for name, values in scores.items()})

    total = math.ceil(settings.total_timesteps / settings.n_steps) * settings.n_steps
    resumed = run.resume(learner=learner, env=env, scaler=scaler)
    for start in range(resumed, total, settings.n_steps):
        end = start + settings.n_steps
        # The policy is the same at every step of a rollout, so these can be scored before it.
        for step in range(start + -start % settings.eval_freq, end, settings.eval_freq):
            evaluate(step)
        learner.update()
        for n, action in enumerate(env.episodes["action"]):
            episode = {name: values[n].round(6) for name, values in env.episodes.items()}
            run.log(start + n + 1, **episode, **ACTIONS[action]._asdict())
        if end == total:
            evaluate(end)
        run.checkpoint(end, total)
    return policy


def load_ppo(run: StoredRun) -> PpoPolicy:
    import torch

    state = run.checkpoint()
    with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's generator
        network = ActorCriticPolicy(*_spaces(len(state["scaler"]["mean"])), lambda _: 0.0)
    network.load_state_dict(state["learner"]["policy"])
    return PpoPolicy(network, state["scaler"])


def _spaces(features: int) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    return spaces.Box(-np.inf, np.inf, (features,), np.float32), spaces.Discrete(len(ACTIONS))


def _standardise(observations: np.ndarray, scaler: dict[str, np.ndarray]) -> np.ndarray:
    return ((observations - scaler["mean"]) / scaler["scale"]).astype(np.float32)
