"""A batch: the runs of many studies, then each study's notebook and report."""

import dataclasses
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from labkit.errors import InputError, suggestion
from labkit.labs import lab_names
from labkit.reports import folder
from labkit.reports.results import Results
from labkit.studies import catalog
from labkit.studies.cells import file_params
from labkit.studies.params import Params
from labkit.studies.plan import Plan, make_plan
from labkit.studies.request import Request, target_params


@dataclasses.dataclass(frozen=True)
class Target:
    plan: Plan
    notebook: Path


def find_targets(names: Sequence[str], options: Params) -> list[Target]:
    """Studies, labs, `all`, params files or notebooks. None means each lab's main study."""
    studies = catalog.study_names()
    expanded = []
    for name in names or [study for study in studies if study.endswith("/main")]:
        if name == "all" or name.rstrip("/") in lab_names():
            expanded += [
                s for s in studies if name == "all" or s.startswith(name.rstrip("/") + "/")
            ]
        elif "/" not in name and "." not in name and not Path(name).is_file():
            hint = suggestion(name, ["all", *lab_names(), *studies], "See `labkit list`.")
            raise InputError(f"There is no study, lab or file '{name}'. {hint}")
        else:
            expanded.append(name)
    return [_target(name, options) for name in dict.fromkeys(expanded)]


def _target(name: str, options: Params) -> Target:
    if not name.lower().endswith(".ipynb"):
        request = Request.of(target_params(name, "command line"), options)
        return Target(make_plan(request), catalog.notebook_path(request.study))
    notebook = Path(name).expanduser()
    layers = file_params(notebook)
    if not notebook.resolve().is_relative_to(catalog.SHIPPED.resolve() / "notebooks"):
        layers.insert(0, Params(name, {"name": notebook.stem}))  # not to overwrite the study's own
    return Target(make_plan(Request.of(*layers, options)), notebook)


def render(target: Target) -> tuple[Results, str | None]:
    """Execute the notebook over the runs that exist. Returns the notebook's error too, if any."""
    from labkit.reports.page import write_report
    from labkit.studies.execute import execute_notebook

    results = target.plan.results()
    folder.write_tables(results)
    request = target.plan.request
    # Whatever the notebook's own cell gives is in the request already, so all of it is replaced.
    cleared: dict[str, Any] = {
        "params": None,
        "settings": {},
        "arms": None,
        "grid": None,
        "seeds": None,
    }
    settings = {name: request.user_settings()[name] for name in _plain_settings(target.notebook)}
    parameters = (
        cleared | settings | request.as_parameters() | {"out": request.text("out") or "results"}
    )
    token = uuid.uuid4().hex
    notebook, error = execute_notebook(target.notebook, parameters, {folder.BATCH_VARIABLE: token})
    if not error and folder.read_card(results).get("finished_by") != token:
        error = "the notebook ended before its last step, report.reproduce()"
    write_report(results, notebook, error)
    return results, error


def _plain_settings(notebook: Path) -> list[str]:
    return list(file_params(notebook)[-1].values["settings"])
