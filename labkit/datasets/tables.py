"""Records from a CSV table, whatever its separator and whatever stands above its header."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from labkit.errors import InputError

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 30
_LARGEST_CELL = 1 << 26
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)


def table_records(
    file: IO[str], path: Path, columns: Collection[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield (line, record). The header is the first line that names two of `columns`."""
    csv.field_size_limit(max(csv.field_size_limit(), _LARGEST_CELL))
    header_line, separator, header = _header(file, path, columns)
    rows = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line = header_line + rows.line_num + 1
        try:
            row = next(rows, None)
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: a quoted cell is broken or cut off ({error})."
            ) from None
        if row is None:
            return
        cells = [cell.strip() for cell in row]
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: it has more cells than the header. Put quotes around a "
                f"cell that holds {separator!r}."
            )
        if broken := next(filter(_SPREADSHEET_ERROR.fullmatch, cells), None):
            raise InputError(f"{path}, line {line}: a cell holds the spreadsheet error {broken}")
        if _TOTAL.fullmatch(next(filter(None, cells), "")):
            raise InputError(f"{path}, line {line}: this looks like a row of totals. Remove it.")
        if any(cells) and [cell.lower() for cell in cells] != header:  # joined files repeat it
            yield line, {name: cell for name, cell in zip(header, cells, strict=False) if cell}


def _header(file: IO[str], path: Path, columns: Collection[str]) -> tuple[int, str, list[str]]:
    for line, text in enumerate(itertools.islice(file, _LINES_ABOVE_HEADER), start=1):
        for separator in _SEPARATORS:
            cells = next(
                csv.reader([text[:10_000]], delimiter=separator, skipinitialspace=True), []
            )
            names = [cell.strip().lower() for cell in cells]
            known = [name for name in names if name in columns]
            if len(set(known)) < len(known):
                raise InputError(f"{path}, line {line}: the header repeats a column.")
            if len(known) >= 2:
                return line, separator, names
    raise InputError(
        f"{path}: not JSON, JSON Lines or Parquet, nor a table whose header names two of these "
        f"columns: {', '.join(columns)}."
    )
