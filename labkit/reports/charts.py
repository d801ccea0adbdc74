"""The charts that every lab needs. Each arm keeps its colour, and each grid point gets a panel."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

from labkit import stats
from labkit.reports.canvas import GREY, add, new_figure, plain, rounded
from labkit.reports.chart import Chart
from labkit.reports.findings import Finding
from labkit.reports.results import PALETTE, Group, Results
from labkit.reports.text import point_text
from labkit.runs.stored import StoredRun

__all__ = ["curves", "final_scores", "standard_curves"]

_MOST_POINTS = 200
_MOST_CURVES = 6
# With two seeds a band would reach nine standard deviations out, and flatten the curves.
_FEWEST_FOR_BAND = 3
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
    """Draw a log's column: each seed thin, and the finished ones' mean thick, in a 95% band.

    window: the number of rows in a trailing mean.
    level: a function that gives the height of a dashed line for arms that don't log the column.
    references: a label and such a function for each grey line, such as a ceiling.
    """
    points = results.by_point()
    figure = new_figure(x_title, y_title, [groups[0].where for groups in points])
    has_band = False
    for index, groups in enumerate(points):
        drawn = {group: _seed_curves(group, log, x, column, window) for group in groups}
        if x == "step":
            _leave_to_parents(drawn.values())
        ends = [end for seeds in drawn.values() for s in seeds.values() for end in s.index[[0, -1]]]
        span = rounded([min(ends), max(ends)]) if ends else []
        for group, seeds in drawn.items():
            colour = results.colour(group.arm)
            has_band |= _add_curves(figure, index, group, seeds, colour, log_y)
            if span and level and not seeds:
                _add_level(figure, index, span, group.arm, _mean(group.done, level), colour, "dash")
        done = [run for group in groups for run in group.done]
        for n, (label, value) in enumerate((references or {}).items() if span else ()):
            dash = _REFERENCE_DASHES[n % len(_REFERENCE_DASHES)]
            _add_level(figure, index, span, label, _mean(done, value), GREY, dash)
    if log_y:
        figure.update_yaxes(type="log", tickformat="~g")
    if has_band:
        caption = f"{caption} A band is the 95% confidence interval of a mean.".strip()
    return Chart(name or f"{log.removesuffix('_log')}_{column}", caption, figure)


def standard_curves(results: Results) -> Iterator[Chart]:
    """Draw the lab's `CURVES`, or else the first columns of numbers in the two logs."""
    for log, title in (("eval_log", "Evaluation"), ("train_log", "Training")):
        logs = [getattr(run, log) for run in results.runs]
        logged = [n for t in logs for n in t.select_dtypes("number").dropna(axis=1, how="all")]
        found = {name: name for name in logged if name != "step"}
        labels = results.lab.curves.get(log, {}) if results.lab.curves else found
        columns = [name for name in labels if name in found][:_MOST_CURVES]
        if results.info.curves:
            columns = [name for name in results.info.curves if name in found]
        longest = max(map(len, logs), default=0)
        window = longest // 40 if longest > _MOST_POINTS else 1
        smoothing = f" It is a trailing mean of {window:,} rows." if window > 1 else ""
        caption = f"{title} log. Thin lines are seeds, and thick ones their mean.{smoothing}"
        for column in columns:
            yield curves(
                results, column, labels.get(column, column), caption, log=log, window=window
            )


def final_scores(
    results: Results, metrics: Sequence[str], caption: str, *, name: str = "final_scores"
) -> Chart:
    """Draw each seed's final metrics, and their mean ± s.d. Grid points run along the x axis."""
    shown = [metric for metric in metrics if metric in results.metrics]
    points = {point_text(groups[0].point): n for n, groups in enumerate(results.by_point())}
    arms = {arm: n for n, arm in enumerate(dict.fromkeys(group.arm for group in results.groups))}
    by_point = len(points) > 1
    figure = new_figure(
        ", ".join(results.axes) if by_point else "Arm",
        [results.metrics[metric].label for metric in shown] or "",
        [""] * len(shown),
    )
    for index, metric in enumerate(shown):
        for group in results.groups:
            values, place = group.restricted(metric), float(arms[group.arm])
            if by_point:
                offset = (place - (len(arms) - 1) / 2) * 0.7 / len(arms)
                place = points[point_text(group.point)] + offset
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


