"""Pictures of one arena: blue fish, grey where they died, and the red predator. +y is up."""

import functools

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from labkit.envs.fish.physics import CAPTURE_RADIUS, RADIUS

SIZE, FPS = 800, 20
_PIXELS_PER_UNIT = SIZE / 2 / (RADIUS + CAPTURE_RADIUS)
_BLUE, _RED, _GREY, _INK = (0, 114, 178), (213, 45, 32), (184, 191, 199), (31, 41, 51)
_FISH_PIXELS = 5
_TAIL_TIME = 0.25


def draw_arena(fish: np.ndarray, alive: np.ndarray, predator: np.ndarray, step: int) -> np.ndarray:
    """(800, 800, 3) uint8. The predator is drawn as large as its capture radius."""
    image = _background().copy()
    pen = ImageDraw.Draw(image)
    for place in _pixels(fish[~alive, :2]):
        pen.circle(place, _FISH_PIXELS - 1, fill=_GREY)
    pen.circle(_pixels(predator[:2]), CAPTURE_RADIUS * _PIXELS_PER_UNIT, fill=_RED)
    living = fish[alive]
    tails = _pixels(living[:, :2] - _TAIL_TIME * living[:, 2:])
    for head, tail in zip(_pixels(living[:, :2]), tails, strict=True):
        pen.line([*head, *tail], fill=_BLUE, width=3)
        pen.circle(head, _FISH_PIXELS, fill=_BLUE)
    text = f"step {step}\n{alive.sum()} of {len(alive)} alive"
    pen.text((14, 10), text, fill=_INK, font=_font())
    return np.asarray(image)


def _pixels(points: np.ndarray) -> list:
    return (SIZE / 2 + points * (_PIXELS_PER_UNIT, -_PIXELS_PER_UNIT)).tolist()


@functools.cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(24)


@functools.cache
def _background() -> Image.Image:
    image = Image.new("RGB", (2 * SIZE, 2 * SIZE), "white")  # at twice the size, for a smooth wall
    ImageDraw.Draw(image).circle(
        (SIZE, SIZE), 2 * RADIUS * _PIXELS_PER_UNIT, fill=(238, 246, 251), outline=_GREY, width=4
    )
    return image.reduce(2)
