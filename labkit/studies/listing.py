"""Runs as `labkit plan` and `labkit status` list them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from labkit.errors import InputError
from labkit.labs import find_lab, lab_names
from labkit.runs.stored import RECORD, StoredRun
from labkit.studies import jobs
from labkit.studies.plan import Plan
from labkit.studies.request import DEFAULT_OUT


def planned(plans: Sequence[Plan]) -> tuple[list[dict[str, Any]], int, list[str]]:
    """The plans' entries, prerequisites first; how many runs would train; and any warnings."""
    every = jobs.jobs_of(plans)
    unfinished = jobs.unfinished(every)
    notes = [notice for plan in plans for notice in plan.notices] + jobs.check_inputs(unfinished)
    entries = [_entry(job.stored(), job.labels) for job in every if "prerequisite" in job.labels]
    for plan in plans:
        for row in plan.results().rows:
            labels = {"study": plan.request.study, "arm": row.arm, "point": row.point}
            entries.append(_entry(row.run, labels))
    return entries, len(unfinished), notes


def stored(out: str | None) -> list[dict[str, Any]]:
    folder = Path(out or DEFAULT_OUT).expanduser()
    if out and not folder.is_dir():
        raise InputError(f"--out: there is no folder '{out}'.")
    runs = [
        StoredRun(record.parent, lab)
        for name in lab_names()
        if (folder / "runs" / name).is_dir()
        for lab in [find_lab(name)]
        for record in (folder / "runs" / name).glob(f"*/{RECORD}")
    ]
    readable = sorted((run for run in runs if run.record), key=lambda run: run.record["started"])
    return [_entry(run, run.record["labels"], run.record["settings"]) for run in readable]


def _entry(
    run: StoredRun, labels: Mapping[str, Any], settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    return {
        "id": run.id,
        "lab": run.lab.name,
        "study": labels.get("study"),
        "arm": labels.get("arm"),
        "prerequisite": labels.get("prerequisite"),
        "point": labels.get("point", {}),
        "seed": run.seed,
        "state": run.state,
        "stale": bool(run.stale),
        "step": run.record.get("step", 0),
        "total": run.record.get("total"),
        "error": run.error,
        "settings": settings or run.settings.model_dump(mode="json"),
    }
