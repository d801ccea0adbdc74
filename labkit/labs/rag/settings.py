"""The RAG lab's actions and settings, and what each kind of run reads and needs.

The stored outcomes depend on this file, so the reward and the learners keep their logic elsewhere.
"""

import dataclasses
import functools
import itertools
import math
import re
import typing
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from labkit.envs.rag.prompts import check_template
from labkit.runs import RunSettings, SettingsGroup, hook, setting

BUILTIN, LINKED, HUB = "builtin", "builtin_linked", "hotpotqa"
FICTIONAL = (BUILTIN, LINKED)
TOP_KS = (5, 10, 20, 50)
TEMPERATURES = (0.0, 0.3, 0.7, 1.0)

Observation = Literal["none", "basic", "retrieval", "embedding", "draft"]
OBSERVATIONS = typing.get_args(Observation)
#: These observations come with the outcomes. Any other is stored by a features run.
FREE_OBSERVATIONS = ("none", "basic")
#: This names the observation that `observation_function` makes.
OWN = "own"

#: A policy that chooses its evidence has its own search and observation, so it refuses these.
_NOT_FOR_EVIDENCE = (
    "live multi_query observation observation_function rerank_on retriever retriever_function"
).split()

TopK = Annotated[int, Field(ge=1, le=1000)]
Temperature = Annotated[float, Field(ge=0, le=10)]


class Action(NamedTuple):
    """How one question is answered."""

    top_k: int
    rerank_on: bool
    temperature: float
    multi_query: bool = False

    def __str__(self) -> str:
        reranking = "reranked" if self.rerank_on else "not reranked"
        queries = ", two queries" if self.multi_query else ""
        return f"top {self.top_k}, {reranking}, temperature {self.temperature:g}{queries}"


@dataclasses.dataclass(frozen=True)
class ActionSpace:
    """Every combination of a top_k, reranking off or on, a temperature, and one query or two."""

    top_ks: tuple[int, ...] = TOP_KS
    temperatures: tuple[float, ...] = TEMPERATURES

    @functools.cached_property
    def retrievals(self) -> tuple[tuple[int, bool], ...]:
        """The pairs of top_k and rerank_on. Each gives one prompt for a question."""
        return tuple(itertools.product(self.top_ks, (False, True)))

    @functools.cached_property
    def actions(self) -> tuple[Action, ...]:
        """The actions by number. The second half repeats the first with two queries."""
        combinations = itertools.product((False, True), self.retrievals, self.temperatures)
        return tuple(Action(*retrieval, t, multi) for multi, retrieval, t in combinations)


class QuestionSettings(SettingsGroup):
    dataset: str = setting(
        HUB,
        "The source of the questions. It is hotpotqa, from the Hugging Face hub; builtin, a "
        "fictional set; builtin_linked, a fictional set with more links and distractors; or a "
        "file of questions, answers and contexts.",
        file=True,
        names=(*FICTIONAL, HUB),
    )
    eval_dataset: str | None = setting(
        None,
        "The source of the held-out questions. By default they are split off from dataset.",
        file=True,
        names=(*FICTIONAL, HUB),
    )
    sample: int = setting(1000, "The number of training questions.", ge=2, le=1_000_000)
    eval_episodes: int = setting(
        200, "The number of held-out questions, on which every arm is scored.", ge=2, le=1_000_000
    )
    data_seed: int = setting(
        0, "The seed that picks the questions. They are the same for every seed of a study.", ge=0
    )


class IndexSettings(SettingsGroup):
    passages: Literal["sentences", "paragraphs"] = setting(
        "sentences", "The unit that is retrieved. Each passage starts with its article's title."
    )
    retriever: Literal["bm25", "rank_bm25", "dense", "hybrid"] = setting(
        "bm25",
        "The search method. bm25 and the far slower rank_bm25 match words, dense compares "
        "embeddings, and hybrid fuses the rankings of bm25 and dense.",
        legacy="bm25",
    )
    retriever_function: str | None = hook(
        "Your own function f(passages), which returns an object with search(query, count). It "
        "replaces the setting retriever."
    )
    embedder: str = setting(
        "sentence-transformers/all-MiniLM-L6-v2",
        "The model for dense retrieval and for the embedding observation, as a hub name or a "
        "folder.",
        hub=True,
    )

    @property
    def is_dense(self) -> bool:
        return self.retriever in ("dense", "hybrid") and not self.retriever_function


