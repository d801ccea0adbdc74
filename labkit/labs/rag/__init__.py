"""The RAG lab: a policy picks retrieval and decoding settings for a frozen reader on HotpotQA."""

from typing import Any

from labkit import hub
from labkit.errors import InputError
from labkit.files import read_json
from labkit.labs.rag.questions import load_questions
from labkit.labs.rag.settings import HUB, Settings, needs, reads, shrink
from labkit.runs import Metric, Run, StoredRun

__all__ = [
    "METRICS",
    "Settings",
    "check",
    "fetch",
    "fills_gpu",
    "load_policy",
    "needs",
    "reads",
    "shrink",
    "train",
]

METRICS = {
    "reward": Metric("Reward", "Mean reward per held-out question."),
    "em": Metric("EM", "Share of answers that match the gold answer exactly, from 0 to 1."),
    "f1": Metric("F1", "Word overlap with the gold answer, from 0 to 1."),
    "latency": Metric("Latency (s)", "Seconds per answer, by the cost model.", better="lower"),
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
    if settings.method != "outcomes":
        return
    load_questions(settings)
    config = read_json(hub.model_folder(settings.reader, "reader") / "config.json") or {}
    if config.get("model_type") != "t5":
        raise InputError(f"reader: '{settings.reader}' is not a T5 model, such as flan-t5-small.")
    hub.model_folder(settings.reranker, "reranker")


def fills_gpu(settings: Settings) -> bool:
    return settings.method == "outcomes" and settings.device != "cpu"


def train(run: Run) -> dict[str, float]:
    if run.settings.method == "outcomes":
        from labkit.labs.rag.build_outcomes import build_outcomes

        return build_outcomes(run)
    from labkit.labs.rag.policies import train_policy

    return train_policy(run)


def load_policy(run: StoredRun) -> Any:
    from labkit.labs.rag.policies import restore_policy

    return restore_policy(run)
