"""One step's update: PPO, DAPO, GRPO and Dr. GRPO as settings of the same loop."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.labs.rv_filter import objectives
from labkit.labs.rv_filter.episode import Episode
from labkit.labs.rv_filter.memory import Budget
from labkit.labs.rv_filter.networks import Network, Networks
from labkit.labs.rv_filter.scoring import Part, TokenBatch
from labkit.labs.rv_filter.settings import Settings

#: A micro-batch's terms by name, each per token. The one named "loss" is minimised.
Terms = Callable[[Part], dict[str, Tensor]]


@dataclasses.dataclass(frozen=True)
class _Targets:
    advantages: Tensor
    old_log_probs: Tensor | None  # None where the only update starts from the sampling policy
    reference_log_probs: Tensor | None
    old_values: Tensor | None
    returns: Tensor | None


class Optimiser:
    """AdamW on one network, with gradient clipping, and loss scaling in float16."""

    def __init__(self, network: Network, learning_rate: float, settings: Settings) -> None:
        self.network = network
        self._parameters = list(network.trained.values())
        self._grad_clip = settings.grad_clip
        self._adam = torch.optim.AdamW(
            self._parameters, learning_rate, weight_decay=settings.weight_decay, fused=True
        )
        self._scaler = torch.GradScaler(
            network.device.type, init_scale=1024, enabled=network.dtype == torch.float16
        )

    def accumulate(
        self, batch: TokenBatch, episodes: Sequence[int], weights: Tensor, terms: Terms, budget: int
    ) -> dict[str, float]:
        """Set the gradient to that of the weighted loss, and return each term's weighted sum."""
        self._adam.zero_grad()
        sums: dict[str, float] = collections.defaultdict(float)
        for part in batch.parts(self.network, episodes, budget):
            weighted = {name: term @ weights[part.where] for name, term in terms(part).items()}
            self._scaler.scale(weighted["loss"]).backward()
            for name, value in weighted.items():
                sums[name] += value.item()
        return sums

    def step(self) -> float:
        """Returns the gradient's norm before clipping."""
        self._scaler.unscale_(self._adam)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._grad_clip, foreach=True)
        if not (norm.isfinite() or self._scaler.is_enabled()):  # the scaler skips such a step
            raise FloatingPointError("the run diverged: its gradient is not finite")
        self._scaler.step(self._adam)
        self._scaler.update()
        self._adam.zero_grad()
        return norm.item() if norm.isfinite() else np.nan

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            if state[name]:  # there is no loss scale from a GPU that needed none
                part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        return {"weights": self.network, "adam": self._adam, "scaler": self._scaler}