class ActionSettings(SettingsGroup):
    top_k_choices: tuple[TopK, ...] = setting(
        TOP_KS,
        "The numbers of passages that a policy may choose to retrieve.",
        legacy=TOP_KS,
        min_length=1,
        max_length=16,
    )
    temperature_choices: tuple[Temperature, ...] = setting(
        TEMPERATURES,
        "The temperatures that a policy may choose for the reader. At 0 it decodes greedily.",
        legacy=TEMPERATURES,
        min_length=1,
        max_length=16,
    )
    multi_query: bool = setting(
        False,
        "Whether to add a copy of each action that merges two searches. The fixed policy then "
        "always makes both.",
        legacy=False,
    )

    @field_validator("top_k_choices", "temperature_choices", mode="before")
    @classmethod
    def _read_typed_choices(cls, value: Any) -> Any:
        if isinstance(value, str | int | float):
            return re.findall(r"[^\s,()\[\]]+", str(value))
        return value

    @field_validator("top_k_choices", "temperature_choices")
    @classmethod
    def _sort_choices(cls, values: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(set(values)))


class ReaderSettings(SettingsGroup):
    reader: str = setting(
        "google/flan-t5-small",
        "The model that answers, as a hub name or a folder. It is a T5 model or a causal language "
        "model.",
        hub=True,
    )
    reader_function: str | None = hook(
        "Your own function f(device), which returns a reader: an object with pack and answer."
    )
    reader_precision: Literal["float32", "bfloat16"] = setting(
        "float32",
        "The reader's number format. bfloat16 changes a few answers. It is quicker on a CPU with "
        "AMX or AVX-512 BF16, and far slower on one without.",
        legacy="float32",
    )
    prompt: Literal["strict", "loose"] = setting(
        "strict", "The built-in prompt. Only strict tells the reader to give just the answer."
    )
    prompt_template: str | None = setting(
        None,
        "Your own prompt, with the fields {context} and {question}. It replaces the setting "
        "prompt.",
        legacy=None,
        max_length=10_000,
    )
    max_prompt_tokens: int = setting(
        512, "The most tokens in a prompt. Only the context is cut to fit.", ge=64, le=4096
    )
    max_new_tokens: int = setting(32, "The most tokens in an answer.", ge=1, le=256)

    @field_validator("prompt_template")
    @classmethod
    def _check_template(cls, template: str | None) -> str | None:
        if template is not None:
            check_template(template)
        return template


class PipelineSettings(ReaderSettings):
    reranker: str | None = setting(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "The cross-encoder that reranks, as a hub name or a folder. With null no action reranks, "
        "which is far less work.",
        hub=True,
    )
    reranker_precision: Literal["float32", "bfloat16"] = setting(
        "float32",
        "The reranker's number format. bfloat16 swaps passages whose scores are nearly equal. It "
        "is quicker on the same CPUs as the reader's.",
        legacy="float32",
    )
    answers_per_temperature: int = setting(
        3, "The number of answers stored for each prompt at each temperature above 0.", ge=1, le=32
    )


class RewardSettings(SettingsGroup):
    """The default costs were fitted by benchmarks/rag_cost_model.py."""

    reward_mode: Literal["A", "B", "C"] = setting(
        "A",
        "The reward's formula. A is EM + 0.5 F1 - 0.05 latency, B is 0.5 EM + F1 - 0.05 latency, "
        "and C is F1.",
    )
    em_weight: float | None = setting(
        None, "The reward's weight of exact match, in place of reward_mode's.", legacy=None
    )
    f1_weight: float | None = setting(
        None, "The reward's weight of F1, in place of reward_mode's.", legacy=None
    )
    latency_weight: float | None = setting(
        None, "The reward taken off for each second, in place of reward_mode's.", legacy=None, ge=0
    )
    reward_function: str | None = hook(
        "Your own function f(outcome), which returns an answer's reward. It replaces the weights."
    )
    cost_per_call: float = setting(0.0, "The seconds charged for any answer.", ge=0)
    cost_per_prompt_token: float = setting(0.0011, "The seconds charged per prompt token.", ge=0)
    cost_per_new_token: float = setting(0.043, "The seconds charged per generated token.", ge=0)
    cost_per_reranked_passage: float = setting(
        0.032, "The seconds charged per reranked passage.", ge=0
    )


