"""The verdict on each of a study's claims, as a sentence, a table and a forest plot."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from labkit import stats
from labkit.errors import suggestion
from labkit.reports.blocks import Table
from labkit.reports.findings import Finding, Pair, compute_findings, difference_and_ends, explore
from labkit.reports.results import Claim, Results
from labkit.reports.text import (
    MISSING,
    counted,
    duration,
    interval_text,
    listed,
    number,
    point_text,
)
from labkit.runs.lab import Metric

_COLLAPSE_SPREADS, _COLLAPSE_MARGINS = 5, 3
_MOST_UNDECIDED_IN_FULL = 4


def pairs_of(results: Results, claim: Claim) -> list[Pair]:
    """Return the pairs that a claim is about: one for each grid point that it covers."""
    groups = {(group.arm, frozenset(group.point.items())): group for group in results.groups}
    pairs: dict[tuple[str, ...], Pair] = {}
    for group in results.groups:
        if group.arm != claim.arm or not claim.where.items() <= group.point.items():
            continue
        against: Any = claim.against
        if claim.against_point is not None:
            against = groups.get(
                (against, frozenset({**group.point, **claim.against_point}.items()))
            )
        if against is not None:
            pair = Pair(group, against)
            # Arms that don't read an axis have the same runs at each of its points.
            pairs.setdefault(tuple(each.runs[0].id for each in pair.groups), pair)
    return list(pairs.values())


def decide(results: Results, claim: Claim) -> tuple[Finding | None, int]:
    """Judge a claim. Under `seeds: auto`, also return how many seeds it has asked for so far."""
    pairs = pairs_of(results, claim)
    if not pairs:
        return None, 0
    better = metric_of(results, claim).better

    def cells_at(count: int) -> list[stats.Cell] | None:
        is_ready = all(group.has_settled(count) for pair in pairs for group in pair.groups)
        return [pair.cell(claim.metric, count) for pair in pairs] if is_ready else None

    result, asked = None, 0
    if claim.looks:
        result, asked = stats.judge_sequentially(
            cells_at, claim.looks, claim.alpha, claim.margin, better
        )
    cells = [
        pair.cell(claim.metric, (result.seeds if result else 0) or asked or None) for pair in pairs
    ]
    if result is None:
        result = stats.judge(cells, claim.level, claim.margin, better)
        if claim.looks:  # A verdict between the planned looks would spend more than the 5%.
            result = dataclasses.replace(result, verdict=stats.UNDECIDED)
    return Finding(claim.metric, pairs, *_names(results, claim, pairs), cells, result, claim), asked


def judge_claims(results: Results) -> list[Finding]:
    """Return a finding for each claim whose arms are among the results."""
    return [found for claim in results.info.claims if (found := decide(results, claim)[0])]


def cell_findings(results: Results, pooled: Finding) -> list[Finding]:
    """Return an exploratory finding for each grid point of a pooled claim."""
    found = (
        explore(results, pooled.metric, pair, pooled.subject, pooled.reference, pair.group.where)
        for pair in (pooled.pairs if len(pooled.pairs) > 1 and pooled.result.seeds else ())
    )
    return [finding for finding in found if finding.result.seeds]


def all_findings(
    results: Results, options: Mapping[str, Any]
) -> tuple[list[Finding], list[Finding], list[Finding]]:
    """Return the claims, their grid points, and the other comparisons, with none given twice.

    options: these are the arguments of `compute_findings`.
    """
    metrics = options.get("metrics", list(results.metrics)[:1])
    options = {**options, "metrics": [name for name in metrics if name in results.metrics]}
    claims = judge_claims(results)
    seen = {_key(finding) for finding in claims if len(finding.pairs) == 1}
    every = (finding for claim in claims for finding in cell_findings(results, claim))
    cells = list({_key(f): f for f in every if _key(f) not in seen}.values())
    seen |= set(map(_key, cells))
    return claims, cells, [f for f in compute_findings(results, **options) if _key(f) not in seen]


def _key(finding: Finding) -> tuple[Any, ...]:
    pair = finding.pairs[0]
    return finding.metric, frozenset([pair.group, pair.against])


def metric_of(results: Results, claim: Claim) -> Metric:
    """Return the claim's metric, with enough digits to show its margin."""
    metric = results.metric(claim.metric)
    digits = 1 - math.floor(math.log10(claim.margin)) if claim.margin else 0
    return dataclasses.replace(metric, digits=max(metric.digits, digits))


