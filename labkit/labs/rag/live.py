"""Live mode: every answer comes from the real pipeline, and is charged its real time."""

import time
from typing import Any

import numpy as np
import pandas as pd

from labkit.labs.rag.actions import ALL_ACTIONS, Action
from labkit.labs.rag.corpus import open_corpus
from labkit.labs.rag.cost_model import fit_cost_model
from labkit.labs.rag.outcomes import Outcomes, Scores
from labkit.labs.rag.pipeline import Pipeline
from labkit.labs.rag.reward import rewards
from labkit.labs.rag.settings import Settings, steps
from labkit.rewards.qa import exact_match, f1
from labkit.runs import Run

CALLS = "live_calls"


class Live:
    """Scores as `Outcomes` does, and logs each call beside what the stored outcomes say of it."""

    def __init__(self, run: Run) -> None:
        self.state: dict[str, Any] = {"calls": 0, "final": []}
        self._run = run
        self._settings: Settings = run.settings
        _, self._index = open_corpus(run)
        self._pipeline = Pipeline(self._settings, run.device)
        warm_up = Action(5, self._settings.reranker is not None, 0.0)
        self._pipeline.answer("Is the pipeline warm?", warm_up, self._index)

    def scores(self, stored: Outcomes, actions: np.ndarray) -> Scores:
        return _by_name([self._call(stored, n, action) for n, action in enumerate(actions)])

    def final_scores(self, stored: Outcomes, actions: np.ndarray) -> Scores:
        """Each question is a further step of the run. Ends with the fitted cost model."""
        run, answered = self._run, self.state["final"]
        trained = (steps(self._settings) or 0) + 1
        for n in range(len(answered), len(stored)):
            answered.append(self._call(stored, n, actions[n]))
            run.checkpoint(trained + n + 1, trained + len(stored))
        run.tell(fit_cost_model(run.stored().table(CALLS), f"on the {run.device}"))
        return _by_name(answered)

    def _call(self, stored: Outcomes, row: int, number: int) -> dict[str, Any]:
        question, gold, action = stored.questions[row], stored.gold[row], ALL_ACTIONS[number]
        started = time.perf_counter()
        call = self._pipeline.answer(question, action, self._index)
        seconds = time.perf_counter() - started
        scores = {"em": exact_match(call.answer, gold), "f1": f1(call.answer, gold)}
        facts = (*scores.values(), seconds, call.answer, question, gold, number)
        reward = rewards(self._settings, *(np.array([fact], dtype=object) for fact in facts))
        self.state["calls"] += 1
        self._run.log_to(
            CALLS,
            self.state["calls"],
            action=number,
            **call.amounts._asdict(),
            seconds=round(seconds, 5),
            charged_seconds=stored.latency[row, number].mean().round(5),
            f1=scores["f1"],
            stored_f1=stored.f1[row, number].mean(),
            same_answer=None
            if action.temperature
            else int(call.answer == stored.answers[row, number, 0]),
        )
        return {"reward": float(reward[0]), **scores, "latency": seconds, "answer": call.answer}


def _by_name(calls: list[dict[str, Any]]) -> Scores:
    return {str(name): values.to_numpy() for name, values in pd.DataFrame(calls).items()}
