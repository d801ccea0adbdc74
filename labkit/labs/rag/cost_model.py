"""Fitting the seconds that an answer is charged to timed calls."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import nnls


class Amounts(NamedTuple):
    """What a call is charged for. Each has a setting: cost_per_prompt_token, and so on."""

    prompt_tokens: int
    new_tokens: int
    reranked_passages: int


def fit_cost_model(calls: pd.DataFrame, where: str) -> str:
    """Settings to paste into a params file. `calls` has `seconds` and the fields of `Amounts`."""
    amounts = calls[list(Amounts._fields)].assign(calls=1)
    # One that never varied can't be told from the cost of a call.
    steady = [name for name in Amounts._fields if amounts[name].nunique() == 1]
    amounts, seconds = amounts.drop(columns=steady), calls["seconds"].to_numpy()
    costs, residual = nnls(amounts.to_numpy(dtype=float), seconds)
    explained = 1 - residual**2 / max(np.var(seconds) * len(seconds), 1e-12)
    lines = [f"# The cost model, fitted to {len(calls)} calls {where}; R squared {explained:.2f}"]
    if steady:
        lines.append(f"# Never varied, so they count in cost_per_call: {', '.join(steady)}")
    fitted = dict.fromkeys(steady, 0.0) | dict(zip(amounts, costs, strict=True))
    lines.append("settings:")
    for name in ("calls", *Amounts._fields):
        cost = np.format_float_positional(fitted[name], 2, fractional=False, trim="0")
        lines.append(f"  cost_per_{name.removesuffix('s')}: {cost}")
    return "\n".join(lines)