class Learner:
    def __init__(self, networks: Networks, settings: Settings) -> None:
        self._networks, self._settings = networks, settings
        self.tokens = Budget("micro_batch_tokens", settings.micro_batch_tokens)
        self.optimisers = {"actor": Optimiser(networks.actor, settings.learning_rate, settings)}
        if settings.has_critic:
            rate = settings.critic_learning_rate
            self.optimisers["critic"] = Optimiser(networks.critic, rate, settings)

    def update(
        self, groups: Sequence[Sequence[Episode]], scale: float, generator: np.random.Generator
    ) -> dict[str, float]:
        """Learn from the kept groups, whose advantages are multiplied by `scale`."""
        s = self._settings
        size = min(s.ppo_mini_batch_size, s.env_groups * s.group_size)
        kept = [(number, episode) for number, group in enumerate(groups) for episode in group]
        missing = -len(kept) % np.lcm(s.env_groups, size)
        kept += [kept[n] for n in generator.choice(len(kept), missing, replace=missing > len(kept))]
        batch = TokenBatch([episode.segments for _, episode in kept], self._networks.actor.device)
        only_update = len(kept) == size and s.ppo_epochs == 1
        targets = self._targets(batch, kept, scale, only_update)

        logged = collections.defaultdict(list)
        for _ in range(s.ppo_epochs):
            for episodes in generator.permutation(len(kept)).reshape(-1, size).tolist():
                for name, value in self._learn(batch, episodes, targets).items():
                    logged[name].append(value)
        return {name: float(np.mean(values)) for name, values in logged.items()}

    def _targets(
        self,
        batch: TokenBatch,
        kept: Sequence[tuple[int, Episode]],
        scale: float,
        only_update: bool,
    ) -> _Targets:
        s, networks, mask = self._settings, self._networks, batch.mask

        def table(network: Network, read: Callable[[Part], Tensor]) -> Tensor:
            return self.tokens.within(functools.partial(batch.table, network, read))

        def log_probs(part: Part) -> Tensor:
            return part.log_probs(s.temperature)[0]

        old = reference = values = returns = None
        if s.use_kl_in_reward or not only_update:
            old = table(networks.actor, log_probs)
        if s.use_kl_in_reward or s.use_kl_loss:
            reference = table(networks.reference, log_probs)
        rewards = torch.zeros(mask.shape, device=mask.device)
        final = rewards.new_tensor([episode.reward for _, episode in kept])
        rewards[torch.arange(len(kept)), mask.sum(dim=1) - 1] = final
        if s.use_kl_in_reward and old is not None and reference is not None:
            rewards -= s.kl_reward_coef * objectives.kl(old, reference, "k1")
        if s.has_critic:
            values = table(networks.critic, Part.values)
            advantages, returns = objectives.gae(rewards, values, mask, s.gamma, s.lam)
        else:
            numbers = torch.tensor([number for number, _ in kept], device=mask.device)
            by_episode = objectives.group_advantages(
                rewards.sum(dim=1), numbers, s.norm_adv_by_std_in_grpo
            )
            advantages = by_episode[:, None] * mask
        return _Targets(advantages * scale, old, reference, values, returns)

    def _learn(self, batch: TokenBatch, episodes: list[int], targets: _Targets) -> dict[str, float]:
        s = self._settings
        weights = torch.zeros(batch.mask.shape, device=batch.mask.device)
        weights[episodes] = objectives.token_weights(batch.mask[episodes], s.loss_agg_mode)
        logged = {}
        for role, optimiser in self.optimisers.items():
            terms = self._critic_terms if role == "critic" else self._actor_terms
            needed = episodes
            if role == "actor" and not (s.entropy_coeff or s.use_kl_loss):
                # Without a regulariser, an episode with no advantage has no gradient.
                moving = targets.advantages.any(dim=1).tolist()
                needed = [episode for episode in episodes if moving[episode]] or episodes[:1]
            work = functools.partial(
                optimiser.accumulate, batch, needed, weights, functools.partial(terms, targets)
            )
            with optimiser.network.active():
                sums = self.tokens.within(work)
                logged[f"{role}_grad_norm"] = optimiser.step()
            logged[f"{role}_loss"] = sums.pop("loss")
            logged |= {name: total / weights.sum().item() for name, total in sums.items()}
        return logged

    def _actor_terms(self, targets: _Targets, part: Part) -> dict[str, Tensor]:
        s = self._settings
        log_probs, *entropy = part.log_probs(s.temperature, with_entropy=s.entropy_coeff > 0)
        old = targets.old_log_probs
        loss, clipped = objectives.policy_loss(
            log_probs,
            log_probs.detach() if old is None else old[part.where],
            targets.advantages[part.where],
            s.clip_ratio_low,
            s.clip_ratio_high,
        )
        terms = {"clip_fraction": clipped.float()}
        if entropy:
            loss = loss - s.entropy_coeff * entropy[0]
        if targets.reference_log_probs is not None:
            estimator = s.kl_loss_type if s.use_kl_loss else "k1"
            terms["kl"] = objectives.kl(
                log_probs, targets.reference_log_probs[part.where], estimator
            )
            if s.use_kl_loss:
                loss = loss + s.kl_loss_coef * terms["kl"]
        return {"loss": loss, **terms}

    def _critic_terms(self, targets: _Targets, part: Part) -> dict[str, Tensor]:
        assert targets.old_values is not None and targets.returns is not None
        old, returns = targets.old_values[part.where], targets.returns[part.where]
        clip = self._settings.cliprange_value
        return {"loss": objectives.value_loss(part.values(), old, returns, clip)}
