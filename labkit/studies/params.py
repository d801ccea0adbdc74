"""One layer of parameters, from a params file, a notebook or the command line."""

import dataclasses
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from labkit.errors import InputError, suggestion
from labkit.yaml_text import parse_value, read_yaml

SCALES = ("smoke", "quick", "full")
KEYS = (
    *("study", "scale", "params", "settings", "arms", "grid", "seeds", "out"),
    *("include", "notes", "name", "based_on", "continue_from"),
)
_TEXT_KEYS = ("study", "scale", "params", "out", "notes", "name", "based_on", "continue_from")
_LARGEST_SEED = 2**32 - 1
_QUOTE_IT = "Put it in quotes: unquoted, YAML can read text as a number or as true or false."


@dataclasses.dataclass(frozen=True)
class Params:
    """What one source gives. Every error names `source` and the key."""

    source: str
    values: Mapping[str, Any]
    setting_names: frozenset[str] = frozenset()  # the lab's, once it is known

    @classmethod
    def of(cls, source: str, values: Mapping[Any, Any]) -> "Params":
        given = _folded(source, {k: _plain(v) for k, v in values.items() if v is not None}, KEYS)
        if isinstance(given.get("scale"), str):
            given["scale"] = given["scale"].strip().lower()
        params = cls(source, given)
        for key in _folded(source, values, KEYS):
            if key not in KEYS:
                listed = f"The keys are {', '.join(KEYS)}; a lab's settings go under 'settings'."
                params.fail(key, f"unknown key. {suggestion(key, KEYS, listed)}")
        for key in _TEXT_KEYS:
            if not isinstance(given.get(key, ""), str):
                params.fail(key, f"expected text, but got {given[key]!r}. {_QUOTE_IT}")
        if given.get("scale", "quick") not in SCALES:
            params.fail(
                "scale", f"no scale '{given['scale']}'. {suggestion(given['scale'], SCALES)}"
            )
        if given.get("out") == "":
            params.fail("out", "the folder's name is empty.")
        return params

    @classmethod
    def read(cls, path: Path) -> "Params":
        values = read_yaml(path)
        if values is None:
            raise InputError(f"{path}: the file is empty. It needs at least a line 'study: ...'.")
        if not isinstance(values, dict):
            raise InputError(f"{path}: expected keys and values, such as 'study: rag/main'.")
        return cls.of(str(path), values)

    def fail(self, key: object, cause: str) -> NoReturn:
        raise InputError(f"{self.source}: {key}: {cause}")

    def settings(self, scale: str) -> dict[str, Any]:
        return self._mapping("settings", self._at_scale("settings", scale), "setting: value")

    def arms(self, scale: str) -> dict[str, dict[str, Any]] | list[str] | None:
        """Arms by name; or, as a list, the names of those to keep."""
        arms = self._at_scale("arms", scale)
        if arms is None:
            return None
        if isinstance(arms, str):
            arms = [name.strip() for name in arms.split(",") if name.strip()]
        if not isinstance(arms, dict | list) or not arms:
            self.fail("arms", "expected at least one arm, as name: {setting: value}.")
        for name in arms:
            if isinstance(name, dict):
                self.fail("arms", "expected name: {setting: value} on each line, without a dash.")
            if not isinstance(name, str) or not name.strip():
                self.fail("arms", f"an arm's name must be text, but one is {name!r}. {_QUOTE_IT}")
        if isinstance(arms, list):
            return arms
        return {name: self._mapping(f"arms.{name}", arms[name], "setting: value") for name in arms}

    def grid(self, scale: str) -> dict[str, list[Any]] | None:
        grid = self._at_scale("grid", scale)
        if grid is None:
            return None
        grid = self._mapping("grid", grid, "setting: [values]")
        for axis, values in grid.items():
            if not isinstance(values, list) or not values:
                self.fail(f"grid.{axis}", f"expected a list of values, but got {values!r}.")
        return grid

    def seeds(self, scale: str) -> list[int] | None:
        seeds = self._at_scale("seeds", scale)
        if seeds is None:
            return None
        if isinstance(seeds, str):
            seeds = [parse_value(seed) for seed in seeds.split(",") if seed.strip()]
        seeds = seeds if isinstance(seeds, list) else [seeds]
        if not seeds:
            self.fail("seeds", "expected at least one seed.")
        seen = set()
        for seed in seeds:
            if type(seed) is not int or not 0 <= seed <= _LARGEST_SEED:
                self.fail("seeds", f"{seed!r} is not a whole number from 0 to {_LARGEST_SEED}.")
            if seed in seen:
                self.fail("seeds", f"{seed} is repeated.")
            seen.add(seed)
        return seeds

    def include(self) -> list[str] | None:
        names = self.values.get("include")
        if names is None:
            return None
        if not isinstance(names, list) or not names or not all(isinstance(n, str) for n in names):
            self.fail("include", "expected a list of studies or params files.")
        if len(set(names)) < len(names):
            self.fail("include", "an entry is repeated.")
        return names

    def _at_scale(self, key: str, scale: str) -> Any:
        value = self.values.get(key)
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):  # papermill's -p
            value = parse_value(value)
        value = (
            _folded(self.source, value, SCALES)
            if isinstance(value, dict) and key != "arms"
            else value
        )
        if not isinstance(value, dict) or not any(name in SCALES for name in value):
            return value
        if other := [name for name in value if name not in SCALES]:
            self.fail(
                key,
                f"'{other[0]}' stands beside a scale's name. Either every key here is smoke, "
                "quick or full, or none is.",
            )
        return value.get(scale, value.get("quick") if scale == "smoke" else None)

    def _mapping(self, key: str, value: Any, form: str) -> dict[str, Any]:
        if value is not None and not isinstance(value, dict):
            self.fail(key, f"expected {{{form}}}, but got {value!r}.")
        lower_case = {str(name).lower() for name in value or {}} & self.setting_names
        return _folded(f"{self.source}: {key}", value or {}, lower_case)


def _folded(place: str, values: Mapping[Any, Any], known: Collection[str]) -> dict[Any, Any]:
    """With the `known` keys in lower case, however they were typed."""
    folded: dict[Any, Any] = {}
    for key, value in values.items():
        name = str(key).strip().lower()
        name = name if name in known else key
        if name in folded:
            raise InputError(f"{place}: {key}: it is repeated.")
        folded[name] = value
    return folded


def _plain(value: Any) -> Any:
    """Python callers pass paths, tuples, ranges and NumPy values; a params file holds none."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value
