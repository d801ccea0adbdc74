"""The stag hunt lab's settings, and which kind of run reads which."""

from typing import Literal, NamedTuple, Self

from pydantic import model_validator

from labkit.envs.stag_hunt.rules import PRESETS, Rules
from labkit.runs import RunSettings, SettingsGroup, setting

MIXED = ("ns", "nh", "random")  # the opponents that `mix` draws from
MET = (*MIXED, "patient")  # and those that it is scored against; it never trains with the last
HORIZONS = (1, 3, 5, 10)
FEEDBACKS = ("soft", "hard")


class ExperimentSettings(SettingsGroup):
    method: Literal["ppo", "world_model"] = setting(
        "ppo", "Train an agent, or a world model alone on scripted games."
    )
    preset: Literal["default", "hop_4h1s", "hop_4h2s"] = setting(
        "default", "The game: 4×4 with one stag, or HOP's 8×8 with one or two."
    )
    eval_episodes: int = setting(
        10_000, "Fresh, complete episodes in each evaluation.", ge=2, le=200_000
    )


class AgentSettings(SettingsGroup):
    agent: Literal["nogoal", "goal", "goal_wm"] = setting(
        "nogoal", "Plain PPO; with subgoals; or with subgoals and imagined data."
    )
    opponents: Literal["self", "ns", "nh", "random", "patient", "mix"] = setting(
        "self",
        "self is self-play. Otherwise the self-play run's first learner trains on against three "
        "of a script; mix draws ns, nh or random for each episode.",
    )
    shared_network: bool = setting(False, "One network for all seats, not four learners.")
    hidden_units: int = setting(64, "Units in each of the policy's two layers.", ge=1, le=4096)
    clip_games: int = setting(3, "Games in the run's clip.", ge=1, le=100, identity=False)
    hare_bias: float = setting(-2.0, "The hunt-hare logit's first bias.", ge=-20, le=20)


class PpoSettings(SettingsGroup):
    n_steps: int = setting(16, "Steps of each game per update.", ge=1, le=4096)
    n_epochs: int = setting(2, "Passes over each rollout.", ge=1)
    clip_range: float = setting(0.2, "PPO's clip on the probability ratio.", gt=0)
    vf_coef: float = setting(0.5, "Weight of the value loss.", ge=0)
    max_grad_norm: float = setting(0.5, "Each learner's gradient is cut to this norm.", gt=0)
    reward_window: int = setting(20_480, "Steps in the trailing mean of returns.", ge=1)


class SelfPlaySettings(SettingsGroup):
    total_timesteps: int = setting(
        1_000_000, "Self-play steps (joint moves), rounded up to a whole update.", ge=1
    )
    n_envs: int = setting(128, "Games played side by side in self-play.", ge=1, le=65_536)
    batch_size: int = setting(512, "About how many steps a self-play minibatch holds.", ge=2)
    gae_lambda: float = setting(0.95, "The advantage estimate's λ in self-play.", ge=0, le=1)
    learning_rate: float = setting(0.003, "Adam's step size in self-play.", gt=0, le=1)
    gamma: float = setting(0.95, "The discount in self-play.", ge=0, le=1)
    ent_coef: float = setting(0.01, "Weight of the entropy bonus in self-play.", ge=0)
    plateau_level: float = setting(2.8, "The trailing mean return that counts as the plateau.")


class AdaptationSettings(SettingsGroup):
    adapt_timesteps: int = setting(
        1_000_000, "Steps against scripted opponents, rounded up to a whole update.", ge=1
    )
    adapt_n_envs: int = setting(256, "Games played side by side in adaptation.", ge=1, le=65_536)
    adapt_batch_size: int = setting(1024, "About how many steps its minibatch holds.", ge=2)
    adapt_gae_lambda: float = setting(0.85, "The advantage estimate's λ in adaptation.", ge=0, le=1)
    adapt_learning_rate: float = setting(0.012, "Adam's step size in adaptation.", gt=0, le=1)
    adapt_anneal: bool = setting(True, "Lower that step size linearly to zero.")
    adapt_gamma: float = setting(1.0, "The discount in adaptation.", ge=0, le=1)
    adapt_ent_coef: float = setting(0.005, "Weight of the entropy bonus in adaptation.", ge=0)


class SubgoalSettings(SettingsGroup):
    subgoal_dim: int = setting(16, "Numbers in a subgoal.", ge=1, le=1024)
    subgoal_horizon: int = setting(5, "Coming observations that can be a target.", ge=1, le=256)
    subgoal_target: Literal["max", "min"] = setting(
        "max", "Whether the target is the candidate that the critic values most or least."
    )
    subgoal_kl_weight: float = setting(0.001, "Weight of the KL to the target's code.", ge=0)
    subgoal_learning_rate: float = setting(0.0005, "The inference networks' rate.", gt=0, le=1)
    subgoal_batches: int = setting(4, "Their batches after each PPO update.", ge=1)
    subgoal_batch_size: int = setting(256, "Steps per learner in such a batch.", ge=1)
    prior_target: Literal["observation", "actions"] = setting(
        "observation", "What the prior's decoder predicts in pretraining."
    )
    prior_batches: int = setting(1000, "Batches of 128 that pretrain the prior.", ge=1)


class ModelSettings(SettingsGroup):
    wm_k: int = setting(5, "Steps that the world model runs on its own predictions.", ge=1, le=64)
    wm_window: int = setting(5, "Steps in a training window; at least wm_k.", ge=1, le=64)
    wm_discount: float = setting(0.9, "Weight of each further step in its loss.", ge=0, le=1)
    wm_loss_function: str | None = setting(
        None,
        "FILE.py:NAME, your own loss of (model, windows, k, discount) in place of the K-step one.",
        legacy=None,
        function=True,
    )
    wm_batch_size: int = setting(128, "Windows in a batch.", ge=1)
    wm_learning_rate: float = setting(0.01, "The world model's step size.", gt=0, le=1)