def _names(results: Results, claim: Claim, pairs: Sequence[Pair]) -> tuple[str, str, str]:
    """Name the claim's two sides, and the place that they share."""
    first, moved = pairs[0], claim.against_point or {}
    subject, reference = claim.arm, first.against_text
    if moved:
        subject += f" at {point_text({axis: first.group.point[axis] for axis in moved})}"
        reference = f"{claim.against} at {point_text(moved)}"
    elif claim.against_point is None and isinstance(claim.against, str):
        reference = results.metric(claim.against).label
    elif claim.against_point is None:
        reference = f"the threshold of {reference}"
    shared = {
        axis: value
        for axis, value in first.group.point.items()
        if axis in claim.where and axis not in (*moved, *results.idle_axes)
    }
    pooled = f"pooled over {len(pairs)} grid points" if len(pairs) > 1 else ""
    return subject, reference, ", ".join(filter(None, [point_text(shared), pooled]))


def answers(results: Results) -> list[str]:
    """Return the sentences for the top of a report: each claim's answer, and each search's."""
    judged = judge_claims(results)
    # A claim with no seeds keeps its sentence, which names the cause.
    kept = [f for f in judged if f.result.verdict != stats.UNDECIDED or not f.result.seeds]
    undecided = len(judged) - len(kept)
    if undecided > _MOST_UNDECIDED_IN_FULL:  # They would bury the verdicts that there are.
        sentences = [answer(results, finding) for finding in kept]
        sentences.append(
            f"Of the {len(judged)} claims, {undecided} are undecided. The report's findings "
            "give each one's difference, and what would decide it."
        )
    else:
        sentences = [answer(results, finding) for finding in judged]
    for search in results.searches:
        if not search.is_over:
            sentences.append(
                f"The search for {search.label} has finished {len(search.finished)} of its "
                f"{counted(search.budget, 'trial')}. Run the study again to carry on."
            )
        elif search.best:
            sentences.append(
                f"The best of {counted(search.budget, 'trial')} for {search.label} has "
                f"{search.best_text()}. The arm {search.tuned_arm} tries that on fresh seeds."
            )
    return sentences


def answer(results: Results, finding: Finding) -> str:
    """Say in plain words what came of a claim, how sure that is, and what more it would need."""
    claim, result = finding.claim, finding.result
    assert claim is not None
    metric, phrase = metric_of(results, claim), results.info.about.phrase
    # The first sentence is shown in bold, and must not seem to end inside a name like Dr. GRPO.
    subject, reference, where = (
        phrase(name).replace(". ", ".\N{NO-BREAK SPACE}")
        for name in (finding.subject, finding.reference, finding.where)
    )
    finding = dataclasses.replace(finding, subject=subject, reference=reference, where=where)
    opening = metric.label
    if isinstance(finding.pairs[0].against, str):  # Two metrics of one arm are compared.
        opening, subject, reference = f"For {subject}", f"“{opening}”", f"“{reference}”"
    opening += f" ({where})" if where else ""
    undecided = f"{opening}: it is undecided whether {subject} differs from {reference}."
    if not result.seeds:
        return f"{undecided} {_why_empty(results, finding)}"
    if result.verdict == stats.UNDECIDED:
        parts = [undecided]
    else:
        link = "to" if result.verdict == stats.EQUIVALENT else "than"
        parts = [f"{opening}: {subject} is {result.verdict} {link} {reference}."]
    size, low, high = difference_and_ends(result, metric.digits)
    interval = "" if math.isnan(result.low) else f", with an interval from {low} to {high}"
    parts.append(f"The difference is {size} over {counted(result.seeds, 'seed')}{interval}.")
    if result.verdict == stats.UNDECIDED:
        parts.append(_what_it_needs(finding))
    elif result.is_negligible:
        kind = {"better": "gain", "worse": "loss", stats.EQUIVALENT: ""}.get(result.verdict, "gap")
        change = f"the {kind}" if kind else "any difference"
        parts.append(
            f"That lies inside the margin of {result.margin:,g}, so {change} is too small to "
            "matter."
        )
    parts += finding.caveats()
    names = finding.subject, finding.reference
    for name, count in zip(names, collapses(finding, metric), strict=True):
        if count:
            parts.append(f"{name} collapsed in {counted(count, 'run')}, far from its usual score.")
    # A sentence may begin with an arm's label.
    labels = tuple(results.info.about.labels.values())
    return " ".join(p[0].upper() + p[1:] if p.startswith(labels) else p for p in parts if p)


