"""Environments. They load lazily, because they bring numba."""

import importlib
from typing import Any

_MODULES = {
    "fish_parallel_env": "labkit.envs.fish.parallel",
    "stag_hunt_parallel_env": "labkit.envs.stag_hunt.parallel",
}
__all__ = ["fish_parallel_env", "stag_hunt_parallel_env"]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'labkit.envs' has no attribute {name!r}")
