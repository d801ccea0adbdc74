"""The stored outcomes as arrays: scored, and charged latency by the cost model."""

import dataclasses
import functools
import json
from collections.abc import Mapping

import numpy as np
import pandas as pd

from labkit.labs.rag.actions import ACTIONS, ALL_ACTIONS, DRAFT, RETRIEVALS, TEMPERATURES
from labkit.labs.rag.reward import rewards
from labkit.labs.rag.settings import FIRST_OBSERVATIONS, RewardSettings, Settings
from labkit.rewards.qa import exact_match, f1
from labkit.runs import StoredRun

SCORES = ("reward", "em", "f1", "latency")
Scores = dict[str, np.ndarray]  # by question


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
    recall: np.ndarray  # (questions, actions); NaN where the gold articles are unknown

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: np.ndarray | slice) -> "Outcomes":
        return Outcomes(**{name: values[index] for name, values in vars(self).items()})

    def scores(self, actions: np.ndarray) -> Scores:
        """Each question's scores under its action, averaged over the stored samples."""
        rows = np.arange(len(self))
        return {name: getattr(self, name)[rows, actions].mean(axis=1) for name in SCORES}

    def draw(self, actions: np.ndarray, generator: np.random.Generator) -> Scores:
        """The same for one sample of each, as an episode gets it."""
        rows, sample = (
            np.arange(len(self)),
            generator.integers(self.reward.shape[2], size=len(self)),
        )
        return {name: getattr(self, name)[rows, actions, sample] for name in SCORES}

    def best_fixed_action(self, allowed: np.ndarray) -> int:
        return int(allowed[self.reward.mean(axis=(0, 2))[allowed].argmax()])

    def oracle_actions(self, allowed: np.ndarray) -> np.ndarray:
        """Each question's best greedy action. Over sampled answers an oracle would measure luck."""
        greedy = np.array([n for n in allowed if ALL_ACTIONS[n].temperature == 0])
        return greedy[self.reward[:, greedy, 0].argmax(axis=1)]


def load_outcomes(
    needs: Mapping[str, StoredRun], settings: Settings, observation: str = "basic"
) -> tuple[Outcomes, Outcomes]:
    """The training questions' outcomes and the held-out ones', from a run's prerequisites."""
    tables = [
        needs[name].table("outcomes", text=("id", "question", "gold"))
        for name in ("outcomes", "multi_query_outcomes")
        if name in needs
    ]
    table = tables[0]
    questions, gold = (table[name].to_numpy(dtype=object) for name in ("question", "gold"))
    answers = np.hstack([_by_action(column(t, "answers", object)) for t in tables])
    em, overlap = (
        np.frompyfunc(functools.cache(score), 2, 1)(answers, gold[:, None, None]).astype(float)
        for score in (exact_match, f1)
    )
    latency = np.hstack([_latency(t, settings) for t in tables])
    if observation == "draft":  # it is paid for, unless its answer is the one given
        others = np.arange(latency.shape[1]) != ACTIONS.index(DRAFT)
        latency[:, others] += latency[:, ~others]
    if observation in FIRST_OBSERVATIONS:
        seen = column(table, "observation") if observation == "basic" else np.zeros((len(table), 1))
    else:
        seen = column(needs[f"{observation}_features"].table("features"), "observation")
    actions = np.arange(answers.shape[1])[:, None]
    asked = (questions[:, None, None], gold[:, None, None])
    outcomes = Outcomes(
        ids=table["id"].to_numpy(dtype=object),
        questions=questions,
        gold=gold,
        observations=seen,
        answers=answers,
        reward=rewards(settings, em, overlap, latency, answers, *asked, actions),
        em=em,
        f1=overlap,
        latency=latency,
        recall=np.hstack([_recall(t) for t in tables]),
    )
    held_out = table["held_out"].to_numpy(dtype=bool)
    return outcomes[~held_out], outcomes[held_out]


def column(table: pd.DataFrame, name: str, dtype: type = float) -> np.ndarray:
    """Each cell of the stored tables is a JSON list."""
    return np.array([json.loads(cell) for cell in table[name]], dtype=dtype)


def _latency(table: pd.DataFrame, costs: RewardSettings) -> np.ndarray:
    reranked = column(table, "retrieved") * [rerank_on for _, rerank_on in RETRIEVALS]
    before_reading = (
        costs.cost_per_call
        + costs.cost_per_prompt_token * column(table, "prompt_tokens")
        + costs.cost_per_reranked_passage * reranked
    )
    writing = costs.cost_per_new_token * column(table, "new_tokens")
    return _by_action(before_reading[..., None] + writing)


def _recall(table: pd.DataFrame) -> np.ndarray:
    if "gold_retrieved" not in table:  # outcomes from labkit 0.1
        return np.full((len(table), len(ACTIONS)), np.nan)
    return np.repeat(column(table, "gold_retrieved"), len(TEMPERATURES), axis=1)


def _by_action(values: np.ndarray) -> np.ndarray:
    """(questions, retrievals, the greedy answer + samples) -> (questions, actions, samples)"""
    samples = (values.shape[2] - 1) // (len(TEMPERATURES) - 1)
    greedy = np.repeat(values[..., :1], samples, axis=2)
    return np.concatenate([greedy, values[..., 1:]], axis=2).reshape(len(values), -1, samples)
