"""A report's standard tables."""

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


def design_tables(results: Results) -> list[Table]:
    """What sets each arm apart, and then the settings that all share."""
    read = {group: _settings_read(results, group) for group in results.groups}
    fields = results.lab.settings_type.model_fields
    values = {name: {found[name] for found in read.values() if name in found} for name in fields}
    points = results.by_point()
    differing = [
        name
        for name in fields
        if any(len({read[g][name] for g in at if name in read[g]}) > 1 for at in points)
    ]
    arms: dict[str, dict[str, None]] = {}
    for group, found in read.items():
        earlier = [read[g] for at in points if group in at for g in at[: at.index(group)]]
        own = [
            f"{name} = {found[name]}"
            for name in differing
            if name in found and name not in group.point and _is_news(name, found[name], earlier)
        ]
        given = group.runs[0].settings.model_dump(mode="json", include=set(group.point))
        own += [
            f"{axis} = {setting_text(value)}"
            for axis, value in given.items()
            if value != group.point[axis] and results.info.scale != "smoke"
        ]
        arms.setdefault(label_text(group.arm, _study_of(group)), {}).update(dict.fromkeys(own))
    colours = {label_text(g.arm, _study_of(g)): results.colour(g.arm) for g in results.groups}
    shared = [
        [name, _shared_value(name, read), _readers(name, read), fields[name].description]
        for name in fields
        if values[name] and name not in differing
    ]
    return [
        Table(
            pd.DataFrame(
                {
                    "Arm": arms.keys(),
                    "What sets it apart": [", ".join(own) or MISSING for own in arms.values()],
                }
            ),
            colours=list(colours.values()),
        ),
        Table(
            pd.DataFrame(shared, columns=["Setting", "Value", "Read by", "Meaning"]),
            f"The other {counted(len(shared), 'setting')}, as resolved",
            folded=True,
        ),
    ]


def _is_news(name: str, value: str, earlier: Sequence[Mapping[str, str]]) -> bool:
    """The first arm to read a setting gives its value, if any; later arms, if theirs differs."""
    first = next((found[name] for found in earlier if name in found), None)
    return value not in ("null", '""') if first is None else value != first


def differences_table(results: Results) -> Table | None:
    """A row for each setting, input file or version of the code in which the arms differ."""
    columns = {group.label: _facts(results, group) for group in results.groups}
    order = [*results.lab.settings_type.model_fields, "seeds", "code digest"]
    rows = [
        [name, *(facts.get(name) for facts in columns.values())]
        for name in order
        if len({facts[name] for facts in columns.values() if name in facts}) > 1
    ]
    caption = "A dash means that the run does not read the setting."
    frame = pd.DataFrame(rows, columns=["Setting", *columns])
    return Table(frame, caption * bool(frame.isna().any(axis=None))) if rows else None


def _facts(results: Results, group: Group) -> dict[str, str]:
    facts, record = _settings_read(results, group), group.runs[0].record
    facts |= {
        n: f"{facts[n]} ({digest[:8]})"
        for n, digest in record.get("data", {}).items()
        if n in facts
    }
    return (
        dict.fromkeys(("continue_from", "evaluates"), "null")
        | facts
        | {"seeds": ", ".join(str(run.seed) for run in group.runs)}
        | {"code digest": ", ".join(code[:8] for code in record.get("code", []))}
    )


def _study_of(group: Group) -> dict[str, Any]:
    return {axis: value for axis, value in group.point.items() if axis == "study"}


def _settings_read(results: Results, group: Group) -> dict[str, str]:
    settings = group.runs[0].settings
    values = settings.model_dump(mode="json")
    return {name: setting_text(values[name]) for name in results.lab.reads(settings)}


def _shared_value(name: str, read: Mapping[Group, Mapping[str, str]]) -> str:
    """A setting on which the arms agree may still follow the grid."""
    values = list(dict.fromkeys(found[name] for found in read.values() if name in found))
    return values[0] if len(values) == 1 else f"by grid point: {', '.join(values)}"


def _readers(name: str, read: Mapping[Group, Mapping[str, str]]) -> str:
    groups = [group for group, found in read.items() if name in found]
    return "all" if len(groups) == len(read) else ", ".join(dict.fromkeys(g.arm for g in groups))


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
