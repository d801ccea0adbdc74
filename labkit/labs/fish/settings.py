"""The fish lab's settings, under the original's flag names, and which kind of run reads which."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from labkit.envs.fish.arena import Senses
from labkit.envs.fish.physics import EPISODE_STEPS
from labkit.envs.fish.starts import STARTS, Start
from labkit.labs.fish import notation
from labkit.labs.fish.consistency import BY_PHASE, contradictions
from labkit.runs import RunSettings, SettingsGroup, setting

EARLIER_RUN, HOLD_RUN = "earlier_run", "hold_run"
MOST_FISH = 1024

_START_FIELDS = {
    "escape_boost_speed": "boost",
    "predator_spawn_jitter_radius": "spawn_jitter_radius",
    "predator_pre_roll_steps": "pre_roll_steps",
    "predator_pre_roll_angle_jitter": "angle_jitter",
    "predator_pre_roll_speed_jitter": "speed_jitter",
    "predator_heading_bias": "heading_bias",
    "predator_pre_roll_speed_bias": "speed_bias",
    "predator_reject_headings": "reject_headings",
    "predator_reject_above_speed": "reject_above_speed",
}
_SCHOOL_SIZES = {"v12": 25, "v28": 96}
_V28 = STARTS["v28"]


class MethodSettings(SettingsGroup):
    method: Literal["ppo", "hold", "random", "brake", "flee"] = setting(
        "ppo", "How fish choose: a learned policy, or one of four scripted ones."
    )


class ArenaSettings(SettingsGroup):
    arena: Literal["v12", "v28"] = setting(
        "v28",
        "Gives defaults to escape_boost_speed, the predator_ settings and eval_multi_fish.",
        identity=False,
    )
    episode_steps: int = setting(EPISODE_STEPS, "An episode's length.", ge=1, le=10_000)
    escape_boost_speed: float | None = setting(
        _V28.boost,
        "Fish start outwards at this share of top speed, clipped to 0 to 1. null: at random.",
    )
    predator_spawn_jitter_radius: float = setting(
        _V28.spawn_jitter_radius, "The predator spawns within this of the centre, or 8.", ge=0
    )
    predator_pre_roll_steps: int = setting(
        _V28.pre_roll_steps, "Steps that the predator takes before the episode.", ge=0, le=1000
    )
    predator_pre_roll_angle_jitter: float = setting(
        _V28.angle_jitter, "The largest turn in a pre-roll step, in radians.", ge=0
    )
    predator_pre_roll_speed_jitter: float = setting(
        _V28.speed_jitter, "The largest relative change of speed in a pre-roll step.", ge=0, le=1
    )
    predator_heading_bias: notation.HeadingBins = setting(
        _V28.heading_bias, "low-high:weight bins, in degrees, for the heading before pre-roll."
    )
    predator_pre_roll_speed_bias: notation.SpeedBins = setting(
        _V28.speed_bias, "low-high:weight bins from which each pre-roll step redraws the speed."
    )
    predator_reject_headings: notation.Headings = setting(
        (), "low-high degrees: a predator that heads there on step one is drawn again."
    )
    predator_reject_above_speed: float = setting(0.0, "Only faster ones are rejected.", ge=0)

    @model_validator(mode="before")
    @classmethod
    def _fill_from_arena(cls, values: dict[str, Any]) -> dict[str, Any]:
        name = str(values.get("arena")).lower()
        if name not in STARTS:
            return values
        defaults = {ours: getattr(STARTS[name], field) for ours, field in _START_FIELDS.items()}
        return {**defaults, "eval_multi_fish": _SCHOOL_SIZES[name], **values}

    @field_validator("predator_heading_bias", "predator_pre_roll_speed_bias")
    @classmethod
    def _can_be_drawn_from(cls, bins: notation.SpeedBins) -> notation.SpeedBins:
        if bins and not any(weight for _, _, weight in bins):
            raise ValueError("at least one bin needs a weight above 0")
        return bins

    @property
    def start(self) -> Start:
        return Start(**{field: getattr(self, ours) for ours, field in _START_FIELDS.items()})


class HeldOutSettings(SettingsGroup):
    eval_multi_fish: int = setting(
        _SCHOOL_SIZES["v28"], "School size in probes and held-out episodes.", ge=1, le=MOST_FISH
    )
    eval_multi_episodes: int = setting(200, "Held-out episodes.", ge=1, le=100_000)
    eval_seed: int = setting(
        0, "Picks the held-out episodes. They are the same for every seed.", ge=0, lt=2**31
    )
    eval_arena: Literal["v12", "v28"] | None = setting(
        None, "Holds the held-out episodes in this arena as it comes, not in the run's own."
    )


class SchoolSettings(SettingsGroup):
    control: Literal["per_fish", "shared"] = setting(
        "per_fish",
        "per_fish: each fish acts and learns for itself. shared: one action steers the school.",
    )
    curriculum: notation.Curriculum = setting("15:6,20:9,25:4,25:5", "fish:iterations, by phase.")
    extra_phases: notation.Curriculum = setting(
        (),
        "fish:iterations to append to curriculum, as for continue_from. Each takes the last "
        "phase's density target and boosts.",
        identity=False,
    )
    total_iterations: int | None = setting(
        None, "If given, the curriculum's iterations must sum to it.", identity=False
    )
    num_envs: int = setting(128, "Arenas.", ge=1, le=65_536)
    n_steps: int = setting(512, "Steps per arena per iteration.", ge=2, le=100_000)
    stagger_arenas: bool = setting(
        False, "Cut each arena's first episode short, so that short rollouts see every stage."
    )
    neighbor_features: bool = setting(True, "Observe neighbours: 18 inputs rather than 11.")
    neighbor_radius: float = setting(3.0, "How near a neighbour is.", gt=0, le=20)
    neighbor_count: int = setting(6, "K: how many neighbours make a crowd.", ge=1, le=MOST_FISH)
    reward: Literal["original", "survival"] = setting(
        "original", "original: with terms for distance, wall and neighbours. survival: without."
    )
    reward_function: str | None = setting(
        None,
        "FILE.py:NAME, your own function from the fish's situation and usual rewards to theirs.",
        legacy=None,
        function=True,
    )
    divergence_reward_coef: float = setting(0.0, "Pays for neighbours that swim away.")

    @property
    def iterations(self) -> int:
        return sum(phase.iterations for phase in self.curriculum)

    @property
    def senses(self) -> Senses:
        return Senses(self.neighbor_features, self.neighbor_radius, self.neighbor_count)


class PpoSettings(SettingsGroup):
    policy_hidden_sizes: notation.Ordinals = setting("384,384", "Layer widths of both networks.")
    policy_activation: Literal["tanh", "relu"] = setting("tanh", "Of the hidden layers.")
    policy_inputs: Literal["raw", "egocentric"] = setting(
        "raw", "egocentric adds the same observation as seen along the fish's own heading."
    )
    learning_rate: float = setting(3e-4, "Adam's first step size.", gt=0, le=1)
    learning_rate_schedule: Literal["original", "linear"] = setting(
        "original", "original: halved by a fifth of the run, then a cosine to 0. linear: to 0."
    )
    batch_size: int = setting(1024, "Transitions per minibatch.", ge=2)
    n_epochs: int = setting(10, "Passes over each rollout.", ge=1)
    max_transitions_per_iteration: int | None = setting(
        65_536, "Learn from a random choice of at most this many. null: from all.", ge=2
    )
    gamma: float = setting(0.99, "The discount.", ge=0, le=1)
    gae_lambda: float = setting(0.95, "λ of the advantage estimate.", ge=0, le=1)
    clip_range: float = setting(0.2, "PPO's clip.", gt=0)
    vf_coef: float = setting(0.5, "Weight of the value loss.", ge=0)
    max_grad_norm: float = setting(0.5, "Gradients are clipped to this norm.", gt=0)
    reward_scale: float = setting(1.0, "Scales rewards for the learner, not in logs.", gt=0)
    ent_coef: float = setting(0.02, "Weight of the entropy bonus.", ge=0)
    entropy_coef_schedule: notation.Windows = setting(
        (), "Iterations a-b:value, a:value or a+:value override ent_coef. The later start wins."
    )
    entropy_per_density_penalty: float = setting(
        0.0, "The entropy weight gains this times the density coefficient.", ge=0
    )


class DensitySettings(SettingsGroup):
    density_target: float = setting(0.4, "Crowding (neighbours over K) that costs nothing.", ge=0)
    density_penalty_phase_targets: notation.Amounts = setting(
        (), "The density coefficient of each phase. Empty: 0 throughout."
    )
    density_penalty_ramp_phases: notation.Ordinals = setting(
        (), "Phases that move linearly from the previous target to their own."
    )
    density_penalty_phase_plateaus: notation.Counts = setting(
        (), "For each phase, how many iterations keep the previous target before a ramp."
    )
    density_penalty_lock_value: float | None = setting(
        None, "A ceiling on the density coefficient, through density_penalty_lock_until.", ge=0
    )
    density_penalty_lock_until: int = setting(
        0, "The last iteration of that ceiling. The gate cannot advance until after it.", ge=0
    )


class ProbeSettings(SettingsGroup):
    multi_eval_interval: int = setting(4, "Iterations between probes. 0: no probes.", ge=0)
    multi_eval_probe_episodes: int = setting(24, "Episodes per probe.", ge=1, le=1000)
    multi_eval_seed_base: int = setting(20251112, "Seeds every probe's fresh episodes.", ge=0)
    final_policy: Literal["last", "best_probe"] = setting(
        "last", "Which is scored: the last, or the one whose probe had fewest avoidable deaths."
    )
    tail_replay_count: int = setting(0, "Each probe's worst episodes to film.", ge=0)
    video_num_fish: int = setting(
        25, "School size in the final video. 0: no video and no GIF.", ge=0, le=MOST_FISH
    )


class GateSettings(SettingsGroup):
    penalty_gate: bool = setting(False, "Let probes decide how far the density schedule may go.")
    penalty_gate_phases: notation.Ordinals = setting(
        "4,5,6", "The phase that each stage lets the density schedule reach."
    )
    penalty_gate_failure_p10: float = setting(90, "A probe with a lower death p10 fails.", ge=0)
    penalty_gate_success_p10: float = setting(95, "Success needs this median death p10.", ge=0)
    success_p10_median_window: int = setting(3, "Probes in that median.", ge=1)
    penalty_gate_success_early_death: float = setting(
        0.11, "Success allows this share of fish to die before step 100.", ge=0, le=1
    )
    penalty_gate_success_step_one: int = setting(
        9, "Success allows this many step-one deaths in a whole probe.", ge=0
    )
    penalty_gate_success_step_one_rate: float | None = setting(
        None,
        "The same as a share of the probe's fish. If given, it replaces the count.",
        ge=0,
        le=1,
    )
    penalty_gate_provisional: bool = setting(
        False, "One success opens the next stage's phase, for as long as the streak lasts."
    )


class BoostSettings(SettingsGroup):
    escape_boost_phase_speeds: notation.Amounts = setting(
        (), "Each phase's base boost. Empty: escape_boost_speed throughout."
    )
    ramp_boost_speed: float | None = setting(
        None, "The boost while the density coefficient ramps, and only then.", ge=0, le=1
    )
    adaptive_boost: bool = setting(False, "Let training's first deaths move the boost.")
    adaptive_boost_from: int = setting(12, "The first iteration at which they do.", ge=1)
    adaptive_boost_phase_floors: notation.Amounts = setting((), "Each phase's least such boost.")
    adaptive_boost_stage_floor: notation.StageFloors = setting(
        (), "stage:floor, the least such boost at each gate stage."
    )


class PrewarmSettings(SettingsGroup):
    tail_seed_replay_path: str | None = setting(
        None,
        "A worst_seeds.json or its run's folder; or, to make one first, earlier_run (this run "
        "without prewarm) or hold_run (idle fish, which takes seconds).",
        file=True,
        names=(EARLIER_RUN, HOLD_RUN),
    )
    tail_seed_extra_velocities: notation.Velocities = setting(
        (), "degrees:speed of further predators for the prewarm queue."
    )
    tail_seed_prewarm_iterations: int = setting(
        0, "Despite its name, each arena's first episodes that start from the queue.", ge=0
    )


class Settings(
    RunSettings,
    PrewarmSettings,
    BoostSettings,
    GateSettings,
    ProbeSettings,
    DensitySettings,
    PpoSettings,
    SchoolSettings,
    HeldOutSettings,
    ArenaSettings,
    MethodSettings,
):
    """Pydantic lists the last group's settings first."""

    @property
    def held_out_start(self) -> Start:
        return STARTS[self.eval_arena] if self.eval_arena else self.start

    @field_validator("curriculum", "policy_hidden_sizes", "penalty_gate_phases")
    @classmethod
    def _is_not_empty(cls, entries: tuple[Any, ...]) -> tuple[Any, ...]:
        if not entries:
            raise ValueError("needs at least one entry")
        return entries

    @field_validator("curriculum", "extra_phases")
    @classmethod
    def _has_room(cls, phases: notation.Curriculum) -> notation.Curriculum:
        if any(phase.fish > MOST_FISH for phase in phases):
            raise ValueError(f"a school can have at most {MOST_FISH} fish")
        return phases

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.extra_phases:
            self._append_phases()
        if self.method == "ppo" and (contradiction := next(contradictions(self), None)):
            raise ValueError(contradiction)
        return self

    def _append_phases(self) -> None:
        """They are stored as part of the curriculum, so that both spellings name one run."""
        values = vars(self)
        for name in BY_PHASE:
            if len(values[name]) == len(self.curriculum):
                last = 0 if name.endswith("plateaus") else values[name][-1]
                values[name] += (last,) * len(self.extra_phases)
        if self.total_iterations == self.iterations:
            values["total_iterations"] = None
        values.update(curriculum=self.curriculum + self.extra_phases, extra_phases=())


