"""Template-collapse diagnostics: can a reasoning text be traced back to its own prompt?"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy.special import logsumexp

from labkit.labs.rv_filter.episode import Dialogue, Episode, Segment
from labkit.labs.rv_filter.memory import Budget
from labkit.labs.rv_filter.networks import Network
from labkit.labs.rv_filter.scoring import TokenBatch

_MOST_TEXTS = 64
_DECAY, _FLOOR = 0.9, 0.001


def diagnostics(log_probs: np.ndarray, own_prompt: Sequence[int]) -> dict[str, float]:
    """From the log-probability of each text (rows) after each distinct prompt (columns)."""
    matched = log_probs[np.arange(len(log_probs)), list(own_prompt)]
    marginal = logsumexp(log_probs, axis=1) - math.log(log_probs.shape[1])
    information = float((matched - marginal).mean())
    return {
        "mi_estimate": information,
        "conditional_entropy_est": float(-matched.mean()),
        "reasoning_entropy_est": float(-marginal.mean()),
        "marginal_std": float(marginal.std()),
        "mi_zscore": information / (float(marginal.std()) + _FLOOR),
        "retrieval_accuracy": float((log_probs.argmax(axis=1) == own_prompt).mean()),
        "retrieval_chance_level": 1 / log_probs.shape[1],
    }


class CollapseWatch:
    def __init__(
        self, network: Network, dialogue: Dialogue, any_turn: bool, tokens: Budget
    ) -> None:
        self.state: dict[str, float] = {}  # the smoothed deviation
        self._network, self._dialogue = network, dialogue
        self._any_turn, self._tokens = any_turn, tokens

    def measure(
        self, episodes: Sequence[Episode], generator: np.random.Generator
    ) -> dict[str, float]:
        """Nothing, if no reply held any reasoning."""
        turns = [
            e.turns[generator.integers(len(e.turns)) if self._any_turn else 0] for e in episodes
        ]
        pairs = [
            (tuple(turn.segment.tokens[: turn.prompt_length]), self._dialogue.reasoning(turn.reply))
            for turn in turns
        ]
        usable = [(prompt, text) for prompt, text in pairs if text]
        chosen = [usable[n] for n in generator.permutation(len(usable))[:_MOST_TEXTS]]
        if not chosen:
            return {}
        prompts = list(dict.fromkeys(prompt for prompt, _ in (chosen if self._any_turn else pairs)))
        sums = self._summed_log_probs(prompts, [text for _, text in chosen])
        own = [prompts.index(prompt) for prompt, _ in chosen]
        found = diagnostics(sums / np.array([[len(text)] for _, text in chosen]), own)
        spread = found.pop("marginal_std")
        smoothed = _DECAY * self.state.get("spread", spread) + (1 - _DECAY) * spread
        self.state["spread"] = smoothed
        return found | {
            "mi_zscore_ema": found["mi_estimate"] / (smoothed + _FLOOR),
            "mi_seq_estimate": diagnostics(sums, own)["mi_estimate"],
        }

    def _summed_log_probs(
        self, prompts: Sequence[Sequence[int]], texts: Sequence[Sequence[int]]
    ) -> np.ndarray:
        crossed = [
            [Segment([*prompt, *text], list(range(len(prompt), len(prompt) + len(text))))]
            for text in texts
            for prompt in prompts
        ]
        batch = TokenBatch(crossed, self._network.device)
        work = functools.partial(batch.table, self._network, lambda part: part.log_probs(1.0)[0])
        return self._tokens.within(work).sum(dim=1).view(len(texts), -1).cpu().double().numpy()
