"""A report's folder: its tables, the card that index.html lists it by, and index.html itself."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from labkit.csv_text import write_csv
from labkit.files import read_json, value_digest, write_json, write_text
from labkit.reports.results import Group, Results
from labkit.reports.tables import latex, summary_frame
from labkit.reports.text import counted, number

#: Set in the kernel of a notebook that a batch executes.
BATCH_VARIABLE = "LABKIT_BATCH"
CARD = "report.json"
_MOST_IN_HEADLINE = 10


def in_batch() -> bool:
    """Whether a batch is executing this notebook."""
    return BATCH_VARIABLE in os.environ


def templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def write_tables(results: Results) -> None:
    info = results.info
    write_csv(info.folder / "results.csv", results.table())
    write_csv(info.folder / "summary.csv", results.summary())
    write_latex(results, read_card(results).get("tabled", list(results.metrics)))
    runs = [[run.state, run.stale, run.record.get("token")] for run in results.runs]
    card = {
        "study": info.study,
        "question": info.question,
        "scale": info.scale,
        "name": info.name,
        "parameters": info.parameters,
        "state": results.state,
        "done": len(results.done),
        "planned": len(results.rows),
        "stale": any(run.stale for run in results.runs),
        "runs_digest": value_digest(runs),
        "headline": headline(results),
    }
    if read_card(results).get("runs_digest") != card["runs_digest"]:
        card["findings"] = []
    update_card(results, **card)


def write_latex(results: Results, metrics: Sequence[str]) -> None:
    frame = summary_frame(results, [name for name in metrics if name in results.metrics])
    text_columns = 1 + len(results.axes) - len(results.idle_axes)
    table = latex(frame.drop(columns=results.idle_axes), text_columns)
    write_text(results.info.folder / "summary.tex", table)


def read_card(results: Results) -> dict[str, Any]:
    return read_json(results.info.folder / CARD) or {}


def update_card(results: Results, **changes: Any) -> None:
    card = read_card(results) | changes | {"updated": time.strftime("%Y-%m-%d %H:%M")}
    write_json(results.info.folder / CARD, card)
    write_index(results.info.out)


def headline(results: Results, preferred: Sequence[str] = ()) -> str:
    """The means of the first metric that applies to these runs."""
    if not results.done:
        return "No run has finished."
    known = {n for run in results.done for n, value in run.metrics.items() if value is not None}
    name = next((name for name in (*preferred, *results.metrics) if name in known), None)
    if name is None:
        return f"{counted(len(results.done), 'run')} finished."
    metric = results.metrics[name]
    groups = [group for group in results.groups if group.done]

    def mean(group: Group) -> str:
        have, done = len(group.values(name)), len(group.done)
        partly = f" ({have} of {done} seeds)" * (0 < have < done)
        return number(group.values(name).mean(), metric.digits) + partly

    if len(groups) > _MOST_IN_HEADLINE:
        ranked = sorted(
            (g for g in groups if len(g.values(name))), key=lambda g: g.values(name).mean()
        )
        low, high = (f"{mean(group)} for {group.label}" for group in (ranked[0], ranked[-1]))
        return f"{metric.label}: from {low} to {high}."
    by_place: dict[str, list[str]] = {}
    for group in groups:
        by_place.setdefault(group.where, []).append(f"{group.arm} {mean(group)}")
    parts = (", ".join(arms) + f" with {where}" * bool(where) for where, arms in by_place.items())
    return f"{metric.label}: {'; '.join(parts)}."


def write_index(out: Path) -> None:
    cards = [
        card | {"folder": file.parent.relative_to(out).as_posix()}
        for file in sorted(out.glob(f"reports/*/*/{CARD}"))
        if (card := read_json(file))
    ]
    write_text(out / "index.html", templates().get_template("index.html").render(cards=cards))
