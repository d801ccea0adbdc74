"""A lab that takes milliseconds and misbehaves on request."""

import os
import signal
import time
from typing import Literal

import numpy as np

from labkit.runs import Metric, RunSettings, setting

METRICS = {"score": Metric("Score")}


class Settings(RunSettings):
    steps: int = setting(10, "Updates.", ge=1)
    shift: float = setting(0.0, "Added to the score.")
    delay: float = setting(0.0, "Seconds per update.", identity=False)
    fault: Literal["none", "raise", "nan", "killed"] = setting("none", "What goes wrong.")
    warm_start: bool = setting(False, "Start from a run with the default settings.")
    large: bool = setting(False, "Ask for a GPU.")
    data: str | None = setting(None, "A file.", file=True)


def needs(settings, seed):
    return {"base": (Settings(), seed)} if settings.warm_start else {}


def fills_gpu(settings):
    return settings.large


def train(run):
    import torch

    settings, began = run.settings, time.time()
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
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
    score = settings.shift + 0.01 * model.bias.tanh().item()
    return {"score": float("nan") if settings.fault == "nan" else score}
