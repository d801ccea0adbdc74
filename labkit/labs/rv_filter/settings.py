"""The filtering lab's settings, and which runs read which."""

import re
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from labkit import filtering
from labkit.errors import InputError
from labkit.runs import RunSettings, SettingsGroup, setting

BUILTIN, HUB = "builtin", "hub"
TINY_MODEL = re.compile(r"tiny-(qwen2|llama)-([0-9]+)")
GRID_TASKS = ("sokoban", "frozenlake")

Aggregation = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum"]

# What a choice brings with it, for the settings that the user leaves alone.
_ONE_ANSWER = {"max_turns": 1, "max_actions_per_turn": 1}
_TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    "countdown": _ONE_ANSWER,
    "metamathqa": _ONE_ANSWER,
    "largest": {**_ONE_ANSWER, "max_reply_tokens": 10},
    "webshop": {"max_turns": 9, "max_actions_per_turn": 1, "max_model_len": 15_000},
}
_ALGORITHM_DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": {"clip_ratio_high": 0.2},
    "grpo": {"loss_agg_mode": "seq-mean-token-mean"},
    "drgrpo": {"loss_agg_mode": "seq-mean-token-sum", "norm_adv_by_std_in_grpo": False},
}


def _data(description: str) -> Any:
    return setting(
        HUB,
        f"{description} Or hub, or builtin: a generated sample.",
        file=True,
        names=(BUILTIN, HUB),
    )


class TaskSettings(SettingsGroup):
    task: Literal["sokoban", "frozenlake", "countdown", "metamathqa", "webshop", "largest"] = (
        setting("sokoban", "largest is a short task that a small model learns on a CPU.")
    )
    success_rate: float = setting(
        1.0, "FrozenLake: the chance that a move does not slip sideways.", ge=0, le=1
    )
    countdown_data: str = _data("A file with nums and target.")
    math_data: str = _data("A MetaMathQA or GSM8K file, or a table of question and answer.")
    webshop_data: str = _data("WebShop's products file, such as items_shuffle_1000.json.")
    webshop_instructions: str | None = setting(
        None, "The instructions for that file, such as items_ins_v2_1000.json.", file=True
    )
    max_turns: int = setting(
        5, "Turns per episode. WebShop: 9. Tasks with one answer: 1 attempt.", ge=1, le=100
    )
    max_actions_per_turn: int = setting(
        2, "More are dropped, without penalty. Beyond the grids: 1.", ge=1, le=20
    )
    max_actions: int = setting(10, "Actions per episode. By default, all turns' worth.", ge=1)
    format_penalty: float = setting(0.1, "Cost of a turn with no action or an unknown one.", ge=0)


class ModelSettings(SettingsGroup):
    model: str = setting(
        "Qwen/Qwen2.5-3B",
        "A causal model's hub name or folder; or tiny-qwen2-WIDTH or tiny-llama-WIDTH, which "
        "start from random weights and talk in compact tokens.",
        hub=True,
    )
    rollout_batch_size: int = setting(
        128, "Episodes generated at once (tiny models: 512). It halves if memory runs out.", ge=1
    )
    micro_batch_tokens: int = setting(
        4096, "Tokens per backward pass. It halves if memory runs out.", ge=1
    )
    gradient_checkpointing: bool | None = setting(
        None, "Trades time for memory. By default it is on for a GPU.", identity=False
    )

    @field_validator("model")
    @classmethod
    def _is_a_tiny_model_or_a_name(cls, name: str) -> str:
        tiny = TINY_MODEL.fullmatch(name)
        if name.startswith("tiny-") and "/" not in name and not tiny:
            raise ValueError("a tiny model is tiny-qwen2-WIDTH or tiny-llama-WIDTH")
        if tiny and int(tiny[2]) not in range(8, 1025, 8):
            raise ValueError("a tiny model's width is a multiple of 8, up to 1024")
        return name

    @property
    def is_tiny(self) -> bool:
        return bool(TINY_MODEL.fullmatch(self.model))


class PretrainedSettings(SettingsGroup):
    lora_rank: int = setting(16, "Rank of LoRA on every linear layer. 0 trains all weights.", ge=0)
    lora_alpha: float = setting(32, "LoRA's update is scaled by this over the rank.", gt=0)
    precision: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "auto: float32 on a CPU, bfloat16 on an A100, float16 with loss scaling on a T4."
    )
    load_in_4bit: bool = setting(False, "Keep the frozen weights in 4 bits, with bitsandbytes.")
    max_reply_tokens: int = setting(400, "The longest reply. For largest: 10.", ge=1, le=32_768)
    max_model_len: int = setting(
        3600, "Tokens in context; the oldest turns go first. WebShop: 15,000.", ge=64
    )


