"""Live curves, for TensorBoard and for Weights & Biases."""

import collections
import numbers
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol


class Sink(Protocol):
    def add(self, group: str, step: int, values: Mapping[str, float]) -> None: ...

    def commit(self) -> None:
        """What has been added is now safe in a checkpoint."""

    def close(self) -> None: ...


class Scalars:
    """Rows logged between two flushes become one point, their mean, which keeps files small."""

    def __init__(self, sinks: list[Sink]) -> None:
        self._sinks = sinks
        self._values: dict[str, dict[str, list[float]]] = {}
        self._steps: dict[str, int] = {}

    def add(self, group: str, step: int, values: Mapping[str, Any]) -> None:
        for name, value in values.items() if self._sinks else ():
            if isinstance(value, numbers.Real):
                columns = self._values.setdefault(group, collections.defaultdict(list))
                columns[name].append(float(value))
                self._steps[group] = int(step)

    def flush(self) -> None:
        for group, columns in self._values.items():
            means = {name: statistics.fmean(values) for name, values in columns.items()}
            for sink in self._sinks:
                sink.add(group, self._steps[group], means)
        self._values.clear()

    def commit(self) -> None:
        self.flush()
        for sink in self._sinks:
            sink.commit()

    def close(self) -> None:
        self.flush()
        for sink in self._sinks:
            sink.close()


class TensorBoard:
    def __init__(self, folder: Path, resumed_step: int) -> None:
        self._folder, self._resumed_step = folder, resumed_step
        self._writer: Any = None

    def add(self, group: str, step: int, values: Mapping[str, float]) -> None:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # TensorBoard hides the points that an interrupted attempt wrote past its checkpoint.
            first = self._resumed_step + 1 if self._resumed_step else 0
            self._writer = SummaryWriter(str(self._folder), purge_step=first, flush_secs=10)
        for name, value in values.items():
            self._writer.add_scalar(f"{group}/{name}", value, step)

    def commit(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class WeightsAndBiases:
    """One run there across all resumes. It can't take a point back, so each waits for its
    checkpoint."""

    def __init__(self, record: Mapping[str, Any], project: str, name: str) -> None:
        import wandb

        self._record = record
        self._waiting: list[dict[str, float]] = []
        self._run = wandb.init(
            project=project,
            id=f"{record['id']}-{record['token'][:8]}",  # a rerun is another run there too
            resume="allow",
            name=name,
            group=record["labels"].get("study"),
            config={**record["settings"], "seed": record["seed"]},
            settings=wandb.Settings(console="off", silent=True),
        )
        for group in ("train", "eval"):
            self._run.define_metric(f"{group}/*", step_metric=f"{group}/step")

    def add(self, group: str, step: int, values: Mapping[str, float]) -> None:
        self._waiting.append({f"{group}/{n}": v for n, v in {**values, "step": step}.items()})

    def commit(self) -> None:
        while self._waiting:
            self._run.log(self._waiting.pop(0))

    def close(self) -> None:
        self._run.summary.update(self._record["metrics"])
        self._run.finish(exit_code=int(self._record["state"] == "failed"))