def timeline(results: Results) -> Chart:
    """Draw evaluations' first metrics against the steps of the checkpoints that they score."""
    table = results.table()
    shown = [metric for metric in results.metrics if table[metric].notna().any()][:4]
    figure = new_figure("Step", [results.metrics[name].label for name in shown], [""] * len(shown))
    for index, metric in enumerate(shown):
        for n, (seed, rows) in enumerate(table.groupby("seed")):
            curve = rows.set_index("step")[metric].dropna()
            line = _line(curve, f"seed {seed}", f"seed {seed}", PALETTE[n % len(PALETTE)], 1.5)
            add(figure, line.update(mode="lines+markers"), index)
    return Chart("timeline", "The score of each kept checkpoint.", figure)


def add_bars(figure: go.Figure, index: int, label: str, colour: str, by_seed: pd.DataFrame) -> None:
    """Add bars of each column's mean ± s.d. over the rows of `by_seed`."""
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
    ends = [0.0] if any(trace.type == "bar" for trace in figure.data) else []
    for trace in figure.data:
        heights = np.array(trace.y, dtype=float)
        errors = np.nan_to_num(np.array(trace.error_y.array or 0, dtype=float))
        ends += [end for end in (*(heights - errors), *(heights + errors)) if not math.isnan(end)]
    if ends:
        margin = (max(ends) - min(ends)) * 0.06 or 0.05
        figure.update_yaxes(range=rounded([min(ends) - margin, max(ends) + margin]))
    return figure


def ranking(results: Results, metric: str, caption: str) -> Chart:
    """Draw a row for each arm and grid point, for studies with too many to stand side by side."""
    groups = [group for group in results.groups if len(group.restricted(metric))]
    label = results.metrics[metric].label if groups else metric
    figure = new_figure(label, "", panel_height=90 + 22 * len(groups))
    for group in groups:
        values, colour = group.restricted(metric), results.colour(group.arm)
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


def forest(
    results: Results, findings: Sequence[Finding], caption: str, name: str = "forest"
) -> Chart:
    """Draw each difference and its interval as a row, with a panel for each metric.

    A claim is a diamond, with its margin shaded and a ring for each paired difference.
    """
    by_metric: dict[str, list[Finding]] = {}
    for finding in findings:
        if finding.result.seeds:
            by_metric.setdefault(finding.metric, []).append(finding)
    figure = new_figure(
        [f"Difference: {results.metrics[metric].label}" for metric in by_metric] or "",
        "",
        [""] * len(by_metric),
        columns=1,
        panel_height=95 + 36 * max(map(len, by_metric.values()), default=0),
    )
    for index, rows in enumerate(by_metric.values()):
        labels = []
        for row, finding in enumerate(rows):
            # A pooled claim's grid points follow it, and need only say where they are.
            is_cell = rows[0].claim and not finding.claim
            where = plain(results.info.about.phrase(finding.where))
            where = where.replace(", ", ",<br>", 1) if ": " in where else where
            labels.append(where if is_cell else _row_label(results, finding))
            _add_forest_row(figure, index, row, finding, results.colour(finding.pairs[0].group.arm))
        ends = [-0.6, len(rows) - 0.4]
        zero = go.Scatter(x=[0, 0], y=ends, mode="lines", line={"color": GREY, "width": 1})
        add(figure, zero.update(meta="no difference", hoverinfo="skip"), index)
        figure.get_subplot(index + 1, 1).xaxis.range = _padded_range(rows)
        figure.get_subplot(index + 1, 1).yaxis.update(
            tickvals=list(range(len(rows))), ticktext=labels, range=ends[::-1], showgrid=False
        )
    return Chart(name, caption, figure.update_layout(showlegend=False, margin_t=25))


def _row_label(results: Results, finding: Finding) -> str:
    """Name a comparison, on several lines if its arms have labels."""
    about = results.info.about
    if not about.labels.keys() & {group.arm for group in finding.pairs[0].groups}:
        return plain(finding.label)
    where = f", {finding.where}" if finding.where else ""
    first, second = (about.labels.get(name, name) for name in (finding.subject, finding.reference))
    return f"{plain(first)}<br>minus {plain(second + where)}"


def _padded_range(findings: Sequence[Finding]) -> list[float | None]:
    values = [0.0]
    for result in (finding.result for finding in findings):
        margin = result.margin or 0
        values += [result.low, result.high, result.difference, -margin, margin]
    values += [value for f in findings if f.claim for value in f.result.differences]
    finite = [value for value in values if math.isfinite(value)]
    padding = (max(finite) - min(finite)) * 0.05 or 1
    return rounded([min(finite) - padding, max(finite) + padding])


