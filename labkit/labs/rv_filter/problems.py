"""Splitting a task's problems by content, so that training never meets a held-out one."""

import dataclasses
import hashlib
import itertools
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from labkit.errors import InputError

_FIRST_VALIDATION_SEED = 123
_MOST_DRAWS_EACH = 20

#: What makes two problems the same. Its `repr` is the same in every process.
Key = Callable[[Any], Hashable]


@dataclasses.dataclass(frozen=True)
class Problems:
    """The held-out problems are the same for every seed."""

    validation: Sequence[Any]
    fresh: Sequence[Any]  # met once, by the checkpoint that validated best
    draw: Callable[[random.Random], Any]  # a training problem


def split_generated(generate: Callable[[random.Random], Any], key: Key, count: int) -> Problems:
    held_out: dict[Hashable, Any] = {}
    for seed in range(
        _FIRST_VALIDATION_SEED, _FIRST_VALIDATION_SEED + 2 * count * _MOST_DRAWS_EACH
    ):
        problem = generate(random.Random(seed))
        held_out.setdefault(key(problem), problem)
        if len(held_out) == 2 * count:
            break
    else:
        raise InputError(f"val_problems: the task has too few distinct problems for {count}.")

    def draw(generator: random.Random) -> Any:
        while key(problem := generate(generator)) in held_out:
            pass
        return problem

    # The commonest problems turn up first, so dealing in turn keeps the two sets alike.
    problems = list(held_out.values())
    return Problems(problems[::2], problems[1::2], draw)


def split_rows(rows: Iterable[Any], key: Key, count: int, source: str) -> Problems:
    """The split does not depend on the rows' order."""
    alike: dict[bytes, list[Any]] = {}
    for row in rows:
        alike.setdefault(_digest(key(row)), []).append(row)
    if len(alike) <= 2 * count:
        advice = (
            f"Set val_problems to at most {len(alike) // 3}, or give" if len(alike) >= 6 else ""
        )
        raise InputError(
            f"{source} has {len(alike):,} distinct problems, too few to hold out {count} for "
            f"validation and {count} fresh ones, and train on the rest. {advice or 'Give'} a "
            "larger file."
        )
    families = [sorted(alike[digest], key=_digest) for digest in sorted(alike)]
    held_out = [family[0] for family in families[: 2 * count]]
    training = list(itertools.chain.from_iterable(families[2 * count :]))
    return Problems(held_out[::2], held_out[1::2], lambda generator: generator.choice(training))


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()
