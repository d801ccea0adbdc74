"""A lab that takes milliseconds and misbehaves on request."""

import os
import signal
import time
from pathlib import Path
from typing import Literal

import numpy as np

from labkit.runs import Metric, RunSettings, load_function, setting

METRICS = {"score": Metric("Score")}
LENGTH = ("steps",)


class Settings(RunSettings):
    steps: int = setting(10, "Updates.", ge=1)
    shift: float = setting(0.0, "Added to the score.")
    delay: float = setting(0.0, "Seconds per update.", identity=False)
    fault: Literal["none", "raise", "nan", "killed", "explode"] = setting(
        "none", "What goes wrong."
    )
    rate: float = setting(0.1, "The optimiser's.")
    width: int = setting(1, "The model's outputs.")
    bonus: str | None = setting(None, "A function whose result is added.", function=True)
    warm_start: bool = setting(False, "Start from a run with the default settings.")
    large: bool = setting(False, "Ask for a GPU.")
    data: str | None = setting(None, "A file.", file=True)


def needs(settings, seed):
    return {"base": (Settings(), seed)} if settings.warm_start else {}


def steps(settings):
    return settings.steps


def evaluation_reads(settings):
    return {"shift"}


def evaluate(run, source):
    return {"score": run.settings.shift + 0.01 * source.checkpoint()["model"]["bias"].tanh().item()}


def fills_gpu(settings):
    return settings.large


def train(run):
    import torch

    settings, began = run.settings, time.time()
    model = torch.nn.Linear(2, settings.width)
    optimizer = torch.optim.SGD(model.parameters(), lr=settings.rate, momentum=0.9)
    generator, walk = np.random.default_rng(run.seed), {"place": np.zeros(2, np.float32)}
    if settings.warm_start:
        model.load_state_dict(run.needs["base"].checkpoint()["model"])
    start = run.resume(model=model, optimizer=optimizer, generator=generator, walk=walk)
    for step in range(start + 1, settings.steps + 1):
        time.sleep(settings.delay)
        if step == 3 and settings.fault == "raise":
            raise ArithmeticError("the toy broke")
        if step == 3 and settings.fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 3 and settings.fault == "explode":
            model.bias.data.fill_(float("nan"))
        walk["place"] += generator.normal(size=2) * 0.1
        loss = model(torch.from_numpy(walk["place"]) + torch.rand(2) * 0.1).tanh().square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(step, loss=loss.item(), **({"late": "=x,\n'y'"} if step > 6 else {}))
        if step % 2 == 0:
            run.log_eval(step, score=settings.shift + loss.item())
        run.checkpoint(step, settings.steps, score=-abs(step - 2))
    run.describe(gpu=os.environ.get("CUDA_VISIBLE_DEVICES"), span=[began, time.time()])
    run.describe(folder=str(run.path))
    score = settings.shift + 0.01 * model.bias.tanh().sum().item()
    score += load_function(settings.bonus)() if settings.bonus else 0
    score += len(Path(settings.data).read_text()) if settings.data else 0
    return {"score": float("nan") if settings.fault == "nan" else score}
