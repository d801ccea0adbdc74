"""A run while it trains: all that a lab's `train` gets from the kit."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from labkit.csv_text import write_csv
from labkit.files import atomic_path
from labkit.runs.checkpoints import Checkpoint, Checkpoints
from labkit.runs.logs import Log
from labkit.runs.record import Record
from labkit.runs.scalars import Scalars
from labkit.runs.spec import RunSpec
from labkit.runs.state import GlobalGenerators, get_state, set_state
from labkit.runs.stored import StoredRun

_GENERATORS = "global_generators"


class Paused(BaseException):
    """Unwinds `train` after a checkpoint. Not an Exception, so that no lab catches it."""


@dataclasses.dataclass
class Control:
    """How whoever started a run steers and watches it."""

    stop: threading.Event = dataclasses.field(default_factory=threading.Event)
    on_progress: Callable[[int, int], None] = lambda step, total: None
    labels: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tensorboard_name: str = ""
    cores: int = 1


class Run:
    """A lab builds its models, calls `resume`, then loops: update, `log`, `checkpoint`."""

    def __init__(self, spec: RunSpec, out: Path, record: Record, control: Control) -> None:
        self.id = spec.id
        self.settings: Any = spec.settings
        self.seed = spec.seed
        self.path = spec.folder(out)
        self.needs = {name: StoredRun.of(needed, out) for name, needed in spec.needs.items()}
        #: Idle cores that it may use, but only for work whose result doesn't depend on how many.
        self.cores = control.cores
        self._record = record
        self._control = control
        self._checkpoints = Checkpoints(self.path)
        self._holders: dict[str, Any] | None = None
        self._logs: dict[str, Log] = {}
        self._scalars: Scalars | None = None
        self._scalars_folder = out / "tensorboard" / (control.tensorboard_name or spec.id)
        self._resumed_step = 0
        self._saved_at = time.monotonic()

    @property
    def device(self) -> str:
        """'cuda' or 'cpu', from the setting `device`. A run that never asks is a CPU run."""
        import torch

        if self.settings.device == "cpu":
            return "cpu"
        if torch.cuda.is_available():
            self._record.fields["device"] = f"cuda ({torch.cuda.get_device_name()})"
            return "cuda"
        if self.settings.device == "cuda":
            raise RuntimeError("The setting device is 'cuda', but torch finds no GPU.")
        return "cpu"

    @property
    def cpu_seconds(self) -> float:
        """This run's own CPU time so far, summed over resumes."""
        return self._record.cpu_seconds

    def resume(self, **holders: Any) -> int:
        """Name what checkpoints hold, restore it from the newest valid one, and return its step.

        A holder has `state_dict` and `load_state_dict`, or is a NumPy or torch generator, or a
        dict, which is updated in place. Call this once: after building them, before any logging.
        """
        if self._holders is not None or self._logs:
            raise RuntimeError("Call run.resume() once, before logging anything.")
        self._holders = {**holders, _GENERATORS: GlobalGenerators()}
        for checkpoint in self._checkpoints.newest_first():
            if self._restore(checkpoint, self._holders):
                print(f"Resumed from step {checkpoint.step}.")
                break
            print(f"Passed over the checkpoint at step {checkpoint.step}: it or a log is damaged.")
        self._record.lease.check()
        self._checkpoints.remove_after(self._resumed_step or -1)
        for name in self._record.fields["logs"]:
            if name not in self._logs:
                (self.path / f"{name}.csv").unlink(missing_ok=True)
        self._saved_at = time.monotonic()
        return self._resumed_step

    def log(self, step: int, /, **values: Any) -> None:
        """Add a row to train_log.csv."""
        self.log_to("train_log", step, **values)
        if scalars := self._open_scalars():
            scalars.add("train", step, values)

    def log_eval(self, step: int, /, **values: Any) -> None:
        """Add a row to eval_log.csv."""
        self.log_to("eval_log", step, **values)
        if scalars := self._open_scalars():
            scalars.add("eval", step, values)
            scalars.flush()

    def log_to(self, name: str, step: int, /, **values: Any) -> None:
        """Add a row to <name>.csv, a log of the lab's own."""
        if name not in self._logs:
            self._logs[name] = Log(self.path / f"{name}.csv")
        self._logs[name].append({"step": step, **values})

    def checkpoint(self, step: int, total: int, *, score: float | None = None) -> None:
        """Call between updates, with `step` of `total` done.

        Reports progress, and saves when it is time to, at `total`, and when `score` is the highest
        yet. If the run has been asked to stop, it saves and does not return.
        """
        if self._holders is None:
            raise RuntimeError("Call run.resume() before run.checkpoint().")
        step, total = int(step), int(total)
        first_report = self._record.fields["total"] is None
        self._record.fields.update(step=step, total=total)
        if first_report:
            self._record.write()
        self._control.on_progress(step, total)
        if self._scalars:
            self._scalars.flush()
        stopping = self._control.stop.is_set() and step < total
        due = time.monotonic() - self._saved_at >= self.settings.checkpoint_seconds
        if step and (stopping or due or step >= total or self._is_best(score)):
            marks = self.write_logs()
            states = {name: get_state(holder) for name, holder in self._holders.items()}
            self._checkpoints.save(step, states, marks, None if score is None else float(score))
            self._checkpoints.prune(self.settings.keep_checkpoints)
            self._record.write()
            self._saved_at = time.monotonic()
        if stopping:
            raise Paused

    def stored(self) -> StoredRun:
        """This run as it is on disk: its logs so far, and its last and best checkpoints."""
        self.write_logs()
        return StoredRun(self.path, self._record.spec.lab, self._record.spec)

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        """Write <name>.csv. The table 'items' (a column `item`, and one for each metric) holds
        final scores on test items that all seeds share, and makes intervals cover the items."""
        self._record.lease.check()
        write_csv(self.path / f"{name}.csv", table)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a path to write to, which then becomes the file `name`, such as media/clip.mp4."""
        self._record.lease.check()
        with atomic_path(self.path / name) as partial:
            yield partial
            self._record.lease.check()

    def describe(self, **details: Any) -> None:
        """Keep JSON values in run.json, for the report."""
        self._record.fields["details"].update(details)

    def used_from_hub(self, name: str, revision: str | None) -> None:
        if revision:
            self._record.fields["hub_revisions"][name] = revision

    def warn(self, message: str) -> None:
        """Tell the report's reader."""
        if message not in self._record.fields["warnings"]:
            print(f"Warning: {message}")
            self._record.fields["warnings"].append(message)

    def write_logs(self) -> dict[str, Any]:
        self._record.lease.check()
        self._record.fields["logs"] = sorted(self._logs)
        return {name: log.write() for name, log in self._logs.items()}

    def close(self) -> None:
        if self._scalars:
            self._scalars.close()

    def _restore(self, checkpoint: Checkpoint, holders: Mapping[str, Any]) -> bool:
        marks = checkpoint.logs.items()
        logs = {name: Log.cut_back(self.path / f"{name}.csv", mark) for name, mark in marks}
        if None in logs.values() or not checkpoint.is_whole():
            return False
        states = checkpoint.load()
        for name, holder in holders.items():
            set_state(holder, states[name])
        self._logs = {name: log for name, log in logs.items() if log}
        self._resumed_step = checkpoint.step
        return True

    def _is_best(self, score: float | None) -> bool:
        if score is None:
            return False
        best = self._checkpoints.best_first()
        return not best or score > (best[0].score or 0)

    def _open_scalars(self) -> Scalars | None:
        if self._scalars is None and self.settings.tensorboard:
            self._scalars = Scalars(self._scalars_folder, self._resumed_step)
        return self._scalars
