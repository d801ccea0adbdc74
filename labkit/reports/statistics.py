"""Paired differences, with intervals that cover seeds and, where seeds share them, test items."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import stdtrit

ALPHA = 0.05


@dataclasses.dataclass(frozen=True)
class Scores:
    """A metric by seed, and, if all seeds share their test items, by item (rows) and seed."""

    by_seed: "pd.Series[float]"
    by_item: pd.DataFrame | None = None


@dataclasses.dataclass(frozen=True)
class Difference:
    mean: float
    seeds: int
    items: int  # 0 where only seeds are covered
    errors: Sequence[tuple[float, int]]  # each source of chance: standard error, degrees of freedom

    def interval(self, comparisons: int = 1) -> tuple[float, float] | None:
        """95%, with Bonferroni's adjustment for `comparisons`. None with fewer than two seeds.

        Each source gets its own Student-t margin, and margins add in squares. That errs on the wide
        side. Pooling degrees of freedom (Satterthwaite) does not: with three seeds, in simulation,
        it claimed false differences at more than twice the stated rate.
        """
        if self.seeds < 2:
            return None
        level = 1 - ALPHA / comparisons / 2
        margin = math.hypot(*(stdtrit(freedom, level) * error for error, freedom in self.errors))
        return self.mean - margin, self.mean + margin

    def sign(self, comparisons: int = 1) -> int | None:
        """1 or -1 if the interval leaves out zero, 0 if not, and None if there is no interval."""
        interval = self.interval(comparisons)
        if interval is None:
            return None
        rounding = 1e-12
        return int(interval[0] > rounding) - int(interval[1] < -rounding)


def paired_difference(scores: Scores, reference: Scores) -> Difference:
    """`scores` less `reference`, over the seeds that both have."""
    by_seed = (scores.by_seed - reference.by_seed).dropna()
    errors = [_standard_error(by_seed)]
    items = 0
    if scores.by_item is not None and reference.by_item is not None and len(by_seed):
        ours, theirs = (s[by_seed.index].mean(axis=1) for s in (scores.by_item, reference.by_item))
        items = min(len(ours), len(theirs))
        if set(ours.index) == set(theirs.index):
            errors.append(_standard_error(ours - theirs))
        else:
            errors += [_standard_error(ours), _standard_error(theirs)]
    return Difference(float(by_seed.mean()), len(by_seed), items, errors)


def _standard_error(values: "pd.Series[float]") -> tuple[float, int]:
    if len(values) < 2:
        return math.inf, 1
    return float(np.std(values.to_numpy(), ddof=1)) / math.sqrt(len(values)), len(values) - 1
