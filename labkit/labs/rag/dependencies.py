"""Which settings each kind of run reads, and which runs it stands on."""

from labkit.labs.rag.settings import (
    FIRST_OBSERVATIONS,
    ChoiceSettings,
    FixedSettings,
    PipelineSettings,
    PpoSettings,
    QuestionSettings,
    RewardSettings,
    Settings,
)
from labkit.runs import SettingsGroup

Needs = dict[str, tuple[Settings, int]]

_GROUPS: dict[str, list[type[SettingsGroup]]] = {
    "ppo": [RewardSettings, ChoiceSettings, PpoSettings],
    "router": [RewardSettings, ChoiceSettings],
    "fixed": [RewardSettings, FixedSettings],
    "random": [RewardSettings, ChoiceSettings],
    "best_fixed": [RewardSettings, ChoiceSettings],
    "outcomes": [],
}
_PROMPT = {"reader", "prompt", "max_prompt_tokens", "max_new_tokens"}


def reads(s: Settings) -> set[str]:
    names = {"method", "passages", *QuestionSettings.model_fields}
    if s.method == "embeddings":
        return names | {"embedder"}
    names |= {"retriever", *["embedder"] * (s.is_dense or "embedding" in s.observations)}
    if s.method == "features":
        return names | {"observation"} | (_PROMPT if s.observation == "draft" else set())
    names.update(PipelineSettings.model_fields, *(g.model_fields for g in _GROUPS[s.method]))
    if s.method == "outcomes":
        return names
    selects = s.learns and s.observation == "selected"
    names |= {"live", "scored_on", *["observation"] * s.learns}
    names |= {*["observation_candidates"] * selects}
    return names | {*["validation_share"] * (selects or s.scored_on == "validation")}


def needs(s: Settings, seed: int) -> Needs:
    found = evaluation_needs(s, seed)
    if s.learns and s.observation == "selected" and not s.continue_from:
        # A router has nothing random in it, so all its seeds share their trials.
        found |= {
            kind: (s.replace(observation=kind, scored_on="validation"), seed * (s.method == "ppo"))
            for kind in s.observation_candidates
        }
    return found


def evaluation_needs(s: Settings, seed: int) -> Needs:
    """The runs in which nothing is trained."""
    found: Needs = {}
    if s.is_dense and s.method != "embeddings" and (s.is_prerequisite or s.live):
        found["embeddings"] = (s.replace(method="embeddings"), 0)
    if s.is_prerequisite:
        return found
    found["outcomes"] = (s.replace(method="outcomes", multi_query=False), 0)
    if s.multi_query:
        found["multi_query_outcomes"] = (s.replace(method="outcomes"), 0)
    for kind in s.observations:
        if kind not in FIRST_OBSERVATIONS:
            found[f"{kind}_features"] = (s.replace(method="features", observation=kind), 0)
    return found


def evaluation_reads(s: Settings) -> set[str]:
    """Any other questions, reader, retriever or reward."""
    groups = (QuestionSettings, PipelineSettings, RewardSettings)
    names = {"passages", "retriever", *(name for group in groups for name in group.model_fields)}
    return (names | {*["embedder"] * s.is_dense}) - {"multi_query"}


def fixed_in_checkpoint(s: Settings) -> set[str]:
    names = {"method", "observation", "reranking", "multi_query", "n_steps", "live", "scored_on"}
    return names | {"reranker", "observation_candidates", *QuestionSettings.model_fields}
