"""Each arm's policy, and its score on questions that it has not trained on."""

from typing import Any

import numpy as np
import pandas as pd

from labkit.errors import InputError
from labkit.labs.rag import policy
from labkit.labs.rag.actions import ALL_ACTIONS, Action
from labkit.labs.rag.outcomes import Outcomes, Scores, load_outcomes
from labkit.labs.rag.router import fit_router
from labkit.labs.rag.settings import Settings
from labkit.runs import Run, StoredRun


def train_policy(run: Run) -> dict[str, float | None]:
    s: Settings = run.settings
    observation = _observation(run)
    run.describe(observation=observation)
    train, tested = load_outcomes(run.needs, s, observation)
    if s.scored_on == "validation":  # the held-out questions play no part in such a run
        train, tested = train[: -s.validation_questions], train[-s.validation_questions :]
    live = None
    if s.live:
        from labkit.labs.rag.live import Live

        live = Live(run)
    holders: dict[str, Any] = {"live": live.state} if live else {}
    choose: policy.Choose
    if s.method == "ppo":
        from labkit.labs.rag.ppo import train_ppo

        choose = train_ppo(run, train, tested, live, holders)
    elif s.method == "router":
        scaler = policy.fit_scaler(train.observations)
        router = fit_router(
            train, policy.standardise(train.observations, scaler), s.allowed_actions
        )
        if not run.resume(router=router, scaler=scaler, **holders):
            run.checkpoint(1, 1)
        choose = policy.routed(router, scaler, s.allowed_actions)
    else:
        run.resume(**holders)
        choose = _blind_policy(run, train)
    actions = choose(tested.observations)
    scores = live.final_scores(tested, actions) if live else tested.scores(actions)
    run.describe(train=_means(train.scores(choose(train.observations))))
    return _conclude(run, tested, actions, scores)


def evaluate_policy(run: Run, source: StoredRun) -> dict[str, float | None]:
    trained = policy.Policy(source)
    _, tested = load_outcomes(run.needs, run.settings, trained.observation)
    if "outcomes" in source.needs and len(met := source.needs["outcomes"].table("outcomes")):
        is_new = ~np.isin(tested.questions, met["question"][~met["held_out"]].astype(str))
        if not is_new.any():
            raise InputError("The run trained on every one of these questions.")
        if not is_new.all():
            run.warn(f"{(~is_new).sum()} questions are left out, as the run trained on them.")
        tested = tested[is_new]
    actions = trained(tested.observations)
    return _conclude(run, tested, actions, tested.scores(actions))


def _observation(run: Run) -> str:
    s: Settings = run.settings
    if not s.learns:
        return "basic"
    if s.observation != "selected":
        return s.observation
    if s.continue_from:
        return run.details["observation"]
    return max(s.observation_candidates, key=lambda kind: run.needs[kind].metrics["reward"] or 0)


def _blind_policy(run: Run, train: Outcomes) -> policy.Choose:
    s: Settings = run.settings
    if s.method == "random":
        return policy.at_random(s.allowed_actions, run.seed)
    action = ALL_ACTIONS.index(Action(s.top_k, s.rerank_on, s.temperature, s.multi_query))
    if s.method == "best_fixed":
        action = train.best_fixed_action(s.allowed_actions)
    run.describe(action=action)
    return policy.constant(action)


def _conclude(
    run: Run, tested: Outcomes, actions: np.ndarray, scores: Scores
) -> dict[str, float | None]:
    rows = np.arange(len(tested))
    answers = scores.pop("answer") if "answer" in scores else tested.answers[rows, actions, 0]
    if not np.isnan(recall := tested.recall[rows, actions]).all():
        scores["recall"] = recall
    ceiling = tested.scores(tested.oracle_actions(run.settings.allowed_actions))
    items = {"item": tested.ids, **scores, "action": actions}
    items |= {f"oracle_{name}": values for name, values in ceiling.items()}
    items |= {"question": tested.questions, "gold": tested.gold, "answer": answers}
    run.save_table("items", pd.DataFrame(items))
    return dict(_means(scores))


def _means(scores: Scores) -> dict[str, float]:
    return {name: float(np.nanmean(values)) for name, values in scores.items()}
