"""The clips and the GIF that a training run leaves in media/."""

import numpy as np
import pandas as pd
from PIL import Image

from labkit.envs.fish import drawing
from labkit.labs.fish.evaluation import Episodes, replay
from labkit.runs import Run
from labkit.runs.video import write_mp4

FINAL_CLIP, SURVIVAL_GIF = "media/final.mp4", "media/survival.gif"
_GIF_FRAMES = 32


def film(run: Run, name: str, episodes: Episodes, actions: np.ndarray, index: int) -> None:
    frames = (
        drawing.draw_arena(arenas.fish[0], arenas.alive[0], arenas.predator[0], arenas.steps[0])
        for arenas in replay(episodes, actions, index)
    )
    with run.writing(name) as path:
        write_mp4(path, frames, drawing.FPS)


def reveal_survival(run: Run, train_log: pd.DataFrame) -> None:
    """The training curve, uncovered from left to right."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure((5.6, 3.2), dpi=100)
    canvas, axes = FigureCanvasAgg(figure), figure.add_axes((0.16, 0.15, 0.81, 0.8))
    steps = train_log["step"]
    (curve,) = axes.plot(steps, train_log["survival_rate"].astype(float), ".-", color="#0072B2")
    axes.set(xlabel="Iteration", ylabel="Training survival", xlim=(0, steps.max() + 1))
    axes.spines[["top", "right"]].set_visible(False)

    def picture(with_curve: bool) -> np.ndarray:
        curve.set_visible(with_curve)
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3]

    whole, empty = picture(True), picture(False)
    edges = np.linspace(axes.bbox.x0, axes.bbox.x1, _GIF_FRAMES).astype(int)
    first, *rest = (Image.fromarray(np.hstack([whole[:, :x], empty[:, x:]])) for x in edges)
    with run.writing(SURVIVAL_GIF) as path:
        milliseconds = [100] * len(rest) + [2500]
        first.save(path, save_all=True, append_images=rest, duration=milliseconds, loop=0)
