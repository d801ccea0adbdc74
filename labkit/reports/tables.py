"""A report's tables of scores, findings and unfinished runs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from labkit.reports.blocks import Table
from labkit.reports.findings import Finding, comparisons
from labkit.reports.results import Group, Results
from labkit.reports.text import MISSING, counted, label_text, mean_and_spread, number, setting_text

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "−": "$-$",
    MISSING: "--",
    "\n": " ",
}


def summary_frame(results: Results, metrics: Sequence[str]) -> pd.DataFrame:
    """Mean ± s.d. over the finished seeds, as text."""
    rows = []
    for group in results.groups:
        done, planned = len(group.done), len(group.runs)
        rows.append(
            [
                group.arm,
                *(setting_text(group.point.get(axis, MISSING)) for axis in results.axes),
                str(done) if done == planned else f"{done} of {planned}",
                *(_cell(group, name, results.metrics[name].digits) for name in metrics),
            ]
        )
    labels = [results.metrics[name].label for name in metrics]
    return pd.DataFrame(rows, columns=["Arm", *results.axes, "Seeds", *labels])


def _cell(group: Group, metric: str, digits: int) -> str:
    values = group.values(metric)
    text = mean_and_spread(values.mean(), values.std(), digits)
    partly = 0 < len(values) < len(group.done)
    return f"{text} ({len(values)} of {len(group.done)})" if partly else text


def summary_table(
    results: Results, metrics: Sequence[str], references: Mapping[str, Mapping[str, Any]]
) -> Table:
    frame = summary_frame(results, metrics)
    for label, values in references.items():
        frame.loc[len(frame)] = [
            label,
            *(setting_text(values.get(axis, MISSING)) for axis in results.axes),
            MISSING,
            *(_reference_cell(values.get(name), results.metrics[name].digits) for name in metrics),
        ]
    labels: dict[str, list[str]] = {}
    for metric in (results.metrics[name] for name in metrics):
        labels.setdefault(metric.meaning, []).append(metric.label)
    meanings = [f"{'; '.join(names)}: {meaning}" for meaning, names in labels.items() if meaning]
    caption = " ".join(["Mean ± standard deviation over seeds.", *meanings])
    colours = [results.colour(group.arm) for group in results.groups] + [None] * len(references)
    return Table(frame.drop(columns=results.idle_axes), caption, colours=colours)


def _reference_cell(value: Any, digits: int) -> str:
    return value if isinstance(value, str) else number(value, digits)


def latex(frame: pd.DataFrame, text_columns: int) -> str:
    def line(cells: Any) -> str:
        escaped = (re.sub(r"(?s).", lambda m: _LATEX.get(m[0], m[0]), str(cell)) for cell in cells)
        return " & ".join(escaped) + r" \\"

    alignment = "l" * text_columns + "r" * (frame.shape[1] - text_columns)
    return "\n".join(
        [
            "% Needs \\usepackage{booktabs}. Mean and standard deviation over seeds.",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            line(frame.columns),
            r"\midrule",
            *map(line, frame.itertuples(index=False)),
            r"\bottomrule",
            r"\end{tabular}",
            "",
        ]
    )


def troubles_table(results: Results) -> Table | None:
    """Every run that is unfinished or stale."""
    labelled = [(f"prerequisite: {name}", run) for name, run in results.prerequisites]
    labelled = [(label, run) for label, run in labelled if results.state != "done" or run.stale]
    labelled += [(label_text(row.arm, row.point), row.run) for row in results.rows]
    rows = []
    for label, run in labelled:
        if run.state != "done" or run.stale:
            state = "missing" if run.state == "new" else run.state
            total = run.record.get("total")
            progress = f"step {run.record['step']:,} of {total:,}" if total else ""
            detail = run.error or (progress if run.state != "done" else run.stale)
            rows.append([label, run.seed, run.id, state + ", stale" * bool(run.stale), detail])
    if not rows:
        return None
    frame = pd.DataFrame(rows, columns=["Arm", "Seed", "Run", "State", "Detail"])
    count = counted(frame["Run"].nunique(), "run")
    folded = len(rows) > 15 or results.state == "done"
    return Table(frame, f"{count} unfinished or stale", folded=folded)


def findings_table(results: Results, findings: Sequence[Finding]) -> Table:
    family, several_metrics = comparisons(findings), len({f.metric for f in findings}) > 1
    rows = []
    for finding in findings:
        metric, difference = results.metrics[finding.metric], finding.difference
        where = ", ".join(filter(None, [metric.label * several_metrics, finding.where]))
        row = {
            "Comparison": f"{finding.subject} − {finding.reference}" + f" ({where})" * bool(where),
            "Seeds": difference.seeds,
            "Difference": number(difference.mean, metric.digits, signed=True),
            "95% interval": _interval_text(difference.interval(), metric.digits),
            "Adjusted interval": _interval_text(difference.interval(family), metric.digits),
            "Verdict": finding.verdict,
        }
        rows.append(row)
    idle = ["Adjusted interval"] * (family == 1)
    caption = "Differences are paired by seed, with Student-t intervals"
    if items := max(finding.difference.items for finding in findings):
        caption += f" that cover the {items:,} test items as well as the seeds"
    caption += "."
    if family > 1:
        caption += (
            f" Verdicts use the interval adjusted for {family} comparisons (Bonferroni), so that "
            "the chance of any false one is at most 5%."
        )
    colours = [results.colour(finding.group.arm) for finding in findings]
    return Table(pd.DataFrame(rows).drop(columns=idle), caption, colours=colours)


def _interval_text(interval: tuple[float, float] | None, digits: int) -> str:
    if interval is None:
        return MISSING
    return f"[{', '.join(number(end, digits, signed=True) for end in interval)}]"
