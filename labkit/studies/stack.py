"""The layers under a grid point and an arm: a study's own, or a stored run's in their place."""

import dataclasses
import functools
from collections.abc import Sequence

from labkit.errors import InputError
from labkit.runs.lab import Lab
from labkit.runs.settings import RunSettings
from labkit.runs.spec import RunSpec, make_spec
from labkit.studies import catalog, origins
from labkit.studies.layers import Layer, resolve
from labkit.studies.lookup import Named
from labkit.studies.params import Params
from labkit.studies.request import Request
from labkit.yaml_text import read_yaml


@dataclasses.dataclass(frozen=True)
class Cell:
    """One arm at one grid point."""

    settings: RunSettings  # before `shrink`
    shrinks: bool
    parents: Named | None = None  # of a continuation

    def specs(self, lab: Lab, seeds: Sequence[int]) -> list[RunSpec]:
        settings = lab.shrink(self.settings) if self.shrinks else self.settings
        return [make_spec(lab, self.continuing(settings, seed), seed) for seed in seeds]

    def continuing(self, settings: RunSettings, seed: int) -> RunSettings:
        if not self.parents:
            return settings
        parent = self.parents.for_seed(seed)
        return settings.model_copy(update={"continue_from": f"{parent.id}@{parent.pinned_step}"})


class Stack:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._user = request.user_layers()
        self._smoke, self._out = request.scale == "smoke", request.out
        self._inherited = functools.cache(origins.inherited)

    def resolve(self, *layers: Layer) -> Cell:
        lab = self._request.lab
        origin = origins.find_origin(layers, self._out) or self._request.origin
        own = [
            Layer(layer.place, {n: v for n, v in layer.values.items() if n not in origins.KEYS})
            for layer in layers
        ]
        if origin is None:
            return Cell(resolve(lab, [*self._base, *self._user, *own]), self._smoke)
        key, named = origin
        parent = named.runs[0]
        if parent.lab.name != lab.name:
            raise InputError(f"{key}: '{named.label}' is a {parent.lab.name} run, not {lab.name}.")
        settings = resolve(lab, [self._inherited(parent), *self._user, *own])
        if key == "based_on":  # what was shrunk once is not shrunk again
            return Cell(settings, self._smoke and parent.record["labels"].get("scale") != "smoke")
        cell = Cell(settings, False, named)
        return dataclasses.replace(cell, settings=cell.continuing(settings, parent.seed))

    @functools.cached_property
    def _base(self) -> list[Layer]:
        request = self._request
        own = Layer(f"{request.own.source}: settings", request.own.settings(request.scale))
        if request.lab.source:
            return [own]
        path = catalog.params_path(f"{request.lab.name}/scales")
        scales = Params(str(path), {"settings": read_yaml(path)})
        return [Layer(str(path), scales.settings(request.scale)), own]
