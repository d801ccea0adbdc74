"""Making sure that this machine can do a run, before it starts."""

import importlib.util

from labkit.errors import InputError
from labkit.runs.spec import RunSpec


def prepare_machine(spec: RunSpec) -> None:
    """Downloads what the run needs, or raises InputError."""
    if spec.settings.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            raise InputError("device: it is cuda, but torch finds no GPU. Use auto or cpu.")
    if spec.settings.wandb_project and not importlib.util.find_spec("wandb"):
        raise InputError("wandb_project: it needs the package wandb: pip install wandb")
    spec.lab.fetch(spec.settings)