class OfflineModelSettings(SettingsGroup):
    wm_batches: int = setting(600, "Batches for a world model alone, with cosine decay.", ge=1)
    wm_episodes: int = setting(16_000, "Scripted games that it trains on.", ge=1, le=200_000)


class ExtraDataSettings(SettingsGroup):
    real_ratio: float = setting(
        0.5, "The real share of goal_wm's PPO batch. At 1 nothing is imagined.", ge=0.01, le=1
    )
    replay_from: int | None = setting(
        None,
        "A control for goal_wm: it imagines nothing, and from this step on makes as many gradient "
        "steps by further passes over the real data.",
        ge=0,
    )


class ImaginationSettings(SettingsGroup):
    imagine_steps: int = setting(5, "The longest imagined branch.", ge=1, le=64)
    wm_min_accuracy: float = setting(
        0.95,
        "Imagine only while the model foretells more than this share of new steps.",
        ge=0,
        le=1,
    )
    wm_warmup_batches: int = setting(16, "World model batches per update until then.", ge=1)
    wm_update_batches: int = setting(2, "World model batches per update afterwards.", ge=0)
    wm_replay_updates: int = setting(16, "Latest rollouts kept for it to train on.", ge=1, le=4096)
    opponent_learning_rate: float = setting(0.003, "The opponent model's step size.", gt=0, le=1)


class Stage(NamedTuple):
    """The settings that self-play and adaptation each have their own value of."""

    timesteps: int
    n_envs: int
    batch_size: int
    gae_lambda: float
    learning_rate: float
    gamma: float
    ent_coef: float


class Settings(
    RunSettings,
    ImaginationSettings,
    ExtraDataSettings,
    OfflineModelSettings,
    ModelSettings,
    SubgoalSettings,
    AdaptationSettings,
    SelfPlaySettings,
    PpoSettings,
    AgentSettings,
    ExperimentSettings,
):
    """Pydantic lists the last group's settings first."""

    @property
    def rules(self) -> Rules:
        return PRESETS[self.preset]

    @property
    def adapts(self) -> bool:
        return self.method == "ppo" and self.opponents != "self"

    @property
    def stage(self) -> Stage:
        if self.adapts:
            return Stage(*(getattr(self, f"adapt_{name}") for name in Stage._fields))
        return Stage(self.total_timesteps, *(getattr(self, name) for name in Stage._fields[1:]))

    @property
    def steps_per_update(self) -> int:
        return self.stage.n_envs * self.n_steps

    @property
    def adds_data(self) -> bool:
        return self.method == "ppo" and self.agent == "goal_wm" and self.real_ratio < 1

    @property
    def imagines(self) -> bool:
        return self.adds_data and self.replay_from is None

    def epochs_at(self, step: int) -> int:
        replays = self.adds_data and self.replay_from is not None and step >= self.replay_from
        return round(self.n_epochs / self.real_ratio) if replays else self.n_epochs

    @model_validator(mode="after")
    def _can_be_modelled(self) -> Self:
        if self.method == "world_model" or self.imagines:
            if self.wm_k > self.wm_window:
                raise ValueError(
                    f"wm_k is {self.wm_k}, but a window has only {self.wm_window} steps. "
                    "Raise wm_window"
                )
            if self.rules.steps_after_first_catch is not None:
                raise ValueError(
                    f"the world model can't learn the preset {self.preset}, whose ending depends "
                    "on a countdown that nobody observes"
                )
        return self


def reads(settings: Settings) -> set[str]:
    groups: list[type[SettingsGroup]] = [ExperimentSettings]
    if settings.method == "world_model":
        groups += [ModelSettings, OfflineModelSettings]
    else:
        groups += [AgentSettings, PpoSettings]
        groups += [AdaptationSettings if settings.adapts else SelfPlaySettings]
        groups += [SubgoalSettings] * (settings.agent != "nogoal")
        groups += [ExtraDataSettings] * settings.adds_data
        groups += [ModelSettings, ImaginationSettings] * settings.imagines
    return {name for group in groups for name in group.model_fields}


def needs(settings: Settings, seed: int) -> dict[str, tuple[Settings, int]]:
    if not settings.adapts or settings.continue_from:
        return {}
    return {"self_play": (settings.replace(opponents="self"), seed)}


def steps(settings: Settings) -> int:
    if settings.method == "world_model":
        return settings.wm_batches
    return -(-settings.stage.timesteps // settings.steps_per_update) * settings.steps_per_update


def evaluation_reads(settings: Settings) -> set[str]:
    return {"eval_episodes", *["opponents"] * (settings.method == "ppo")}


def fixed_in_checkpoint(settings: Settings) -> set[str]:
    agent = {"agent", "opponents", "shared_network", "hidden_units", "subgoal_dim"}
    imagination = {"real_ratio", "replay_from", "n_steps"} if settings.agent == "goal_wm" else set()
    return {"method", "preset", "n_envs", "adapt_n_envs"} | agent | imagination


def shrink(settings: Settings) -> Settings:
    ceilings = {
        "eval_episodes": 32,
        "clip_games": 1,
        "n_envs": 16,
        "adapt_n_envs": 16,
        "n_steps": 16,
        "reward_window": 512,
        "total_timesteps": 1024,
        "adapt_timesteps": 1024,
        "prior_batches": 4,
        "subgoal_batches": 1,
        "wm_batches": 8,
        "wm_batch_size": 16,
        "wm_episodes": 32,
        "wm_warmup_batches": 2,
        "wm_min_accuracy": 0,  # or nothing would be imagined
    }
    return settings.capped(**ceilings)
