"""The charts that every lab needs. Each arm keeps its colour, and each grid point gets a panel."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from labkit.reports.canvas import GREY, add, new_figure, plain, rounded
from labkit.reports.chart import Chart
from labkit.reports.findings import Finding, comparisons
from labkit.reports.results import Group, Results
from labkit.reports.text import point_text
from labkit.runs.stored import StoredRun

__all__ = ["curves", "final_scores", "standard_curves"]

_MOST_POINTS = 200
_MOST_CURVES = 6
_REFERENCE_DASHES = ("dot", "dashdot", "longdash")

#: A number that belongs to a run, or None where the run has none.
RunValue = Callable[[StoredRun], float | None]


def curves(
    results: Results,
    column: str,
    y_title: str,
    caption: str,
    *,
    log: str = "eval_log",
    x: str = "step",
    x_title: str = "Step",
    window: int = 1,
    level: RunValue | None = None,
    references: Mapping[str, RunValue] | None = None,
    log_y: bool = False,
    name: str | None = None,
) -> Chart:
    """A log's column: each seed thin, and the mean of the finished ones thick.

    window: rows in a trailing mean.
    level: gives the height of a dashed line for arms that don't log the column.
    references: grey lines, such as a ceiling.
    """
    points = results.by_point()
    figure = new_figure(x_title, y_title, [groups[0].where for groups in points])
    for index, groups in enumerate(points):
        drawn = {group: _seed_curves(group, log, x, column, window) for group in groups}
        if x == "step":
            _leave_to_parents(drawn.values())
        ends = [end for seeds in drawn.values() for s in seeds.values() for end in s.index[[0, -1]]]
        span = rounded([min(ends), max(ends)]) if ends else []
        for group, seeds in drawn.items():
            colour = results.colour(group.arm)
            _add_curves(figure, index, group, seeds, colour)
            if span and level and not seeds:
                _add_level(figure, index, span, group.arm, _mean(group.done, level), colour, "dash")
        done = [run for group in groups for run in group.done]
        for n, (label, value) in enumerate((references or {}).items() if span else ()):
            dash = _REFERENCE_DASHES[n % len(_REFERENCE_DASHES)]
            _add_level(figure, index, span, label, _mean(done, value), GREY, dash)
    if log_y:
        figure.update_yaxes(type="log", tickformat="~g")
    return Chart(name or f"{log.removesuffix('_log')}_{column}", caption, figure)


def standard_curves(results: Results) -> Iterator[Chart]:
    """The lab's `CURVES`, or else the first columns of numbers in the two logs."""
    for log, title in (("eval_log", "Evaluation"), ("train_log", "Training")):
        logs = [getattr(run, log) for run in results.runs]
        logged = [n for t in logs for n in t.select_dtypes("number").dropna(axis=1, how="all")]
        found = {name: name for name in logged if name != "step"}
        labels = results.lab.curves.get(log, {}) if results.lab.curves else found
        longest = max(map(len, logs), default=0)
        window = longest // 40 if longest > _MOST_POINTS else 1
        smoothing = f" It is a trailing mean of {window:,} rows." * (window > 1)
        caption = f"{title} log. Thin lines are seeds, and thick ones their mean.{smoothing}"
        for column in [name for name in labels if name in found][:_MOST_CURVES]:
            yield curves(results, column, labels[column], caption, log=log, window=window)


def final_scores(
    results: Results, metrics: Sequence[str], caption: str, *, name: str = "final_scores"
) -> Chart:
    """Final metrics: a dot for each seed, and the mean ± s.d. Grid points run along the x axis."""
    shown = [metric for metric in metrics if metric in results.metrics]
    points = [point_text(groups[0].point) for groups in results.by_point()]
    arms = list(dict.fromkeys(group.arm for group in results.groups))
    by_point = len(points) > 1
    figure = new_figure(
        ", ".join(results.axes) if by_point else "Arm",
        [results.metrics[metric].label for metric in shown] or "",
        [""] * len(shown),
    )
    for index, metric in enumerate(shown):
        for group in results.groups:
            values, place = group.values(metric), float(arms.index(group.arm))
            if by_point:
                offset = (place - (len(arms) - 1) / 2) * 0.7 / len(arms)
                place = points.index(point_text(group.point)) + offset
            if len(values):
                _add_dots(figure, index, group, place, values, results.colour(group.arm))
    values_only = [", ".join(map(str, groups[0].point.values())) for groups in results.by_point()]
    labels = [plain(label) for label in (values_only if by_point else arms)]
    figure.update_xaxes(
        tickvals=list(range(len(labels))),
        ticktext=labels,
        range=[-0.6, len(labels) - 0.4],
        showgrid=False,
    )
    return Chart(name, caption, figure)


