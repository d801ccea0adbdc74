"""The protocol between the kit and a lab."""

import dataclasses
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Literal

from labkit.runs.settings import RunSettings, identity_rules


@dataclasses.dataclass(frozen=True)
class Metric:
    """How reports show a final metric. `better` is None where neither direction is."""

    label: str
    meaning: str = ""
    better: Literal["higher", "lower"] | None = "higher"
    digits: int = 3


@dataclasses.dataclass(frozen=True)
class Lab:
    """A lab's module, with defaults for the optional parts. Importing it must not load torch."""

    name: str
    module: ModuleType

    @property
    def settings_type(self) -> type[RunSettings]:
        return self.module.Settings

    @property
    def metrics(self) -> Mapping[str, Metric]:
        """The final metrics that reports show. The first is the main one."""
        return getattr(self.module, "METRICS", {})

    def train(self, run: Any) -> Mapping[str, float | None]:
        """Do the work, and return the final metrics."""
        return self.module.train(run) or {}

    def needs(self, settings: RunSettings, seed: int) -> Mapping[str, tuple[RunSettings, int]]:
        """The runs that must be done first, as name -> (settings, seed)."""
        return self._call("needs", {}, settings, seed)

    def reads(self, settings: RunSettings) -> list[str]:
        """The settings that this kind of run depends on, in their declared order."""
        rules = identity_rules(self.settings_type)
        read = {"threads", "variant", *self._call("reads", rules, settings)}
        if unknown := read - rules.keys():
            raise KeyError(f"{self.name}.reads() names unknown settings: {sorted(unknown)}")
        return [name for name, rule in rules.items() if name in read and rule.counts]

    def shrink(self, settings: RunSettings) -> RunSettings:
        """A version that takes seconds."""
        return self._call("shrink", settings, settings)

    def check(self, settings: RunSettings) -> list[str]:
        """Raise InputError for local input that can't be used, and return any warnings."""
        return self._call("check", None, settings) or []

    def fetch(self, settings: RunSettings) -> None:
        """Download what the run will need, or raise InputError, before anything trains."""
        self._call("fetch", None, settings)

    def fills_gpu(self, settings: RunSettings) -> bool:
        """Whether the run wants a GPU to itself, where there is one."""
        return self._call("fills_gpu", False, settings)

    def load_policy(self, run: Any) -> Any:
        if not hasattr(self.module, "load_policy"):
            raise NotImplementedError(f"The lab '{self.name}' has no policy to load.")
        return self.module.load_policy(run)

    def _call(self, name: str, default: Any, *arguments: Any) -> Any:
        function = getattr(self.module, name, None)
        return function(*arguments) if function else default
