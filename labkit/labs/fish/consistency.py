"""Settings that contradict one another, which are errors before anything trains."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from labkit.labs.fish.settings import Settings

BY_PHASE = (
    "density_penalty_phase_targets",
    "density_penalty_phase_plateaus",
    "escape_boost_phase_speeds",
    "adaptive_boost_phase_floors",
)


def contradictions(s: "Settings") -> Iterator[str]:
    phases = len(s.curriculum)
    if s.total_iterations not in (None, s.iterations):
        yield (
            f"the phases of curriculum sum to {s.iterations} iterations, but total_iterations is "
            f"{s.total_iterations}"
        )
    for name in BY_PHASE:
        if (count := len(getattr(s, name))) not in (0, phases):
            yield (
                f"{name} needs an entry for each phase of curriculum, or none: it has {count}, "
                f"for {phases}"
                + ". extra_phases appends phases with their entries"
                * (count < phases)
            )
    for name in ["density_penalty_ramp_phases"] + ["penalty_gate_phases"] * s.penalty_gate:
        if (last := max(getattr(s, name), default=0)) > phases:
            yield f"{name} names phase {last}, but curriculum has {phases}"
    for phase, plateau in enumerate(s.density_penalty_phase_plateaus, 1):
        length = s.curriculum[phase - 1].iterations
        if phase in s.density_penalty_ramp_phases and plateau > length:
            yield (
                f"density_penalty_phase_plateaus gives phase {phase} a plateau of {plateau} "
                f"iterations, but in curriculum it has {length}"
            )
    if s.density_penalty_lock_value is not None and not s.density_penalty_lock_until:
        yield "density_penalty_lock_value needs density_penalty_lock_until"
    if list(s.penalty_gate_phases) != sorted(set(s.penalty_gate_phases)):
        yield "penalty_gate_phases must rise from stage to stage"
    stages = [stage for stage, _ in s.adaptive_boost_stage_floor]
    if len(set(stages)) < len(stages) or max(stages, default=0) >= len(s.penalty_gate_phases):
        yield (
            "adaptive_boost_stage_floor must name each stage at most once, and "
            f"penalty_gate_phases gives stages 0 to {len(s.penalty_gate_phases) - 1}"
        )
    if s.adaptive_boost and s.escape_boost_speed is None and not s.escape_boost_phase_speeds:
        yield "adaptive_boost needs a base boost, but escape_boost_speed is null"
    if s.multi_eval_interval and s.tail_replay_count > s.multi_eval_probe_episodes:
        yield (
            f"tail_replay_count is {s.tail_replay_count}, but multi_eval_probe_episodes is only "
            f"{s.multi_eval_probe_episodes}"
        )
    if s.tail_seed_prewarm_iterations and not (
        s.tail_seed_replay_path or s.tail_seed_extra_velocities
    ):
        yield (
            "tail_seed_prewarm_iterations needs predators, from tail_seed_replay_path or "
            "tail_seed_extra_velocities"
        )
