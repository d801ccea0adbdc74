"""The figures of the study that this lab reproduces, and how our runs differ from its."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from labkit.labs.stag_hunt.settings import Settings
from labkit.reports.blocks import Table, Text
from labkit.reports.results import Results
from labkit.reports.text import listed, number

_AGENTS = ("NoGoal", "16D", "8D")
_SCORES = ("reward", "value_loss", "subgoal_loss")
# Text, since they were read from curves to no more digits than these.
_SELF_PLAY = [
    ("2,250,000", "10 h", "2.88", "0.1", None),
    ("2,250,000", "17 h", "2.88", "0.2", "1.0"),
    ("2,450,000", "17 h", "2.88", "0.2", "1.0"),
]
_ADAPTATION = {
    "ns": [("2.85", "0.2", None), ("2.85", "0.2", "0.7"), ("2.85", "0.2", "1.0")],
    "nh": [("0.92", "0.02", None), ("0.99", "0.007", "0.5"), ("0.92", "0.01", "1.5")],
    "random": [("1.8", "1.2", None), ("1.8", "1.2", "2.7"), ("1.8", "1.2", "5.1")],
}
_PLATEAU_BY_REAL_RATIO = {1.0: 2_250_000, 0.5: 10_000_000, 0.2: 50_000_000}


def _settings(results: Results) -> list[Settings]:
    return [group.runs[0].settings for group in results.groups]


def _opponents_in_the_studys_game(results: Results) -> set[str]:
    return {s.opponents for s in _settings(results) if s.preset == "default"}


def published_self_play(results: Results) -> dict[str, dict[str, Any]]:
    """Rows for `Report.table`."""
    if "self" not in _opponents_in_the_studys_game(results):
        return {}
    names = ("plateau_step", "plateau_seconds", *_SCORES)
    return {
        f"Study\N{NO-BREAK SPACE}{agent}": dict(zip(names, row, strict=True))
        for agent, row in zip(_AGENTS, _SELF_PLAY, strict=True)
    }


def published_adaptation(results: Results) -> dict[str, dict[str, Any]]:
    """Rows for `Report.table`."""
    met = _opponents_in_the_studys_game(results)
    return {
        f"Study\N{NO-BREAK SPACE}{agent}, {kind}": {
            "opponents": kind,
            **dict(zip(_SCORES, row, strict=True)),
        }
        for kind, rows in _ADAPTATION.items()
        for agent, row in zip(_AGENTS, rows, strict=True)
        if kind in met
    }


def protocol(results: Results) -> Text:
    settings = _settings(results)

    def ours(name: str) -> str:
        return listed(list(dict.fromkeys(f"{getattr(s.stage, name):,}" for s in settings)))

    theirs = "400,000 to 900,000" if settings[0].adapts else "at least 2,250,000"
    return Text(
        "The study is HOP+, an unpublished follow-up to HOP (Huang et al., 2024, arXiv "
        "2406.08002). Its figures were read from smoothed training curves, apparently of one run "
        "each, and its hours are not CPU time on this machine. It trained for "
        f"{theirs} steps in 32 games at once, with PPO settings that it does not give. These runs "
        f"train for {ours('timesteps')} steps in {ours('n_envs')} games at once, and are scored on "
        "fresh episodes."
    )


def steps_saved(results: Results) -> Iterator[Table]:
    """Each arm's steps to plateau as a multiple of the baseline's, beside the study's."""
    rows, colours = [], []
    for baseline, *others in results.by_point():
        for group in others:
            pair = [g.values("plateau_step") for g in (group, baseline)]
            both = pd.concat(pair, axis=1, keys=["ours", "baseline"]).dropna()
            s: Settings = group.runs[0].settings
            theirs = _PLATEAU_BY_REAL_RATIO.get(s.real_ratio) if s.imagines else None
            rows.append(
                {
                    "Arm": group.label,
                    "Seeds with both plateaus": len(both),
                    f"Steps, × {baseline.arm}'s": number(
                        both["ours"].mean() / both["baseline"].mean(), 2
                    ),
                    "In the study": number(theirs and theirs / _PLATEAU_BY_REAL_RATIO[1], 1),
                }
            )
            colours.append(results.colour(group.arm))
    caption = (
        "Below 1, real steps were saved. The study needed about 10 million steps at a real share "
        "of 0.5 and 50 million at 0.2, against 2.25 million with no imagination."
    )
    if rows:
        yield Table(pd.DataFrame(rows), caption, colours=colours)
