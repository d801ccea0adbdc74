"""The RAG lab's settings."""

import math
import re
import typing
from typing import Any, Literal, Self

import numpy as np
from pydantic import field_validator, model_validator

from labkit.labs.rag.actions import ALL_ACTIONS, TEMPERATURES
from labkit.runs import RunSettings, SettingsGroup, setting

BUILTIN, HUB = "builtin", "hotpotqa"
#: Of EM, F1 and latency.
REWARD_WEIGHTS = {"A": (1.0, 0.5, 0.05), "B": (0.5, 1.0, 0.05), "C": (0.0, 1.0, 0.0)}

Observation = Literal["none", "basic", "retrieval", "embedding", "draft"]
OBSERVATIONS = typing.get_args(Observation)
FIRST_OBSERVATIONS = ("none", "basic")  # they need no run beside the outcomes


class QuestionSettings(SettingsGroup):
    dataset: str = setting(
        HUB,
        "A HotpotQA file, or a table of question, answer and context; hotpotqa, from the Hugging "
        "Face hub; or builtin, a fictional set.",
        file=True,
        names=(BUILTIN, HUB),
    )
    eval_dataset: str | None = setting(
        None,
        "Where held-out questions come from. By default they are split off from dataset.",
        file=True,
        names=(BUILTIN, HUB),
    )
    sample: int = setting(1000, "Training questions.", ge=2, le=1_000_000)
    eval_episodes: int = setting(
        200, "Held-out questions, on which every arm is scored.", ge=2, le=1_000_000
    )
    data_seed: int = setting(0, "Picks the questions. They are the same for every seed.", ge=0)


class IndexSettings(SettingsGroup):
    passages: Literal["sentences", "paragraphs"] = setting(
        "sentences", "What is retrieved. Each passage starts with its article's title."
    )
    retriever: Literal["bm25", "rank_bm25", "dense", "hybrid"] = setting(
        "bm25",
        "BM25 by bm25s or by the far slower rank-bm25; embeddings; or bm25 and dense fused.",
        legacy="bm25",
    )
    embedder: str = setting(
        "sentence-transformers/all-MiniLM-L6-v2",
        "For dense retrieval and the embedding observation: a hub name or folder.",
        hub=True,
    )

    @property
    def is_dense(self) -> bool:
        return self.retriever in ("dense", "hybrid")


class PipelineSettings(SettingsGroup):
    reader: str = setting("google/flan-t5-small", "A T5 model: a hub name or folder.", hub=True)
    reranker: str | None = setting(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "A cross-encoder: a hub name or folder. null: no action reranks, for far less work.",
        hub=True,
    )
    multi_query: bool = setting(
        False,
        "Adds 32 actions that merge two searches. The fixed policy then always makes both.",
        legacy=False,
    )
    prompt: Literal["strict", "loose"] = setting(
        "strict", "Whether the reader is told to give only the answer."
    )
    max_prompt_tokens: int = setting(
        512, "The prompt's budget. Only the context is cut to fit.", ge=64, le=4096
    )
    max_new_tokens: int = setting(32, "The longest answer, in tokens.", ge=1, le=256)
    answers_per_temperature: int = setting(
        3, "Sampled answers stored for each prompt and non-zero temperature.", ge=1, le=32
    )


class RewardSettings(SettingsGroup):
    """The latency defaults come from benchmarks/rag_cost_model.py."""

    reward_mode: Literal["A", "B", "C"] = setting(
        "A", "A: EM + 0.5 F1 - 0.05 latency. B: 0.5 EM + F1 - 0.05 latency. C: F1."
    )
    em_weight: float | None = setting(None, "Replaces reward_mode's weight of EM.", legacy=None)
    f1_weight: float | None = setting(None, "Replaces its weight of F1.", legacy=None)
    latency_weight: float | None = setting(
        None, "Replaces what it takes off per second.", legacy=None, ge=0
    )
    reward_function: str | None = setting(
        None,
        "FILE.py:NAME, your own function from an outcome to its reward. It replaces the weights.",
        legacy=None,
        function=True,
    )
    cost_per_call: float = setting(0.0, "Seconds charged for any answer.", ge=0)
    cost_per_prompt_token: float = setting(0.0011, "Seconds charged per prompt token.", ge=0)
    cost_per_new_token: float = setting(0.043, "Seconds charged per generated token.", ge=0)
    cost_per_reranked_passage: float = setting(0.032, "Seconds charged per passage reranked.", ge=0)

    @property
    def weights(self) -> tuple[float, ...]:
        own = (self.em_weight, self.f1_weight, self.latency_weight)
        pairs = zip(own, REWARD_WEIGHTS[self.reward_mode], strict=True)
        return tuple(usual if given is None else given for given, usual in pairs)


class ScoringSettings(SettingsGroup):
    live: bool = setting(
        False,
        "Call the real pipeline at every step, and charge its real time. Never repeats exactly.",
        legacy=False,
    )
    scored_on: Literal["held_out", "validation"] = setting(
        "held_out",
        "validation keeps back some training questions, and never touches the held-out ones.",
        legacy="held_out",
    )
    validation_share: float = setting(0.25, "The share that it keeps back.", gt=0, lt=1)


class ChoiceSettings(SettingsGroup):
    reranking: Literal["chosen", "never", "always"] = setting(
        "chosen", "Forces reranking off or on, which halves the actions.", legacy="chosen"
    )