def _why_empty(results: Results, finding: Finding) -> str:
    groups = [group for pair in finding.pairs for group in pair.groups]
    if not all(group.done for group in groups):
        return " ".join(finding.caveats()) or "Its runs have not finished."
    if own := results.info.metrics.get(finding.metric):
        columns = {str(c) for group in groups for c in group.done[0].table(own.log).columns}
        for name in (own.column, *own.window):
            if columns and name not in columns:
                return f"{own.log} has no column '{name}'. {suggestion(name, sorted(columns))}"
        return f"Not both sides have logged {own.column} in that part of {own.log}."
    returned = {name for group in groups for name in group.done[0].metrics}
    if returned and finding.metric not in returned:
        hint = suggestion(finding.metric, sorted(returned))
        return f"Its runs return no metric '{finding.metric}'. {hint}"
    return "The two sides have no seed in common with a value."


def _what_it_needs(finding: Finding) -> str:
    claim, result = finding.claim, finding.result
    assert claim is not None
    if claim.looks and result.seeds < claim.looks[0]:
        return f"The first verdict comes after {claim.looks[0]} seeds."
    if result.limited_by == "length":
        return "The runs are too short to tell, so it needs longer runs and not more seeds."
    needs = []
    if result.items_needed:
        needs.append(
            f"The {result.items:,} test items are too few, so more seeds can't decide it alone. It "
            f"needs about {result.items_needed:,} items, which would cost "
            f"{result.items_needed / result.items:,.1f} times as much to score."
        )
    if result.seeds_needed:
        more = result.seeds_needed - result.seeds
        amount = "At least" if result.seeds < 2 else "About"
        needs.append(
            f"{amount} {result.seeds_needed:,} seeds would {'then ' if needs else ''}decide it, "
            f"and the {more:,} more would take about "
            f"{duration(max(more * _seconds_per_seed(finding), 1))} of work."
        )
    if not needs and result.margin is None and not finding.caveats():
        return "The claim has no margin, so no number of seeds can show that the two are alike."
    return " ".join(needs)


def _seconds_per_seed(finding: Finding) -> float:
    """Return the time of one more seed. Runs that all seeds share are not trained again."""
    seconds: dict[str, float] = {}
    for group in (group for pair in finding.pairs for group in pair.groups):
        if len({run.id for run in group.done}) < len(group.done):
            continue  # One run stands for all of this arm's seeds.
        for run in group.done:
            following = run.lab.needs(run.settings, run.seed + 1) if run.needs else {}
            own = [
                run.needs[name]
                for name, (_, seed) in following.items()
                if seed != run.needs[name].seed
            ]
            for each in (run, *own):
                seconds[each.id] = each.record.get("seconds", 0) / len(group.done)
    return sum(seconds.values())


