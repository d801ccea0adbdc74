"""A child run's start: its own copy of a parent's checkpoint, and of the logs up to it."""

import shutil
from pathlib import Path
from typing import Any

from labkit.errors import InputError
from labkit.files import atomic_path
from labkit.runs.checkpoints import Checkpoints
from labkit.runs.logs import Log


def copy_start(parent: Path, step: int, child: Path) -> None:
    """Also copies the best checkpoint up to then, and the media, which logs may point to."""
    stored = Checkpoints(parent)
    start = stored.whole_at(step)
    marks = start.logs.items() if start else ()
    logs = {name: Log.cut_back(parent / f"{name}.csv", mark) for name, mark in marks}
    if start is None or None in logs.values():
        raise InputError(f"continue_from: {parent.name} has no whole checkpoint at step {step}.")
    for name, log in logs.items():
        assert log
        log.path = child / f"{name}.csv"
        log.write()
    best = [found for found in stored.best_first() if found.step < step][:1]
    files = [*parent.glob("media/*"), *(file for found in (*best, start) for file in found.files)]
    for file in files:
        with atomic_path(child / file.relative_to(parent)) as partial:
            shutil.copyfile(file, partial)


def with_own_rates(saved: Any, fresh: Any) -> Any:
    """`saved`, but with the optimisers' options of `fresh`, which follow the child's settings.

    Where a torch scheduler steers an optimiser, its rate is part of the schedule, and stays.
    """
    if not (isinstance(saved, dict) and isinstance(fresh, dict)):
        return saved
    if "param_groups" in saved and "initial_lr" not in saved["param_groups"][0]:
        return saved | {"param_groups": fresh["param_groups"]}
    return {key: with_own_rates(value, fresh.get(key)) for key, value in saved.items()}
