"""Runs as `labkit plan` and `labkit status` list them."""

import contextlib
import dataclasses
import functools
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from labkit.errors import InputError
from labkit.labs import find_lab
from labkit.reports.text import counted, duration, size
from labkit.runs.provenance import code_digest
from labkit.runs.stored import StoredRun, state_of, why_stale
from labkit.studies import estimates, jobs
from labkit.studies.arrivals import take_in
from labkit.studies.controls import available_cores
from labkit.studies.lookup import stored_records
from labkit.studies.out import out_folder
from labkit.studies.plan import Plan


@dataclasses.dataclass(frozen=True)
class Listing:
    entries: list[dict[str, Any]]  # prerequisites first
    outlook: str  # what is left to do
    notes: list[str]


def planned(plans: Sequence[Plan], measure: bool, slots: int | None) -> Listing:
    every = jobs.jobs_of(plans)
    unfinished = jobs.unfinished(every)
    notes = [notice for plan in plans for notice in plan.info.notices]
    notes += jobs.check_inputs(unfinished)
    whole = estimates.from_similar(unfinished) | (estimates.measured(unfinished) if measure else {})
    left = {job.folder: estimates.left_of(job, found) for job, found in whole.items()}

    def entry(run: StoredRun, labels: Mapping[str, Any]) -> dict[str, Any]:
        known = {"id": run.id, "lab": run.lab.name, "seed": run.seed}
        known["settings"] = run.settings.model_dump(mode="json")
        found = left.get(run.path)
        return _entry(run.record | known | {"labels": labels}, run.state, run.stale) | {
            "estimated_seconds": round(found.seconds, 1) if found else None,
            "estimated_bytes": round(found.bytes) if found else None,
        }

    entries = [entry(job.stored(), job.labels) for job in every if "prerequisite" in job.labels]
    for plan in plans:
        for row in plan.results().rows:
            entries.append(entry(row.run, {**plan.labels, "arm": row.arm, "point": row.point}))
    if left:
        out = plans[0].info.out
        free = shutil.disk_usage(next(path for path in (out, *out.parents) if path.exists())).free
        if sum(found.bytes for found in left.values()) > free:
            notes.append(f"The runs may not fit: the disk of {out} has {size(free)} free.")
    outlook = _outlook(len(unfinished), list(left.values()), slots or available_cores(), measure)
    return Listing(entries, outlook, notes)


def stored(out: str | None) -> list[dict[str, Any]]:
    """It imports no user's lab: a run's record is enough."""
    folder = out_folder(out)
    if out and not folder.is_dir():
        raise InputError(f"--out: there is no folder '{out}'.")
    take_in(folder)
    code = functools.cache(_todays_code)
    return [
        _entry(
            record,
            state_of(path, record),
            why_stale(path, record, code(record["lab"], record.get("lab_file"))),
        )
        for path, record in stored_records(folder).items()
    ]


def _todays_code(lab: str, file: str | None) -> str | None:
    with contextlib.suppress(InputError, OSError):
        return code_digest(Path(file).expanduser() if file else find_lab(lab).file)
    return None


def _outlook(count: int, known: Sequence[estimates.Estimate], slots: int, measured: bool) -> str:
    text, unknown = f"{count:,} to train.", count - len(known)
    if known:
        work = sum(found.seconds for found in known)
        wait = max(work / slots, *(found.seconds for found in known))
        which = "Those with an estimate take" if unknown else "They take"
        text += (
            f" {which} about {duration(wait)} with {counted(slots, 'job')} "
            f"({duration(work)} of work), and {size(sum(found.bytes for found in known))} of disk."
        )
    if unknown:
        remedy = "`labkit plan --measure` tries a few steps of each."
        text += f" No estimate for {unknown:,}: " + (
            "a run can be measured once its prerequisites are done."
            if measured
            else f"no similar run has finished. {remedy}"
        )
    return text


def _entry(record: Mapping[str, Any], state: str, stale: str | None) -> dict[str, Any]:
    labels = record["labels"]
    return {
        "id": record["id"],
        "lab": record["lab"],
        "study": labels.get("study"),
        "name": labels.get("name") or None,
        "arm": labels.get("arm"),
        "prerequisite": labels.get("prerequisite"),
        "point": labels.get("point", {}),
        "seed": record["seed"],
        "state": state,
        "stale": bool(stale),
        "step": record.get("step", 0),
        "total": record.get("total"),
        "error": record.get("error") if state == "failed" else None,
        "settings": record["settings"],
    }
