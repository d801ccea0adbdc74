"""What a run is expected to cost, before any run like it has finished."""

import functools

from labkit.labs.rag.settings import FICTIONAL, Settings, steps
from labkit.runs import Estimate
from labkit.runs.machine import find_gpus

#: The seconds for one real question's outcomes under the default settings. The CPU's figure was
#: measured on one core of a 2.6 GHz Xeon. The T4's is a guess from the operations involved.
_QUESTION_SECONDS = {"one CPU core": 2.8, "a T4": 0.25}
_EMBEDDING_SECONDS = {"one CPU core": 0.4, "a T4": 0.02}  # These are for a question's context.
#: Each reader's time as a multiple of flan-t5-small's, from its cost per prompt token.
_READER_FACTORS = {"google/flan-t5-small": 1.0, "google/flan-t5-base": 3.5}
#: The same for reading one pair of paragraphs in float32.
_PAIR_SECONDS = {"one CPU core": 0.2, "a T4": 0.015}
_BFLOAT16_SHARE = 0.3  # This was measured on a CPU with AMX.
_RERANKER_SHARE = 0.4
_PPO_STEP_SECONDS = 0.00045
_LOADING_SECONDS = 15
_SLOW_SECONDS = 600


@functools.cache
def _has_gpu() -> bool:
    return bool(find_gpus())


def estimate_run(settings: Settings) -> Estimate | None:
    """Estimate a run for a T4 if this machine has a GPU, and for one CPU core if not."""
    machine = "a T4" if settings.device != "cpu" and _has_gpu() else "one CPU core"
    questions, episodes = settings.sample + settings.eval_episodes, steps(settings) or 0
    if settings.chooses == "evidence" and (settings.method == "fixed" or settings.evaluates):
        if settings.reader_function or settings.reader not in _READER_FACTORS:
            return None
        prompts = settings.eval_episodes * (3 if settings.method == "fixed" else 1)
        seconds = _LOADING_SECONDS + _pair_seconds(settings, machine) * prompts
        return Estimate(seconds, 1500 * settings.eval_episodes, machine)
    if not (settings.is_prerequisite or settings.live):
        seconds = 1 + 0.001 * questions + _PPO_STEP_SECONDS * episodes
        return Estimate(seconds, 300 * settings.eval_episodes + 250 * episodes, "one CPU core")
    if settings.method == "embeddings":
        seconds = _LOADING_SECONDS + _EMBEDDING_SECONDS[machine] * questions
        return Estimate(seconds, 65_000 * questions, machine)
    if settings.method == "features" and settings.observations != ("draft",):
        seconds = _EMBEDDING_SECONDS[machine] if settings.pair_features != "words" else 0.03
        return Estimate(_LOADING_SECONDS + seconds * questions, 4500 * questions, machine)
    if settings.reader_function or settings.reader not in _READER_FACTORS:
        return None
    seconds = _question_seconds(settings, machine)
    if settings.method == "outcomes":
        return Estimate(_LOADING_SECONDS + seconds * questions, 3000 * questions, machine)
    if settings.method == "features":  # A draft reads one short prompt for each question.
        return Estimate(_LOADING_SECONDS + 0.1 * seconds * questions, 300 * questions, machine)
    # A live call is not batched, so a GPU hardly speeds it up.
    curve = min(settings.curve_episodes, settings.eval_episodes) * episodes / settings.eval_freq
    calls = episodes + curve + settings.eval_episodes
    seconds = _question_seconds(settings, "one CPU core") / 5
    return Estimate(_LOADING_SECONDS + seconds * calls, 300 * calls, "one CPU core")


def _question_seconds(settings: Settings, machine: str) -> float:
    """Scale the default's seconds by the reader, the prompts' number and length, and the data."""
    if settings.chooses == "evidence":
        return _pair_seconds(settings, machine) * settings.candidates
    reading = (1 - _RERANKER_SHARE) * _READER_FACTORS.get(settings.reader, 1.0)
    reading *= len(settings.top_k_choices) / 4 * (0.5 + 0.5 * settings.max_prompt_tokens / 512)
    reranking = _RERANKER_SHARE * max(settings.top_k_choices) / 50
    # Without a reranker, half of the prompts repeat the other half.
    share = reading + reranking if settings.reranker else reading / 2
    return _QUESTION_SECONDS[machine] * share * (0.4 if settings.dataset in FICTIONAL else 1)


def _pair_seconds(settings: Settings, machine: str) -> float:
    seconds = _PAIR_SECONDS[machine] * _READER_FACTORS.get(settings.reader, 1.0)
    if settings.reader_precision == "bfloat16" and machine == "one CPU core":
        seconds *= _BFLOAT16_SHARE
    return seconds * (0.4 if settings.dataset in FICTIONAL else 1)


def cost_model_warnings(settings: Settings) -> list[str]:
    """Warn if another reader is charged the default reader's time."""
    default = Settings()
    costs = ("cost_per_call", "cost_per_prompt_token", "cost_per_new_token")
    is_refitted = any(getattr(settings, name) != getattr(default, name) for name in costs)
    is_charged = not (settings.live or settings.is_prerequisite)
    if settings.reader == default.reader or is_refitted or not is_charged:
        return []
    return [
        f"The latency and reward of {settings.reader} are those of a reader as quick as "
        "flan-t5-small. Set cost_per_prompt_token and cost_per_new_token to its own."
    ]


def missing_gpu_warnings(settings: Settings) -> list[str]:
    """Warn if a long outcomes run is about to use a CPU that the user did not ask for."""
    seconds = _question_seconds(settings, "one CPU core") * (steps(settings) or 0)
    if settings.device != "auto" or seconds < _SLOW_SECONDS or _has_gpu():
        return []
    return [
        f"No GPU was found, so the reader will answer {steps(settings):,} questions on the CPU, "
        "which is an estimated ten times slower than a T4. On Colab, choose a GPU under Runtime > "
        "Change runtime type. To go on without this warning, set device to cpu."
    ]
