"""What the user asked for: a study's own params file under their layers."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from labkit.errors import InputError, suggestion
from labkit.studies import catalog
from labkit.studies.layers import Layer
from labkit.studies.params import Params

T = TypeVar("T")
DEFAULT_SCALE, DEFAULT_OUT = "quick", "results"


@dataclasses.dataclass(frozen=True)
class Request:
    own: Params  # the study's params file
    user: Sequence[Params]  # later ones win

    @classmethod
    def of(cls, *given: Params) -> "Request":
        """Each layer is put on top of the params file that it names, if any."""
        user = [layer for params in given for layer in _with_its_files(params)]
        naming = [params for params in user if "study" in params.values]
        if not naming:
            user[0].fail("study", "missing. Name one, such as 'study: rag/main'.")
        study = naming[-1].values["study"]
        for params in naming:
            catalog.require_study(params.values["study"], f"{params.source}: study")
            if params.values["study"] != study:
                params.fail("study", f"it is for {params.values['study']}, but this is {study}.")
        return cls(Params.read(catalog.params_path(study)), user)

    @property
    def study(self) -> str:
        return self.own.values["study"]

    @property
    def lab_name(self) -> str:
        return self.study.partition("/")[0]

    @property
    def scale(self) -> str:
        return self.text("scale") or DEFAULT_SCALE

    @property
    def out(self) -> Path:
        return Path(self.text("out") or DEFAULT_OUT).expanduser().absolute()

    def text(self, key: str) -> str:
        return self._last(lambda params: params.values.get(key))[1] or ""

    def notes(self) -> list[str]:
        notes = (params.values.get("notes") for params in (self.own, *self.user))
        return list(dict.fromkeys(filter(None, notes)))

    def user_layers(self) -> list[Layer]:
        return [Layer(f"{p.source}: settings", p.settings(self.scale)) for p in self.user]

    def user_settings(self) -> dict[str, Any]:
        return {name: v for layer in self.user_layers() for name, v in layer.values.items()}

    def arms(self) -> dict[str, Layer]:
        arms = {"default": Layer(f"{self.own.source}: arms", {})}
        for params in (self.own, *self.user):
            given = params.arms(self.scale)
            if isinstance(given, dict):
                arms = {name: Layer(f"{params.source}: arms.{name}", given[name]) for name in given}
            elif given:
                if unknown := [name for name in given if name not in arms]:
                    params.fail("arms", f"no arm '{unknown[0]}'. {suggestion(unknown[0], arms)}")
                arms = {name: layer for name, layer in arms.items() if name in given}
        return arms

    def grid(self) -> tuple[str, dict[str, list[Any]]]:
        """Where the grid was given, and its axes."""
        params, grid = self._last(lambda params: params.grid(self.scale))
        return f"{params.source}: grid", grid or {}

    def seeds(self) -> list[int]:
        return self._last(lambda params: params.seeds(self.scale))[1] or [0]

    def included(self) -> dict[str, "Request"]:
        """A summary's studies, under its scale, settings and seeds."""
        params, names = self._last(Params.include)
        if not names:
            return {}
        for layer in (params, *self.user):
            if {"arms", "grid"} & layer.values.keys():
                layer.fail("include", "a summary takes its arms and grid from what it includes.")
        _, seeds = self._last(lambda params: params.seeds(self.scale))
        passed_on = [
            Params(p.source, {"settings": p.settings(self.scale)}) for p in (self.own, *self.user)
        ]
        last = Params.of(params.source, {"scale": self.scale, "seeds": seeds})
        requests = {}
        for name in names:
            request = Request.of(target_params(name, f"{params.source}: include"), *passed_on, last)
            if request.lab_name != self.lab_name or request._last(Params.include)[1]:
                params.fail("include", f"{name} must be a {self.lab_name} study, and no summary.")
            requests[name] = request
        return requests

    def as_parameters(self) -> dict[str, Any]:
        """The user's own layers as one, for papermill or a params file."""
        scale = self.scale
        arms = [found for params in self.user if (found := params.arms(scale))]
        if any(isinstance(found, dict) for found in arms):
            arms = [{name: dict(layer.values) for name, layer in self.arms().items()}]
        mine = dataclasses.replace(self, own=Params(self.own.source, {}))
        values = {
            "study": self.study,
            "scale": scale,
            "settings": self.user_settings() or None,
            "arms": arms[-1] if arms else None,
            "grid": mine._last(lambda params: params.grid(scale))[1],
            "seeds": mine._last(lambda params: params.seeds(scale))[1],
            "include": mine._last(Params.include)[1],
            "name": mine.text("name") or None,
            "notes": "\n\n".join(n for n in mine.notes() if n != self.own.values.get("notes"))
            or None,
        }
        return {key: value for key, value in values.items() if value is not None}

    def _last(self, read: Callable[[Params], T | None]) -> tuple[Params, T | None]:
        for params in reversed((self.own, *self.user)):
            if (value := read(params)) is not None:
                return params, value
        return self.own, None


def target_params(target: str, source: str) -> Params:
    """The layer that a study's name or a params file's path stands for."""
    if target in catalog.study_names():
        return Params(source, {"study": target})
    path = catalog.find_params_file(target)
    if not path.suffix and not path.exists():
        catalog.require_study(target, source)
    return Params.read(path)


def _with_its_files(params: Params) -> list[Params]:
    layers, seen = [params], set()
    while name := layers[0].values.get("params"):
        path = catalog.find_params_file(name)
        if path.resolve() in seen:
            raise InputError(f"{path}: params: the file leads back to itself.")
        seen.add(path.resolve())
        layers.insert(0, Params.read(path))
    return layers
