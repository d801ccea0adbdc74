"""Products of sparse inputs and dense weights. About 10 of an observation's 113 numbers are set."""

from typing import NamedTuple

import numpy as np
from numba import njit

_FAST = {"contract", "reassoc"}


class Nonzeros(NamedTuple):
    """Row r of `inputs` is set at `columns[starts[r] : starts[r + 1]]`."""

    starts: np.ndarray
    columns: np.ndarray
    inputs: np.ndarray


def nonzeros(inputs: np.ndarray) -> Nonzeros:
    flat = np.ascontiguousarray(inputs, np.float32).reshape(-1, inputs.shape[-1])
    starts, columns = np.zeros(len(flat) + 1, np.uint32), np.empty(flat.size, np.uint16)
    _find(flat.view(np.uint32), starts, columns)
    return Nonzeros(starts, columns, flat)


@njit(cache=True)
def _find(bits: np.ndarray, starts: np.ndarray, columns: np.ndarray) -> None:
    count = np.uint64(0)
    for row in range(len(bits)):
        for column in range(bits.shape[1]):
            columns[count] = column  # overwritten unless it counts: a branch would mispredict
            count += np.uint64(bits[row, column] != 0)
        starts[row + 1] = count


@njit(cache=True, fastmath=_FAST)
def sparse_forward(
    starts: np.ndarray,
    columns: np.ndarray,
    inputs: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    outputs: np.ndarray,
) -> None:
    learners, batch, width = outputs.shape
    for n in range(learners):
        for row in range(batch):
            for unit in range(width):
                outputs[n, row, unit] = bias[n, 0, unit]
            for entry in range(starts[n * batch + row], starts[n * batch + row + 1]):
                column = columns[entry]
                value = inputs[n * batch + row, column]
                for unit in range(width):
                    outputs[n, row, unit] += value * weight[n, column, unit]


@njit(cache=True, fastmath=_FAST)
def sparse_backward(
    starts: np.ndarray,
    columns: np.ndarray,
    inputs: np.ndarray,
    upstream: np.ndarray,
    gradient: np.ndarray,
) -> None:
    learners, batch, width = upstream.shape
    for n in range(learners):
        for row in range(batch):
            for entry in range(starts[n * batch + row], starts[n * batch + row + 1]):
                column = columns[entry]
                value = inputs[n * batch + row, column]
                for unit in range(width):
                    gradient[n, column, unit] += value * upstream[n, row, unit]
