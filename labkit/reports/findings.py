"""Comparisons between groups of runs, and the sentences that report those that are no claims."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from labkit import stats
from labkit.reports.results import Claim, Group, Results
from labkit.reports.text import counted, interval_end, listed, number, point_text, setting_text

NO_DIFFERENCE = "no detectable difference"
_ONE_SEED = "no verdict (one seed)"
_MOST_LEADS = 4
_MOST_IN_BRIEF = 8


@dataclasses.dataclass(frozen=True)
class Pair:
    """A group, and the other group, the other metric or the number that it is compared with."""

    group: Group
    against: Group | str | float

    @property
    def groups(self) -> list[Group]:
        return [self.group, self.against] if isinstance(self.against, Group) else [self.group]

    @property
    def against_text(self) -> str:
        """The other side, as verdicts.csv names it."""
        other = self.against
        if not isinstance(other, Group):
            return other if isinstance(other, str) else f"{other:.12g}"
        moved = {a: value for a, value in other.point.items() if self.group.point.get(a) != value}
        arm = "" if moved and other.arm == self.group.arm else other.arm
        return " ".join(filter(None, [arm, point_text(moved)]))

    def cell(self, metric: str, seeds: int | None = None) -> stats.Cell:
        """Return both sides' scores, for all seeds or only for those below `seeds`."""
        ours = _scores(self.group, metric, seeds)
        if isinstance(self.against, Group):
            return ours, _scores(self.against, metric, seeds)
        if isinstance(self.against, str):
            # A run that diverged says nothing about the yardstick that it would have measured.
            theirs = _scores(self.group, self.against, seeds)
            known = [value for value in theirs.by_seed.values() if not math.isnan(value)]
            usual = dict.fromkeys(theirs.diverged if known else (), sum(known) / max(len(known), 1))
            return ours, dataclasses.replace(
                theirs, by_seed={**theirs.by_seed, **usual}, diverged=()
            )
        return ours, stats.constant_like(ours, self.against)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One comparison: of a single pair, or pooled over several."""

    metric: str
    pairs: Sequence[Pair]
    subject: str
    reference: str
    where: str  # This is what both sides have in common.
    cells: Sequence[stats.Cell]
    result: stats.Verdict
    claim: Claim | None = None

    @property
    def label(self) -> str:
        label = f"{self.subject} − {self.reference}"
        return f"{label} ({self.where})" if self.where else label

    @property
    def verdict(self) -> str:
        """The verdict in a report's words. Only a claim is called undecided."""
        if self.claim or self.result.verdict != stats.UNDECIDED:
            return self.result.verdict
        return _ONE_SEED if math.isnan(self.result.low) else NO_DIFFERENCE

    @property
    def plain(self) -> stats.Verdict:
        """The same comparison with a plain 95% interval, for its ends alone."""
        return stats.judge(self.cells, stats.ALPHA)

    def caveats(self) -> list[str]:
        """Return a sentence for each side whose seeds diverged, were censored or gave no value."""
        sentences = []
        for end, name in ((0, self.subject), (-1, self.reference)):
            # Grid points may share an arm's runs, which are then counted once.
            side = {
                frozenset(run.id for run in pair.groups[end].runs): cell[end]
                for pair, cell in zip(self.pairs, self.cells, strict=True)
            }.values()
            total = sum(len(scores.by_seed) for scores in side)
            runs = counted(total, "seed" if len(side) == 1 else "run")
            diverged = sum(len(scores.diverged) for scores in side)
            censored = sum(len(scores.censored) for scores in side)
            gaps = sum(math.isnan(value) for s in side for value in s.by_seed.values()) - diverged
            if diverged:
                sentences.append(
                    f"{name} diverged in {diverged} of {runs}, which count as the worst score seen."
                )
            if censored:
                sentences.append(
                    f"{name} got there in {total - censored - diverged - gaps} of {runs}, and a "
                    "seed that did not counts as its run's length."
                )
            if gaps:
                sentences.append(
                    f"{name} has a value in only {total - gaps - diverged} of {runs}, so the "
                    "interval allows the others any value that was seen."
                )
        return sentences


