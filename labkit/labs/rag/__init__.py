"""The RAG lab: a policy picks the settings or the evidence for a frozen reader on HotpotQA."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from labkit import hub
from labkit.errors import InputError
from labkit.labs.rag.settings import (  # noqa: F401 (The kit looks these up in a lab.)
    HUB,
    Settings,
    evaluation_needs,
    evaluation_reads,
    fixed_in_checkpoint,
    needs,
    reads,
    steps,
)
from labkit.runs import Estimate, Metric, Run, StoredRun

# The margins of reward, EM and F1 are each what two more right answers in a hundred are worth.
METRICS = {
    "reward": Metric("Reward", "Mean reward per held-out question.", margin=0.03),
    "em": Metric(
        "EM", "Share of answers that match the gold answer exactly, from 0 to 1.", margin=0.02
    ),
    "f1": Metric("F1", "Word overlap with the gold answer, from 0 to 1.", margin=0.02),
    "latency": Metric("Latency (s)", "Seconds per answer, by the cost model.", better="lower"),
    "recall": Metric("Recall", "Share of the gold articles among the passages retrieved."),
    "both_gold": Metric(
        "Both gold",
        "Share of questions for which every gold article was in the prompt.",
        margin=0.03,
    ),
}
_BASIC_FEATURES = 16
LENGTH = ("total_timesteps", "sample", "eval_episodes")
CURVES = {
    "eval_log": {"avg_reward": "Held-out reward", "avg_f1": "Held-out F1"},
    "train_log": {"reward": "Training reward", "latency": "Training latency (s)"},
}


def train(run: Run) -> Mapping[str, float | None]:
    """Do one run. Each kind imports only its own module, because the libraries load slowly."""
    if run.settings.chooses == "evidence":
        return _train_evidence(run)
    if run.settings.method in ("outcomes", "embeddings"):
        from labkit.labs.rag.pipeline import store_embeddings, store_outcomes

        return store_outcomes(run) if run.settings.method == "outcomes" else store_embeddings(run)
    if run.settings.method == "features":
        from labkit.labs.rag.features import store_features

        return store_features(run)
    from labkit.labs.rag import training

    return training.train(run)


def _train_evidence(run: Run) -> Mapping[str, float | None]:
    if run.settings.is_prerequisite:
        from labkit.labs.rag.evidence import features, outcomes

        is_outcomes = run.settings.method == "outcomes"
        return outcomes.store_outcomes(run) if is_outcomes else features.store_features(run)
    if run.settings.method == "fixed":
        from labkit.labs.rag.evidence.direct import run_fixed

        return run_fixed(run)
    from labkit.labs.rag.evidence import training

    return training.train(run)


def entry(settings: Settings) -> str | None:
    """Name the module of a prerequisite run, which an edit to PPO or the reward leaves fresh."""
    if settings.chooses == "evidence" and not settings.evaluates:
        modules = {"outcomes": "outcomes", "features": "features", "fixed": "direct"}
        return f"{__name__}.evidence.{modules.get(settings.method, 'training')}"
    modules = {"outcomes": "pipeline", "embeddings": "pipeline", "features": "features"}
    return f"{__name__}.{modules[settings.method]}" if settings.is_prerequisite else None


def evaluate(run: Run, source: StoredRun | None) -> dict[str, float | None]:
    if source and run.settings.chooses == "evidence":
        from labkit.labs.rag.evidence import policy

        return policy.evaluate(run, source)
    from labkit.labs.rag import evaluation

    return evaluation.evaluate(run, source)


def load_policy(run: StoredRun) -> Any:
    if run.settings.chooses == "evidence":
        from labkit.labs.rag.evidence.policy import EvidencePolicy

        return EvidencePolicy(run)
    from labkit.labs.rag.agent import Policy

    return Policy(run)


def export_policy(run: StoredRun, folder: Path) -> None:
    """Write a PPO run's policy as policy.zip, which stable-baselines3 loads."""
    load_policy(run).export(folder / "policy.zip")


def weights_settings(file: str) -> dict[str, Any]:
    """No setting holds the layers' sizes, so a zip implies none. `check` sees whether it fits."""
    return {}


