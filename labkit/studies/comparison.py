"""`compare`: any stored runs of one lab, as the arms of one report."""

import dataclasses
import functools
import os
from collections.abc import Sequence

from labkit.errors import InputError
from labkit.reports.folder import write_tables
from labkit.reports.results import Results, Row, StudyInfo
from labkit.reports.text import listed
from labkit.studies import catalog
from labkit.studies.arrivals import take_in
from labkit.studies.lookup import find_runs
from labkit.studies.out import DEFAULT_OUT, out_folder, require_writable
from labkit.studies.plan import report_folder
from labkit.studies.rendering import Target, draw_figures


def compare(
    runs: Sequence[str | os.PathLike[str]],
    *,
    out: str | os.PathLike[str] | None = None,
    name: str | None = None,
) -> Results:
    """Each RUN, with its seeds, becomes an arm. The first is the baseline. Writes the tables."""
    target = comparison(runs, out, name)
    results = target.results()
    write_tables(results)
    return dataclasses.replace(results, draw=functools.partial(draw_figures, target))


def comparison(
    runs: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str] | None, name: str | None
) -> Target:
    references = [
        os.fspath(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)
    ]
    folder = out_folder(out)
    take_in(folder)
    if not references:
        raise InputError("compare: name at least one run.")
    found = [find_runs(reference, folder) for reference in references]
    labs = list(dict.fromkeys(run.lab.name for named in found for run in named.runs))
    if len(labs) > 1:
        raise InputError(f"compare: the runs must be of one lab, but are of {listed(labs)}.")
    if len({named.reference for named in found}) < len(found):
        raise InputError("compare: a run is named twice.")
    if any(run.pinned_step for named in found for run in named.runs):
        raise InputError(
            "compare: it takes whole runs. Score RUN@STEP with `labkit evaluate` first."
        )
    labels = [named.label for named in found]
    arms = [
        named.label + f" {named.runs[0].id[:6]}" * (labels.count(named.label) > 1)
        for named in found
    ]
    rows = [Row(arm, {}, run) for arm, named in zip(arms, found, strict=True) for run in named.runs]
    study, ids = f"{labs[0]}/compare", [[row.arm, row.run.id] for row in rows]
    info = StudyInfo(
        study=study,
        question=f"How do {listed(arms)} compare?" if len(arms) > 1 else f"How did {arms[0]} do?",
        scale="",
        name=name or "",
        notes=[],
        notices=[],
        parameters={"runs": references} | ({"name": name} if name else {}),
        arms=arms,
        out=folder,
        folder=report_folder(folder, study, name or "", "", ids),
    )
    require_writable(folder)
    results = Results(info, found[0].runs[0].lab, rows)
    parameters = {**info.parameters, "out": os.fspath(out or DEFAULT_OUT)}
    return Target(lambda: results, catalog.notebook_path(catalog.COMPARE), parameters, retitle=True)
