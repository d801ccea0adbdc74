"""The filtering lab: RL for language-model agents that drops groups whose rewards hardly vary."""

from typing import Any

from labkit import hub
from labkit.labs.rv_filter.settings import (
    BUILTIN,
    HUB,
    Settings,
    evaluation_reads,
    fixed_in_checkpoint,
    reads,
    shrink,
    steps,
)
from labkit.runs import Metric, Run, StoredRun

__all__ = [
    "CURVES",
    "LENGTH",
    "METRICS",
    "Settings",
    "check",
    "evaluate",
    "evaluation_reads",
    "fetch",
    "fills_gpu",
    "fixed_in_checkpoint",
    "load_policy",
    "reads",
    "shrink",
    "steps",
    "train",
]

METRICS = {
    "success": Metric("Success", "Share of validation problems solved after the last step."),
    "initial_success": Metric("Before training"),
    "peak_success": Metric("Peak", "The best of all validations, which flatters."),
    "fresh_success": Metric("Peak, fresh", "That checkpoint on problems that chose nothing."),
    "blind_success": Metric("Blind", "A trivial policy on the validation problems.", better=None),
    "kept_ratio": Metric("Kept", "Mean share of a step's groups.", better=None, digits=2),
    "stop_step": Metric("Steps", better=None, digits=0),
    "train_seconds": Metric(
        "Training time (s)",
        "Episodes and updates, without validation: CPU time, or on a GPU the clock's.",
        better="lower",
        digits=1,
    ),
}
CURVES = {
    "eval_log": {"success": "Validation success"},
    "train_log": {"reward": "Training reward", "kept_ratio": "Kept ratio", "entropy": "Entropy"},
}
LENGTH = ("total_training_steps",)


def check(settings: Settings) -> list[str]:
    from labkit.labs.rv_filter.tasks import data_source, load_task

    source = data_source(settings)
    if source not in (None, BUILTIN, HUB) or (source == BUILTIN and settings.task == "webshop"):
        load_task(settings)
    strategy = settings.rollout_filter_strategy
    if settings.rollout_filter_value == 1 and strategy in ("min_p", "top_k_abs"):
        return [
            f"With {strategy}, a rollout_filter_value of 1 keeps only the best groups, not all."
        ]
    return []


def fetch(settings: Settings) -> None:
    from labkit.labs.rv_filter.fitting import require_fit
    from labkit.labs.rv_filter.tasks import data_source, load_task

    if not settings.is_tiny:
        require_fit(settings)
        hub.model_folder(settings.model, "model")
    if data_source(settings) == HUB:
        load_task(settings)


def fills_gpu(settings: Settings) -> bool:
    return not settings.is_tiny and settings.device != "cpu"


def train(run: Run) -> dict[str, float | None]:
    from labkit.labs.rv_filter.training import Trainer

    return Trainer(run).train()


def evaluate(run: Run, source: StoredRun) -> dict[str, float | None]:
    from labkit.labs.rv_filter.training import Trainer

    return Trainer(run).evaluate(source)


def load_policy(run: StoredRun) -> Any:
    from labkit.labs.rv_filter.policy import restore_policy

    return restore_policy(run)
