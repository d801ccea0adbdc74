"""Training jobs on local workers: prerequisites first, no core or GPU used twice, and stopping."""

import contextlib
import queue
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from labkit.runs.gpus import find_gpus
from labkit.runs.lease import is_held
from labkit.runs.training import record_failure
from labkit.studies.controls import Controls, available_cores
from labkit.studies.jobs import Job
from labkit.studies.pool import Events, Worker
from labkit.studies.progress import Progress

_TICK_SECONDS = 0.25
_STOP_SECONDS = 60  # for workers to reach a checkpoint, before they are killed


class Scheduler:
    def __init__(
        self, jobs: Sequence[Job], controls: Controls, deadline: float, progress: Progress
    ) -> None:
        self.interrupts = 0
        self.failures = 0
        self._waiting = {job.folder: job for job in jobs}
        self._not_done = set(self._waiting)
        self._given_up: set[Path] = set()
        self._controls = controls
        self._slots = controls.jobs or available_cores()
        self._cores = max(self._slots, available_cores())
        self._want_gpu = {job.folder for job in jobs if job.spec.lab.fills_gpu(job.spec.settings)}
        self._gpus = [gpu.name for gpu in find_gpus()] if self._want_gpu else []
        self._deadline = deadline
        self._progress = progress
        self._workers: list[Worker] = []
        self._events: Events = queue.SimpleQueue()
        self._stopped_at: float | None = None

    def run(self) -> None:
        try:
            with self._counting_signals():
                while self._busy() or (self._waiting and self._stopped_at is None):
                    if self._stopped_at is None:
                        self._start_or_stop()
                    elif self.interrupts > 1 or time.monotonic() - self._stopped_at > _STOP_SECONDS:
                        break
                    with contextlib.suppress(queue.Empty):
                        self._handle(*self._events.get(timeout=_TICK_SECONDS))
                    self._progress.refresh()
        finally:
            for worker in self._workers:
                worker.close()

    def _busy(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.job]

    def _start_or_stop(self) -> None:
        if self.interrupts:
            self._stop("Interrupted: saving checkpoints. Interrupt again to stop at once.")
        elif time.monotonic() >= self._deadline:
            self._stop("The time limit is up: saving checkpoints.")
        elif self.failures and self._controls.fail_fast:
            self._stop("Stopping after the first failure: saving checkpoints.")
        elif len(self._busy()) < self._slots:
            self._start_ready_jobs()

    def _stop(self, reason: str) -> None:
        self._progress.say(reason)
        self._stopped_at = time.monotonic()
        for worker in self._workers:
            worker.stop()

    def _start_ready_jobs(self) -> None:
        ready: list[tuple[Job, str | None]] = []
        free_gpus = [gpu for gpu in self._gpus if all(w.gpu != gpu for w in self._busy())]
        for job in list(self._waiting.values()):
            wants_gpu = self._gpus and job.folder in self._want_gpu
            if self._given_up.intersection(job.needs):
                del self._waiting[job.folder]
                self._given_up.add(job.folder)
                self._progress.drop(job)
            elif self._not_done.intersection(job.needs) or (wants_gpu and not free_gpus):
                continue
            elif is_held(job.folder):
                self._progress.held_elsewhere(job)
            else:
                ready.append((job, free_gpus.pop(0) if wants_gpu else None))
                if len(ready) > self._slots:
                    break
        for job, gpu in ready:
            busy, threads = self._busy(), job.spec.settings.threads
            in_use = sum(worker.threads for worker in busy)
            if busy and (len(busy) >= self._slots or in_use + threads > self._cores):
                return
            # When everything else waits for this one job, it is offered the idle cores.
            alone = len(ready) == 1 and not busy
            self._idle_worker(threads, gpu).start(job, max(threads, self._slots if alone else 1))
            del self._waiting[job.folder]
            self._progress.started(job)

    def _idle_worker(self, threads: int, gpu: str | None) -> Worker:
        for worker in [worker for worker in self._workers if not worker.job]:
            if (worker.threads, worker.gpu) == (threads, gpu):
                return worker
            self._retire(worker)  # both are fixed when a process starts
        self._workers.append(Worker(threads, gpu, self._events))
        return self._workers[-1]

    def _retire(self, worker: Worker) -> None:
        self._workers.remove(worker)
        worker.close()

    def _handle(self, worker: Worker, message: dict[str, Any] | None) -> None:
        if worker not in self._workers:
            return
        job = worker.job
        if job is None:
            self._retire(worker)
        elif message is None:
            self._finish(worker, job, "failed", worker.cause_of_death())
        elif "state" in message:
            self._finish(worker, job, message["state"], message.get("error"))
        else:
            self._progress.advanced(job, message["step"], message["total"])

    def _finish(self, worker: Worker, job: Job, state: str, error: str | None) -> None:
        worker.job = None
        if state == "running":  # another batch took it first
            self._waiting[job.folder] = job
            self._progress.held_elsewhere(job)
            return
        if state == "done":
            self._not_done.discard(job.folder)
        else:
            self._given_up.add(job.folder)
            # What broke one run, such as a GPU's state, must not meet the next.
            self._retire(worker)
        if error:
            record_failure(job.spec, job.out, error)
        self.failures += state == "failed"
        self._progress.finished(job, state, error or job.stored().error)

    @contextlib.contextmanager
    def _counting_signals(self) -> Iterator[None]:
        def count(*_: object) -> None:
            self.interrupts += 1

        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
        earlier = {number: signal.signal(number, count) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)