def add_bars(figure: go.Figure, index: int, label: str, colour: str, by_seed: pd.DataFrame) -> None:
    """Bars of each column's mean ± s.d. over the rows of `by_seed`."""
    errors = {"array": rounded(by_seed.std()), "thickness": 1, "width": 2, "color": "#444444"}
    bar = go.Bar(
        x=[plain(column) for column in by_seed.columns],
        y=rounded(by_seed.mean()),
        error_y=errors if len(by_seed) > 1 else None,
        name=label,
        marker_color=colour,
    )
    add(figure, bar, index)
    figure.update_xaxes(type="category", showgrid=False)


def share_y(figure: go.Figure) -> go.Figure:
    """Give all panels the y range that holds every trace, and zero if there are bars."""
    ends = [0.0] * any(trace.type == "bar" for trace in figure.data)
    for trace in figure.data:
        heights = np.array(trace.y, dtype=float)
        errors = np.nan_to_num(np.array(trace.error_y.array or 0, dtype=float))
        ends += [end for end in (*(heights - errors), *(heights + errors)) if not math.isnan(end)]
    if ends:
        margin = (max(ends) - min(ends)) * 0.06 or 0.05
        figure.update_yaxes(range=rounded([min(ends) - margin, max(ends) + margin]))
    return figure


def ranking(results: Results, metric: str, caption: str) -> Chart:
    """One row for each arm and grid point, for studies with too many to stand side by side."""
    groups = [group for group in results.groups if len(group.values(metric))]
    label = results.metrics[metric].label if groups else metric
    figure = new_figure(label, "", panel_height=90 + 22 * len(groups))
    for group in groups:
        values, colour = group.values(metric), results.colour(group.arm)
        dot = go.Scatter(
            x=rounded([values.mean()]),
            y=[plain(" · ".join([*map(str, group.point.values()), group.arm]))],
            error_x={"array": rounded([values.std()]), "color": colour, "width": 0},
            mode="markers",
            marker={"color": colour, "size": 9},
            name=group.arm,
        )
        add(figure, dot)
    figure.update_yaxes(type="category", autorange="reversed")
    return Chart(f"ranking_{metric}", caption, figure.update_layout(showlegend=False, margin_t=25))


def differences(results: Results, findings: Sequence[Finding]) -> Chart:
    """The paired differences with their adjusted intervals, one panel for each metric."""
    family = comparisons(findings)
    findings = [finding for finding in findings if finding.difference.seeds > 1]
    metrics = list(dict.fromkeys(finding.metric for finding in findings))
    most = max((sum(f.metric == metric for f in findings) for metric in metrics), default=0)
    figure = new_figure(
        [f"Difference: {results.metrics[metric].label}" for metric in metrics] or "",
        "",
        [""] * len(metrics),
        columns=1,
        panel_height=90 + 28 * most,
    )
    for finding in findings:
        mean, colour = finding.difference.mean, results.colour(finding.group.arm)
        low, plain_low = ((finding.difference.interval(n) or (mean,))[0] for n in (family, 1))
        label = f"{finding.subject} − {finding.reference}" + f" ({finding.where})" * bool(
            finding.where
        )
        dot = go.Scatter(
            x=rounded([mean]),
            y=[plain(label)],
            error_x={"array": rounded([mean - low]), "color": colour, "width": 0, "thickness": 1},
            mode="markers",
            marker={"color": colour, "size": 9},
            name=finding.group.arm,
        )
        add(figure, dot, metrics.index(finding.metric))
        if family > 1:
            bar = {"array": rounded([mean - plain_low]), "thickness": 4}
            alone = go.Scatter(dot).update(error_x=bar, meta=f"{dot.name}, unadjusted")
            add(figure, alone, metrics.index(finding.metric))
    figure.add_vline(0, line={"color": GREY, "width": 1})
    figure.update_yaxes(type="category", autorange="reversed", showgrid=False)
    figure.update_layout(showlegend=False, margin_t=25)
    caption = "The differences with their 95% intervals. One that crosses zero is not detectable."
    if family > 1:
        caption = (
            "The differences. Thick bars are plain 95% intervals. Thin ones are adjusted, and a "
            "difference is detectable only if its thin bar is clear of zero."
        )
    return Chart("differences", caption, figure)


