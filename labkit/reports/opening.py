"""What a report opens with: its answer, any stand-ins, the source's figures and its names."""

import importlib
import importlib.util
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from labkit.reports.blocks import Answer, Block, Table, Text
from labkit.reports.findings import Finding, compute_findings, difference_and_ends
from labkit.reports.results import Results
from labkit.reports.text import counted, listed, mean_and_spread, number, point_text, setting_text

_MOST_EFFECTS = 3
SCALE_NOTES = {
    "smoke": "This is the smoke scale: it shows that the code runs, and its numbers mean nothing.",
    "quick": "This is the quick scale, sized for minutes on two cores. The full scale follows "
    "the source's experiment.",
}


def scale_note(results: Results) -> str | None:
    # A user's own lab has no source whose experiment the full scale would follow.
    scale = results.info.scale
    return None if results.lab.source and scale == "quick" else SCALE_NOTES.get(scale)


def comparisons(results: Results) -> list[Finding]:
    """Compare each arm with the baseline on the main metric, for a study that has no claims."""
    return compute_findings(results, list(results.metrics)[:1])


def effects(results: Results, findings: Sequence[Finding]) -> list[str]:
    """Give the first few differences with their plain intervals. Verdicts come from `findings`."""
    about, sentences = results.info.about, []
    for finding in findings[:_MOST_EFFECTS]:
        metric, plain = results.metric(finding.metric), finding.plain
        size, low, high = difference_and_ends(plain, metric.digits)
        where = f" ({about.phrase(finding.where)})" if finding.where else ""
        interval = "" if math.isnan(plain.low) else f", with a 95% interval from {low} to {high}"
        sentences.append(
            f"{metric.label}{where}: {about.phrase(finding.subject)} differs from "
            f"{about.phrase(finding.reference)} by {size} over "
            f"{counted(plain.seeds, 'seed')}{interval}."
        )
    if more := len(findings[_MOST_EFFECTS:]):
        sentences[-1] += f" The report has {counted(more, 'more comparison')}."
    return sentences


def small_print(results: Results) -> list[str]:
    """Define the answer's metrics, and say how far the scale can be trusted."""
    names = [claim.metric for claim in results.info.claims] or list(results.metrics)[:1]
    metrics = [results.metric(name) for name in dict.fromkeys(names)]
    meanings = [f"{metric.label}: {metric.meaning}" for metric in metrics if metric.meaning]
    return list(filter(None, [*meanings, scale_note(results)]))


def answer_block(card: Mapping[str, Any]) -> Answer:
    """Make the answer from a report's card. Without claims, `findings` adds its verdicts later."""
    said = [*filter(None, [card.get("lead")]), *card.get("answers", ()), *card.get("effects", ())]
    return Answer(
        said or [card["headline"]],
        [*card.get("findings", ()), *([card["headline"]] if said else [])],
        card.get("small_print", ()),
    )


def stand_ins(results: Results) -> Block | Iterable[Block] | None:
    """Return the notices of the function `stand_ins` in a built-in lab's report.py, if any."""
    package = results.lab.module
    name = f"{package.__name__}.report"
    if results.lab.source or not hasattr(package, "__path__") or not importlib.util.find_spec(name):
        return None
    # A comparison may hold imported logs and evaluations, whose settings say nothing of the data.
    notices = getattr(importlib.import_module(name), "stand_ins", None)
    return notices(results) if notices and results.info.scale else None


def beside_the_source(results: Results, has_stand_ins: bool) -> Table | Text | None:
    """Set each of the source's figures beside the mean of the runs that answer to it."""
    about, rows = results.info.about, []
    for figure in about.published:
        groups = [
            group
            for group in results.groups
            if group.arm == figure.arm and figure.where.items() <= group.point.items()
        ]
        if not groups:
            continue
        # Studies that a summary includes may share a grid point's runs.
        groups = list({group.runs[0].id: group for group in groups}.values())
        metric, values = results.metric(figure.metric), groups[0].restricted(figure.metric)
        ours = mean_and_spread(values.mean(), values.std(), metric.digits)
        if len(groups) > 1:
            means = pd.Series([group.restricted(figure.metric).mean() for group in groups]).dropna()
            ours = f"{number(means.mean(), metric.digits)} over {counted(len(means), 'grid point')}"
        else:
            ours += groups[0].coverage(figure.metric)
        arm = ", ".join(filter(None, [about.heading(figure.arm), _where(results, figure.where)]))
        rows.append([metric.label, arm, figure.value, ours])
    if not rows:
        return Text(about.source) if about.source and not about.published else None
    frame = pd.DataFrame(rows, columns=["Metric", "Arm", "The source", "Here"])
    caption = f"The source's figures beside ours, which are means over seeds. {about.source}"
    if has_stand_ins:
        caption = f"{caption.strip()} Ours come from stand-ins, so the two can't be compared."
    return Table(frame, caption.strip())


def _where(results: Results, point: Mapping[str, Any]) -> str:
    return results.info.about.phrase(point_text(point))


def names_table(results: Results) -> Table | None:
    """Define the short names in the figures and files: arms, and the grid's values and settings."""
    about = results.info.about
    arms = dict.fromkeys(group.arm for group in results.groups)
    values = (setting_text(value) for group in results.groups for value in group.point.values())
    names = [n for n in {**arms, **dict.fromkeys(values)} if n in {*about.labels, *about.meanings}]
    rows = []
    for name in names:
        label = about.labels.get(name, "")
        sentence = f"{label[:1].upper()}{label[1:]}." if label else ""
        rows.append([name, f"{sentence} {about.meanings.get(name, '')}".strip()])
    fields = results.lab.settings_type.model_fields
    axes = dict.fromkeys(axis for group in results.groups for axis in group.point)
    rows += [[axis, fields[axis].description or ""] for axis in axes if axis in fields]
    if not rows:
        return None
    return Table(
        pd.DataFrame(rows, columns=["Name", "What it stands for"]),
        "The short names that the figures, files and commands use.",
        colours=[results.colour(name) if name in arms else None for name, _ in rows],
    )


def run_warnings(results: Results) -> list[str]:
    """Return each warning of the runs once, and name its arms unless it comes from them all."""
    sources: dict[str, list[str]] = {}
    for row in results.rows:
        for text in row.run.record.get("warnings", []):
            sources.setdefault(text, []).append(row.arm)
    warnings = {}
    for text, arms in sources.items():
        is_common = set(arms) >= {group.arm for group in results.groups if group.done}
        warnings[text] = text if is_common else f"For {listed(list(dict.fromkeys(arms)))}: {text}"
    for _, run in results.prerequisites:
        warnings |= {text: text for text in run.record.get("warnings", []) if text not in sources}
    return list(warnings.values())
