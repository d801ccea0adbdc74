"""Working out what there is to train, and making sure that it can be, before any of it starts."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from labkit.files import safe_name
from labkit.runs.lease import LeaseError
from labkit.runs.machine import prepare_machine
from labkit.runs.spec import RunSpec
from labkit.runs.stored import StoredRun, move_aside
from labkit.studies.origins import check_continuation
from labkit.studies.out import require_possible
from labkit.studies.plan import Plan


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    spec: RunSpec
    out: Path
    labels: Mapping[str, Any]  # study, name, and either arm and point or prerequisite

    @functools.cached_property
    def settings_text(self) -> str:
        return self.spec.settings.model_dump_json()

    @functools.cached_property
    def folder(self) -> Path:
        return self.spec.folder(self.out)

    @property
    def needs(self) -> list[Path]:
        return [spec.folder(self.out) for spec in self.spec.needs.values()]

    @property
    def kind(self) -> str:
        """What it is, less its seed. Jobs of one kind take about as long."""
        return " ".join([self.labels["study"], *self._words()])

    @property
    def title(self) -> str:
        return self.kind if "prerequisite" in self.labels else f"{self.kind} seed {self.spec.seed}"

    @property
    def tensorboard_name(self) -> str:
        # The id keeps apart the same arm under other settings.
        leaf = f"seed-{self.spec.seed}-{self.spec.id[:6]}"
        return "/".join([self.labels["study"], *map(safe_name, self._words()), leaf])

    def order(self, cores: int) -> dict[str, Any]:
        """What a worker process is sent."""
        spec = self.spec
        return {
            "lab": spec.lab.source or spec.lab.name,
            "settings": spec.settings.model_dump(mode="json"),
            "seed": spec.seed,
            "id": spec.id,
            "out": str(self.out),
            "control": {
                "labels": dict(self.labels),
                "tensorboard_name": self.tensorboard_name,
                "cores": cores,
            },
        }

    def stored(self) -> StoredRun:
        return StoredRun.of(self.spec, self.out)

    def _words(self) -> list[str]:
        labels = self.labels
        point = [f"{axis}={value}" for axis, value in labels.get("point", {}).items()]
        words = [labels["name"], labels.get("arm"), labels.get("prerequisite"), *point]
        return list(dict.fromkeys(filter(None, words)))


def jobs_of(plans: Sequence[Plan]) -> list[Job]:
    """Each distinct run once, after its prerequisites, and comparable arms together."""
    jobs: dict[Path, Job] = {}
    for plan in plans:
        out, study = plan.info.out, plan.labels
        turn = {seed: n for n, seed in enumerate(dict.fromkeys(r.spec.seed for r in plan.rows))}
        for row in sorted(plan.rows, key=lambda row: turn[row.spec.seed]):
            for name, spec in row.spec.prerequisites():
                jobs.setdefault(spec.folder(out), Job(spec, out, {**study, "prerequisite": name}))
            job = Job(row.spec, out, {**study, "arm": row.arm, "point": row.point})
            if "arm" not in jobs.setdefault(job.folder, job).labels:
                jobs[job.folder] = job
    return list(jobs.values())


def unfinished(jobs: Sequence[Job], rerun: str | None = None) -> list[Job]:
    """Those that will train. A prerequisite is wanted only while something waits for it."""
    wanted: set[Path] = set()
    chosen = []
    for job in reversed(jobs):
        run = job.stored()
        if ("arm" in job.labels or job.folder in wanted) and (
            run.state != "done" or _is_rerun(run, rerun)
        ):
            chosen.append(job)
            wanted.update(job.needs)
    return chosen[::-1]


def check_inputs(jobs: Sequence[Job]) -> list[str]:
    """Raise InputError for local input that can't be used, and return the labs' warnings."""
    warnings = [
        warning for spec in _one_seed_each(jobs) for warning in spec.lab.check(spec.settings)
    ]
    for out in {job.out for job in jobs}:
        require_possible(out)
    for job in jobs:
        check_continuation(job.spec, job.out)
    return list(dict.fromkeys(warnings))


def fetch_inputs(jobs: Sequence[Job]) -> None:
    for spec in _one_seed_each(jobs):
        prepare_machine(spec)


def make_room(jobs: Sequence[Job], rerun: str | None) -> None:
    """Move aside the folders of runs that are to start afresh."""
    # All are judged first: moving a prerequisite changes how its dependants look.
    for job in [job for job in jobs if _is_rerun(job.stored(), rerun)]:
        try:
            move_aside(job.folder)
        except LeaseError:  # another batch has just taken it
            continue


def _is_rerun(run: StoredRun, rerun: str | None) -> bool:
    if run.state in ("new", "running"):
        return False
    return rerun in ("all", run.state) or (rerun == "stale" and bool(run.stale))


def _one_seed_each(jobs: Sequence[Job]) -> Iterable[RunSpec]:
    return {(job.spec.lab.name, job.settings_text): job.spec for job in jobs}.values()
