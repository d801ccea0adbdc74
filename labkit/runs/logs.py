"""A run's CSV logs. They reach the disk whole, together with each checkpoint."""

import csv
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from labkit.csv_text import cell, rows_text
from labkit.files import write_text


class Log:
    """Rows held as text, so that a resumed run writes the same bytes as an undisturbed one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: list[str] = ["step"]
        self._rows: list[list[str]] = []
        self._mark: dict[str, Any] | None = None

    def append(self, values: Mapping[str, Any]) -> None:
        self._columns += [name for name in values if name not in self._columns]
        self._rows.append([cell(values.get(name)) for name in self._columns])
        self._mark = None

    def write(self) -> dict[str, Any]:
        """Write the file if it is behind. Returns the mark that `cut_back` takes."""
        if self._mark is None:
            text = self._text()
            write_text(self.path, text)
            self._mark = {
                "rows": len(self._rows),
                "columns": len(self._columns),
                "sha256": _digest(text),
            }
        return self._mark

    @classmethod
    def cut_back(cls, path: Path, mark: Mapping[str, Any]) -> "Log | None":
        """The log as it was at `mark`, or None if the file no longer holds all of that."""
        csv.field_size_limit(2**31 - 1)
        try:
            with path.open(encoding="utf-8", newline="") as file:
                header, *rows = (row[: mark["columns"]] for row in csv.reader(file))
        except (FileNotFoundError, ValueError, csv.Error):
            return None
        log = cls(path)
        log._columns, log._rows = header, rows[: mark["rows"]]
        return log if _digest(log._text()) == mark["sha256"] else None

    def _text(self) -> str:
        width = len(self._columns)
        return rows_text([self._columns, *(row + [""] * (width - len(row)) for row in self._rows)])


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
