"""From plans to trained runs: the part that a batch and a single study share."""

import dataclasses
import sys
import time
from collections.abc import Sequence

from labkit.studies import jobs
from labkit.studies.controls import Controls, available_cores
from labkit.studies.plan import Plan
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
    for out in {plan.request.out for plan in plans}:
        jobs.require_writable(out)
    jobs.fetch_inputs(chosen)
    if not in_notebook():  # there, the report shows them
        warn([notice for plan in plans for notice in plan.notices] + warnings)
    if not chosen:
        return Ending()
    jobs.make_room(chosen, controls.rerun)
    with Progress(chosen, controls.jobs or available_cores()) as progress:
        scheduler = Scheduler(chosen, controls, deadline, progress)
        scheduler.run()
    return Ending(interrupted=scheduler.interrupts > 0, failed=scheduler.failures > 0)


def warn(messages: Sequence[str]) -> None:
    for message in dict.fromkeys(messages):
        print(f"Note: {message}", file=sys.stderr)
