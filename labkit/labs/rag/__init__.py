"""The RAG lab: a policy picks retrieval and decoding settings for a frozen reader on HotpotQA."""

from collections.abc import Mapping
from typing import Any

from labkit import hub
from labkit.errors import InputError
from labkit.files import read_json
from labkit.labs.rag.dependencies import (
    evaluation_needs,
    evaluation_reads,
    fixed_in_checkpoint,
    needs,
    reads,
)
from labkit.labs.rag.questions import load_questions
from labkit.labs.rag.settings import HUB, Settings, shrink, steps
from labkit.runs import Metric, Run, StoredRun

__all__ = [
    "CURVES",
    "LENGTH",
    "METRICS",
    "Settings",
    "check",
    "evaluate",
    "evaluation_needs",
    "evaluation_reads",
    "fetch",
    "fills_gpu",
    "fixed_in_checkpoint",
    "load_policy",
    "needs",
    "reads",
    "shrink",
    "steps",
    "train",
]

METRICS = {
    "reward": Metric("Reward", "Mean reward per held-out question."),
    "em": Metric("EM", "Share of answers that match the gold answer exactly, from 0 to 1."),
    "f1": Metric("F1", "Word overlap with the gold answer, from 0 to 1."),
    "latency": Metric("Latency (s)", "Seconds per answer, by the cost model.", better="lower"),
    "recall": Metric("Recall", "Share of the gold articles among the passages retrieved."),
}
LENGTH = ("total_timesteps", "sample", "eval_episodes")
CURVES = {
    "eval_log": {"avg_reward": "Held-out reward", "avg_f1": "Held-out F1"},
    "train_log": {"reward": "Training reward", "latency": "Training latency (s)"},
}


def check(settings: Settings) -> list[str]:
    if settings.method != "outcomes" or HUB in (settings.dataset, settings.eval_dataset):
        return []
    questions = load_questions(settings)
    if not any(p.sentences for question in questions.all for p in question.context):
        raise InputError(
            f"{settings.dataset}: every context is empty, so nothing can be retrieved."
        )
    return questions.warnings()


def fetch(settings: Settings) -> None:
    if not (settings.is_prerequisite or settings.live):
        return
    load_questions(settings)
    read = reads(settings)
    for role in ("reader", "reranker", "embedder"):
        if role in read and (name := getattr(settings, role)):
            config = read_json(hub.model_folder(name, role) / "config.json") or {}
            if role == "reader" and config.get("model_type") != "t5":
                raise InputError(f"reader: '{name}' is not a T5 model, such as flan-t5-small.")


def fills_gpu(settings: Settings) -> bool:
    return (settings.is_prerequisite or settings.live) and settings.device != "cpu"


def train(run: Run) -> Mapping[str, float | None]:
    match run.settings.method:
        case "outcomes":
            from labkit.labs.rag.build_outcomes import build_outcomes

            return build_outcomes(run)
        case "features":
            from labkit.labs.rag.build_features import build_features

            return build_features(run)
        case "embeddings":
            from labkit.labs.rag.embedding import build_embeddings

            return build_embeddings(run)
    from labkit.labs.rag.training import train_policy

    return train_policy(run)


def evaluate(run: Run, source: StoredRun) -> dict[str, float | None]:
    from labkit.labs.rag.training import evaluate_policy

    return evaluate_policy(run, source)


def load_policy(run: StoredRun) -> Any:
    from labkit.labs.rag.policy import Policy

    return Policy(run)