def compute_findings(
    results: Results,
    metrics: Sequence[str],
    against: Sequence[str] = (),
    against_metrics: Mapping[str, str] | None = None,
    along: str | None = None,
    subjects: Collection[str] | None = None,
) -> list[Finding]:
    """Make the comparisons that `Report.findings` describes.

    In a study without claims they share one 5%, by Bonferroni's rule. Beside claims they are
    exploratory, and each has a plain interval.
    """
    if along is None and len(results.info.arms) == 1 and len(results.axes) == 1:
        along = results.axes[0]
    pairs = [*_arm_pairs(results, against), *_grid_pairs(results, along)]
    wanted = [(metric, *named) for metric in metrics for named in pairs]
    wanted += [
        (metric, Pair(group, other_metric), group.arm, label, group.where)
        for metric in metrics[:1]
        for label, other_metric in (against_metrics or {}).items()
        for group in results.groups
    ]
    drafts = [
        explore(results, metric, pair, *names)
        for metric, pair, *names in wanted
        if subjects is None or pair.group.arm in (*subjects, *against)
    ]
    findings = [finding for finding in drafts if finding.result.seeds]
    if results.info.claims:
        return findings
    level = stats.ALPHA / family_size(findings)
    return [
        dataclasses.replace(
            f, result=stats.judge(f.cells, level, None, results.metrics[f.metric].better)
        )
        for f in findings
    ]


def explore(
    results: Results, metric: str, pair: Pair, subject: str, reference: str, where: str
) -> Finding:
    """Compare one pair, with a plain 95% interval."""
    cells, declared = [pair.cell(metric)], results.metric(metric)
    result = stats.judge(cells, stats.ALPHA, declared.margin, declared.better)
    return Finding(metric, [pair], subject, reference, where, cells, result)


def difference_and_ends(result: stats.Verdict, digits: int = 3) -> list[str]:
    """Write a difference and the two ends of its interval, each with its sign."""
    ends = [interval_end(end, digits) for end in (result.low, result.high)]
    return [number(result.difference, digits, signed=True), *ends]


def family_size(findings: Sequence[Finding]) -> int:
    """Count the verdicts that share the 5% in a study without claims."""
    return max(sum(finding.result.seeds > 1 for finding in findings), 1)


def sentences(results: Results, findings: Sequence[Finding]) -> list[str]:
    """Say, for example, 'Reward: ppo is better than fixed.' Like verdicts share a sentence."""
    by_subject: dict[tuple[str, str, str], dict[str, list[str]]] = {}
    caveats: dict[tuple[str, str, str], list[str]] = {}
    for finding in findings:
        key = finding.metric, finding.where, finding.subject
        by_subject.setdefault(key, {}).setdefault(finding.verdict, []).append(finding.reference)
        caveats.setdefault(key, []).extend(finding.caveats())
    alike: dict[tuple[Any, ...], list[str]] = {}
    for (metric, where, subject), verdicts in by_subject.items():
        outcomes = tuple((verdict, listed(names)) for verdict, names in verdicts.items())
        notes = tuple(dict.fromkeys(caveats[metric, where, subject]))
        alike.setdefault((metric, where, outcomes, notes), []).append(subject)
    places: dict[tuple[str, str], list[str]] = {}
    for (metric, where, outcomes, notes), subjects in alike.items():
        phrases = ", and ".join(_phrase(word, names, len(subjects) > 1) for word, names in outcomes)
        text = " ".join([f"{listed(subjects)} {phrases}.", *notes])
        places.setdefault((metric, text), []).append(where)
    everywhere = {group.where for group in results.groups}
    return [
        f"{results.metrics[metric].label}{_where_text(wheres, everywhere)}: {text}"
        for (metric, text), wheres in places.items()
    ]


def in_brief(results: Results, findings: Sequence[Finding], whole: Sequence[str]) -> list[str]:
    """Return the sentences for the top of the page: all, or only what was detected if many."""
    if len(whole) <= _MOST_IN_BRIEF:
        return list(whole)
    detected = sentences(results, [f for f in findings if f.verdict != NO_DIFFERENCE])
    quiet = sum(finding.verdict == NO_DIFFERENCE for finding in findings)
    tally = f"Comparisons with {NO_DIFFERENCE}: {quiet} of {len(findings)}. Findings has them all."
    return [*(detected if len(detected) < _MOST_IN_BRIEF else []), tally]