def _seed_curves(
    group: Group, log: str, x: str, column: str, window: int
) -> dict[StoredRun, "pd.Series[float]"]:
    found = {}
    for run in group.runs:
        table = getattr(run, log) if log in ("train_log", "eval_log") else run.table(log)
        if column in table and table[column].notna().any():
            curve = table.groupby(x)[column].mean().dropna().astype(float)
            # A trailing mean is all noise until it has a fair share of its window.
            least = max(min(window, len(curve)) // 2, 1)
            found[run] = curve.rolling(window, min_periods=least).mean().dropna()
    return found


def _leave_to_parents(drawn: Collection[dict[StoredRun, "pd.Series[float]"]]) -> None:
    """A continuation would hide its parent's curve, so beside that it starts where they part."""
    shown = {run.id for seeds in drawn for run in seeds}
    for seeds in drawn:
        for run, curve in seeds.items():
            if (origin := run.settings.origin) and origin[0] in shown:
                seeds[run] = curve.iloc[max((curve.index <= origin[1]).sum() - 1, 0) :]


def _add_curves(
    figure: go.Figure,
    index: int,
    group: Group,
    seeds: Mapping[StoredRun, "pd.Series[float]"],
    colour: str,
) -> None:
    finished = [curve for run, curve in seeds.items() if run.state == "done"]
    for run, curve in seeds.items():
        state = "" if run.state == "done" else f" ({run.state})"
        trace = _line(curve, group.arm, f"{group.arm}, seed {run.seed}{state}", colour, 1)
        add(figure, trace.update(opacity=0.35, showlegend=not finished), index)
    if finished:
        # Only where every seed has a value, or the mean would jump when one ends.
        aligned = pd.concat(finished, axis=1).sort_index().interpolate("index", limit_area="inside")
        mean = aligned.dropna().mean(axis=1)
        add(figure, _line(mean, group.arm, f"{group.arm}, mean", colour, 2.5), index)


def _line(
    curve: "pd.Series[float]", name: str, series: str, colour: str, width: float
) -> go.Scatter:
    kept = np.linspace(0, len(curve) - 1, min(len(curve), _MOST_POINTS)).round().astype(int)
    return go.Scatter(
        x=rounded(curve.index[kept]),
        y=rounded(curve.iloc[kept]),
        mode="lines" if len(curve) > 1 else "markers",
        line={"color": colour, "width": width},
        name=name,
        meta=plain(series),
        hovertemplate="%{meta}<br>%{x}: %{y:.4g}<extra></extra>",
    )


def _add_level(
    figure: go.Figure,
    index: int,
    span: Sequence[float | None],
    name: str,
    height: float,
    colour: str,
    dash: str,
) -> None:
    if not math.isnan(height):
        line = {"color": colour, "width": 1.5, "dash": dash}
        add(
            figure,
            go.Scatter(x=span, y=rounded([height] * 2), mode="lines", line=line, name=name),
            index,
        )


def _add_dots(
    figure: go.Figure,
    index: int,
    group: Group,
    place: float,
    values: "pd.Series[float]",
    colour: str,
) -> None:
    seeds = go.Scatter(
        x=rounded([place + 0.1] * len(values)),
        y=rounded(values),
        mode="markers",
        marker={"color": colour, "size": 6, "symbol": "circle-open"},
        name=group.arm,
        meta=plain(f"{group.label}, seeds"),
        showlegend=False,
        hovertemplate="%{meta}: %{y:.4g}<extra></extra>",
    )
    mean = go.Scatter(seeds).update(
        x=rounded([place]),
        y=rounded([values.mean()]),
        error_y={"array": rounded([values.std()]), "color": colour, "width": 0},
        marker={"size": 10, "symbol": "circle"},
        meta=plain(f"{group.label}, mean"),
        showlegend=True,
    )
    add(figure, seeds, index)
    add(figure, mean, index)


def _mean(runs: Sequence[StoredRun], value: RunValue) -> float:
    return float(pd.Series([value(run) for run in runs], dtype=float).mean())
