"""Each arm's policy, and its score on the held-out questions."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from labkit.errors import InputError
from labkit.labs.rag.actions import ACTIONS, Action
from labkit.labs.rag.outcomes import Outcomes, load_outcomes
from labkit.labs.rag.settings import Settings
from labkit.runs import Run, StoredRun

#: (questions, 16) observations -> each question's action number
Policy = Callable[[np.ndarray], np.ndarray]


def train_policy(run: Run) -> dict[str, float]:
    settings: Settings = run.settings
    train, held_out = load_outcomes(run.needs["outcomes"], settings)
    policy: Policy
    if settings.method == "ppo":
        from labkit.labs.rag.ppo import train_ppo

        policy = train_ppo(run, train, held_out)
    elif settings.method == "random":
        policy = _random(run.seed)
    else:
        action = ACTIONS.index(Action(settings.top_k, settings.rerank_on, settings.temperature))
        if settings.method == "best_fixed":
            action = train.best_fixed_action()
        run.describe(action=action)
        policy = _constant(action)
    return _evaluate(run, policy, train, held_out)


def restore_policy(run: StoredRun) -> Policy:
    method = run.record.get("settings", {}).get("method")
    if run.state != "done" or method == "outcomes":
        raise InputError(f"The run {run.id} has no finished policy.")
    if method == "ppo":
        from labkit.labs.rag.ppo import load_ppo

        return load_ppo(run)
    return _random(run.seed) if method == "random" else _constant(run.details["action"])


def _constant(action: int) -> Policy:
    return lambda observations: np.full(len(observations), action)


def _random(seed: int) -> Policy:
    generator = np.random.default_rng(seed)
    return lambda observations: generator.integers(len(ACTIONS), size=len(observations))


def _evaluate(run: Run, policy: Policy, train: Outcomes, held_out: Outcomes) -> dict[str, float]:
    actions = policy(held_out.observations)
    scores = held_out.scores(actions)
    ceiling = held_out.scores(held_out.oracle_actions())
    items = {"item": held_out.ids, **scores, "action": actions}
    items |= {f"oracle_{name}": values for name, values in ceiling.items()}
    texts = {
        "question": held_out.questions,
        "gold": held_out.gold,
        "answer": held_out.answers[np.arange(len(actions)), actions, 0],
    }
    run.save_table("items", pd.DataFrame(items | texts))
    run.describe(train=_means(train.scores(policy(train.observations))))
    return _means(scores)


def _means(scores: dict[str, np.ndarray]) -> dict[str, float]:
    return {name: float(values.mean()) for name, values in scores.items()}
