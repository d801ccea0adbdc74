"""The penalty gate: a pure state machine that probes drive. Stages count from 0."""

import statistics
from typing import NamedTuple

from labkit.labs.fish.settings import Settings

FAILING_SURVIVAL = 0.5
STREAK = 2  # successes that advance, and failures that roll back
FREEZE = 4  # iterations


class Probe(NamedTuple):
    death_p10: float
    min_final_survival: float
    early_death_fraction_100: float
    step_one_deaths: int


class Gate(NamedTuple):
    stage: int = 0
    success_streak: int = 0
    failure_streak: int = 0
    freeze_until: int = 0
    p10s: tuple[float, ...] = ()


def allowed_phase(s: Settings, gate: Gate) -> int | None:
    if not s.penalty_gate:
        return None
    provisional = s.penalty_gate_provisional and gate.success_streak > 0
    return s.penalty_gate_phases[min(gate.stage + provisional, len(s.penalty_gate_phases) - 1)]


def step_one_limit(s: Settings) -> float:
    """The most step-one deaths in a successful probe."""
    if s.penalty_gate_success_step_one_rate is None:
        return s.penalty_gate_success_step_one
    fish = s.multi_eval_probe_episodes * s.eval_multi_fish
    return round(s.penalty_gate_success_step_one_rate * fish, 9)


def judge(s: Settings, gate: Gate, iteration: int, probe: Probe) -> tuple[str, Gate]:
    """The event, and the gate after it."""
    fails = (
        probe.death_p10 < s.penalty_gate_failure_p10 or probe.min_final_survival < FAILING_SURVIVAL
    )
    streak, frozen = gate.success_streak + 1, iteration + FREEZE
    gate = gate._replace(
        success_streak=0,
        failure_streak=gate.failure_streak + 1 if fails else 0,
        p10s=(*gate.p10s, probe.death_p10)[-s.success_p10_median_window :],
    )
    if fails and gate.stage > 0 and gate.failure_streak >= STREAK:
        return "rollback", gate._replace(
            stage=gate.stage - 1, failure_streak=0, freeze_until=frozen
        )
    if fails:
        return "failure_hold", gate._replace(freeze_until=frozen)
    if iteration <= s.density_penalty_lock_until:
        return "locked", gate
    if iteration < gate.freeze_until:
        return "frozen", gate
    if not _succeeds(s, gate, probe):
        return "noop", gate
    if streak >= STREAK and gate.stage < len(s.penalty_gate_phases) - 1:
        return "advance", gate._replace(stage=gate.stage + 1, freeze_until=frozen)
    return "success_progress", gate._replace(
        success_streak=streak, freeze_until=max(gate.freeze_until, iteration + 1)
    )


def _succeeds(s: Settings, gate: Gate, probe: Probe) -> bool:
    return (
        probe.step_one_deaths <= step_one_limit(s)
        and probe.early_death_fraction_100 <= s.penalty_gate_success_early_death
        and len(gate.p10s) == s.success_p10_median_window
        and statistics.median(gate.p10s) >= s.penalty_gate_success_p10
    )
