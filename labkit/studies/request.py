"""What the user asked for: a study's own params file under their layers."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from labkit.errors import InputError, suggestion
from labkit.labs import find_lab, is_lab_file
from labkit.runs.lab import Lab
from labkit.studies import catalog, origins
from labkit.studies.arrivals import take_in
from labkit.studies.layers import Layer
from labkit.studies.lookup import Named
from labkit.studies.out import out_folder
from labkit.studies.params import Params

T = TypeVar("T")
DEFAULT_SCALE = "quick"


@dataclasses.dataclass(frozen=True)
class Request:
    own: Params  # the study's params file
    user: Sequence[Params]  # later ones win
    #: based_on or continue_from, with its runs, where the user gives one for the whole study.
    origin: tuple[str, Named] | None = None

    @classmethod
    def of(cls, *given: Params) -> "Request":
        """Each layer is put on top of the params file that it names, if any."""
        user = [layer for params in given for layer in _with_its_files(params)]
        draft = cls(Params("", {}), user)
        take_in(draft.out)
        origin = origins.find_origin(draft.origin_layers(), draft.out)
        naming = [params for params in user if "study" in params.values]
        if origin and not naming:
            record = origin[1].runs[0].record
            first = record.get("lab_file") or record["labels"].get("study")
            known = first and (is_lab_file(first) or first in catalog.study_names())
            naming = [Params(origin[0], {"study": first if known else f"{record['lab']}/main"})]
        if not naming:
            user[0].fail("study", "missing. Name one, such as 'study: rag/main'.")
        study = naming[-1].values["study"]
        for params in naming:
            catalog.require_study(params.values["study"], f"{params.source}: study")
            if Path(params.values["study"]).resolve() != Path(study).resolve():
                params.fail("study", f"it is for {params.values['study']}, but this is {study}.")
        own = Params(study, {"study": study})
        if not is_lab_file(study):
            own = Params.read(catalog.params_path(study))
            own = dataclasses.replace(own, values={**own.values, "study": study})
        names = frozenset(cls(own, ()).lab.settings_type.model_fields)
        own, *user = (dataclasses.replace(params, setting_names=names) for params in (own, *user))
        return cls(own, user, origin)

    @property
    def study(self) -> str:
        return self.own.values["study"]

    @functools.cached_property
    def lab(self) -> Lab:
        return find_lab(self.study if is_lab_file(self.study) else self.study.partition("/")[0])

    @property
    def title(self) -> str:
        """The study as lab/name, for folders and labels."""
        return f"{self.lab.name}/main" if self.lab.source else self.study

    @property
    def scale(self) -> str:
        parents = self.origin and self.origin[1].runs[0].record["labels"].get("scale")
        return self.text("scale") or parents or DEFAULT_SCALE

    @property
    def out(self) -> Path:
        return out_folder(self.text("out"))

    def text(self, key: str) -> str:
        return self._last(lambda params: params.values.get(key))[1] or ""

    def notes(self) -> list[str]:
        notes = (params.values.get("notes") for params in (self.own, *self.user))
        return list(dict.fromkeys(filter(None, notes)))

    def user_layers(self) -> list[Layer]:
        """The user's settings, less based_on and continue_from."""
        given = ((p.source, p.settings(self.scale).items()) for p in self.user)
        return [
            Layer(f"{source}: settings", {n: v for n, v in values if n not in origins.KEYS})
            for source, values in given
        ]

    def origin_layers(self) -> list[Layer]:
        """Either key may stand by itself, or among the settings."""
        return [Layer(p.source, {**p.settings(self.scale), **p.values}) for p in self.user]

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
        if self.origin and not any(params.arms(self.scale) for params in self.user):
            labels = self.origin[1].runs[0].record["labels"]
            return {self.text("name") or labels.get("arm") or "default": Layer(self.origin[0], {})}
        return arms

    def grid(self) -> tuple[str, dict[str, list[Any]]]:
        """Where the grid was given, and its axes."""
        params, grid = self._last(lambda params: params.grid(self.scale), own=not self.origin)
        return f"{params.source}: grid", grid or {}

    def seeds(self) -> list[int]:
        given = self._last(lambda params: params.seeds(self.scale), own=not self.origin)[1]
        return given or ([run.seed for run in self.origin[1].runs] if self.origin else [0])

    def included(self) -> dict[str, "Request"]:
        """A summary's studies, under its scale, settings and seeds."""
        params, names = self._last(Params.include, own=not self.origin)
        if not names:
            return {}
        for layer in (params, *self.user):
            if {"arms", "grid"} & layer.values.keys():
                layer.fail("include", "a summary takes its arms and grid from what it includes.")
        _, seeds = self._last(lambda params: params.seeds(self.scale))
        passed_on = [
            Params(p.source, {"settings": p.settings(self.scale)}) for p in (self.own, *self.user)
        ]
        last = Params.of(params.source, {"scale": self.scale, "seeds": seeds, "out": self.out})
        requests = {}
        for name in names:
            request = Request.of(target_params(name, f"{params.source}: include"), *passed_on, last)
            if request.lab.name != self.lab.name or request._last(Params.include)[1]:
                params.fail("include", f"{name} must be a {self.lab.name} study, and no summary.")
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
            **({self.origin[0]: self.origin[1].reference} if self.origin else {}),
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

    def _last(
        self, read: Callable[[Params], T | None], own: bool = True
    ) -> tuple[Params, T | None]:
        for params in reversed((self.own, *self.user) if own else self.user):
            if (value := read(params)) is not None:
                return params, value
        return self.own, None


def target_params(target: str, source: str) -> Params:
    """The layer that a study's name or a params file's path stands for."""
    if target in catalog.study_names() or is_lab_file(target):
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