class ScoringSettings(SettingsGroup):
    live: bool = setting(
        False,
        "Whether to call the real pipeline at every step, and charge its real time. A live run "
        "never repeats exactly.",
        legacy=False,
    )
    scored_on: Literal["held_out", "validation"] = setting(
        "held_out",
        "The questions that a run is scored on. With validation it keeps back some training "
        "questions, and never touches the held-out ones.",
        legacy="held_out",
    )
    validation_share: float = setting(
        0.25, "The share of the training questions that is kept back for validation.", gt=0, lt=1
    )


class ChoiceSettings(SettingsGroup):
    reranking: Literal["chosen", "never", "always"] = setting(
        "chosen",
        "Whether the policy chooses to rerank. With never or always it has half the actions.",
        legacy="chosen",
    )


class EvidenceSettings(SettingsGroup):
    chooses: Literal["settings", "evidence"] = setting(
        "settings",
        "What a policy chooses: the retrieval and decoding settings, or the pair of paragraphs "
        "that is read.",
        legacy="settings",
    )
    candidates: int = setting(
        8, "The number of pairs that a policy chooses its evidence among.", ge=1, le=64
    )
    cost_per_pair_search: float = setting(
        0.01, "The seconds charged for finding a question's pairs and choosing one.", ge=0
    )
    pair_features: Literal["words", "cross_encoder"] = setting(
        "words",
        "What a network sees of a pair. With words it sees overlaps, ranks and links. With "
        "cross_encoder it also sees the reranker's score for each paragraph.",
    )
    cost_per_cross_encoding: float = setting(
        0.35, "The seconds charged for the reranker's scores of a question's paragraphs.", ge=0
    )

    @property
    def search_seconds(self) -> float:
        """The latency that is charged before the reader starts."""
        is_scored = self.pair_features == "cross_encoder"
        return self.cost_per_pair_search + (self.cost_per_cross_encoding if is_scored else 0.0)


class ObservationSettings(SettingsGroup):
    observation: Observation | Literal["selected"] = setting(
        "basic",
        "What a learner sees: none, basic, retrieval, embedding or draft. With selected it sees "
        "whichever of observation_candidates does best on the validation questions.",
        legacy="basic",
    )
    observation_candidates: tuple[Observation, ...] = setting(
        OBSERVATIONS,
        "The observations that selected chooses among. If two tie, the earlier one wins.",
        min_length=1,
    )
    observation_function: str | None = hook(
        "Your own function f(questions, retriever), which returns an array of (questions, "
        "features). It replaces the observation, or joins the candidates if that is selected."
    )

    @field_validator("observation_candidates", mode="before")
    @classmethod
    def _read_typed_candidates(cls, value: Any) -> Any:
        return re.findall(r"\w+", value) if isinstance(value, str) else value


class FixedSettings(SettingsGroup):
    top_k: int = setting(
        20, "The number of passages that the fixed policy retrieves.", ge=1, le=1000
    )
    temperature: float = setting(
        0.7, "The reader's temperature under the fixed policy.", ge=0, le=10
    )
    rerank_on: bool = setting(False, "Whether the fixed policy reranks.")


class PpoSettings(SettingsGroup):
    total_timesteps: int = setting(
        20_000,
        "The number of training episodes, which is rounded up to a whole rollout.",
        ge=1,
        le=10_000_000,
    )
    n_steps: int = setting(64, "The number of episodes in a rollout.", ge=2, le=100_000)
    batch_size: int = setting(64, "The number of episodes in a minibatch.", ge=2)
    n_epochs: int = setting(10, "The number of PPO's passes over each rollout.", ge=1)
    learning_rate: float = setting(3e-4, "The learning rate of PPO's Adam optimizer.", gt=0, le=1)
    ent_coef: float = setting(0.0, "The weight of the entropy bonus in PPO's loss.", ge=0)
    eval_freq: int = setting(500, "The steps between two points of the evaluation curve.", ge=1)
    curve_episodes: int = setting(
        200, "The most held-out questions that a point of the evaluation curve is scored on.", ge=1
    )


class MethodSettings(SettingsGroup):
    method: Literal[
        "ppo",
        "router",
        "supervised",
        "fixed",
        "random",
        "best_fixed",
        "outcomes",
        "features",
        "embeddings",
    ] = setting(
        "ppo",
        "How actions are chosen. The methods outcomes, features and embeddings are shared runs, "
        "which store what the others need.",
    )
    gamma: float = setting(
        0.99,
        "PPO's discount factor. It has no effect, because an episode has one step.",
        ge=0,
        le=1,
        identity=False,
    )


