"""CSV in which text stays text: a spreadsheet never runs a cell as a formula."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from labkit.files import write_text

# Apostrophes before the sign match too, so that removing the guard is exact.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def cell(value: Any) -> str:
    """One value as CSV text. Text that looks like a formula gets a leading apostrophe."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or value is pd.NA or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, str) and _FORMULA.match(value):
        return "'" + value
    return str(value)


def rows_text(rows: Iterable[Sequence[str]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue()


def write_csv(path: Path, table: pd.DataFrame) -> None:
    rows = [table.columns, *table.itertuples(index=False)]
    write_text(path, rows_text([cell(value) for value in row] for row in rows))


def read_csv(path: Path, text: Sequence[str] = ()) -> pd.DataFrame:
    """What `write_csv` wrote, or an empty table. Columns in `text` are never read as numbers."""
    try:
        table = pd.read_csv(
            path,
            dtype=dict.fromkeys(text, str),
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    except (FileNotFoundError, pd.errors.EmptyDataError):
        return pd.DataFrame()
    for name in table.columns:
        if not pd.api.types.is_numeric_dtype(table[name]):
            table[name] = table[name].map(_unguard)
    return table


def _unguard(value: Any) -> Any:
    guarded = isinstance(value, str) and value.startswith("'") and _FORMULA.match(value)
    return value[1:] if guarded else value
