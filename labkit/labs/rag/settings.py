"""The RAG lab's settings, and which kind of run reads which."""

from typing import Literal

from pydantic import field_validator

from labkit.labs.rag.actions import TEMPERATURES
from labkit.runs import RunSettings, SettingsGroup, setting

BUILTIN, HUB = "builtin", "hotpotqa"


class QuestionSettings(SettingsGroup):
    dataset: str = setting(
        HUB,
        "A HotpotQA file; hotpotqa, from the Hugging Face hub; or builtin, a fictional set.",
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


class PipelineSettings(SettingsGroup):
    reader: str = setting("google/flan-t5-small", "A T5 model: a hub name or folder.", hub=True)
    reranker: str = setting(
        "cross-encoder/ms-marco-MiniLM-L6-v2", "A cross-encoder: a hub name or folder.", hub=True
    )
    passages: Literal["sentences", "paragraphs"] = setting(
        "sentences", "What is retrieved. Each passage starts with its article's title."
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
    cost_per_call: float = setting(0.0, "Seconds charged for any answer.", ge=0)
    cost_per_prompt_token: float = setting(0.0011, "Seconds charged per prompt token.", ge=0)
    cost_per_new_token: float = setting(0.043, "Seconds charged per generated token.", ge=0)
    cost_per_reranked_passage: float = setting(0.032, "Seconds charged per passage reranked.", ge=0)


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
    method: Literal["ppo", "fixed", "random", "best_fixed", "outcomes"] = setting(
        "ppo",
        "How actions are chosen. outcomes is the shared run that stores the reader's answers.",
    )
    gamma: float = setting(
        0.99, "PPO's discount. One-step episodes make it idle.", ge=0, le=1, identity=False
    )


class Settings(
    RunSettings,
    PpoSettings,
    FixedSettings,
    RewardSettings,
    PipelineSettings,
    QuestionSettings,
    MethodSettings,
):
    """Pydantic lists the last group's settings first."""


_POLICY_GROUPS: dict[str, list[type[SettingsGroup]]] = {
    "ppo": [RewardSettings, PpoSettings],
    "fixed": [RewardSettings, FixedSettings],
    "random": [RewardSettings],
    "best_fixed": [RewardSettings],
    "outcomes": [],
}


def reads(settings: Settings) -> set[str]:
    groups = _POLICY_GROUPS[settings.method] + [QuestionSettings, PipelineSettings]
    return {"method", *(name for group in groups for name in group.model_fields)}


def needs(settings: Settings, seed: int) -> dict[str, tuple[Settings, int]]:
    if settings.method == "outcomes":
        return {}
    return {"outcomes": (settings.replace(method="outcomes"), 0)}


def shrink(settings: Settings) -> Settings:
    ceilings = {
        "sample": 4,
        "eval_episodes": 4,
        "max_prompt_tokens": 96,
        "max_new_tokens": 6,
        "total_timesteps": 256,
        "eval_freq": 100,
    }
    return settings.capped(**ceilings)