class FilterSettings(SettingsGroup):
    rollout_filter_value: float = setting(
        0.9, "The strategy's p or k. With top_p, 1.0 keeps everything.", gt=0
    )
    rollout_filter_strategy: filtering.Strategy = setting(
        "top_p", "top_k takes a share of the groups, and top_k_abs a count."
    )
    rollout_filter_include_zero: bool = setting(True, "Whether a group that scores 0 may be kept.")


class FilterRuleSettings(SettingsGroup):
    rollout_filter_score: filtering.Score = setting(
        "std", "Of a group's rewards, reply lengths or entropies."
    )
    score_function: str | None = setting(
        None,
        "FILE.py:NAME, your own function from a group to its score, in place of that.",
        legacy=None,
        function=True,
    )
    rollout_filter_order: filtering.Order = setting("largest", "Which scores are kept first.")
    rollout_filter_mode: filtering.Mode = setting("softmax", "How top_p weighs the scores.")
    rollout_filter_epsilon: float = setting(0.01, "Taken off linear top_p's target.", ge=0)
    rollout_filter_at_random: bool = setting(
        False, "A control: keep as many groups as the rule would, but random ones."
    )
    filter_loss_scaling: filtering.Scaling = setting(
        "sqrt", "Advantages are multiplied by 1, the kept ratio, or its square root."
    )


class AlgorithmSettings(SettingsGroup):
    algorithm: Literal["ppo", "dapo", "grpo", "drgrpo"] = setting(
        "ppo", "ppo and dapo have a critic; grpo and drgrpo (Dr. GRPO) compare within a group."
    )
    total_training_steps: int = setting(400, "The most steps.", ge=1, le=1_000_000)
    env_groups: int = setting(8, "Problems per step.", ge=1, le=4096)
    group_size: int = setting(16, "Episodes per problem.", ge=2, le=4096)
    temperature: float = setting(1.0, "Of training episodes. Nothing is truncated.", gt=0)
    ppo_mini_batch_size: int = setting(32, "Episodes per update, at most a step's.", ge=1)
    ppo_epochs: int = setting(1, "Passes over a step's episodes.", ge=1)
    learning_rate: float = setting(
        1e-5, "AdamW's. With all weights: 1e-6. Tiny models: 1e-3.", gt=0, le=1
    )
    weight_decay: float = setting(0.01, "AdamW's.", ge=0)
    grad_clip: float = setting(1.0, "The limit on the gradient's norm.", gt=0)
    clip_ratio_low: float = setting(0.2, "The ratio is clipped at 1 less this.", gt=0, le=1)
    clip_ratio_high: float = setting(0.28, "And at 1 plus this. PPO: 0.2.", gt=0)
    loss_agg_mode: Aggregation = setting(
        "token-mean", "GRPO: seq-mean-token-mean. Dr. GRPO: seq-mean-token-sum."
    )
    norm_adv_by_std_in_grpo: bool = setting(
        True, "Divide a group's advantages by its deviation. Dr. GRPO: false."
    )

    @property
    def has_critic(self) -> bool:
        return self.algorithm in ("ppo", "dapo")


class CriticSettings(SettingsGroup):
    critic_learning_rate: float = setting(
        1e-4, "With all weights: 1e-5. Tiny models: 1e-3.", gt=0, le=1
    )
    gamma: float = setting(1.0, "GAE's discount, per token.", ge=0, le=1)
    lam: float = setting(1.0, "GAE's lambda.", ge=0, le=1)
    cliprange_value: float = setting(0.5, "How far a value may move in a step.", gt=0)


class RegulariserSettings(SettingsGroup):
    entropy_coeff: float = setting(0.001, "Weight of the entropy bonus.", ge=0)
    use_kl_loss: bool = setting(False, "Add the KL from the starting model to the loss.")
    kl_loss_coef: float = setting(0.001, "Its weight.", ge=0)
    kl_loss_type: Literal["k1", "k3"] = setting(
        "k1", "k1 is the plain difference of log-probabilities; k3 is never negative."
    )
    use_kl_in_reward: bool = setting(False, "Take k1 off each token's reward.")
    kl_reward_coef: float = setting(0.001, "Its weight.", ge=0)


class ValidationSettings(SettingsGroup):
    val_problems: int = setting(
        512, "Validation problems. As many again are kept fresh for the peak.", ge=2, le=5000
    )
    val_freq: int = setting(10, "Steps between validations.", ge=1)
    val_before_train: bool = setting(True, "Validate at step 0 too.")
    val_temperature: float = setting(0.5, "0 is greedy.", ge=0)
    early_stopping: bool = setting(True, "Apply the three stopping rules.")
    collapse_freq: int = setting(5, "Steps between collapse diagnostics. 0 turns them off.", ge=0)
    collapse_turn: Literal["first", "any"] = setting(
        "first", "Whose reasoning they score. any costs up to 8 times as much."
    )


