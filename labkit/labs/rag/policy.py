"""What `run.policy()` returns: it picks actions, answers new questions, and exports itself."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from labkit.datasets.contexts import read_context
from labkit.errors import InputError
from labkit.labs.rag.actions import ALL_ACTIONS, Action
from labkit.labs.rag.passages import as_passages
from labkit.labs.rag.settings import Settings
from labkit.runs import StoredRun

#: (questions, features) observations -> each question's action number
Choose = Callable[[np.ndarray], np.ndarray]
Scaler = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Reply:
    answer: str
    action: Action
    passages: list[str]  # those that fitted into the prompt, in its order


class Policy:
    """Called on observations, it gives action numbers."""

    def __init__(self, run: StoredRun) -> None:
        settings: Settings = run.settings
        if settings.method not in ("ppo", "router") and (
            run.state != "done" or settings.is_prerequisite
        ):
            raise InputError(f"The run {run.id} has no finished policy.")
        self.observation = run.details.get("observation", "basic")
        self._run, self._settings = run, settings
        self._choose = _restore(run)

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        return self._choose(np.asarray(observations))

    @property
    def network(self) -> Any:
        """A PPO run's stable-baselines3 policy."""
        if self._settings.method != "ppo":
            raise InputError(f"The run {self._run.id} is {self._settings.method}, not ppo.")
        return self._choose.network  # type: ignore[attr-defined]

    def ask(self, question: str, passages: Any) -> Reply:
        """Answer from your own passages, with the action that the policy picks.

        passages: a text, a list of texts or of (title, text), or a dict from titles to texts.
        """
        from labkit.labs.rag.retrieval import make_retriever

        if not isinstance(question, str) or not question.strip():
            raise InputError("ask: the question is empty, or is not text.")
        try:
            corpus = as_passages(read_context(passages), self._settings.passages)
        except InputError as error:
            raise InputError(f"ask: {error}".replace("'context'", "passages")) from None
        if not corpus:
            raise InputError("ask: there are no passages to read.")
        observe, pipeline, device = self._models
        index = make_retriever(corpus, self._settings, device)
        action = ALL_ACTIONS[self(observe([question], index))[0]]
        call = pipeline.answer(question, action, index)
        return Reply(call.answer, action, [passage.text for passage in call.passages])

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write a zip for `PPO.load`, whose `predict` maps observations to action numbers."""
        from labkit.labs.rag.ppo import export_ppo

        self.network  # noqa: B018 (it refuses other methods)
        target = Path(path).expanduser()
        target = target if target.suffix.lower() == ".zip" else Path(f"{target}.zip")
        export_ppo(self._choose, self._settings, target)  # type: ignore[arg-type]
        return target

    @functools.cached_property
    def _models(self) -> tuple[Any, Any, str]:
        import torch

        from labkit.labs.rag.observation import Observer
        from labkit.labs.rag.pipeline import Pipeline

        s = self._settings
        device = "cuda" if s.device != "cpu" and torch.cuda.is_available() else "cpu"
        return Observer(self.observation, s, device), Pipeline(s, device), device


def fit_scaler(observations: np.ndarray) -> dict[str, np.ndarray]:
    spread = observations.std(axis=0)
    return {"mean": observations.mean(axis=0), "scale": np.where(spread > 1e-9, spread, 1)}


def standardise(observations: np.ndarray, scaler: Scaler) -> np.ndarray:
    return ((observations - scaler["mean"]) / scaler["scale"]).astype(np.float32)


def constant(action: int) -> Choose:
    return lambda observations: np.full(len(observations), action)


def at_random(allowed: np.ndarray, seed: int) -> Choose:
    generator = np.random.default_rng(seed)
    return lambda observations: allowed[generator.integers(len(allowed), size=len(observations))]


def routed(router: Mapping[str, np.ndarray], scaler: Scaler, allowed: np.ndarray) -> Choose:
    def choose(observations: np.ndarray) -> np.ndarray:
        expected = standardise(observations, scaler) @ router["weights"].T + router["bias"]
        return allowed[expected.argmax(axis=1)]

    return choose


def _restore(run: StoredRun) -> Choose:
    settings: Settings = run.settings
    if settings.method == "ppo":
        from labkit.labs.rag.ppo import load_ppo

        return load_ppo(run)
    if settings.method == "router":
        saved = run.checkpoint()
        return routed(saved["router"], saved["scaler"], settings.allowed_actions)
    if settings.method == "random":
        return at_random(settings.allowed_actions, run.seed)
    return constant(run.details["action"])
