"""`based_on` and `continue_from`: runs that start from a stored run."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from labkit.errors import InputError
from labkit.reports.text import setting_text
from labkit.runs.checkpoints import Checkpoints
from labkit.runs.settings import identity_rules
from labkit.runs.spec import RunSpec
from labkit.runs.stored import StoredRun
from labkit.studies.layers import Layer
from labkit.studies.lookup import Named, at_checkpoint, find_runs, open_run, require_checkpoint

KEYS = ("continue_from", "based_on")
_NOT_INHERITED = {"continue_from", "evaluates"}


def find_origin(layers: Sequence[Layer], out: Path) -> tuple[str, Named] | None:
    """Which of the two keys the last layer with one gives, and the runs that it names."""
    for layer in reversed(layers):
        for key in (key for key in KEYS if layer.values.get(key) is not None):
            try:
                return key, _named(key, layer.values[key], out)
            except InputError as error:
                raise InputError(f"{layer.place}: {key}: {error}") from None
    return None


def _named(key: str, reference: Any, out: Path) -> Named:
    if not isinstance(reference, str):
        raise InputError(f"expected a run's id or name, but got {reference!r}. Put it in quotes.")
    named = find_runs(reference, out)
    if key == "based_on":
        return named
    for run in named.runs:
        if run.settings.evaluates:
            raise InputError(f"{run.id} is an evaluation. Continue {run.settings.evaluates}.")
        require_inside(run, out)
    pinned = [at_checkpoint(run) for run in named.runs]
    if bare := [run.id for run in pinned if not run.pinned_step]:
        raise InputError(f"the run {bare[0]} has no checkpoint.")
    return Named(pinned, named.label)


def require_inside(run: StoredRun, out: Path) -> None:
    if run.path.resolve() != (out / "runs" / run.lab.name / run.id).resolve():
        raise InputError(f"{run.path} is not under {out}. Set out to its results folder.")


def inherited(run: StoredRun) -> Layer:
    """The fewest values that give the run's settings.

    What follows from another setting is left out, so that it follows again: a tweak of the fish
    lab's `arena` must still bring that arena's predator.
    """
    kind = run.lab.settings_type
    # A length that is outside identity only checks the others, which may be about to change.
    checks = {name for name in run.lab.length_settings if not identity_rules(kind)[name].counts}
    values = run.settings.model_dump(mode="json", exclude=_NOT_INHERITED | checks)
    wanted = kind(**values)
    for name in list(values):
        fewer = {other: value for other, value in values.items() if other != name}
        with contextlib.suppress(ValidationError):
            if kind(**fewer).model_dump() == wanted.model_dump():
                values = fewer
    return Layer(f"the run {run.id}", values, inherited=True)


def check_continuation(spec: RunSpec, out: Path) -> None:
    """Raise InputError unless the run can start from its parent's checkpoint."""
    folder, origin = spec.origin_folder(out), spec.settings.origin
    if not (spec.settings.continue_from and folder and origin):
        return
    if Checkpoints(spec.folder(out)).whole_at():  # it has its own copy
        return
    require_checkpoint(folder, origin[1])
    parent, child = open_run(folder), StoredRun.of(spec, out)
    before, after = parent.read_settings(), child.read_settings()
    for name in sorted(spec.lab.fixed_in_checkpoint(parent.settings)):
        if before.get(name) != after.get(name):
            was = _shown(parent.record["settings"], name)
            raise InputError(
                f"continue_from: {name} can't change, as the checkpoint depends on it. The run "
                f"{parent.id} had {was}. To train afresh with another, use based_on."
            )
    total = spec.lab.steps(spec.settings)
    if total is not None and total <= origin[1]:
        raise InputError(
            f"continue_from: the run {parent.id} is at step {origin[1]:,}, and these settings end "
            f"at {total:,}. A child's length counts from its parent's start, so raise it."
        )


def _shown(settings: Mapping[str, Any], name: str) -> str:
    return setting_text(settings[name]) if name in settings else "its default"
