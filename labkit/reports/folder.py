"""A report's folder: its tables, the card that index.html lists it by, and index.html itself."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import yaml

from labkit.csv_text import table_text
from labkit.files import read_json, value_digest, write_json
from labkit.reports import opening
from labkit.reports.claims import all_findings, answers
from labkit.reports.command import command
from labkit.reports.findings import Finding, verdicts_frame
from labkit.reports.generated import write_generated, write_index_page
from labkit.reports.results import Group, Results
from labkit.reports.tables import latex, summary_frame
from labkit.reports.text import counted, number

#: This variable is set in the kernel of a notebook that a batch executes.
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
    write_generated(info.folder / "results.csv", table_text(results.table()))
    write_generated(info.folder / "summary.csv", table_text(results.summary()))
    write_latex(results, read_card(results).get("tabled", list(results.metrics)))
    judged, _, _ = write_verdicts(results, read_card(results).get("compared", {}))
    if results.searches:
        write_generated(info.folder / "trials.csv", table_text(results.trials()))
        _write_best(results)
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
        "answers": answers(results),
        "effects": [] if judged else opening.effects(results, opening.comparisons(results)),
        "small_print": opening.small_print(results),
        "tables": ["results.csv", "summary.csv", "verdicts.csv", "summary.tex"]
        + (["trials.csv"] if results.searches else []),
    }
    if read_card(results).get("runs_digest") != card["runs_digest"]:
        card |= {"findings": [], "lead": None}
    update_card(results, **card)


def write_verdicts(
    results: Results, options: Mapping[str, Any]
) -> tuple[list[Finding], list[Finding], list[Finding]]:
    """Write verdicts.csv, and return its findings as `all_findings` does."""
    found = all_findings(results, options)
    frame = verdicts_frame(results, [finding for kind in found for finding in kind])
    write_generated(results.info.folder / "verdicts.csv", table_text(frame))
    return found


def _write_best(results: Results) -> None:
    """Write best.yaml, a params file with an arm for the best trial of each finished search."""
    searches = [search for search in results.searches if search.is_over]
    arms = {
        search.tuned_arm + search.label.removeprefix(search.arm): {**search.given, **best.settings}
        for search in searches
        if (best := search.best)
    }
    if not arms or "study" in results.axes:  # A summary leaves this file to the studies in it.
        return
    given, tuned = results.info.parameters, {search.tuned_arm for search in searches}
    kept = ("study", "scale", "based_on", "continue_from", "metrics")
    params = {key: given[key] for key in kept if key in given}
    params["settings"] = {
        name: value
        for name, value in given.get("settings", {}).items()
        if not all(name in arm for arm in arms.values())
    }
    params["arms"] = arms
    params["seeds"] = sorted({row.run.seed for row in results.rows if row.arm in tuned})
    if not results.lab.source:  # The study's own params file would otherwise fill these in.
        params |= {"grid": {}, "claims": []} | ({} if "search" in given else {"search": {}})
    text = yaml.safe_dump(params, sort_keys=False, allow_unicode=True)
    write_generated(
        results.info.folder / "best.yaml", f"# These settings scored best in a search.\n{text}"
    )


def write_latex(results: Results, metrics: Sequence[str]) -> None:
    frame = summary_frame(results, [name for name in metrics if name in results.metrics])
    text_columns = 1 + len(results.axes) - len(results.idle_axes)
    table = latex(frame.drop(columns=results.idle_axes), text_columns)
    write_generated(results.info.folder / "summary.tex", table)


def read_card(results: Results) -> dict[str, Any]:
    return read_json(results.info.folder / CARD) or {}


def update_card(results: Results, **changes: Any) -> None:
    card = read_card(results) | changes | {"updated": time.strftime("%Y-%m-%d %H:%M")}
    write_json(results.info.folder / CARD, card)
    write_index(results.info.out)


def headline(results: Results, preferred: Sequence[str] = ()) -> str:
    """Give the means of the first metric that applies to these runs, a claim's if one does."""
    if not results.done:
        return "No run has finished."
    known = {n for run in results.done for n, value in run.metrics.items() if value is not None}
    claimed = {claim.metric for claim in results.info.claims}
    names = [name for name in (*preferred, *results.metrics) if name in known]
    name = min(names, key=lambda name: name not in claimed, default=None)
    if name is None:
        return f"{counted(len(results.done), 'run')} finished."
    metric = results.metrics[name]
    groups = [group for group in results.groups if group.done]

    def mean(group: Group) -> str:
        return number(group.restricted(name).mean(), metric.digits) + group.coverage(name)

    if len(groups) > _MOST_IN_HEADLINE:
        ranked = sorted(
            (g for g in groups if len(g.restricted(name))), key=lambda g: g.restricted(name).mean()
        )
        low, high = (f"{mean(group)} for {group.label}" for group in (ranked[0], ranked[-1]))
        return f"{metric.label}: from {low} to {high}."
    by_place: dict[str, list[str]] = {}
    for group in groups:
        by_place.setdefault(group.where, []).append(f"{group.arm} {mean(group)}")
    parts = (
        " with ".join(filter(None, [", ".join(arms), where])) for where, arms in by_place.items()
    )
    return f"{metric.label}: {'; '.join(parts)}."


def write_index(out: Path) -> None:
    cards = [
        card | {"folder": file.parent.relative_to(out).as_posix()}
        for file in sorted(out.glob(f"reports/*/*/{CARD}"))
        if isinstance(card := read_json(file), dict) and "headline" in card
    ]
    for card in cards:
        card["advice"], card["command"] = _advice(card, out)
        card |= {"answer": opening.answer_block(card), "files": files_of(card)}
    write_index_page(out, templates().get_template("index.html").render(cards=cards))


def files_of(card: Mapping[str, Any]) -> list[str]:
    """List the files to link to. A card of labkit 0.2.0 lists none, and has fewer."""
    pages = card.get("pages", ["report.ipynb"] if card.get("rendered_digest") else [])
    return [*pages, *card.get("tables", ["results.csv", "summary.csv", "summary.tex"])]


def _advice(card: Mapping[str, Any], out: Path) -> tuple[str, str]:
    """Say what an unfinished report lacks, and give the command that supplies it."""
    elsewhere = None if out == Path("results").absolute() else str(out)
    if card["state"] != "done" and "runs" in card["parameters"]:
        return "Some of its runs are unfinished. Repeat the command that started them.", ""
    if card["state"] == "failed":
        again = command(card, "run", elsewhere) + " --rerun failed"
        return "Some runs failed. This command trains them afresh:", again
    if card["state"] != "done":
        return "This command trains the runs that are left:", command(card, "run", elsewhere)
    if card.get("rendered_digest") != card["runs_digest"]:
        page = "is behind these tables" if card.get("rendered_digest") else "is not rendered"
        return f"The page {page}. This command renders it:", command(card, "report", elsewhere)
    return "", ""
