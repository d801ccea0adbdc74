"""How a model is talked to, and a finished run's model."""

import dataclasses
from typing import Any

import torch
from transformers import AutoTokenizer

from labkit import hub
from labkit.labs.rv_filter.compact import compact_dialogue
from labkit.labs.rv_filter.conversation import Conversation
from labkit.labs.rv_filter.episode import Dialogue
from labkit.labs.rv_filter.networks import Networks
from labkit.labs.rv_filter.settings import Settings
from labkit.labs.rv_filter.tasks import Task
from labkit.runs import StoredRun


@dataclasses.dataclass(frozen=True)
class Policy:
    model: Any  # a transformers model, or a peft model around one
    tokenizer: Any  # for a tiny model, a dict from facts and actions to token ids


def make_dialogue(settings: Settings, task: Task, networks: Networks) -> Dialogue:
    if settings.is_tiny:
        return compact_dialogue(settings)
    longest = getattr(networks.actor.body.config, "max_position_embeddings", None)
    if longest and longest < settings.max_model_len:
        settings = settings.replace(max_model_len=longest)
    return Conversation(_tokenizer(settings), networks.end_tokens, task, settings)


def restore_policy(run: StoredRun) -> Policy:
    settings: Settings = run.settings
    weights = run.checkpoint()["actor"]["weights"]
    on_gpu = torch.cuda.is_available() and settings.device != "cpu" and not settings.is_tiny
    with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's generator
        networks = Networks(settings, run.first_seed, "cuda" if on_gpu else "cpu", fast=False)
    networks.actor.load_state_dict(weights)
    tokenizer = compact_dialogue(settings).vocabulary if settings.is_tiny else _tokenizer(settings)
    return Policy(networks.model.eval(), tokenizer)


def _tokenizer(settings: Settings) -> Any:
    return AutoTokenizer.from_pretrained(hub.model_folder(settings.model, "model"))
