"""Environments. Importing this registers the grids with Gymnasium; the others load lazily."""

import importlib
from typing import Any

import gymnasium

_MODULES = {
    "fish_parallel_env": "labkit.envs.fish.parallel",
    "stag_hunt_parallel_env": "labkit.envs.stag_hunt.parallel",
}
__all__ = ["fish_parallel_env", "stag_hunt_parallel_env"]

for _game in ("Sokoban", "FrozenLake"):
    if f"labkit/{_game}-v0" not in gymnasium.registry:
        gymnasium.register(
            f"labkit/{_game}-v0", f"labkit.envs.grids.gym:{_game}Env", max_episode_steps=10
        )


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'labkit.envs' has no attribute {name!r}")
