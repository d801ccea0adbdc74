"""The actor and critic, and a trained actor as a plain function."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy

from labkit.envs.fish.physics import ALL_FEATURES
from labkit.envs.fish.scripted import Policy, scripted_policy
from labkit.labs.fish import inputs
from labkit.labs.fish.settings import Settings
from labkit.runs import StoredRun

_ROWS_IN_CACHE = 2048


class Network(ActorCriticPolicy):
    """The usual networks, without the distribution objects, whose checks outweigh small layers."""

    def logits(self, observations: torch.Tensor) -> torch.Tensor:
        """(actions, rows): torch is faster along a long last axis than a short one."""
        hidden = self.mlp_extractor.policy_net(observations)
        head: Any = self.action_net
        return torch.addmm(head.bias[:, None], head.weight, hidden.T)

    def predict_values(self, obs: Any) -> torch.Tensor:
        return self.value_net(self.mlp_extractor.value_net(obs))

    def forward(self, obs: torch.Tensor, deterministic: bool = False) -> Any:
        log_probs = self.logits(obs).log_softmax(0)
        if deterministic:
            actions = log_probs.argmax(0)
        else:
            actions = (log_probs[:-1].exp().cumsum(0) < torch.rand(len(obs))).sum(0)
        return actions, self.predict_values(obs), log_probs.gather(0, actions[None])[0]

    def evaluate_actions(self, obs: Any, actions: torch.Tensor) -> Any:
        log_probs = self.logits(obs).log_softmax(0)
        entropy = -(log_probs.exp() * log_probs).sum(0)
        return self.predict_values(obs), log_probs.gather(0, actions[None])[0], entropy


def network_options(settings: Settings) -> dict[str, Any]:
    return {
        "net_arch": list(settings.policy_hidden_sizes),
        "activation_fn": torch.nn.Tanh if settings.policy_activation == "tanh" else torch.nn.ReLU,
        "optimizer_kwargs": {"eps": 1e-5, "fused": True},
    }


def greedy(network: Network, settings: Settings) -> Policy:
    """Each fish takes its own likeliest action. It ignores neighbours if it trained without."""
    size = settings.senses.size

    @torch.no_grad()
    def act(seen: np.ndarray) -> np.ndarray:
        seen = np.asarray(seen, np.float32)
        if seen.shape[-1:] not in [(size,), (ALL_FEATURES,)]:
            raise ValueError(
                f"This policy reads {size} features (neighbor_features="
                f"{settings.neighbor_features}), but got an array of shape {seen.shape}."
            )
        flat = np.ascontiguousarray(seen.reshape(-1, seen.shape[-1])[:, :size])
        rows = torch.from_numpy(inputs.prepare(settings, flat))
        chosen = [network.logits(part).numpy().argmax(0) for part in rows.split(_ROWS_IN_CACHE)]
        return np.concatenate(chosen).reshape(seen.shape[:-1])

    return act


def restore_policy(run: StoredRun) -> Policy:
    s: Settings = run.settings
    if s.method != "ppo":
        rule = scripted_policy(s.method, np.random.default_rng(run.seed))
        return lambda seen: rule(np.reshape(seen, (-1, np.shape(seen)[-1]))).reshape(
            np.shape(seen)[:-1]
        )
    with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's generator
        network = Network(*inputs.spaces_of(s), lambda _: 0.0, **network_options(s))
    saved = run.checkpoint()
    network.load_state_dict((saved["best"] or saved["learner"])["policy"])
    return greedy(network, s)
