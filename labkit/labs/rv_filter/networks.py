"""The actor, the critic and the frozen reference, as views of one model or of copies of it."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from labkit import hub
from labkit.labs.rv_filter import speedups
from labkit.labs.rv_filter.compact import compact_dialogue
from labkit.labs.rv_filter.settings import TINY_MODEL, Settings

#: Architectures whose attention is tested to obey a custom mask and positions. Others run unshared.
SHARING_TYPES = ("llama", "qwen2", "qwen3", "mistral", "gpt2", "gpt_neox", "phi3", "olmo2")
_ACTOR, _CRITIC = "default", "critic"


@dataclasses.dataclass
class Network:
    """A transformer's body and a head. Use it, the backward pass included, inside `active()`."""

    body: Any
    head: Callable[[Tensor], Tensor]
    trained: dict[str, nn.Parameter]
    dtype: torch.dtype
    shares_prefixes: bool
    checkpoints: bool
    active: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    @property
    def device(self) -> torch.device:
        return self.body.device

    def run(self, **inputs: Any) -> Any:
        if self.checkpoints and self.body.training != torch.is_grad_enabled():
            self.body.train(torch.is_grad_enabled())  # only that mode checkpoints; dropout is zero
        with self._autocast():
            return self.body(**inputs)

    def output(self, hidden: Tensor) -> Tensor:
        with self._autocast():
            return self.head(hidden).float()

    def state_dict(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.trained.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, parameter in self.trained.items():
            parameter.data.copy_(state[name])

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype)


class Networks:
    def __init__(self, settings: Settings, seed: int, device: str, fast: bool = True) -> None:
        """fast: False leaves the model just as transformers and peft make it."""
        self._settings, self._seed, self._device = settings, seed, device
        self._has_adapters = bool(settings.lora_rank) and not settings.is_tiny
        self._dtype = torch.float32 if settings.is_tiny else number_type(settings, device)
        model = self._starting_model()
        wanted = settings.gradient_checkpointing
        self._checkpoints = device != "cpu" if wanted is None else wanted
        if self._checkpoints:  # transformers is renaming this
            enable = getattr(model, "activation_checkpointing_enable", None)
            (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
        self.model: Any = _with_adapters(model, settings) if self._has_adapters else model
        self._causal = model
        if fast and model.config.model_type in SHARING_TYPES:
            speedups.attend_in_groups(model)
        if fast and self._has_adapters:
            speedups.fuse_adapters(model)
        self.actor = self._network(model, _ACTOR)

    @functools.cached_property
    def critic(self) -> Network:
        width = self._causal.get_output_embeddings().in_features
        value = nn.Linear(width, 1, device=self._device)
        for parameter in value.parameters():
            nn.init.zeros_(parameter)
        if self._has_adapters:
            self.model.add_adapter(_CRITIC, copy.deepcopy(self.model.peft_config[_ACTOR]))
            critic = self._network(self._causal, _CRITIC)
        else:
            body = copy.deepcopy(self.actor.body)
            critic = dataclasses.replace(
                self.actor, body=body, trained=dict(body.named_parameters())
            )
        trained = critic.trained | dict(value.named_parameters("value"))
        return dataclasses.replace(critic, head=lambda h: _in_float32(value, h), trained=trained)

    @functools.cached_property
    def reference(self) -> Network:
        """The model before training."""
        if self._has_adapters:
            return dataclasses.replace(self.actor, trained={}, active=self.model.disable_adapter)
        return self._network(self._starting_model().requires_grad_(False), _ACTOR)

    @property
    def end_tokens(self) -> list[int]:
        ends = self._causal.generation_config.eos_token_id
        return [ends] if isinstance(ends, int) else list(ends or ())

    def _starting_model(self) -> Any:
        if self._settings.is_tiny:
            return _tiny_model(self._settings, self._seed)
        # Weights that are trained stay in float32, and autocast does the rest.
        stored = self._dtype if self._has_adapters else torch.float32
        return _pretrained_model(self._settings, stored, self._device)

    def _network(self, causal: Any, adapter: str) -> Network:
        trained = {n: p for n, p in causal.named_parameters() if p.requires_grad}
        shares = _can_share(causal.config, self._settings.max_model_len)
        network = Network(
            causal.base_model, _logits_of(causal), trained, self._dtype, shares, self._checkpoints
        )
        if self._has_adapters:
            network.trained = {n: p for n, p in causal.named_parameters() if f".{adapter}." in n}
            if adapter != _ACTOR:
                network.active = functools.partial(self._adapter, adapter)
        return network

    @contextlib.contextmanager
    def _adapter(self, name: str) -> Iterator[None]:
        self.model.set_adapter(name)
        try:
            yield
        finally:
            self.model.set_adapter(_ACTOR)


def number_type(settings: Settings, device: str) -> torch.dtype:
    if settings.precision != "auto":
        return getattr(torch, settings.precision)
    if device == "cpu":
        return torch.float32
    # torch's own is_bf16_supported() says yes on a T4, which only emulates it.
    return torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16


def _tiny_model(settings: Settings, seed: int) -> Any:
    name, dialogue = TINY_MODEL.fullmatch(settings.model), compact_dialogue(settings)
    assert name
    width = int(name[2])
    config = AutoConfig.for_model(
        name[1],
        vocab_size=len(dialogue.vocabulary),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        tie_word_embeddings=False,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config)
        model.lm_head = nn.Linear(width, len(dialogue.action_names), bias=False)
        nn.init.normal_(model.lm_head.weight, std=config.initializer_range)
    return model.eval()


def _pretrained_model(settings: Settings, dtype: torch.dtype, device: str) -> Any:
    folder = hub.model_folder(settings.model, "model")
    config = AutoConfig.from_pretrained(folder)
    # With dropout, a token's probability in training would not be the one it was sampled with.
    config.update({k: 0.0 for k, v in config.to_dict().items() if "drop" in k and type(v) is float})
    options: dict[str, Any] = {}
    if settings.load_in_4bit:
        from transformers import BitsAndBytesConfig

        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    place = torch.cuda.current_device() if device == "cuda" else "cpu"
    return AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=dtype, device_map={"": place}, **options
    ).eval()


def _with_adapters(model: Any, settings: Settings) -> Any:
    import peft

    config = peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )
    return peft.get_peft_model(model, config)


def _logits_of(causal: Any) -> Callable[[Tensor], Tensor]:
    """The output layer, with the scaling (Cohere, Granite) or cap (Gemma) that follows it."""
    layer, config = causal.get_output_embeddings(), causal.config
    scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
    cap = getattr(config, "final_logit_softcapping", None)

    def logits(hidden: Tensor) -> Tensor:
        values = layer(hidden) if scale == 1 else layer(hidden) * scale
        return torch.tanh(values / cap) * cap if cap else values

    return logits


def _in_float32(layer: nn.Module, hidden: Tensor) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return layer(hidden.float())


def _can_share(config: Any, longest: int) -> bool:
    window = getattr(config, "sliding_window", None)
    # Padding can double the width of a cache, and a window counts that too.
    return config.model_type in SHARING_TYPES and (not window or window >= 2 * longest)
