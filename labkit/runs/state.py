"""Seeding, and taking and restoring the state of what a run holds."""

import random
from typing import Any

import numpy as np


def seed_everything(seed: int) -> None:
    import torch

    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 (stable-baselines3 draws from the global generator)
    torch.manual_seed(seed)


class GlobalGenerators:
    """The generators of Python, NumPy and torch."""

    def state_dict(self) -> dict[str, Any]:
        import torch

        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(),  # noqa: NPY002
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        import torch

        random.setstate(state["python"])
        np.random.set_state(state["numpy"])  # noqa: NPY002
        torch.set_rng_state(state["torch"])
        if state["cuda"] is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"])


def is_generator(holder: Any) -> bool:
    import torch

    return isinstance(holder, np.random.Generator | torch.Generator | GlobalGenerators)


def has_diverged(holder: Any) -> bool:
    import torch

    is_model = isinstance(holder, torch.nn.Module)
    return is_model and not all(weights.isfinite().all() for weights in holder.parameters())


def get_state(holder: Any) -> Any:
    if isinstance(holder, np.random.Generator):
        return holder.bit_generator.state
    if isinstance(holder, dict):
        return holder
    return holder.state_dict() if hasattr(holder, "state_dict") else holder.get_state()


def set_state(holder: Any, state: Any) -> None:
    if isinstance(holder, np.random.Generator):
        holder.bit_generator.state = state
    elif isinstance(holder, dict):
        holder.clear()
        holder.update(state)
    elif hasattr(holder, "load_state_dict"):
        holder.load_state_dict(state)
    else:
        holder.set_state(state)
