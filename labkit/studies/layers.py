"""Stacking layers of settings into validated ones, with errors that say where a value came from."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from labkit.errors import InputError, suggestion
from labkit.runs.lab import Lab
from labkit.runs.settings import RunSettings, identity_rules
from labkit.runs.spec import input_digest


@dataclasses.dataclass(frozen=True)
class Layer:
    place: str  # such as "my.yaml: arms.ppo"
    values: Mapping[str, Any]
    inherited: bool = False  # from a stored run, whose files matter only if this one reads them


def resolve(lab: Lab, layers: Sequence[Layer]) -> RunSettings:
    """Later layers win."""
    rules = identity_rules(lab.settings_type)
    values: dict[str, Any] = {}
    sources: dict[str, Layer] = {}
    for layer in layers:
        for name, value in layer.values.items():
            if name not in rules or name == "evaluates":
                raise InputError(f"{layer.place}.{name}: {_unknown(lab, name)}")
            values[name], sources[name] = value, layer
    places = {name: layer.place for name, layer in sources.items()}
    try:
        settings = lab.settings_type(**values)
    except ValidationError as error:
        raise InputError(_explain(error, layers, places)) from None
    for name, place in places.items():
        if sources[name].inherited:
            continue
        try:
            input_digest(name, getattr(settings, name), rules[name])
        except InputError as error:
            raise InputError(f"{place}.{error}") from None
    return settings


def _unknown(lab: Lab, name: object) -> str:
    if name in ("seed", "seeds"):
        return "seeds are not settings. Give them as 'seeds', or with --seeds."
    if name == "evaluates":
        return "only `labkit evaluate` sets it."
    listing = f"See `labkit settings {lab.source or lab.name}`."
    hint = suggestion(name, lab.settings_type.model_fields, listing)
    return f"the {lab.name} lab has no such setting. {hint}"


def _explain(error: ValidationError, layers: Sequence[Layer], places: Mapping[str, str]) -> str:
    first = error.errors()[0]
    cause = first["msg"].removeprefix("Value error, ").replace("Input should", "should").rstrip(".")
    if first["loc"]:
        name = str(first["loc"][0])
        if first["type"] != "value_error":
            cause += f", but is {first['input']!r}"
        return f"{places.get(name, 'defaults')}.{name}: {cause}."
    # A rule across settings: blame the last layer that gives one of those that it names.
    blamed = (layer for layer in reversed(layers) if any(name in cause for name in layer.values))
    return f"{next(blamed, layers[-1]).place}: {cause}."