def collapses(finding: Finding, metric: Metric) -> list[int]:
    """Count each side's runs that are worse than their median by 5 robust s.d. and 3 margins."""
    counts, least = [0, 0], _COLLAPSE_MARGINS * (finding.result.margin or 0)
    sign = {"higher": 1, "lower": -1, None: 0}[metric.better]
    for cell in finding.cells:
        for side, scores in enumerate(cell):
            values = np.array(
                [
                    v
                    for s, v in scores.by_seed.items()
                    if s not in scores.censored and not math.isnan(v)
                ]
            )
            if len(values) >= stats.MIN_SEEDS:
                shortfalls = sign * (np.median(values) - values)
                # For normal data, 1.48 median absolute deviations make one standard deviation.
                spread = 1.48 * np.median(abs(shortfalls))
                counts[side] += int((shortfalls > max(_COLLAPSE_SPREADS * spread, least)).sum())
    return counts


def claims_table(results: Results, findings: Sequence[Finding]) -> Table:
    """Tabulate the claims, with the interquartile means and the probability of improvement."""
    rows = []
    reasons: dict[str, None] = {}
    for finding in findings:
        claim, result = finding.claim, finding.result
        assert claim is not None
        metric = metric_of(results, claim)
        iqm, improvement = _robust_figures(finding, metric)
        rows.append(
            {
                "Claim": f"{metric.label}: {finding.label}",
                "Seeds": result.seeds,
                "Difference": number(result.difference, metric.digits, signed=True),
                "Interval": interval_text(result.low, result.high, metric.digits),
                "Margin": f"{claim.margin:,g}" if claim.margin else MISSING,
                "IQMs": iqm,
                "P(improvement)": improvement,
                "Verdict": result.verdict,
            }
        )
        if claim.reason and claim.margin:
            reason = claim.reason.strip().removesuffix(".")
            reasons[f"The margin of {claim.margin:,g} in {metric.label}: {reason}."] = None
    caption = [
        *reasons,
        _method(findings),
        "IQMs are the two sides' interquartile means. P(improvement) is the chance that a run of "
        "the first side beats a run of the second, averaged over the grid points.",
    ]
    colours = [results.colour(finding.pairs[0].group.arm) for finding in findings]
    return Table(pd.DataFrame(rows), " ".join(caption), colours=colours)


def _robust_figures(finding: Finding, metric: Metric) -> tuple[str, str]:
    cells = [
        [list(side.values()) for side in stats.completed(cell, metric.better)]
        for cell in finding.cells
        if stats.has_pairs(cell)
    ]
    if not cells:
        return MISSING, MISSING
    means = (stats.interquartile_mean(np.concatenate(side)) for side in zip(*cells, strict=True))
    chance = statistics.mean(stats.probability_of_improvement(*cell) for cell in cells)
    return (
        " / ".join(number(mean, metric.digits) for mean in means),
        number(1 - chance if metric.better == "lower" else chance, 2),
    )


def _method(findings: Sequence[Finding]) -> str:
    claims = [finding.claim for finding in findings if finding.claim]
    text = "Differences are paired by seed, with Student-t intervals"
    if items := max(finding.result.items for finding in findings):
        text += f" that cover the {items:,} test items as well as the seeds"
    levels = sorted({f"{100 * (1 - claim.level):.4g}%" for claim in claims})
    text += f". They are {' or '.join(levels)} intervals, so that the chance of any false verdict "
    text += "among a study's claims is at most 5%."
    if looks := next((claim.looks for claim in claims if claim.looks), None):
        text += (
            f" That allows for looking after {listed([str(n) for n in looks])} seeds, and each "
            "claim is shown at the look that decided it."
        )
    if any(len(f.pairs) > 1 and f.result.seeds == 1 for f in findings):
        text += " With one seed, the grid points are taken to vary independently of one another."
    return text
