"""Finding a notebook's parameters, in a running kernel or in its file."""

import ast
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from labkit.errors import InputError
from labkit.studies.out import DEFAULT_OUT
from labkit.studies.params import KEYS, Params
from labkit.studies.request import DEFAULT_SCALE

_INJECTED = "# Parameters\n"  # how papermill's cell begins


def kernel_params() -> list[Params]:
    """From the latest parameters cell that has run, and the cell that papermill put after it.

    The history names them; a look at the globals could not, on a second Run All.
    """
    from IPython.core.getipython import get_ipython

    shell: Any = get_ipython()
    history: Sequence[str] = shell.history_manager.input_hist_parsed if shell else []
    for index in reversed(range(len(history))):
        names = _assignments(history[index])
        is_parameters = isinstance(names.get("study"), ast.Constant) or {"study", "scale"} <= {
            *names
        }
        next_to_injected = index and "study" in _assignments(history[index - 1])
        if is_parameters and not (history[index].startswith(_INJECTED) and next_to_injected):
            following = history[index + 1] if index + 1 < len(history) else ""
            injected = _assignments(following) if following.startswith(_INJECTED) else {}
            values = {
                name: shell.user_ns.get(name)
                for name in (*names, *injected)
                if not name.startswith("PAPERMILL_")
            }
            return _as_params("notebook parameters", values, chosen=list(injected))
    raise InputError(
        "Study.from_notebook() found no parameters cell. First run the one that sets `study`."
    )


def file_params(path: Path) -> list[Params]:
    try:
        cells = json.loads(path.read_text(encoding="utf-8-sig"))["cells"]
        tagged = [cell for cell in cells if "parameters" in cell["metadata"].get("tags", [])]
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path}: not a Jupyter notebook.") from None
    if not tagged:
        raise InputError(f"{path}: no cell has the tag 'parameters'.")
    values = {}
    for name, expression in _assignments("".join(tagged[0]["source"])).items():
        try:
            values[name] = ast.literal_eval(expression)
        except ValueError:
            raise InputError(f"{path}: {name}: a parameters cell holds literals only.") from None
    return _as_params(str(path), values, chosen=[])


def _assignments(source: str) -> dict[str, ast.expr]:
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return {}
    return {
        target.id: statement.value
        for statement in statements
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if isinstance(target, ast.Name)
    }


def _as_params(source: str, values: Mapping[str, Any], chosen: Sequence[str]) -> list[Params]:
    """Names that aren't parameters count as settings. `chosen` were passed on purpose."""
    given = {name: value for name, value in values.items() if name in KEYS}
    for key, default in (("scale", DEFAULT_SCALE), ("out", DEFAULT_OUT)):
        if given.get(key) == default and key not in chosen:  # so that a params file can say
            del given[key]
    extra = {name: value for name, value in values.items() if name not in KEYS}
    return [Params.of(source, given), Params.of(source, {"settings": extra})]
