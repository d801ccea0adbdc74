"""The stored outcomes as arrays: scored, and charged latency by the cost model."""

import dataclasses
import functools
import json

import numpy as np

from labkit.labs.rag.actions import ACTIONS, RETRIEVALS, TEMPERATURES
from labkit.labs.rag.settings import RewardSettings
from labkit.rewards.qa import exact_match, f1
from labkit.runs import StoredRun

#: Weights of EM, F1 and latency.
REWARD_WEIGHTS = {"A": (1.0, 0.5, -0.05), "B": (0.5, 1.0, -0.05), "C": (0.0, 1.0, 0.0)}
GREEDY_ACTIONS = np.array([n for n, action in enumerate(ACTIONS) if action.temperature == 0])


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """Scores and answers are (questions, actions, samples). A greedy answer is every sample."""

    ids: np.ndarray
    questions: np.ndarray
    gold: np.ndarray
    observations: np.ndarray  # (questions, features)
    answers: np.ndarray
    reward: np.ndarray
    em: np.ndarray
    f1: np.ndarray
    latency: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: np.ndarray | slice) -> "Outcomes":
        return Outcomes(**{name: values[index] for name, values in vars(self).items()})

    def scores(self, actions: np.ndarray) -> dict[str, np.ndarray]:
        """Each question's scores under its action, averaged over the stored samples."""
        rows = np.arange(len(self))
        names = ("reward", "em", "f1", "latency")
        return {name: getattr(self, name)[rows, actions].mean(axis=1) for name in names}

    def best_fixed_action(self) -> int:
        return int(self.reward.mean(axis=(0, 2)).argmax())

    def oracle_actions(self) -> np.ndarray:
        """Each question's best greedy action. Over sampled answers an oracle would measure luck."""
        return GREEDY_ACTIONS[self.reward[:, GREEDY_ACTIONS, 0].argmax(axis=1)]


def load_outcomes(run: StoredRun, settings: RewardSettings) -> tuple[Outcomes, Outcomes]:
    """The training questions' outcomes and the held-out ones', from the run that stored them."""
    table = run.table("outcomes", text=("id", "question", "gold"))

    def column(name: str, dtype: type = float) -> np.ndarray:
        return np.array([json.loads(cell) for cell in table[name]], dtype=dtype)

    gold = table["gold"].to_numpy(dtype=object)
    answers = _by_action(column("answers", object))
    em, overlap = (
        np.frompyfunc(functools.cache(score), 2, 1)(answers, gold[:, None, None]).astype(float)
        for score in (exact_match, f1)
    )
    reranked = column("retrieved") * [rerank_on for _, rerank_on in RETRIEVALS]
    before_reading = (
        settings.cost_per_call
        + settings.cost_per_prompt_token * column("prompt_tokens")
        + settings.cost_per_reranked_passage * reranked
    )
    latency = _by_action(
        before_reading[..., None] + settings.cost_per_new_token * column("new_tokens")
    )
    weights = REWARD_WEIGHTS[settings.reward_mode]
    outcomes = Outcomes(
        ids=table["id"].to_numpy(dtype=object),
        questions=table["question"].to_numpy(dtype=object),
        gold=gold,
        observations=column("observation"),
        answers=answers,
        reward=weights[0] * em + weights[1] * overlap + weights[2] * latency,
        em=em,
        f1=overlap,
        latency=latency,
    )
    held_out = table["held_out"].to_numpy(dtype=bool)
    return outcomes[~held_out], outcomes[held_out]


def _by_action(values: np.ndarray) -> np.ndarray:
    """(questions, retrievals, the greedy answer + samples) -> (questions, actions, samples)"""
    samples = (values.shape[2] - 1) // (len(TEMPERATURES) - 1)
    greedy = np.repeat(values[..., :1], samples, axis=2)
    return np.concatenate([greedy, values[..., 1:]], axis=2).reshape(len(values), -1, samples)
