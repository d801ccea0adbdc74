"""Which groups are compared, and what may be said of each difference."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

import pandas as pd

from labkit.reports.results import Group, Results
from labkit.reports.statistics import Difference, Scores, paired_difference
from labkit.reports.text import listed, number, point_text, setting_text

NO_DIFFERENCE = "no detectable difference"
_MOST_LEADS = 4
_MOST_IN_BRIEF = 8


@dataclasses.dataclass(frozen=True)
class Finding:
    group: Group
    subject: str
    reference: str
    where: str  # what both sides have in common
    metric: str
    difference: Difference
    verdict: str = ""


def compute_findings(
    results: Results,
    metrics: Sequence[str],
    against: Sequence[str] = (),
    against_metrics: Mapping[str, str] | None = None,
    along: str | None = None,
    subjects: Collection[str] | None = None,
) -> list[Finding]:
    """See `Report.findings`. All verdicts together are wrong at most 5% of the time."""
    if along is None and len(results.info.arms) == 1 and len(results.axes) == 1:
        along = results.axes[0]
    scores = functools.cache(_scores)
    findings = [
        Finding(
            group, *names, metric, paired_difference(scores(group, metric), scores(other, metric))
        )
        for metric in metrics
        for group, other, names in (*_arm_pairs(results, against), *_grid_pairs(results, along))
    ]
    for label, other_metric in (against_metrics or {}).items():
        for group in results.groups if metrics else ():
            difference = paired_difference(scores(group, metrics[0]), scores(group, other_metric))
            findings.append(Finding(group, group.arm, label, group.where, metrics[0], difference))
    findings = [
        finding
        for finding in findings
        if finding.difference.seeds
        and (subjects is None or finding.group.arm in (*subjects, *against))
    ]
    family = comparisons(findings)
    return [
        dataclasses.replace(
            finding,
            verdict=_verdict(finding.difference, family, results.metrics[finding.metric].better),
        )
        for finding in findings
    ]


def comparisons(findings: Sequence[Finding]) -> int:
    """How many verdicts share the 5%."""
    return max(sum(finding.difference.seeds > 1 for finding in findings), 1)


def sentences(results: Results, findings: Sequence[Finding]) -> list[str]:
    """Such as 'Reward: ppo is better than fixed.' Subjects with the same verdicts share one."""
    by_subject: dict[tuple[str, str, str], dict[str, list[str]]] = {}
    for finding in findings:
        verdicts = by_subject.setdefault((finding.metric, finding.where, finding.subject), {})
        verdicts.setdefault(finding.verdict, []).append(finding.reference)
    alike: dict[tuple[str, str, tuple[tuple[str, str], ...]], list[str]] = {}
    for (metric, where, subject), verdicts in by_subject.items():
        said = tuple((verdict, listed(names)) for verdict, names in verdicts.items())
        alike.setdefault((metric, where, said), []).append(subject)
    places: dict[tuple[str, str], list[str]] = {}
    for (metric, where, said), subjects in alike.items():
        phrases = ", and ".join(_phrase(*pair, several=len(subjects) > 1) for pair in said)
        places.setdefault((metric, f"{listed(subjects)} {phrases}"), []).append(where)
    everywhere = {group.where for group in results.groups}
    return [
        f"{results.metrics[metric].label}{_where_text(wheres, everywhere)}: {claim}."
        for (metric, claim), wheres in places.items()
    ]


def in_brief(results: Results, findings: Sequence[Finding], said: Sequence[str]) -> list[str]:
    """For the top of the page: all that is said, or, if that is long, what was detected."""
    if len(said) <= _MOST_IN_BRIEF:
        return list(said)
    detected = sentences(results, [f for f in findings if f.verdict != NO_DIFFERENCE])
    quiet = sum(finding.verdict == NO_DIFFERENCE for finding in findings)
    tally = f"Comparisons with {NO_DIFFERENCE}: {quiet} of {len(findings)}. Findings has them all."
    return [*(detected if len(detected) < _MOST_IN_BRIEF else []), tally]


def _where_text(places: Sequence[str], everywhere: set[str]) -> str:
    if len(places) > 1 and set(places) == everywhere:
        return f" (at each of the {len(places)} grid points)"
    return f" ({'; '.join(places)})" if any(places) else ""


def leads(results: Results, findings: Sequence[Finding]) -> str | None:
    """Few seeds and many comparisons can hide a large difference. This points it out, as no more
    than a lead."""
    hidden = [f for f in findings if f.verdict == NO_DIFFERENCE and f.difference.sign()]
    if not hidden:
        return None
    several = len({finding.metric for finding in findings}) > 1
    named = [
        f"{f.subject} − {f.reference} = "
        + number(f.difference.mean, results.metrics[f.metric].digits, signed=True)
        + f" in {results.metrics[f.metric].label}" * several
        + f" ({f.where})" * bool(f.where)
        for f in hidden
    ]
    more = f"; and {len(named) - _MOST_LEADS} more" * (len(named) > _MOST_LEADS)
    return (
        "These would be detectable if tested alone, and may be worth a larger study: "
        f"{'; '.join(named[:_MOST_LEADS])}{more}."
    )


def _phrase(verdict: str, references: str, several: bool) -> str:
    ending = "" if several else "s"
    if verdict == NO_DIFFERENCE:
        return f"show{ending} {NO_DIFFERENCE} from {references}"
    if verdict.startswith("no verdict"):
        return f"get{ending} no verdict against {references}, as there is only one seed"
    return f"{'are' if several else 'is'} {verdict} than {references}"


def _verdict(difference: Difference, family: int, better: str | None) -> str:
    sign = difference.sign(family)
    if sign is None:
        return "no verdict (one seed)"
    if sign == 0:
        return NO_DIFFERENCE
    direction = "higher" if sign > 0 else "lower"
    if better is None:
        return direction
    return "better" if direction == better else "worse"


_Pair = tuple[Group, Group, tuple[str, str, str]]


def _arm_pairs(results: Results, against: Sequence[str]) -> Iterator[_Pair]:
    for baseline, *others in results.by_point():
        trivial = [group for group in others if group.arm in against]
        for group in others:
            for reference in [baseline] if group in trivial else [baseline, *trivial]:
                yield group, reference, (group.arm, reference.arm, group.where)


def _grid_pairs(results: Results, axis: str | None) -> Iterator[_Pair]:
    first: dict[tuple[str, str], Group] = {}
    for group in results.groups:
        if axis is None or axis not in group.point:
            continue
        rest = point_text({name: value for name, value in group.point.items() if name != axis})
        reference = first.setdefault((group.arm, rest), group)
        if [run.id for run in reference.runs] != [run.id for run in group.runs]:
            ours, theirs = (f"{axis}={setting_text(g.point[axis])}" for g in (group, reference))
            yield group, reference, (ours, theirs, ", ".join(filter(None, [group.arm, rest])))


def _scores(group: Group, metric: str) -> Scores:
    items = {run.seed: run.items for run in group.done}
    if not items or not all(metric in table for table in items.values()):
        return Scores(group.values(metric))
    by_item = pd.DataFrame({seed: t.groupby("item")[metric].mean() for seed, t in items.items()})
    by_item = by_item.dropna(how="all")  # items to which the metric does not apply
    shared = not by_item.isna().any(axis=None)
    return Scores(group.values(metric), by_item if shared else None)
