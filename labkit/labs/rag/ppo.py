"""PPO over the stored outcomes. An episode is one question and one decision."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy

from labkit.files import atomic_path
from labkit.labs.rag.actions import ALL_ACTIONS
from labkit.labs.rag.outcomes import SCORES, Outcomes
from labkit.labs.rag.policy import Scaler, fit_scaler, standardise
from labkit.labs.rag.settings import Settings, steps
from labkit.runs import Run, StoredRun
from labkit.runs.sb3 import BatchedEnv, Learner

if TYPE_CHECKING:
    from labkit.labs.rag.live import Live

_NEVER = -1e9  # the logit of an action that is not allowed


class PpoPolicy:
    """Takes its likeliest action. Observations are standardised as on the training questions."""

    def __init__(self, network: ActorCriticPolicy, scaler: Scaler, allowed: np.ndarray) -> None:
        self.network, self.scaler, self.allowed = network, scaler, allowed

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        seen = standardise(observations, self.scaler)
        return self.allowed[self.network.predict(seen, deterministic=True)[0]]


class QuestionEnv(BatchedEnv):
    """Episodes are independent, so a whole rollout is one step of this many environments."""

    def __init__(
        self, outcomes: Outcomes, scaler: Scaler, settings: Settings, seed: int, live: "Live | None"
    ) -> None:
        self._allowed = settings.allowed_actions
        super().__init__(settings.n_steps, *_spaces(scaler, len(self._allowed)))
        self.episodes: dict[str, np.ndarray] = {}
        self._outcomes, self._scaler, self._live = outcomes, scaler, live
        self._generator = np.random.default_rng(seed)
        self._asked = np.zeros(self.num_envs, dtype=np.int64)

    def reset(self) -> np.ndarray:
        self._asked = self._generator.integers(len(self._outcomes), size=self.num_envs)
        return standardise(self._outcomes.observations[self._asked], self._scaler)

    def step(self, actions: np.ndarray) -> Any:
        asked, numbers, live = self._outcomes[self._asked], self._allowed[actions], self._live
        scores = live.scores(asked, numbers) if live else asked.draw(numbers, self._generator)
        self.episodes = {name: scores[name] for name in SCORES} | {"action": numbers}
        rewards = scores["reward"].astype(np.float32)
        return self.reset(), rewards, np.ones(self.num_envs, bool), [{}] * self.num_envs

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self._generator.bit_generator.state, "asked": self._asked}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator.bit_generator.state = state["generator"]
        self._asked = state["asked"]


def train_ppo(
    run: Run, train: Outcomes, tested: Outcomes, live: "Live | None", holders: dict[str, Any]
) -> PpoPolicy:
    """`tested` is only watched, for the evaluation curve: nothing is chosen by it."""
    settings: Settings = run.settings
    scaler = fit_scaler(train.observations)
    env = QuestionEnv(train, scaler, settings, run.seed, live)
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
    learner, policy = Learner(model), PpoPolicy(model.policy, scaler, settings.allowed_actions)
    watched, total = tested[: settings.curve_episodes], steps(settings) or 0
    resumed = run.resume(learner=learner, env=env, scaler=scaler, **holders)
    evaluated = set(run.stored().eval_log.get("step", ()))  # a finished parent scored its last step

    def evaluate(step: int) -> None:
        if step not in evaluated:
            actions = policy(watched.observations)
            scores = live.scores(watched, actions) if live else watched.scores(actions)
            run.log_eval(step, **{f"avg_{name}": scores[name].mean() for name in SCORES})

    described = [a._asdict() for a in ALL_ACTIONS]
    for start in range(resumed, total, settings.n_steps):
        end = start + settings.n_steps
        # The policy is the same at every step of a rollout, so these can be scored before it.
        for step in range(start + -start % settings.eval_freq, end, settings.eval_freq):
            evaluate(step)
        learner.update()
        for n, action in enumerate(env.episodes["action"]):
            episode = {name: values[n].round(6) for name, values in env.episodes.items()}
            run.log(start + n + 1, **episode, **described[action])
        if end == total:
            evaluate(end)
        run.checkpoint(end, total)
    return policy


def load_ppo(run: StoredRun) -> PpoPolicy:
    state, allowed = run.checkpoint(), run.settings.allowed_actions
    with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's generator
        network = ActorCriticPolicy(*_spaces(state["scaler"], len(allowed)), lambda _: 0.0)
    network.load_state_dict(state["learner"]["policy"])
    return PpoPolicy(network, state["scaler"], allowed)


def export_ppo(policy: PpoPolicy, settings: Settings, path: Path) -> None:
    """The standardisation goes into the first layers, and the action numbers into the last."""
    mean, scale = (torch.from_numpy(policy.scaler[name]) for name in ("mean", "scale"))
    weights = dict(policy.network.state_dict())
    for layer in ("mlp_extractor.policy_net.0", "mlp_extractor.value_net.0"):
        weights[f"{layer}.weight"] = weights[f"{layer}.weight"] / scale
        weights[f"{layer}.bias"] = weights[f"{layer}.bias"] - weights[f"{layer}.weight"] @ mean
    count = len(ALL_ACTIONS) // (1 if settings.multi_query else 2)
    for name, filler in (("action_net.weight", 0.0), ("action_net.bias", _NEVER)):
        own, weights[name] = weights[name], torch.full((count, *weights[name].shape[1:]), filler)
        weights[name][policy.allowed] = own
    with torch.random.fork_rng(devices=[]):
        model = PPO(
            "MlpPolicy",
            _Spaces(1, *_spaces(policy.scaler, count)),
            n_steps=settings.n_steps,
            batch_size=min(settings.batch_size, settings.n_steps),
            device="cpu",
        )
    model.policy.load_state_dict(weights)
    with atomic_path(path) as partial:
        model.save(partial)


class _Spaces(BatchedEnv):
    """A model is built from an environment, of which an export keeps only the spaces."""

    def reset(self) -> Any:
        raise NotImplementedError


def _spaces(scaler: Scaler, actions: int) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    return spaces.Box(-np.inf, np.inf, scaler["mean"].shape, np.float32), spaces.Discrete(actions)
