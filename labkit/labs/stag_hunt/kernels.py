"""Loops over small arrays, where a compiled loop beats a dozen torch calls."""

import numpy as np
from numba import njit


def sample_actions(
    logits: np.ndarray, masks: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A legal action for each row of logits, and its log-probability."""
    shape, count = logits.shape[:-1], logits.shape[-1]
    flat = np.ascontiguousarray(logits).reshape(-1, count)
    actions, log_probs = np.zeros(len(flat), np.int64), np.zeros(len(flat), np.float32)
    legal = np.ascontiguousarray(masks).reshape(flat.shape)
    _sample(flat, legal, rng.random(len(flat)), actions, log_probs)
    return actions.reshape(shape), log_probs.reshape(shape)


@njit(cache=True)
def _sample(
    logits: np.ndarray,
    masks: np.ndarray,
    draws: np.ndarray,
    actions: np.ndarray,
    log_probs: np.ndarray,
) -> None:
    count = logits.shape[1]
    weights = np.empty(count)
    for row in range(len(logits)):
        highest, total = np.float32(-np.inf), 0.0
        for action in range(count):
            if masks[row, action]:
                highest = max(highest, logits[row, action])
        for action in range(count):
            weights[action] = np.exp(logits[row, action] - highest) if masks[row, action] else 0
            total += weights[action]
        left = draws[row] * total
        for action in range(count):
            if masks[row, action]:
                actions[row] = action
                left -= weights[action]
                if left < 0:
                    break
        log_probs[row] = logits[row, actions[row]] - highest - np.log(total)
