"""Packing sequences so that a prefix which they share goes forward and backward once.

A row holds a tree of tokens in depth-first order, and each token attends to its ancestors only.
That gives the very outputs and gradient of separate sequences, and unlike a shared key-value cache
it works under gradient checkpointing.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

# A token's matrix products cost as much as this many attention pairs, per unit of model width.
_PAIRS_PER_WIDTH = 6
_MOST_PADDING = 128


@dataclasses.dataclass
class Row:
    tokens: list[int] = dataclasses.field(default_factory=list)
    positions: list[int] = dataclasses.field(default_factory=list)
    #: By sequence number: where each of its tokens lies in the row.
    paths: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Pack:
    """One micro-batch. The arrays are (rows, tokens)."""

    rows: Sequence[Row]
    tokens: np.ndarray
    positions: np.ndarray
    ends: np.ndarray  # one past each token's last descendant


def pack(sequences: Sequence[list[int]], width: int | None, budget: int) -> Iterator[Pack]:
    """Micro-batches of at most `budget` tokens, but for a sequence that is longer by itself.

    width: the model's, which decides when sharing pays. None shares nothing.
    """
    batch: list[Row] = []
    for row in sorted(_rows(sequences, width, budget), key=lambda row: -len(row.tokens)):
        longest = len(batch[0].tokens) if batch else 0
        if (len(batch) + 1) * longest > budget or longest - len(row.tokens) > _MOST_PADDING:
            yield _padded(batch)
            batch = []
        batch.append(row)
    if batch:
        yield _padded(batch)


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _rows(sequences: Sequence[list[int]], width: int | None, budget: int) -> list[Row]:
    rows: list[Row] = []
    previous: list[int] = []
    path = np.zeros(0, dtype=np.int64)
    for number in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[number]
        shared = shared_length(previous, sequence)
        used = len(rows[-1].tokens) if rows else 0
        grown = used + len(sequence) - shared
        # Attention is computed for all pairs in a row, masked or not.
        pays = width and grown**2 - used**2 < _PAIRS_PER_WIDTH * width * shared + len(sequence) ** 2
        if not (shared and pays and grown <= max(budget, used)):
            rows.append(Row())
            shared, used, grown = 0, 0, len(sequence)
        path = np.concatenate([path[:shared], np.arange(used, grown)])
        rows[-1].tokens += sequence[shared:]
        rows[-1].positions += range(shared, len(sequence))
        rows[-1].paths[number] = path
        previous = sequence
    return rows


def _padded(rows: Sequence[Row]) -> Pack:
    shape = (len(rows), len(rows[0].tokens))
    tokens, positions = np.zeros(shape, dtype=np.int64), np.zeros(shape, dtype=np.int64)
    ends = np.tile(np.arange(1, shape[1] + 1), (len(rows), 1))  # padding attends to itself
    for n, row in enumerate(rows):
        tokens[n, : len(row.tokens)], positions[n, : len(row.tokens)] = row.tokens, row.positions
        for path in row.paths.values():
            ends[n, path] = np.maximum(ends[n, path], path[-1] + 1)
    return Pack(rows, tokens, positions, ends)