def check(settings: Settings) -> list[str]:
    """Refuse a reward or a local file that can't be used, and return any warnings."""
    from labkit.labs.rag.estimates import cost_model_warnings, missing_gpu_warnings
    from labkit.labs.rag.questions import load_questions
    from labkit.labs.rag.task import REWARD_WEIGHTS, reward_weights

    has_weights = reward_weights(settings) != REWARD_WEIGHTS[settings.reward_mode]
    if settings.reward_function and has_weights:
        raise InputError(
            "Give reward_function, or em_weight, f1_weight and latency_weight, but not both."
        )
    if settings.start_weights and settings.chooses == "evidence":
        raise InputError("start_weights does not work with chooses: evidence.")
    if settings.start_weights:
        from labkit.labs.rag.agent import outside_weights

        if len(settings.observations) > 1:
            raise InputError("A zip's network reads one observation, so it can't be selected.")
        outside_weights(settings, _BASIC_FEATURES if settings.observations == ("basic",) else None)
    warnings = cost_model_warnings(settings)
    if settings.method not in ("outcomes", "supervised") and not _reads_directly(settings):
        return warnings
    warnings += missing_gpu_warnings(settings) if settings.method == "outcomes" else []
    if HUB in (settings.dataset, settings.eval_dataset):
        return warnings
    questions = load_questions(settings)
    if not any(p.sentences for question in questions.all for p in question.context):
        raise InputError(
            f"{settings.dataset}: every context is empty, so nothing can be retrieved."
        )
    is_trained_on_titles = settings.method == "supervised" and not settings.evaluates
    if is_trained_on_titles and not any(question.gold_titles for question in questions.train):
        raise InputError(
            f"method supervised learns from gold titles, but {settings.dataset} has none. Leave "
            "that arm out, or add supporting_facts to the file. The method ppo needs none."
        )
    return warnings + questions.warnings()


def _reads_directly(settings: Settings) -> bool:
    """Whether the run loads the reader to answer from the one context that its policy chooses."""
    return settings.chooses == "evidence" and bool(settings.method == "fixed" or settings.evaluates)


def fetch(settings: Settings) -> None:
    """Download the questions, and refuse a model that is out of reach or of the wrong kind."""
    from labkit.envs.rag.prompts import is_causal
    from labkit.envs.rag.retrieval import relevant_label
    from labkit.labs.rag.questions import load_questions

    if not (settings.is_prerequisite or settings.live or _reads_directly(settings)):
        return
    load_questions(settings)
    used = reads(settings)
    if "reader" in used and not settings.reader_function:
        is_causal(hub.model_config(settings.reader, "reader"), settings.reader)
    if "reranker" in used and settings.reranker:
        relevant_label(hub.model_config(settings.reranker, "reranker"), settings.reranker)
    if "embedder" in used:
        hub.model_config(settings.embedder, "embedder")


def expected_cost(settings: Settings) -> Estimate | None:
    from labkit.labs.rag.estimates import estimate_run

    return estimate_run(settings)


def uses_seed(settings: Settings) -> bool:
    """A fixed action, the best fixed action and the router have nothing random in them."""
    return settings.method in ("ppo", "random", "supervised") or settings.live


def tuning_settings(settings: Settings) -> Settings:
    """Score a trial on training questions that are kept back, which no report is scored on."""
    from labkit.labs.rag.task import validation_size

    if settings.scored_on == "validation":  # The report has the last ones, so trials go without.
        return settings.replace(sample=settings.sample - validation_size(settings))
    return settings.replace(scored_on="validation")


def fills_gpu(settings: Settings) -> bool:
    loads_models = settings.is_prerequisite or settings.live or _reads_directly(settings)
    return loads_models and settings.device != "cpu"


def shrink(settings: Settings) -> Settings:
    ceilings = {"sample": 4, "eval_episodes": 4, "max_prompt_tokens": 96, "max_new_tokens": 6}
    ceilings |= {"total_timesteps": 8, "n_steps": 4} if settings.live else {"total_timesteps": 256}
    return settings.capped(**ceilings, candidates=3, eval_freq=100)
