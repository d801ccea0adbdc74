"""Training one run in this process, from taking its lease to recording how it ended."""

import contextlib
import gc
import math
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from labkit.errors import InputError
from labkit.files import PARTIAL_PREFIX
from labkit.runs.active import Control, Paused, Run
from labkit.runs.lease import Lease, LeaseError
from labkit.runs.record import Record
from labkit.runs.spec import RunSpec
from labkit.runs.state import seed_everything
from labkit.runs.stored import State, StoredRun, read_record


def train_run(spec: RunSpec, out: Path, control: Control | None = None) -> State:
    """Train or resume a run whose prerequisites are done. 'running' means someone else has it."""
    folder = spec.folder(out)
    try:
        with Lease(folder) as lease:
            if read_record(folder).get("state") == "done":
                return "done"
            for leftover in folder.rglob(f"{PARTIAL_PREFIX}*"):
                leftover.unlink(missing_ok=True)
            with _output_to(folder / "log.txt"):
                return _attempt(spec, out, lease, control or Control())
    except LeaseError:
        return "running"
    finally:
        _release_memory()


def _release_memory() -> None:
    """The process goes on to other runs, and the GPU may go to another process."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def record_failure(spec: RunSpec, out: Path, error: str) -> None:
    """Mark a run as failed on behalf of a process that died before it could."""
    with contextlib.suppress(LeaseError, OSError), Lease(spec.folder(out)) as lease:
        if read_record(spec.folder(out)).get("state") != "done":
            Record(spec, out, lease, {}).write(state="failed", error=error)


@contextlib.contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """By descriptor: a library that kept hold of sys.stderr must not write to another run's log."""
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with path.open("ab") as log:
        for descriptor in originals:
            os.dup2(log.fileno(), descriptor)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)


def _attempt(spec: RunSpec, out: Path, lease: Lease, control: Control) -> State:
    import torch

    record = Record(spec, out, lease, control.labels)
    record.write()
    print(f"{record.fields['updated']} Attempt {record.fields['attempts']} at {spec.id}.")
    torch.set_num_threads(spec.settings.threads)
    seed_everything(spec.seed)
    run = Run(spec, out, record, control)
    try:
        metrics = _checked(_work(spec, run))
        run.write_logs()
        record.write(state="done", metrics=metrics)
    except Paused:
        record.write(state="paused")
    except LeaseError:
        raise
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        with contextlib.suppress(OSError):
            run.write_logs()  # the rows that led up to it; a resume cuts them off again
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        record.write(state="failed", error=f"{kind}{error}")
    finally:
        with contextlib.suppress(OSError):  # live curves are not worth a run
            run.close()
    print(f"{record.fields['updated']} The run is {record.fields['state']}.")
    return record.fields["state"]


def _work(spec: RunSpec, run: Run) -> Mapping[str, Any]:
    if spec.settings.evaluates and spec.settings.origin:
        source, step = spec.settings.origin
        return spec.lab.evaluate(run, StoredRun(run.path.with_name(source), spec.lab).at(step))
    return spec.lab.train(run)


def _checked(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    """None stands for 'does not apply'. NaN means that training went wrong."""
    values = {name: None if value is None else float(value) for name, value in metrics.items()}
    for name, value in values.items():
        if value is not None and not math.isfinite(value):
            raise FloatingPointError(f"the run diverged: its final {name} is {value}")
    return values
