"""Streaming records from JSON, JSON Lines, Parquet or CSV, gzipped or not, by any extension."""

import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from labkit.datasets.tables import table_records
from labkit.errors import InputError
from labkit.user_text import UserText

_BLOCK = 1 << 20
_LARGEST_RECORD = 64 * _BLOCK
# The mark is here too because files joined with `cat` have one at each seam.
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_OPENS_AS_JSON = re.compile(rb'[\s\xef\xbb\xbf\xfe\xff]*(\Z|\{|\[\s*(\Z|[\[\]{"\d]))')


def read_records(path: Path, columns: Collection[str] = ()) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (place, record), where the place names the file and the record for error messages.

    Keys are in lower case. Given `columns`, by which its header is found, it may be a CSV table.
    """
    count = 0
    try:
        with _open_bytes(path) as file:
            for count, (line, record) in enumerate(_records(file, path, columns), start=1):
                place = f"{path}, record {count}" + (f" (line {line})" if line > 1 else "")
                if not isinstance(record, Mapping):
                    raise InputError(f"{place}: expected an object with named fields.")
                yield place, {str(key).strip().lower(): value for key, value in record.items()}
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{path}: the gzip file is cut off or damaged.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}.") from None
    if not count:
        raise InputError(f"{path}: the file is empty: it holds no records.")


def first_field(record: Mapping[str, Any], *names: str) -> Any:
    """The value under the first of `names` that has one, or None."""
    return next((record[name] for name in names if record.get(name) is not None), None)


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def _records(file: IO[bytes], path: Path, columns: Collection[str]) -> Iterator[tuple[int, Any]]:
    start = file.read(4096)
    file.seek(0)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(
            f"{path}: this is a Git LFS pointer, not the data. Fetch it with `git lfs pull`."
        )
    if start.startswith(b"PAR1"):
        return _parquet_records(file, path)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path}: this is a workbook or a zip. Save it as CSV, or unpack it.")
    text = UserText(file, path)
    if columns and not _OPENS_AS_JSON.match(start.replace(b"\0", b"")):
        return table_records(text, path, columns)
    return _json_records(text, path)


def _parquet_records(file: IO[bytes], path: Path) -> Iterator[tuple[int, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=512):
            for record in batch.to_pylist():
                yield 0, record
    except pyarrow.ArrowException:
        raise InputError(f"{path}: the Parquet file is cut off or damaged.") from None


def _json_records(file: IO[str], path: Path) -> Iterator[tuple[int, Any]]:
    """The items of a JSON list, or a series of JSON objects, a block at a time."""
    decoder = json.JSONDecoder()
    text, position, line = "", 0, 1
    in_list = False
    while True:
        start = _BETWEEN_RECORDS.match(text, position).end()  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        position = start
        if position == len(text):
            text, position = file.read(_BLOCK), 0
            if not text:
                break
        elif text[position] == ("]" if in_list else "["):
            in_list = not in_list
            position += 1
        else:
            try:
                record, position = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                if len(text) - start < _LARGEST_RECORD and (more := file.read(_BLOCK)):
                    text, position = text[start:] + more, 0
                    continue
                raise _json_error(path, line + text.count("\n", start, error.pos), error) from None
            yield line, record
            line += text.count("\n", start, position)
    if in_list:
        raise InputError(f"{path}, line {line}: the file is cut off: its list is never closed.")


def _json_error(path: Path, line: int, error: json.JSONDecodeError) -> InputError:
    if error.msg.startswith("Unterminated") or not error.doc[error.pos :].strip():
        return InputError(f"{path}, line {line}: the file is cut off in the middle of a record.")
    found = error.doc[error.pos : error.pos + 20]
    return InputError(f"{path}, line {line}: not valid JSON or JSON Lines at {found!r}.")
