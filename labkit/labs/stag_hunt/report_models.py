"""Figures and tables of runs that train a world model alone."""

from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go

from labkit.labs.stag_hunt.settings import FEEDBACKS
from labkit.reports import charts
from labkit.reports.blocks import Media, Table
from labkit.reports.canvas import add, new_figure, plain, rounded
from labkit.reports.chart import Chart
from labkit.reports.results import Group, Results
from labkit.reports.text import number, point_text

_LOSS_WINDOW = 10


def _models(groups: list[Group]) -> list[Group]:
    return [group for group in groups if group.runs[0].settings.method == "world_model"]


def loss_weights(results: Results) -> Table | None:
    rows, colours = {}, {}
    for group in _models(results.groups):
        k, discount = group.runs[0].settings.wm_k, group.runs[0].settings.wm_discount
        weights = [discount**ahead for ahead in range(k)]
        shares = "  ".join(number(weight / sum(weights), 2) for weight in weights)
        rows[group.arm, k, discount] = [group.arm, k, f"{discount:g}", shares]
        colours[group.arm, k, discount] = results.colour(group.arm)
    table = pd.DataFrame(rows.values(), columns=["Arm", "K", "γ", "Weight of 1, 2, … steps ahead"])
    caption = "Each step's share of the loss, in a chain that the episode's end does not cut short."
    return Table(table, caption, colours=list(colours.values())) if rows else None


def model_loss_curve(results: Results) -> Chart:
    return charts.curves(
        results,
        "model_loss",
        "Loss",
        f"Each arm's own loss, as a trailing mean of {_LOSS_WINDOW} batches. A larger K is a "
        "harder task, so a higher curve is not a worse model.",
        log="train_log",
        x_title="Batch",
        window=_LOSS_WINDOW,
        log_y=True,
    )


def error_by_horizon(results: Results) -> Chart:
    panels = [(groups, feedback) for groups in results.by_point() for feedback in FEEDBACKS]
    titles = [
        ", ".join(filter(None, [f"{feedback} feedback", point_text(groups[0].point)]))
        for groups, feedback in panels
    ]
    figure = new_figure("Steps ahead", "Share of boards with an error", titles, columns=2)
    for index, (groups, feedback) in enumerate(panels):
        for group in (group for group in _models(groups) if group.done):
            tables = {f"seed {run.seed}": run.table("horizons") for run in group.done}
            errors = pd.DataFrame(
                {
                    name: 1 - table[table["feedback"] == feedback].set_index("horizon")["exact"]
                    for name, table in tables.items()
                }
            )
            for name, curve in errors.assign(mean=errors.mean(axis=1)).items():
                is_mean = name == "mean"
                trace = go.Scatter(
                    x=rounded(curve.index),
                    y=rounded(curve),
                    mode="lines",
                    line={"color": results.colour(group.arm), "width": 2.5 if is_mean else 1},
                    opacity=1 if is_mean else 0.35,
                    showlegend=is_mean,
                    name=group.arm,
                    meta=plain(f"{group.arm}, {name}"),
                    hovertemplate="%{meta}<br>%{x}: %{y:.4g}<extra></extra>",
                )
                add(figure, trace, index)
    figure.update_yaxes(rangemode="nonnegative")
    caption = (
        "Held-out games whose imagined board is wrong anywhere, among those that last that long. "
        "Thin lines are seeds and thick ones their mean. Each panel has its own scale."
    )
    return Chart("error_by_horizon", caption, figure)


def imagined_boards(results: Results) -> Iterator[Media]:
    """For the smallest and the largest K at each grid point."""
    for groups in results.by_point():
        done = [group for group in _models(groups) if group.done]
        done.sort(key=lambda group: group.done[0].settings.wm_k)
        for group in dict.fromkeys(done[:1] + done[-1:]):
            run = group.done[0]
            caption = (
                f"{group.label}, seed {run.seed}: a real game (top) and the same actions imagined "
                "with soft and hard feedback. Red frames mark wrong boards. The game is the first "
                "of the longest held-out ones with two catches, chosen without seeing the model."
            )
            yield Media(run.path / "media/boards.png", caption, 820)
