"""Episode seeds. Each purpose has a range of its own, so none can meet another's episode."""

import numpy as np

_RANGE = 2**48  # small enough for a CSV reader's floats
_HELD_OUT, _PROBE, _SURVEY, _TRAINING = (n * _RANGE for n in range(4))


def held_out(eval_seed: int, count: int) -> list[int]:
    return [_HELD_OUT + eval_seed * 100_000 + episode for episode in range(count)]


def probe(seed_base: int, iteration: int, count: int) -> list[int]:
    return _draw(np.random.default_rng([seed_base, iteration]), _PROBE, count)


def survey(seed: int, count: int) -> list[int]:
    return _draw(np.random.default_rng([seed, _SURVEY]), _SURVEY, count)


def training(generator: np.random.Generator) -> int:
    return _draw(generator, _TRAINING, 1)[0]


def _draw(generator: np.random.Generator, first: int, count: int) -> list[int]:
    return generator.integers(first, first + _RANGE, count).tolist()
