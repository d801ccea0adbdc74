"""A batch: the runs of many studies, then each study's notebook and report."""

import dataclasses
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from labkit.errors import InputError, suggestion
from labkit.labs import lab_names
from labkit.reports import folder
from labkit.reports.results import Results
from labkit.studies import catalog
from labkit.studies.cells import file_params
from labkit.studies.controls import available_cores
from labkit.studies.params import Params
from labkit.studies.plan import Plan, make_plan
from labkit.studies.request import DEFAULT_OUT, Request, target_params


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


def render_all(targets: Sequence[Target], jobs: int | None) -> Iterator[tuple[Results, str | None]]:
    """Execute each notebook over the runs that exist. Yields its results, and its error if any."""
    distinct = {target.plan.results().info.folder: target for target in targets}
    # Off the main thread nbclient leaves signals alone, so Ctrl-C still ends the batch.
    pool = ThreadPoolExecutor(jobs or available_cores())
    try:
        yield from pool.map(_render, distinct.values())
    finally:
        pool.shutdown(cancel_futures=True)
    for out in {target.plan.request.out for target in targets}:
        folder.write_index(out)


def _render(target: Target) -> tuple[Results, str | None]:
    from labkit.reports.page import write_report
    from labkit.studies.execute import execute_notebook

    results = target.plan.results()
    folder.write_tables(results)
    notebook, error = execute_notebook(target.notebook, _parameters(target))
    write_report(results, notebook, error)
    return results, error


def _parameters(target: Target) -> dict[str, Any]:
    """The request already holds whatever the notebook's own cell gives, so this replaces it all."""
    request = target.plan.request
    plain_settings = file_params(target.notebook)[-1].values["settings"]
    return {
        **dict.fromkeys(("params", "settings", "arms", "grid", "seeds")),
        **{name: request.user_settings()[name] for name in plain_settings},
        **request.as_parameters(),
        "out": request.text("out") or DEFAULT_OUT,
    }
