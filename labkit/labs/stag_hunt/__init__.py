"""The stag hunt lab: PPO agents with subgoals and a world model, in self-play and adaptation."""

from typing import Any

from labkit.envs.stag_hunt.rules import SCRIPTS
from labkit.labs.stag_hunt.settings import (
    FEEDBACKS,
    HORIZONS,
    MET,
    Settings,
    evaluation_reads,
    fixed_in_checkpoint,
    needs,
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
    "evaluate",
    "evaluation_reads",
    "fixed_in_checkpoint",
    "load_policy",
    "needs",
    "reads",
    "shrink",
    "steps",
    "train",
]

METRICS = {
    "reward": Metric(
        "Reward",
        "Mean return in fresh episodes: of the four players in self-play, else the learner's own.",
    ),
    "value_loss": Metric(
        "Value loss", "Half the critic's squared error, over the last tenth of training.", None
    ),
    "subgoal_loss": Metric(
        "Subgoal loss", "Reconstruction plus weighted KL, over the last tenth of training.", None, 4
    ),
    "plateau_step": Metric(
        "Steps to plateau",
        "The first real step from which the trailing mean return stays at or above plateau_level.",
        "lower",
        0,
    ),
    "plateau_seconds": Metric("CPU s to plateau", "The run's own CPU time by then.", "lower", 1),
    "reached_stag": Metric(
        "Reached the stag",
        "1 for a seed that ends up catching it in most episodes, else 0.",
        digits=2,
    ),
    "training_reward": Metric(
        "Training reward", "The reward curve's mean height: higher for a faster learner."
    ),
    "train_seconds": Metric("CPU s in all", "The run's own CPU time in training.", "lower", 1),
    "reward_se": Metric("Reward s.e.", "Standard error over one run's episodes.", None),
    "reward_before": Metric("Reward before", "The self-play policy's, before it adapts."),
    "stag_rate": Metric("Stag rate", "Share of episodes in which a learner catches a stag."),
    **{
        f"reward_{kind}": Metric(f"Against {kind}", "Mean return against three, weights frozen.")
        for kind in MET
    },
    **{
        f"script_{name}": Metric(f"Script {name}", "What it gets in the learners' place.", None)
        for name in SCRIPTS
    },
    "model_accuracy": Metric(
        "Model accuracy", "Real steps that the world model foretold exactly, late in training."
    ),
    "opponent_accuracy": Metric(
        "Opponent accuracy", "Others' actions that the opponent model ranked first, likewise."
    ),
    **{
        f"exact_{horizon}_{feedback}": Metric(f"Exact at {horizon}, {feedback}", digits=4)
        for feedback in FEEDBACKS
        for horizon in HORIZONS
    },
    **{
        f"catch_error_{feedback}": Metric(
            f"Catch error, {feedback}", "Mean absolute error of the reward on catches.", "lower"
        )
        for feedback in FEEDBACKS
    },
    **{f"done_f1_{feedback}": Metric(f"Done F1, {feedback}") for feedback in FEEDBACKS},
}
CURVES = {
    "train_log": {
        "reward": "Mean return",
        "value_loss": "Value loss",
        "model_loss": "World model's loss",
    }
}
LENGTH = ("total_timesteps", "adapt_timesteps", "wm_batches")
_ALWAYS = ("reward", "value_loss", "subgoal_loss", "plateau_step")


def train(run: Run) -> dict[str, float | None]:
    if run.settings.method == "world_model":
        from labkit.labs.stag_hunt.model_training import train_model

        return dict.fromkeys(_ALWAYS) | train_model(run)
    from labkit.labs.stag_hunt.training import train_agent

    return dict.fromkeys(_ALWAYS) | train_agent(run)


def evaluate(run: Run, source: StoredRun) -> dict[str, float | None]:
    if run.settings.method == "world_model":
        from labkit.labs.stag_hunt.model_training import score_model

        return score_model(run, source.policy())
    from labkit.labs.stag_hunt.training import evaluate_agent

    return evaluate_agent(run, source)


def load_policy(run: StoredRun) -> Any:
    from labkit.labs.stag_hunt.policy import restore

    return restore(run)