class Settings(
    RunSettings,
    PpoSettings,
    ObservationSettings,
    EvidenceSettings,
    ChoiceSettings,
    FixedSettings,
    ScoringSettings,
    RewardSettings,
    ActionSettings,
    PipelineSettings,
    IndexSettings,
    QuestionSettings,
    MethodSettings,
):
    """All of the lab's settings. Pydantic lists the last group's first."""

    @property
    def is_prerequisite(self) -> bool:
        return self.method in ("outcomes", "features", "embeddings")

    @property
    def learns(self) -> bool:
        """Whether the policy looks at the question."""
        return self.method in ("ppo", "router")

    @property
    def observations(self) -> tuple[str, ...]:
        """The observations that this run may use: one, or the candidates for selection."""
        if not self.learns and self.method != "features":
            return ()
        own = (OWN,) if self.observation_function else ()
        if self.observation == "selected":
            return (*self.observation_candidates, *own)
        return own or (self.observation,)

    @property
    def action_space(self) -> ActionSpace:
        """A fixed policy whose action is not among the choices gets a small space of its own."""
        is_offered = (
            self.top_k in self.top_k_choices and self.temperature in self.temperature_choices
        )
        if self.method == "fixed" and not is_offered:
            return ActionSpace((self.top_k,), tuple(sorted({0.0, self.temperature})))
        return ActionSpace(self.top_k_choices, self.temperature_choices)

    def observing(self, kind: str, **changes: Any) -> Self:
        """Return a copy that uses the one observation `kind`, and has the further changes."""
        if kind == OWN:
            return self.replace(observation="basic", **changes)
        return self.replace(observation=kind, observation_function=None, **changes)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.chooses == "evidence":
            return self._check_evidence()
        if self.method == "supervised":
            raise ValueError("method supervised needs chooses: evidence")
        if self.method == "features" and (
            self.observation == "selected" or self.observations[0] in FREE_OBSERVATIONS
        ):
            raise ValueError("method features needs the observation retrieval, embedding or draft")
        if self.is_prerequisite:
            return self
        if self.reranker is None and self.method == "fixed" and self.rerank_on:
            raise ValueError("rerank_on needs a reranker, but reranker is null")
        if self.reranker is None and self.method != "fixed" and self.reranking == "always":
            raise ValueError("reranking is always, but reranker is null")
        if self.live and self.learns and self.observation in ("draft", "selected"):
            raise ValueError(f"live does not work with the observation {self.observation}")
        return self

    def _check_evidence(self) -> Self:
        if self.method in ("router", "embeddings"):
            raise ValueError(f"method {self.method} does not work with chooses: evidence")
        if self.pair_features == "cross_encoder" and self.reranker is None:
            raise ValueError("pair_features is cross_encoder, but reranker is null")
        for name in _NOT_FOR_EVIDENCE:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} can't be changed under chooses: evidence")
        return self


Needs = dict[str, tuple[Settings, int]]

_GROUPS: dict[str, list[type[SettingsGroup]]] = {
    "ppo": [RewardSettings, ChoiceSettings, PpoSettings],
    "router": [RewardSettings, ChoiceSettings],
    "fixed": [RewardSettings, FixedSettings],
    "random": [RewardSettings, ChoiceSettings],
    "best_fixed": [RewardSettings, ChoiceSettings],
    "outcomes": [],
}


def _fields(*groups: type[SettingsGroup]) -> set[str]:
    return {name for group in groups for name in group.model_fields}


def _corpus_settings(settings: Settings) -> set[str]:
    """Return the settings that decide the questions, the passages and how they are searched."""
    names = _fields(QuestionSettings) | {"passages", "retriever_function"}
    if not settings.retriever_function:
        names.add("retriever")
    if settings.is_dense:
        names.add("embedder")
    return names


def reads(settings: Settings) -> set[str]:
    """Return the settings that can change this kind of run, and so make up its identity."""
    if settings.chooses == "evidence":
        return _evidence_reads(settings)
    if settings.method == "embeddings":
        return _fields(QuestionSettings) | {"method", "passages", "embedder"}
    names, observations = _corpus_settings(settings) | {"method"}, settings.observations
    if observations:
        names.add("observation_function")
    if observations and observations != (OWN,):
        names.add("observation")
    if "embedding" in observations:
        names.add("embedder")
    if settings.method == "features":
        if observations == ("draft",):
            names |= _fields(ReaderSettings)
        return names if observations == ("embedding",) else names | {"top_k_choices"}
    names |= _fields(ActionSettings, PipelineSettings, *_GROUPS[settings.method])
    if settings.method == "outcomes":
        return names
    selects = settings.learns and settings.observation == "selected"
    if selects:
        names.add("observation_candidates")
    if selects or settings.scored_on == "validation":
        names.add("validation_share")
    return names | {"live", "scored_on"}


