"""Countdown puzzles: rows of `nums` and `target`, as in Jiayi-Pan/Countdown-Tasks-3to4."""

import dataclasses
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit.datasets.records import first_field, read_records
from labkit.errors import InputError

_MOST_NUMBERS = 12


@dataclasses.dataclass(frozen=True)
class Puzzle:
    nums: tuple[int, ...]
    target: int

    @property
    def needs_only_signs(self) -> bool:
        """Whether giving each number a plus or a minus solves it."""
        totals = {0}
        for number in self.nums:
            totals = {total + sign * number for total in totals for sign in (1, -1)}
        return self.target in totals


def stream_countdown(path: Path) -> Iterator[Puzzle]:
    for place, record in read_records(path, ("nums", "numbers", "target")):
        nums, target = first_field(record, "nums", "numbers"), record.get("target")
        if nums is None or target is None:
            raise InputError(
                f"{place}: it needs values for 'nums' and 'target'. Keys: {', '.join(record)}."
            )
        if isinstance(nums, str):  # "[44, 19, 35]", or NumPy's "[44 19 35]"
            nums = re.findall(r"[^\s,;|\[\]()]+", nums)
        if not isinstance(nums, list) or not 2 <= len(nums) <= _MOST_NUMBERS:
            raise InputError(f"{place}: 'nums' should be a list of 2 to {_MOST_NUMBERS} numbers.")
        numbers = tuple(_whole(number, f"{place}: 'nums'") for number in nums)
        if min(numbers) < 0:
            raise InputError(f"{place}: 'nums' holds {min(numbers)}, which is negative.")
        yield Puzzle(numbers, _whole(target, f"{place}: 'target'"))


def generated_puzzle(generator: random.Random) -> Puzzle:
    while True:
        nums = tuple(generator.randint(1, 99) for _ in range(generator.choice((3, 4))))
        target = sum(generator.choice((1, -1)) * number for number in nums)
        if 10 <= target <= 100:
            return Puzzle(nums, target)


def _whole(value: Any, place: str) -> int:
    # Not three zeros: 1.000 and 1,000 may be a thousand.
    text = str(value).strip()
    is_number = re.fullmatch(r"[+-]?\d{1,15}([.,]00?|([.,]\d+)?[eE][+-]?\d\d?)?", text)
    if not is_number or not (number := float(text.replace(",", "."))).is_integer():
        raise InputError(f"{place} holds {str(value)[:40]!r}, which is not a plain whole number.")
    return int(number)
