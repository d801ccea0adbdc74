"""The schedules, the gate and the adaptive boost together, with the state that they carry."""

from typing import Any, NamedTuple

from labkit.labs.fish import gate, schedules
from labkit.labs.fish.settings import Settings


class Conditions(NamedTuple):
    """One row of the schedule trace."""

    phase: int
    num_fish: int
    learning_rate: float
    ent_coef: float
    density_coef: float
    boost: float | None
    ramp_boost_on: int
    gate_stage: int


class Coach:
    def __init__(self, settings: Settings) -> None:
        self.gate = gate.Gate()
        self._settings = settings
        self._boost: float | None = None
        self._first_death_p10s: list[float] = []

    def begin(self, iteration: int) -> Conditions:
        s, stage = self._settings, self.gate.stage
        phase, allowed = schedules.place(s, iteration).phase, gate.allowed_phase(s, self.gate)
        density = schedules.density_coef(s, iteration, allowed)
        self._boost = schedules.next_boost(s, iteration, self._boost, stage, self._first_death_p10s)
        ramp_boost = s.ramp_boost_speed is not None and schedules.is_ramping(s, iteration, allowed)
        boost = s.ramp_boost_speed if ramp_boost else self._boost
        return Conditions(
            phase=phase,
            num_fish=s.curriculum[phase - 1].fish,
            learning_rate=schedules.learning_rate(s, iteration),
            ent_coef=schedules.entropy_coef(s, iteration, density),
            density_coef=density,
            boost=schedules.capped_boost(s, boost, density),
            ramp_boost_on=int(ramp_boost),
            gate_stage=stage,
        )

    def after_training(self, first_death_p10: float | None) -> None:
        if first_death_p10 is not None:
            recent = [*self._first_death_p10s, first_death_p10]
            self._first_death_p10s = recent[-schedules.BOOST_WINDOW :]

    def after_probe(self, iteration: int, probe: gate.Probe) -> str:
        event, self.gate = gate.judge(self._settings, self.gate, iteration, probe)
        return event

    def state_dict(self) -> dict[str, Any]:
        return {
            "gate": self.gate._asdict(),
            "boost": self._boost,
            "first_death_p10s": self._first_death_p10s,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.gate = gate.Gate(**state["gate"])
        self._boost, self._first_death_p10s = state["boost"], state["first_death_p10s"]
