"""Functions that write numbers, durations and names as text."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

MISSING = "–"


def number(value: float | None, digits: int = 3, signed: bool = False) -> str:
    if value is None or math.isnan(value):
        return MISSING
    return f"{value:{'+' if signed else ''}z,.{digits}f}".replace("-", "−")


def mean_and_spread(mean: float | None, spread: float | None, digits: int = 3) -> str:
    if spread is None or math.isnan(spread):
        return number(mean, digits)
    return f"{number(mean, digits)} ± {number(spread, digits)}"


def interval_end(value: float, digits: int = 3) -> str:
    """Write an end of an interval. It keeps its sign, which shows whether zero lies inside."""
    text = number(abs(value), digits, signed=True)
    return text.replace("+", "−") if value < 0 else text


def interval_text(low: float, high: float, digits: int = 3) -> str:
    if math.isnan(low):
        return MISSING
    return f"[{interval_end(low, digits)}, {interval_end(high, digits)}]"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def size(count: float) -> str:
    """Write a number of bytes in kB, MB or GB."""
    unit = next((n for n in (3, 2) if count >= 1000**n), 1)
    return f"{count / 1000**unit:,.{int(count < 10 * 1000**unit)}f} {' kMG'[unit]}B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def setting_text(value: Any) -> str:
    """Write a value as it would stand in a params file."""
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def point_text(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{axis}={setting_text(value)}" for axis, value in point.items())


def label_text(arm: str, point: Mapping[str, Any]) -> str:
    return f"{arm} ({point_text(point)})" if point else arm
