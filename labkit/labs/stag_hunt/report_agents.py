"""Figures and tables of runs that train an agent."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from labkit.envs.stag_hunt.rules import SCRIPTS
from labkit.labs.stag_hunt.settings import MIXED
from labkit.reports import charts
from labkit.reports.blocks import Media, Table, Text
from labkit.reports.canvas import GREY, add, new_figure, rounded
from labkit.reports.chart import Chart
from labkit.reports.results import Group, Results
from labkit.reports.text import mean_and_spread, number, point_text
from labkit.runs import StoredRun

_SEEDS = "Thin lines are seeds and thick ones their mean."
_LOSS_WINDOW = 10


def _curve(results: Results, column: str, title: str, caption: str, **options: Any) -> Chart:
    options = {"log": "train_log", "x_title": "Real steps"} | options
    return charts.curves(results, column, title, caption, **options)


def _logged(results: Results, column: str) -> bool:
    return any(column in run.train_log for run in results.runs)


def _finished(results: Results) -> list[Group]:
    return [group for group in results.groups if group.done and "scripted" in group.done[0].details]


def _spread(values: "pd.Series[float]", digits: int = 3) -> str:
    return mean_and_spread(values.mean(), values.std(), digits)


def reward_curve(results: Results) -> Chart:
    settings = results.runs[0].settings
    references: dict[str, charts.RunValue] = (
        {"patient script": lambda run: run.metrics.get("script_patient")}
        if settings.adapts
        else {
            "plateau level": lambda run: run.settings.plateau_level,
            "hare hunters": lambda run: run.metrics.get("script_nh"),
        }
    )
    caption = (
        f"Mean return of the training episodes that ended in the last {settings.reward_window:,} "
        f"steps. {_SEEDS} The first points lean towards short episodes."
    )
    return _curve(results, "reward", "Reward", caption, references=references)


def reward_by_time(results: Results) -> Chart:
    caption = "The same curves against each run's own CPU time, pretraining included."
    options = {"x": "cpu_seconds", "x_title": "CPU seconds", "name": "train_reward_by_time"}
    return _curve(results, "reward", "Reward", caption, **options)


def loss_curves(results: Results) -> Iterator[Chart]:
    smoothing = f"as a trailing mean of {_LOSS_WINDOW} updates"
    caption = f"Half the critic's squared error, {smoothing}."
    yield _curve(results, "value_loss", "Value loss", caption, window=_LOSS_WINDOW)
    if _logged(results, "subgoal_loss"):
        caption = f"Reconstruction error plus the weighted KL to the hindsight target, {smoothing}."
        yield _curve(results, "subgoal_loss", "Subgoal loss", caption, window=_LOSS_WINDOW)


def imagination_curves(results: Results) -> Iterator[Chart]:
    shown = {
        "model_accuracy": (
            "World model accuracy",
            "The share of each new rollout's boards that the world model foretold exactly, before "
            "it trained on them.",
        ),
        "opponent_accuracy": (
            "Opponent model accuracy",
            "The share of the others' actions that the opponent model ranked first. They are "
            "sampled, so even a perfect model would miss some.",
        ),
        "real_share": (
            "Real share of the batch",
            "What PPO trained on. The share is 1 whenever the world model is not trusted.",
        ),
    }
    for column, (title, caption) in shown.items():
        if _logged(results, column):
            yield _curve(results, column, title, caption)


def clips(results: Results) -> Iterator[Media]:
    for group in _finished(results):
        run = group.done[0]
        who = "The learner is player 1." if run.settings.adapts else "All four are learners."
        caption = (
            f"{group.label}, seed {run.seed}: fresh games, not picked. {who} The title gives each "
            "player's return so far."
        )
        yield Media(run.path / "media/clip.mp4", caption, 320)


def seeds_at_the_stag(results: Results) -> Table | None:
    groups = [group for group in _finished(results) if not group.done[0].settings.adapts]
    rows = [
        {
            "Arm": group.label,
            "Seeds that reach the stag": f"{group.values('reached_stag').sum():.0f} of {seeds}",
            "Seeds that reach the plateau": f"{len(plateaus)} of {seeds}",
            "Latest plateau": number(plateaus.max(), 0)
            if len(plateaus) == seeds
            else "not reached",
            "Lowest reward": number(group.values("reward").min()),
            "Stag rate": _spread(group.values("stag_rate")),
            "Reward s.e. within a run": number(group.values("reward_se").mean(), 4),
        }
        for group in groups
        for seeds, plateaus in [(len(group.done), group.values("plateau_step"))]
    ]
    caption = (
        "Means hide a seed that stays on hares. The stag rate is the share of evaluation episodes "
        "in which the stag is caught, and a seed reaches the stag if that is over a half."
    )
    colours = [results.colour(group.arm) for group in groups]
    return Table(pd.DataFrame(rows), caption, colours=colours) if rows else None


def _scripted(runs: list[StoredRun]) -> pd.DataFrame:
    """Mean return of each script (rows) against each kind of opponent (columns)."""
    scores = pd.concat([pd.DataFrame(run.details["scripted"]) for run in runs])
    return scores.groupby(level=0).mean().reindex(SCRIPTS)


def _by_game(results: Results, adapts: bool) -> Iterator[tuple[str, pd.DataFrame]]:
    """The scripts' scores in each preset, over one arm's seeds: all arms' are the same games."""
    games: dict[str, dict[tuple[str, int], StoredRun]] = {}
    for run in (run for group in _finished(results) for run in group.done):
        if run.settings.adapts == adapts:
            games.setdefault(run.settings.preset, {})[run.settings.opponents, run.seed] = run
    for preset, runs in games.items():
        yield preset, _scripted(list(runs.values()))


