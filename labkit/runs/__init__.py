"""One run's folder: identity, lease, logs and checkpoints. These names are what a lab uses."""

from labkit.runs.active import Run
from labkit.runs.lab import Metric
from labkit.runs.own_code import load_function
from labkit.runs.settings import RunSettings, SettingsGroup, setting
from labkit.runs.stored import StoredRun

__all__ = ["Metric", "Run", "RunSettings", "SettingsGroup", "StoredRun", "load_function", "setting"]
