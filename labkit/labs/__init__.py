"""The labs, found by name; and a user's own, found by its file."""

import importlib
import pkgutil
from pathlib import Path

from labkit.errors import InputError, suggestion
from labkit.files import safe_name
from labkit.runs.lab import Lab
from labkit.runs.own_code import load_module
from labkit.runs.settings import RunSettings


def lab_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def is_lab_file(name: str) -> bool:
    return name.lower().endswith(".py")


def find_lab(name: str) -> Lab:
    if is_lab_file(name):
        return _own_lab(name)
    if name not in lab_names():
        raise InputError(f"There is no lab '{name}'. {suggestion(name, lab_names())}")
    return Lab(name, importlib.import_module(f"{__name__}.{name}"))


def _own_lab(file: str) -> Lab:
    path = Path(file).expanduser()
    module, name = load_module(path), safe_name(path.stem)
    settings = getattr(module, "Settings", None)
    if name in lab_names():
        raise InputError(f"{file}: a built-in lab is called {name} too. Rename the file.")
    if not (isinstance(settings, type) and issubclass(settings, RunSettings)):
        raise InputError(f"{file}: a lab needs a class Settings(labkit.runs.RunSettings).")
    if not callable(getattr(module, "train", None)):
        raise InputError(f"{file}: a lab needs a function train(run).")
    lab = Lab(name, module, file)
    if taken := settings.model_fields.keys() & {*lab.metrics, "arm", "seed", "run", "study"}:
        raise InputError(f"{file}: the setting '{min(taken)}' has the name of a results column.")
    return lab
