"""The fish lab: a school with one PPO policy learns to escape a ballistic predator."""

from typing import Any

from labkit.labs.fish.checks import check
from labkit.labs.fish.settings import (
    Settings,
    evaluation_reads,
    fixed_in_checkpoint,
    needs,
    reads,
    steps,
)
from labkit.labs.fish.smoke import shrink
from labkit.runs import Metric, Run, StoredRun

__all__ = [
    "CURVES",
    "LENGTH",
    "METRICS",
    "Settings",
    "check",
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
    "avg_final_survival": Metric("Survival", "Share of fish alive at the end of an episode."),
    "min_final_survival": Metric("Worst episode", "The lowest survival of any episode."),
    "death_p10": Metric(
        "Death p10",
        "The step by which a tenth of the fish are dead; survivors count as the last step.",
        digits=1,
    ),
    "early_death_fraction_100": Metric(
        "Dead before 100", "Share of fish that die before step 100.", better="lower"
    ),
    "early_death_fraction_150": Metric("Dead before 150", better="lower"),
    "death_p25": Metric("Death p25", "As death p10, for a quarter of the fish.", digits=1),
    "first_death": Metric(
        "First death", "The step of an episode's first death, where it has one.", digits=1
    ),
    "step_one_death_fraction": Metric("Dead on step 1", better="lower", digits=4),
    "survival_ceiling": Metric(
        "Ceiling", "One less the share that step one captures under every action.", better=None
    ),
    "single_eval_alive": Metric(
        "Alive, shared action",
        "Survivors of the last phase's school in five episodes where one action steers them all.",
        digits=1,
    ),
    "single_eval_return": Metric("Return, shared action", digits=1),
}
CURVES = {
    "eval_log": {"avg_final_survival": "Probe survival"},
    "train_log": {
        "survival_rate": "Training survival",
        "entropy": "Entropy (nats)",
        "density_coef": "Density coefficient",
        "learning_rate": "Learning rate",
    },
}
LENGTH = ("curriculum", "total_iterations")


def train(run: Run) -> dict[str, float]:
    if run.settings.method == "ppo":
        from labkit.labs.fish.training import train_ppo

        return train_ppo(run)
    from labkit.labs.fish.held_out import score_in_batches

    return score_in_batches(run)


def evaluate(run: Run, source: StoredRun) -> dict[str, float]:
    from labkit.labs.fish.held_out import score_in_batches

    return score_in_batches(run, source.policy() if source.settings.method == "ppo" else None)


def load_policy(run: StoredRun) -> Any:
    """A function from observations (..., features) to actions (...)."""
    from labkit.labs.fish.policy import restore_policy

    return restore_policy(run)