def scripted_teams(results: Results) -> Iterator[Text]:
    for preset, scores in _by_game(results, adapts=False):
        ns, nh, random, patient = map(number, scores["self"])
        yield Text(
            f"For scale, in the {preset} game four scripted stag hunters get {ns}, four hare "
            f"hunters {nh}, and four random players {random}. Four that try for the stag and fall "
            f"back on hares get {patient}."
        )


def scripts_in_the_seat(results: Results) -> Iterator[Table]:
    for preset, scores in _by_game(results, adapts=True):
        table = scores.map(number).add_prefix("Against ").rename_axis("Script").reset_index()
        yield Table(table, f"What each script gets in the learner's seat, in the {preset} game.")


def worth_of_knowing(results: Results) -> Iterator[Text]:
    """How much a player of scripts would gain by being told its opponents' kind."""
    for preset, scores in _by_game(results, adapts=True):
        if set(MIXED) <= set(scores):
            mixed = scores[list(MIXED)]
            blind, told = mixed.mean(axis=1), mixed.max().mean()
            yield Text(
                f"In the {preset} game, the best single script against the mix is "
                f"{blind.idxmax()}, with {number(blind.max())}. A player that was told the others' "
                f"kind, and took the best script for it, would get {number(told)}: a gain of "
                f"{number(told - blind.max())}. Scripts are not optimal, so this is a guide to "
                "what inference can add, and not a bound."
            )


def before_and_after(results: Results) -> Chart:
    """A panel for each kind of opponent that was met."""
    panels: dict[str, list[tuple[Group, str]]] = {}
    for group in (group for group in _finished(results) if group.done[0].settings.adapts):
        rest = point_text({axis: v for axis, v in group.point.items() if axis != "opponents"})
        trained_with, kinds = group.done[0].settings.opponents, group.done[0].details["before"]
        for kind in (kind for kind in kinds if kind != "mix"):
            notes = filter(None, ["after the mix" * (trained_with == "mix"), rest])
            panels.setdefault(", ".join([f"Against {kind}", *notes]), []).append((group, kind))
    figure = new_figure("Weights", "Reward", list(panels))
    for index, met in enumerate(panels.values()):
        for group, kind in met:
            scores = [
                (
                    run.details["before"][kind],
                    run.metrics.get(f"reward_{kind}", run.metrics["reward"]),
                )
                for run in group.done
            ]
            by_seed = pd.DataFrame(scores, columns=["before", "after"])
            charts.add_bars(figure, index, group.arm, results.colour(group.arm), by_seed)
        group, kind = met[0]
        height = _scripted(group.done)[kind]["patient"]
        yardstick = go.Scatter(
            x=["before", "after"],
            y=rounded([height] * 2),
            mode="lines",
            line={"color": GREY, "dash": "dot", "width": 2},
            name="patient script",
        )
        add(figure, yardstick, index)
    caption = (
        "Return with frozen weights, straight from self-play and after training on: mean ± s.d. "
        "over seeds. The dotted line is the patient script in the same seat."
    )
    return Chart("before_and_after", caption, figure)
