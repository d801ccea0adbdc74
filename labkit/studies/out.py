"""The results folder: where it is, and whether it can be written."""

import os
import tempfile
from pathlib import Path

from labkit.errors import InputError

DEFAULT_OUT = "results"
#: Where a relative `out` lies, if not in the working directory. On Colab it points to Drive.
HOME_VARIABLE = "LABKIT_OUT_HOME"


def out_folder(out: str | os.PathLike[str] | None) -> Path:
    home = Path(os.environ.get(HOME_VARIABLE, ""))
    return (home / Path(out or DEFAULT_OUT).expanduser()).absolute()


def require_possible(out: Path) -> None:
    """As `require_writable`, but it creates nothing."""
    nearest = next(path for path in (out, *out.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"out: cannot write to {out}: {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"out: cannot write to {out}: permission denied.")


def require_writable(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=out):
            pass
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"out: cannot write to {out}: {cause}.") from None
