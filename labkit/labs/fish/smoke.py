"""The smoke scale: the same experiment, with every size and every schedule cut down."""

import math
from typing import Any

from labkit.labs.fish.settings import Settings

_ITERATIONS = 10  # roughly: each phase keeps at least one
_CEILINGS = {
    "episode_steps": 24,
    "num_envs": 2,
    "n_steps": 24,
    "n_epochs": 1,
    "eval_multi_episodes": 4,
    "multi_eval_probe_episodes": 2,
    "tail_replay_count": 1,
}


def shrink(s: Settings) -> Settings:
    factor = math.ceil(s.iterations / _ITERATIONS)

    def sooner(iteration: int) -> int:
        return math.ceil(iteration / factor)

    changes: dict[str, Any] = {n: min(getattr(s, n), most) for n, most in _CEILINGS.items()}
    shorter = changes["episode_steps"] / s.episode_steps
    if s.penalty_gate:
        for name in ("penalty_gate_failure_p10", "penalty_gate_success_p10"):
            changes[name] = getattr(s, name) * shorter
    if s.adaptive_boost:
        changes["adaptive_boost_from"] = sooner(s.adaptive_boost_from)
    return s.replace(
        **changes,
        policy_hidden_sizes=[min(width, 16) for width in s.policy_hidden_sizes],
        curriculum=[(fish, sooner(length)) for fish, length in s.curriculum],
        total_iterations=None,
        density_penalty_phase_plateaus=list(map(sooner, s.density_penalty_phase_plateaus)),
        density_penalty_lock_until=sooner(s.density_penalty_lock_until),
        entropy_coef_schedule=[
            f"{sooner(first)}{f'-{sooner(last)}' if last else '+'}:{value}"
            for first, last, value in s.entropy_coef_schedule
        ],
        multi_eval_interval=sooner(2 * s.multi_eval_interval),
    )
