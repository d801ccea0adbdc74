"""The labs, found by name."""

import importlib
import pkgutil

from labkit.errors import InputError, suggestion
from labkit.runs.lab import Lab


def lab_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def find_lab(name: str) -> Lab:
    if name not in lab_names():
        raise InputError(f"There is no lab '{name}'. {suggestion(name, lab_names())}")
    return Lab(name, importlib.import_module(f"{__name__}.{name}"))
