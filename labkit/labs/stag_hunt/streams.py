"""A run's random streams. Evaluation never draws from training's, so its episodes are fresh."""

import zlib

import numpy as np


def stream(seed: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode())])
