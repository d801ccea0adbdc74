"""Writing files atomically, and digesting content."""

import contextlib
import functools
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PARTIAL_PREFIX = ".partial-"


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same extension, which replaces `path` once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, default=_from_numpy) + "\n")


def _from_numpy(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} cannot be stored as JSON")


def read_json(path: Path) -> Any:
    """The file's value, or None if it is missing or cut off."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def safe_name(text: object, limit: int = 60) -> str:
    """`text` as one harmless file name. Letters of any script stay."""
    return re.sub(r"[^\w.=+-]+", "_", str(text))[:limit].strip("._") or "_"


def is_plain_relative(name: str) -> bool:
    """Whether a path from another machine stays inside the folder that it is joined to."""
    return "\\" not in name and ":" not in name and not {"", ".", ".."} & {*name.split("/")}


def value_digest(value: Any) -> str:
    """SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_digest(path: Path) -> str:
    """SHA-256 of a file, or of a folder's visible files. Remembered until they change."""
    if path.is_dir():
        names = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
        visible = (name for name in names if not any(part[0] == "." for part in name.parts))
        return value_digest({name.as_posix(): content_digest(path / name) for name in visible})
    status = path.stat()
    return _remembered_digest(path.resolve(), status.st_size, status.st_mtime_ns)


@functools.cache
def _remembered_digest(path: Path, size: int, modified: int) -> str:
    return file_digest(path)
