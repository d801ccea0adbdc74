"""What `plan` and `run` say before training: unusable files, and settings that will do nothing."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from pathlib import Path

from labkit.envs.fish.starts import Start
from labkit.errors import InputError
from labkit.labs.fish import gate, prewarm, schedules
from labkit.labs.fish.settings import EARLIER_RUN, HOLD_RUN, GateSettings, Settings

_doomed_share = functools.cache(Start.doomed_share)
_defaults = functools.cache(Settings)


def check(s: Settings) -> list[str]:
    if s.method != "ppo":
        return []
    path = s.tail_seed_replay_path
    if path and path not in (EARLIER_RUN, HOLD_RUN):
        velocities = prewarm.read_worst_seeds(Path(path).expanduser())
        if not velocities and not s.tail_seed_extra_velocities:
            raise InputError(f"tail_seed_replay_path: {path} holds no clusters to prewarm from.")
    obstacles = _gate_obstacles(s) if s.penalty_gate else ()
    return [*(f"The penalty gate can never open: {why}." for why in obstacles), *_idle_settings(s)]


def _gate_obstacles(s: Settings) -> Iterator[str]:
    if not s.multi_eval_interval:
        yield "multi_eval_interval is 0, so there are no probes"
        return
    if max(s.penalty_gate_failure_p10, s.penalty_gate_success_p10) > s.episode_steps:
        yield f"it asks for a death p10 beyond episode_steps ({s.episode_steps})"
    elif not _perfect_probes_open_it(s):
        yield (
            "even perfect probes come too late. Probe more often (multi_eval_interval), or lower "
            "density_penalty_lock_until or success_p10_median_window"
        )
    boost = schedules.base_boost(s, len(s.curriculum))
    share = _doomed_share(dataclasses.replace(s.start, boost=boost))
    expected = share * s.multi_eval_probe_episodes * s.eval_multi_fish
    # Two standard deviations below the mean: two such probes in a row are one pair in thousands.
    if gate.step_one_limit(s) < expected - 2 * math.sqrt(expected):
        yield (
            f"it allows {gate.step_one_limit(s):g} step-one deaths in a probe, but about "
            f"{expected:.0f} ({share:.1%} of the fish) are unavoidable, so it would take freak "
            f"luck. Set penalty_gate_success_step_one_rate to {1.5 * share:.2g} or so"
        )
    if s.penalty_gate_success_early_death < share / 2:
        yield f"penalty_gate_success_early_death is far below the {share:.1%} who die unavoidably"


def _perfect_probes_open_it(s: Settings) -> bool:
    state, perfect = gate.Gate(), gate.Probe(s.episode_steps, 1, 0, 0)
    for iteration in range(s.multi_eval_interval, s.iterations, s.multi_eval_interval):
        _, state = gate.judge(s, state, iteration, perfect)
        if gate.allowed_phase(s, state) != s.penalty_gate_phases[0]:
            return True
    return False


def _idle_settings(s: Settings) -> Iterator[str]:
    thresholds = [name for name in GateSettings.model_fields if name != "penalty_gate"]
    floors = ["adaptive_boost_from", "adaptive_boost_phase_floors", "adaptive_boost_stage_floor"]
    queue = ["tail_seed_replay_path", "tail_seed_extra_velocities"]
    shaping = ["divergence_reward_coef", "density_penalty_phase_targets"]
    defaults = _defaults()
    for idle, reason, names in (
        (not s.penalty_gate, "penalty_gate is false", thresholds),
        (not s.adaptive_boost, "adaptive_boost is false", floors),
        (not s.tail_seed_prewarm_iterations, "tail_seed_prewarm_iterations is 0", queue),
        (
            not s.multi_eval_interval,
            "multi_eval_interval is 0",
            ["tail_replay_count", "final_policy"],
        ),
        (not s.density_penalty_ramp_phases, "no phase ramps", ["ramp_boost_speed"]),
        (s.reward == "survival", "reward is survival", shaping),
    ):
        if idle and (given := [n for n in names if getattr(s, n) != getattr(defaults, n)]):
            yield f"As {reason}, these have no effect: {', '.join(given)}."