class ObservationSettings(SettingsGroup):
    observation: Observation | Literal["selected"] = setting(
        "basic",
        "What a learner sees: none, basic, retrieval, embedding or draft; or selected, whichever "
        "of observation_candidates does best on the validation questions.",
        legacy="basic",
    )
    observation_candidates: tuple[Observation, ...] = setting(
        OBSERVATIONS, "What selected chooses among. Of equals, the first wins.", min_length=1
    )

    @field_validator("observation_candidates", mode="before")
    @classmethod
    def _may_be_typed_in(cls, value: Any) -> Any:
        return re.findall(r"\w+", value) if isinstance(value, str) else value


class FixedSettings(SettingsGroup):
    top_k: Literal[5, 10, 20, 50] = setting(20, "Passages that the fixed policy retrieves.")
    temperature: float = setting(0.7, "The fixed policy's temperature: 0, 0.3, 0.7 or 1.")
    rerank_on: bool = setting(False, "Whether the fixed policy reranks.")

    @field_validator("temperature")
    @classmethod
    def _is_an_action(cls, value: float) -> float:
        if value not in TEMPERATURES:
            raise ValueError(f"must be 0, 0.3, 0.7 or 1, but is {value}")
        return value


class PpoSettings(SettingsGroup):
    total_timesteps: int = setting(
        20_000, "Training episodes, rounded up to a whole rollout.", ge=1, le=10_000_000
    )
    n_steps: int = setting(64, "Episodes per rollout.", ge=2, le=100_000)
    batch_size: int = setting(64, "Episodes per minibatch.", ge=2)
    n_epochs: int = setting(10, "Passes over each rollout.", ge=1)
    learning_rate: float = setting(3e-4, "Adam's step size.", gt=0, le=1)
    ent_coef: float = setting(0.0, "Weight of the entropy bonus.", ge=0)
    eval_freq: int = setting(500, "Steps between points of the evaluation curve.", ge=1)
    curve_episodes: int = setting(
        200, "Held-out questions per point of that curve, at most eval_episodes.", ge=1
    )


class MethodSettings(SettingsGroup):
    method: Literal[
        "ppo", "router", "fixed", "random", "best_fixed", "outcomes", "features", "embeddings"
    ] = setting(
        "ppo",
        "How actions are chosen. The last three are shared runs that store what the others need.",
    )
    gamma: float = setting(
        0.99, "PPO's discount. One-step episodes make it idle.", ge=0, le=1, identity=False
    )


class Settings(
    RunSettings,
    PpoSettings,
    ObservationSettings,
    ChoiceSettings,
    FixedSettings,
    ScoringSettings,
    RewardSettings,
    PipelineSettings,
    IndexSettings,
    QuestionSettings,
    MethodSettings,
):
    """Pydantic lists the last group's settings first."""

    @property
    def is_prerequisite(self) -> bool:
        return self.method in ("outcomes", "features", "embeddings")

    @property
    def learns(self) -> bool:
        """Whether it looks at the question."""
        return self.method in ("ppo", "router")

    @property
    def observations(self) -> tuple[str, ...]:
        """Those that it may come to use."""
        if not self.learns and self.method != "features":
            return ()
        return (
            self.observation_candidates if self.observation == "selected" else (self.observation,)
        )

    @property
    def validation_questions(self) -> int:
        return min(max(round(self.sample * self.validation_share), 1), self.sample - 1)

    @property
    def allowed_actions(self) -> np.ndarray:
        forced = "never" if self.reranker is None else self.reranking
        # The fixed policy doesn't read `reranking`; for it these are the oracle's actions.
        if self.method == "fixed" and self.reranker:
            forced = "chosen"
        reranks = {"never": [False], "always": [True], "chosen": [False, True]}[forced]
        return np.flatnonzero(
            [a.rerank_on in reranks and a.multi_query <= self.multi_query for a in ALL_ACTIONS]
        )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.method == "features" and self.observation in (*FIRST_OBSERVATIONS, "selected"):
            raise ValueError("method features needs the observation retrieval, embedding or draft")
        if self.is_prerequisite:
            return self
        if self.reranker is None and self.method == "fixed" and self.rerank_on:
            raise ValueError("rerank_on needs a reranker, but reranker is null")
        if self.reranker is None and self.method != "fixed" and self.reranking == "always":
            raise ValueError("reranking is always, but reranker is null")
        if self.live and self.learns and self.observation in ("draft", "selected"):
            raise ValueError(f"live does not work with the observation {self.observation}")
        if self.reward_function and self.weights != REWARD_WEIGHTS[self.reward_mode]:
            raise ValueError(
                "give reward_function or em_weight, f1_weight and latency_weight, not both"
            )
        return self


def steps(settings: Settings) -> int | None:
    if settings.method in ("outcomes", "features"):
        return settings.sample + settings.eval_episodes
    if settings.method != "ppo":
        return None
    return math.ceil(settings.total_timesteps / settings.n_steps) * settings.n_steps


def shrink(settings: Settings) -> Settings:
    ceilings = {
        "sample": 4,
        "eval_episodes": 4,
        "max_prompt_tokens": 96,
        "max_new_tokens": 6,
        "total_timesteps": 256,
        "eval_freq": 100,
    }
    return settings.capped(
        **ceilings | ({"total_timesteps": 8, "n_steps": 4} if settings.live else {})
    )