def _add_forest_row(figure: go.Figure, index: int, row: int, finding: Finding, colour: str) -> None:
    result = finding.result

    def draw(part: str, x: Sequence[float], y: Sequence[float] = (), **style: Any) -> None:
        trace = go.Scatter(
            x=rounded(x),
            y=rounded(y or [row] * len(x)),
            meta=plain(f"{finding.label}, {part}"),
            hovertemplate="%{meta}: %{x:.4g}<extra></extra>",
            **style,
        )
        add(figure, trace, index)

    if finding.claim and (margin := result.margin):
        corners = [-margin, margin, margin, -margin], [row - 0.5, row - 0.5, row + 0.5, row + 0.5]
        shade: dict[str, Any] = {"fill": "toself", "fillcolor": _faint(GREY), "hoveron": "points"}
        draw("margin", *corners, mode="lines", line_width=0, **shade)
    if finding.claim:
        rings = {"color": colour, "size": 5, "symbol": "circle-open"}
        below = [row + 0.27] * len(result.differences)
        draw(
            "paired difference",
            result.differences,
            below,
            mode="markers",
            marker=rings,
            opacity=0.6,
        )
    if not math.isnan(result.low):
        line = {"color": colour, "width": 2.5 if finding.claim else 1.5}
        draw("interval", [result.low, result.high], mode="lines", line=line)
        if not finding.claim and (alone := finding.plain).low != result.low:
            draw("plain interval", [alone.low, alone.high], mode="lines", line=line | {"width": 4})
    marker = {"symbol": "diamond", "size": 11} if finding.claim else {"size": 8}
    draw("mean", [result.difference], mode="markers", marker={"color": colour, **marker})


def _faint(colour: str) -> str:
    return "rgba({},{},{},0.15)".format(*hex_to_rgb(colour))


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
    """Start a continuation's curve where it leaves its parent's, which it would otherwise hide."""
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
    log_y: bool,
) -> bool:
    """Add each seed's curve, their mean and its band. Return whether there is a band."""
    done = set(group.done)
    finished = [curve for run, curve in seeds.items() if run in done]
    for run, curve in seeds.items():
        state = "" if run.state == "done" else f" ({run.state})"
        trace = _line(curve, group.arm, f"{group.arm}, seed {run.seed}{state}", colour, 1)
        trace.opacity, trace.showlegend = 0.35 if len(seeds) <= 5 else 0.2, not finished
        add(figure, trace, index)
    if not finished:
        return False
    # The mean covers only the span that every seed has, or it would jump where one ends. Thinning
    # comes first, so that seeds which log at different steps cost no more than others.
    steps = np.unique(np.concatenate([curve.index for curve in finished]))
    first, last = max(c.index[0] for c in finished), min(c.index[-1] for c in finished)
    steps = _thinned(steps[(first <= steps) & (steps <= last)])
    values = np.array([np.interp(steps, curve.index, curve) for curve in finished])
    mean = pd.Series(values.mean(axis=0), steps)
    has_band = len(finished) >= _FEWEST_FOR_BAND and len(steps) > 1
    if has_band:
        width = np.array([stats.half_width(column, stats.ALPHA) for column in values.T])
        # A log axis can't show an end at or below zero, so that end stops at the lowest seed.
        low = (mean - width).where(mean > width, values.min(axis=0)) if log_y else mean - width
        for side, end, fill in (("low", low, None), ("high", mean + width, "tonexty")):
            edge = _line(end, group.arm, f"{group.arm}, 95% {side}", colour, 0)
            add(figure, edge.update(fill=fill, fillcolor=_faint(colour), showlegend=False), index)
    add(figure, _line(mean, group.arm, f"{group.arm}, mean", colour, 2.5), index)
    return has_band


def _thinned(values: np.ndarray) -> np.ndarray:
    count = min(len(values), _MOST_POINTS)
    return values[np.linspace(0, len(values) - 1, count).round().astype(int)]


def _line(
    curve: "pd.Series[float]", name: str, series: str, colour: str, width: float
) -> go.Scatter:
    kept = _thinned(np.arange(len(curve)))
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
    # Rounding error would give equal values a tiny spread, and the axis would zoom in on it.
    spread = values.std() if values.nunique() > 1 else math.nan
    mean = go.Scatter(seeds).update(
        x=rounded([place]),
        y=rounded([values.mean()]),
        error_y={"array": rounded([spread]), "color": colour, "width": 0},
        marker={"size": 10, "symbol": "circle"},
        meta=plain(f"{group.label}, mean"),
        showlegend=True,
    )
    add(figure, seeds, index)
    add(figure, mean, index)


def _mean(runs: Sequence[StoredRun], value: RunValue) -> float:
    return float(pd.Series([value(run) for run in runs], dtype=float).mean())