def _evidence_reads(settings: Settings) -> set[str]:
    names = _fields(QuestionSettings) | {"method", "chooses"}
    scores = settings.pair_features == "cross_encoder"
    scoring = {"reranker", "reranker_precision"} if scores else set()
    if settings.method == "outcomes":
        return names | _fields(ReaderSettings) | {"candidates"}
    if settings.method == "features":
        return names | scoring | {"candidates", "pair_features"}
    names |= _fields(ReaderSettings) | {"scored_on"}
    if settings.method == "supervised":
        names |= _fields(PpoSettings) - {"batch_size", "ent_coef"}
    if settings.method == "ppo":
        names |= _fields(PpoSettings)
    if settings.scored_on == "validation":
        names.add("validation_share")
    names |= _fields(RewardSettings) - {"cost_per_reranked_passage"}
    if settings.method == "fixed":
        return names | {"top_k", "temperature", "answers_per_temperature"}
    if scoring:
        return names | _fields(EvidenceSettings) | scoring
    return names | _fields(EvidenceSettings) - {"cost_per_cross_encoding"}


def evaluation_reads(settings: Settings) -> set[str]:
    """An evaluation may use other questions, and another reader, retriever or reward."""
    if settings.chooses == "evidence":
        own = "answers_per_temperature" if settings.method == "fixed" else "cost_per_pair_search"
        names = _fields(QuestionSettings, ReaderSettings, RewardSettings) | {own}
        if settings.pair_features == "cross_encoder":
            names.add("cost_per_cross_encoding")
        return names - {"cost_per_reranked_passage"}
    return _corpus_settings(settings) | _fields(PipelineSettings, RewardSettings)


def fixed_in_checkpoint(settings: Settings) -> set[str]:
    """Return the settings that a continuation can't change."""
    names = {"method", "reranking", "reranker", "n_steps", "live", "scored_on"}
    names |= {"chooses", "candidates", "pair_features"}
    return names | _fields(QuestionSettings, ActionSettings, ObservationSettings)


def needs(settings: Settings, seed: int) -> Needs:
    """Return the runs that must be done first: the stored data, and any trials of observations."""
    if settings.chooses == "evidence" and not settings.is_prerequisite:
        if settings.method == "fixed":  # Its answers don't depend on the seed, so one reads them.
            return {"answers": (settings, 0)} if seed else {}
        return {method: (settings.replace(method=method), 0) for method in ("outcomes", "features")}
    runs = evaluation_needs(settings, seed)
    if settings.learns and settings.observation == "selected" and not settings.continue_from:
        # A router has nothing random in it, so all its seeds share their trials.
        trial_seed = seed if settings.method == "ppo" else 0
        for kind in settings.observations:
            runs[kind] = (settings.observing(kind, scored_on="validation"), trial_seed)
    return runs


def evaluation_needs(settings: Settings, seed: int) -> Needs:
    """Return the runs that store embeddings, outcomes and features. None of them trains."""
    runs: Needs = {}
    if settings.chooses == "evidence":  # Such an evaluation reads only the pairs that it chooses.
        return runs
    searches = settings.method in ("outcomes", "features") or (
        settings.live and not settings.is_prerequisite
    )
    if settings.is_dense and searches:
        runs["embeddings"] = (settings.replace(method="embeddings"), 0)
    if settings.is_prerequisite:
        return runs
    space = settings.action_space
    outcomes = settings.replace(
        method="outcomes", top_k_choices=space.top_ks, temperature_choices=space.temperatures
    )
    runs["outcomes"] = (outcomes.replace(multi_query=False), 0)
    if settings.multi_query:
        runs["multi_query_outcomes"] = (outcomes, 0)
    for kind in settings.observations:
        if kind not in FREE_OBSERVATIONS:
            runs[f"{kind}_features"] = (settings.observing(kind, method="features"), 0)
    return runs


def steps(settings: Settings) -> int | None:
    """Return the length of a run: its questions, or for a network its episodes."""
    if settings.method in ("outcomes", "features"):
        return settings.sample + settings.eval_episodes
    if settings.method not in ("ppo", "supervised"):
        return None
    return math.ceil(settings.total_timesteps / settings.n_steps) * settings.n_steps