def reads(settings: Settings) -> set[str]:
    if settings.method == "ppo":
        return set(Settings.model_fields)
    groups = (MethodSettings, ArenaSettings, HeldOutSettings)
    return {name for group in groups for name in group.model_fields}


def evaluation_reads(settings: Settings) -> set[str]:
    return {*ArenaSettings.model_fields, *HeldOutSettings.model_fields}


def fixed_in_checkpoint(settings: Settings) -> set[str]:
    network = {"policy_hidden_sizes", "policy_activation", "policy_inputs", "neighbor_features"}
    return {"method", "control", "num_envs", *network}


def steps(settings: Settings) -> int | None:
    return settings.iterations if settings.method == "ppo" else None


def needs(settings: Settings, seed: int) -> dict[str, tuple[Settings, int]]:
    source = settings.tail_seed_replay_path
    if settings.method != "ppo" or source not in (EARLIER_RUN, HOLD_RUN):
        return {}
    if settings.origin and settings.origin[1] >= settings.curriculum[0].iterations:
        return {}  # it continues after the first phase, the only one that is prewarmed
    earlier = settings.replace(
        method="ppo" if source == EARLIER_RUN else "hold",
        tail_seed_replay_path=None,
        tail_seed_extra_velocities=(),
        tail_seed_prewarm_iterations=0,
    )
    return {"worst_seeds": (earlier, seed)}
