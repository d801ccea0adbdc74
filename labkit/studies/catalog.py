"""The notebooks and params files that ship with labkit."""

import json
from pathlib import Path

import labkit
from labkit.errors import InputError, suggestion

_PACKAGE = Path(labkit.__file__).parent
# In a wheel they are inside the package; in a checkout, beside it.
SHIPPED = _PACKAGE if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent


def study_names() -> list[str]:
    """Every study, as lab/name, with each lab's main study first."""
    paths = (SHIPPED / "notebooks").glob("*/*.ipynb")
    ordered = sorted(paths, key=lambda path: (path.parent.name, path.stem != "main", path.stem))
    return [f"{path.parent.name}/{path.stem}" for path in ordered]


def require_study(name: str, source: str) -> None:
    if name not in study_names():
        hint = suggestion(name, study_names(), "See `labkit list`.")
        raise InputError(f"{source}: there is no study '{name}'. {hint}")


def notebook_path(study: str) -> Path:
    return SHIPPED / "notebooks" / f"{study}.ipynb"


def params_path(name: str) -> Path:
    """Of a study, of a lab's `scales`, or of a ready-made variation such as rag/real_1000."""
    return SHIPPED / "params" / f"{name}.yaml"


def find_params_file(name: str) -> Path:
    """The user's file if there is one; or else the shipped one that they may mean."""
    path = Path(name).expanduser()
    shipped = params_path(name.removeprefix("params/").removesuffix(".yaml"))
    return shipped if not path.is_file() and shipped.is_file() else path


def question(study: str) -> str:
    """A study's question is its notebook's title."""
    cells = json.loads(notebook_path(study).read_text(encoding="utf-8"))["cells"]
    first = next(cell for cell in cells if cell["cell_type"] == "markdown")
    return "".join(first["source"]).splitlines()[0].lstrip("# ")