class Settings(
    RunSettings,
    ValidationSettings,
    RegulariserSettings,
    CriticSettings,
    AlgorithmSettings,
    FilterRuleSettings,
    FilterSettings,
    PretrainedSettings,
    ModelSettings,
    TaskSettings,
):
    """Pydantic lists the last group's settings first."""

    @model_validator(mode="after")
    def _complete_and_check(self) -> Self:
        """Derived defaults are stored as values, so that identity and reports hold what ran."""
        self._default_to(**_TASK_DEFAULTS.get(self.task, {}))
        self._default_to(**_ALGORITHM_DEFAULTS.get(self.algorithm, {}))
        self._default_to(max_actions=self.max_turns * self.max_actions_per_turn)
        if self.is_tiny:
            self._default_to(learning_rate=1e-3, critic_learning_rate=1e-3, rollout_batch_size=512)
        elif not self.lora_rank:
            self._default_to(learning_rate=1e-6, critic_learning_rate=1e-5)
        if problem := _inconsistency(self):
            raise ValueError(problem)
        return self

    def _default_to(self, **values: Any) -> None:
        vars(self).update({n: v for n, v in values.items() if n not in self.model_fields_set})


def _inconsistency(s: Settings) -> str | None:
    try:
        filtering.check_value(s.rollout_filter_value, s.rollout_filter_strategy)
    except InputError as error:
        return f"rollout_filter_value: {error}"
    if s.is_tiny:
        if s.task in GRID_TASKS or (s.task == "webshop" and s.webshop_data == BUILTIN):
            return None
        return (
            f"the model {s.model} reads no text, so its task can only be sokoban, frozenlake, or "
            "webshop with webshop_data builtin. Name a pretrained model, such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    if s.load_in_4bit and not s.lora_rank:
        return "load_in_4bit freezes the weights, so lora_rank must be above 0"
    if s.max_model_len < s.max_reply_tokens + 64:
        return "max_model_len must leave at least 64 tokens for the prompt, beside max_reply_tokens"
    if s.task == "webshop" and (s.webshop_data in (BUILTIN, HUB)) == bool(s.webshop_instructions):
        return "webshop_data and webshop_instructions go together: give both files or neither"
    return None


def reads(s: Settings) -> set[str]:
    top_p = s.rollout_filter_strategy == "top_p"
    keeps_all = top_p and s.rollout_filter_value == 1 and s.rollout_filter_include_zero
    idle_unless = [
        (not keeps_all, FilterRuleSettings.model_fields),
        (top_p, ["rollout_filter_mode"]),
        (not s.score_function, ["rollout_filter_score"]),
        (top_p and s.rollout_filter_mode == "linear", ["rollout_filter_epsilon"]),
        (not s.is_tiny, PretrainedSettings.model_fields),
        (s.lora_rank > 0, ["lora_alpha"]),
        (s.has_critic, CriticSettings.model_fields),
        (not s.has_critic, ["norm_adv_by_std_in_grpo"]),
        (s.use_kl_loss, ["kl_loss_coef", "kl_loss_type"]),
        (s.use_kl_in_reward, ["kl_reward_coef"]),
        (s.task == "frozenlake", ["success_rate"]),
        (s.task == "countdown", ["countdown_data"]),
        (s.task == "metamathqa", ["math_data"]),
        (s.task == "webshop", ["webshop_data", "webshop_instructions"]),
    ]
    idle = {name for used, names in idle_unless if not used for name in names}
    return Settings.model_fields.keys() - idle


def steps(s: Settings) -> int:
    return s.total_training_steps


def evaluation_reads(s: Settings) -> set[str]:
    """A tiny model's vocabulary is its task's, so only a pretrained one can meet another task."""
    names = {*TaskSettings.model_fields, "val_problems", "val_temperature", "rollout_batch_size"}
    names |= {"max_reply_tokens", "max_model_len"}
    return (names & reads(s)) - ({"task"} if s.is_tiny else set())


def fixed_in_checkpoint(s: Settings) -> set[str]:
    network = {"model", "lora_rank", "load_in_4bit", "algorithm"}
    problems = {"task", "val_problems", "countdown_data", "math_data", "webshop_data"}
    return network | problems


def shrink(settings: Settings) -> Settings:
    ceilings = {
        "total_training_steps": 3,
        "val_freq": 2,
        "val_problems": 8,
        "env_groups": 4,
        "group_size": 4,
        "ppo_mini_batch_size": 8,
        "max_reply_tokens": 8,
    }
    return settings.capped(**ceilings)
