"""TensorBoard scalars."""

import collections
import numbers
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Scalars:
    """Rows logged between two flushes become one point, their mean, which keeps files small."""

    def __init__(self, folder: Path, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard hides the points that an interrupted attempt wrote past its checkpoint.
        self._writer = SummaryWriter(
            str(folder), purge_step=resumed_step + 1 if resumed_step else 0
        )
        self._values: dict[str, list[float]] = collections.defaultdict(list)
        self._steps: dict[str, int] = {}

    def add(self, group: str, step: int, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if isinstance(value, numbers.Real):
                self._values[f"{group}/{name}"].append(float(value))
                self._steps[f"{group}/{name}"] = step

    def flush(self) -> None:
        for tag, values in self._values.items():
            self._writer.add_scalar(tag, statistics.fmean(values), self._steps[tag])
        self._values.clear()

    def close(self) -> None:
        self.flush()
        self._writer.close()
