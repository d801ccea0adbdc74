"""From plans to trained runs: the part that a batch and a single study share."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Sequence

from labkit.studies import jobs
from labkit.studies.controls import Controls
from labkit.studies.out import require_writable
from labkit.studies.plan import Plan
from labkit.studies.pool import LocalPool, Pool
from labkit.studies.progress import Progress, in_notebook
from labkit.studies.schedule import Scheduler


@dataclasses.dataclass(frozen=True)
class Ending:
    interrupted: bool = False
    failed: bool = False


def train_missing(plans: Sequence[Plan], controls: Controls) -> Ending:
    """Every input is checked before anything is moved aside or trained."""
    deadline = time.monotonic() + controls.seconds()
    unfinished = jobs.unfinished(jobs.jobs_of(plans), controls.rerun)
    chosen = unfinished[: controls.max_runs]
    warnings = jobs.check_inputs(unfinished)
    for out in {plan.info.out for plan in plans}:
        require_writable(out)
    if not controls.scheduler:
        jobs.fetch_inputs(chosen)
    if not in_notebook():  # there, the report shows them
        warn([notice for plan in plans for notice in plan.info.notices] + warnings)
    if not chosen:
        return Ending()
    with contextlib.closing(_pool(chosen, controls)) as pool:
        jobs.make_room(chosen, controls.rerun)
        with Progress(chosen, max(pool.slots, 1)) as progress:
            scheduler = Scheduler(chosen, pool, controls, deadline, progress)
            scheduler.run()
    return Ending(interrupted=scheduler.interrupts > 0, failed=scheduler.failures > 0)


def _pool(chosen: Sequence[jobs.Job], controls: Controls) -> Pool:
    if not controls.scheduler:
        return LocalPool(chosen, controls.jobs)
    from labkit.studies.remote.cluster import Cluster

    return Cluster(controls.scheduler, chosen, controls.jobs)


def warn(messages: Sequence[str]) -> None:
    for message in dict.fromkeys(messages):
        print(f"Note: {message}", file=sys.stderr)
