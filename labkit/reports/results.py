"""A study's runs as data: rows, groups of seeds, and tables."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from labkit.reports.text import counted, listed, point_text
from labkit.runs.lab import Lab, Metric
from labkit.runs.stored import StoredRun

# Okabe and Ito's colours, which colour-blind readers can tell apart, then Paul Tol's.
PALETTE = (
    *("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"),
    *("#332288", "#999933", "#882255", "#44AA99", "#661100", "#AA4499"),
)


@dataclasses.dataclass(frozen=True)
class StudyInfo:
    study: str
    question: str
    scale: str  # a comparison has none
    name: str
    notes: Sequence[str]
    notices: Sequence[str]
    parameters: Mapping[str, Any]  # what the user gave, as a params file would hold it
    arms: Sequence[str]  # the first is the baseline
    out: Path
    folder: Path  # of the report


@dataclasses.dataclass(frozen=True)
class Row:
    arm: str
    point: Mapping[str, Any]  # grid axis -> value
    run: StoredRun


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """One arm at one grid point, over its seeds."""

    arm: str
    point: Mapping[str, Any]
    runs: list[StoredRun]
    idle_axes: Collection[str] = ()  # those with one value, which tell no groups apart

    @property
    def where(self) -> str:
        return point_text({a: v for a, v in self.point.items() if a not in self.idle_axes})

    @property
    def label(self) -> str:
        return f"{self.arm} ({self.where})" if self.where else self.arm

    @property
    def done(self) -> list[StoredRun]:
        return [run for run in self.runs if run.state == "done"]

    def values(self, metric: str) -> "pd.Series[float]":
        """A final metric by seed, where a seed has it."""
        by_seed = {run.seed: run.metrics.get(metric) for run in self.done}
        return pd.Series(by_seed, dtype=float).dropna()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Results:
    info: StudyInfo
    lab: Lab
    rows: Sequence[Row]
    #: The figures that a `Report` has shown, and what draws them where none has.
    shown: dict[str, Any] = dataclasses.field(default_factory=dict)
    draw: Callable[[], dict[str, Any]] = dict

    def __repr__(self) -> str:
        return f"<results of {self.info.study}: {len(self.done)} of {len(self.rows)} runs done>"

    @property
    def runs(self) -> list[StoredRun]:
        """One for each row of `table()`."""
        return [row.run for row in self.rows]

    @property
    def done(self) -> list[StoredRun]:
        return [run for run in self.runs if run.state == "done"]

    @property
    def figures(self) -> dict[str, Any]:
        """The report's plotly figures by name, to restyle.

        In a notebook, those shown so far. Before any, it executes the study's notebook to get them.
        """
        if not self.shown:
            self.shown.update(self.draw())
        return dict(self.shown)

    @property
    def messages(self) -> list[str]:
        """What the runs have to tell the user."""
        said = (text for run in self.runs for text in run.record.get("messages", []))
        return list(dict.fromkeys(said))

    @functools.cached_property
    def prerequisites(self) -> list[tuple[str, StoredRun]]:
        """The distinct runs that these stand on, with their names."""
        found: dict[str, tuple[str, StoredRun]] = {}
        waiting = self.runs
        while waiting:
            for name, needed in waiting.pop(0).needs.items():
                if needed.id not in found:
                    found[needed.id] = (name, needed)
                    waiting.append(needed)
        return list(found.values())

    @property
    def state(self) -> str:
        """done; failed, if any run did; or else paused."""
        if len(self.done) == len(self.rows):
            return "done"
        every = self.runs + [run for _, run in self.prerequisites]
        return "failed" if any(run.state == "failed" for run in every) else "paused"

    @functools.cached_property
    def axes(self) -> list[str]:
        return list(dict.fromkeys(axis for row in self.rows for axis in row.point))

    @functools.cached_property
    def idle_axes(self) -> list[str]:
        return [a for a in self.axes if len({str(row.point.get(a)) for row in self.rows}) == 1]

    @functools.cached_property
    def groups(self) -> list[Group]:
        groups: dict[tuple[Any, ...], Group] = {}
        for row in self.rows:
            key = (row.arm, *row.point.items())
            groups.setdefault(key, Group(row.arm, row.point, [], self.idle_axes)).runs.append(
                row.run
            )
        return list(groups.values())

    def by_point(self) -> list[list[Group]]:
        """The arms that are compared with one another, for each grid point."""
        points: dict[tuple[Any, ...], list[Group]] = {}
        for group in self.groups:
            points.setdefault(tuple(group.point.items()), []).append(group)
        return list(points.values())

    @functools.cached_property
    def metrics(self) -> dict[str, Metric]:
        """The lab's final metrics, then any others that its runs returned."""
        returned = dict.fromkeys(name for run in self.runs for name in run.metrics)
        declared = self.lab.metrics
        others = {name: Metric(name, better=None) for name in returned if name not in declared}
        return {
            n: metric for n, metric in declared.items() if n in returned or not returned
        } | others

    def select(self, arms: Sequence[str] | None = None, **point: Any) -> "Results":
        """Some of the arms, or one value of some grid axes. Arms keep their colours."""
        rows = [
            row
            for row in self.rows
            if (arms is None or row.arm in arms)
            and all(row.point.get(axis, value) == value for axis, value in point.items())
        ]
        return dataclasses.replace(self, rows=rows)

    def colour(self, arm: str) -> str:
        return PALETTE[self.info.arms.index(arm) % len(PALETTE)]

    def table(self) -> pd.DataFrame:
        """results.csv: a row for each arm, grid point and seed. Unfinished ones have no metrics."""
        records = [
            {
                "arm": row.arm,
                **row.point,
                "seed": row.run.seed,
                "run": row.run.id,
                **row.run.metrics,
            }
            for row in self.rows
        ]
        table = pd.DataFrame(records, columns=["arm", *self.axes, "seed", "run", *self.metrics])
        return table.astype(dict.fromkeys(self.metrics, float))

    def summary(self) -> pd.DataFrame:
        """summary.csv: each group's finished seeds, and each metric's mean and sample s.d."""
        records = []
        for group in self.groups:
            record = {"arm": group.arm, **{axis: group.point.get(axis) for axis in self.axes}}
            record["seeds"] = len(group.done)
            for name in self.metrics:
                values = group.values(name)
                record |= {f"{name}_mean": values.mean(), f"{name}_sd": values.std()}
            records.append(record)
        return pd.DataFrame(records)

    def stale_notices(self) -> list[str]:
        stale = {run.id: run.stale for run in self.runs if run.stale}
        if not stale:
            return []
        reasons = listed(list(dict.fromkeys(stale.values())))
        verb = "is" if len(stale) == 1 else "are"
        return [
            f"{counted(len(stale), 'run')} of {self.info.study} {verb} "
            f"stale ({reasons}) and still used. To train afresh, add --rerun stale to the command, "
            'or call Study.run(rerun="stale").'
        ]