def leads(results: Results, findings: Sequence[Finding]) -> str | None:
    """Name the differences that only the adjustment for many comparisons hides."""
    several_metrics = len({finding.metric for finding in findings}) > 1
    named = []
    for finding in findings:
        if finding.verdict == NO_DIFFERENCE and finding.plain.verdict != stats.UNDECIDED:
            metric = results.metrics[finding.metric]
            text = f"{finding.subject} − {finding.reference} = "
            text += number(finding.result.difference, metric.digits, signed=True)
            text += f" in {metric.label}" if several_metrics else ""
            named.append(f"{text} ({finding.where})" if finding.where else text)
    if not named:
        return None
    more = f"; and {len(named) - _MOST_LEADS} more" if len(named) > _MOST_LEADS else ""
    return (
        "These would be detectable if tested alone, and may be worth a larger study: "
        f"{'; '.join(named[:_MOST_LEADS])}{more}."
    )


def verdicts_frame(results: Results, findings: Sequence[Finding]) -> pd.DataFrame:
    """Build verdicts.csv. An axis is empty in a row that is pooled over it."""
    measures = "seeds difference low high margin verdict seeds_needed items_needed".split()
    rows = []
    for finding in findings:
        first = finding.pairs[0]
        shared = [
            first.group.point.get(axis)
            if len({pair.group.point.get(axis) for pair in finding.pairs}) == 1
            else None
            for axis in results.axes
        ]
        rows.append(
            [
                *(finding.metric, first.group.arm),
                first.against if isinstance(first.against, int | float) else first.against_text,
                *shared,
                "true" if finding.claim else "false",
                *(getattr(finding.result, name) for name in measures),
            ]
        )
    columns = ["metric", "arm", "against", *results.axes, "claim", *measures]
    return pd.DataFrame(rows, columns=columns, dtype=object)


def _where_text(places: Sequence[str], everywhere: set[str]) -> str:
    if len(places) > 1 and set(places) == everywhere:
        return f" (at each of the {len(places)} grid points)"
    return f" ({'; '.join(places)})" if any(places) else ""


def _phrase(verdict: str, references: str, several: bool) -> str:
    ending = "" if several else "s"
    if verdict == NO_DIFFERENCE:
        return f"show{ending} {NO_DIFFERENCE} from {references}"
    if verdict == _ONE_SEED:
        return f"get{ending} no verdict against {references}, as there is only one seed"
    link = "to" if verdict == stats.EQUIVALENT else "than"
    return f"{'are' if several else 'is'} {verdict} {link} {references}"


# These are a pair, its two sides' names, and the place that they share.
_NamedPair = tuple[Pair, str, str, str]


def _arm_pairs(results: Results, against: Sequence[str]) -> Iterator[_NamedPair]:
    tuned_from = {search.tuned_arm: search.arm for search in results.searches}
    for baseline, *others in results.by_point():
        trivial = [group for group in others if group.arm in against]
        for group in others:
            untuned = [other for other in others if other.arm == tuned_from.get(group.arm)]
            references = [baseline] if group in trivial else [baseline, *trivial, *untuned]
            for reference in dict.fromkeys(references):
                yield Pair(group, reference), group.arm, reference.arm, group.where


def _grid_pairs(results: Results, axis: str | None) -> Iterator[_NamedPair]:
    first: dict[tuple[str, str], Group] = {}
    for group in results.groups:
        if axis is None or axis not in group.point:
            continue
        rest = point_text({name: value for name, value in group.point.items() if name != axis})
        reference = first.setdefault((group.arm, rest), group)
        if reference.runs[0].id != group.runs[0].id:
            ours, theirs = (f"{axis}={setting_text(g.point[axis])}" for g in (group, reference))
            yield Pair(group, reference), ours, theirs, ", ".join(filter(None, [group.arm, rest]))


def _scores(group: Group, metric: str, seeds: int | None) -> stats.Scores:
    done, diverged = (
        [run for run in runs if seeds is None or run.seed < seeds]
        for runs in (group.done, group.diverged)
    )
    censored = group.censored(metric)
    values = {run.seed: censored.get(run.seed, run.metrics.get(metric)) for run in done}
    if done and all(value is None for value in values.values()):
        return stats.Scores({})  # The metric does not apply to this arm.
    values |= {run.seed: None for run in diverged}
    by_item = None
    if done and all(metric in run.items for run in done):
        table = pd.DataFrame({r.seed: r.items.groupby("item")[metric].mean() for r in done})
        table = table.dropna(how="all")  # The metric does not apply to these items.
        by_item = None if table.empty or table.isna().any(axis=None) else table
    return stats.Scores(
        {seed: math.nan if value is None else value for seed, value in values.items()},
        by_item,
        [run.seed for run in diverged],
        [seed for seed in censored if seed in values],
    )
