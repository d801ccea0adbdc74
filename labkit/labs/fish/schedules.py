"""What each iteration trains with, as pure functions. Iterations and phases count from 1."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from labkit.labs.fish.settings import Settings
from labkit.learning import cosine_decay, linear_decay

BOOST_WINDOW = 4
_EARLY_DEATHS, _LATE_DEATHS = 12, 18  # first_death_p10 below and above which the boost moves
_LOW_BOOST, _HIGH_BOOST = 0.76, 0.80
_CAPPING_DENSITY = 0.05


class Place(NamedTuple):
    phase: int
    offset: int  # iterations of this phase that came before


def place(s: Settings, iteration: int) -> Place:
    offset = iteration - 1
    for phase, (_, length) in enumerate(s.curriculum, 1):
        if offset < length:
            return Place(phase, offset)
        offset -= length
    raise ValueError(f"The curriculum has no iteration {iteration}.")


def learning_rate(s: Settings, iteration: int) -> float:
    progress = (iteration - 1) / s.iterations
    if s.learning_rate_schedule == "linear":
        return s.learning_rate * linear_decay(progress)
    if progress < 0.2:
        return s.learning_rate * (1 - 2.5 * progress)
    return s.learning_rate / 2 * cosine_decay((progress - 0.2) / 0.8)


def entropy_coef(s: Settings, iteration: int, density: float) -> float:
    value = s.ent_coef
    for first, last, override in sorted(s.entropy_coef_schedule, key=lambda window: window.first):
        if first <= iteration <= (last or iteration):
            value = override
    return value + s.entropy_per_density_penalty * density


def density_coef(s: Settings, iteration: int, allowed_phase: int | None = None) -> float:
    """Past `allowed_phase`, which the gate sets, it stays at that phase's final value."""
    at = place(s, iteration)
    if allowed_phase is not None and at.phase > allowed_phase:
        at = Place(allowed_phase, s.curriculum[allowed_phase - 1].iterations - 1)
    previous, target = (_of_phase(s.density_penalty_phase_targets, at.phase + n) for n in (-1, 0))
    value = round(previous + (target - previous) * (_ramp_progress(s, at) or 0), 12)
    if at.phase not in s.density_penalty_ramp_phases:
        value = target
    if s.density_penalty_lock_value is not None and iteration <= s.density_penalty_lock_until:
        return min(value, s.density_penalty_lock_value)
    return value


def is_ramping(s: Settings, iteration: int, allowed_phase: int | None = None) -> bool:
    """In a ramp phase, past its plateau, and not held back by the gate."""
    at = place(s, iteration)
    return _ramp_progress(s, at) is not None and at.phase <= (allowed_phase or at.phase)


def base_boost(s: Settings, phase: int) -> float | None:
    speeds = s.escape_boost_phase_speeds
    return speeds[phase - 1] if speeds else s.escape_boost_speed


def next_boost(
    s: Settings, iteration: int, boost: float | None, stage: int, first_death_p10s: Sequence[float]
) -> float | None:
    """The boost before its cap, given the previous iteration's."""
    phase, offset = place(s, iteration)
    base = base_boost(s, phase)
    if offset == 0 or base is None:
        return base
    if not s.adaptive_boost or iteration < s.adaptive_boost_from or not first_death_p10s:
        return boost
    median = statistics.median(first_death_p10s[-BOOST_WINDOW:])
    if _EARLY_DEATHS <= median <= _LATE_DEATHS:
        return boost
    target = _LOW_BOOST if median < _EARLY_DEATHS else _HIGH_BOOST
    stage_floor = dict(s.adaptive_boost_stage_floor).get(stage, 0)
    return max(_of_phase(s.adaptive_boost_phase_floors, phase), stage_floor, min(base, target))


def capped_boost(s: Settings, boost: float | None, density: float) -> float | None:
    if boost is not None and s.adaptive_boost and density >= _CAPPING_DENSITY:
        return min(boost, _HIGH_BOOST)
    return boost


def _ramp_progress(s: Settings, at: Place) -> float | None:
    """From 0 to 1; None outside a ramp and on its plateau."""
    if at.phase not in s.density_penalty_ramp_phases:
        return None
    length = s.curriculum[at.phase - 1].iterations
    plateau = _of_phase(s.density_penalty_phase_plateaus, at.phase) if length > 1 else 0
    if at.offset < plateau:
        return None
    return (at.offset - plateau) / (length - plateau - 1) if length - plateau > 1 else 1


def _of_phase(values: Sequence[float], phase: int) -> float:
    return values[phase - 1] if values and phase else 0.0
