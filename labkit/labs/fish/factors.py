"""The ranking in `fish/recipe`: what one change does to the original's recipe, and to ours."""

from collections.abc import Iterator

from labkit.reports import charts
from labkit.reports.blocks import Block, Text
from labkit.reports.findings import Finding, Pair, difference_and_ends, explore
from labkit.reports.results import Results
from labkit.reports.text import counted

_METRIC = "avg_final_survival"
_NOTHING_HELPS = "No single change detectably helps, and the nearest is"


def ranked(results: Results, base: str) -> list[Finding]:
    """Compare each arm named `base`_FACTOR with `base`, the largest gain first."""
    findings = [
        explore(results, _METRIC, Pair(group, start), group.arm, base, group.where)
        for groups in results.by_point()
        for start in groups
        for group in groups
        if start.arm == base and group.arm.startswith(f"{base}_")
    ]
    return sorted((f for f in findings if f.result.seeds > 1), key=lambda f: -f.result.difference)


def advice(results: Results) -> str | None:
    """Name the one change to make first, for the top of the report."""
    if not (findings := ranked(results, "original")):
        return None
    best = findings[0]
    opening = "The change to try first is" if best.result.low > 0 else _NOTHING_HELPS
    return (
        f"{opening} {_effect(results, best)} The best of {counted(len(findings), 'estimate')} "
        "tends to be too high, so the verdicts below use wider intervals."
    )


def first_change(results: Results) -> Iterator[Block]:
    if findings := ranked(results, "original"):
        caption = "What one change does to the original's recipe, with plain 95% intervals."
        yield charts.forest(results, findings, caption, "from_the_original")


def worst_step_back(results: Results) -> Iterator[Block]:
    if findings := ranked(results, "ours")[::-1]:
        yield Text(f"The step back that costs most is {_effect(results, findings[0])}")
        caption = "What one change does to our recipe, with plain 95% intervals."
        yield charts.forest(results, findings, caption, "from_ours")


def _effect(results: Results, finding: Finding) -> str:
    found = finding.result
    size, low, high = difference_and_ends(found)
    return (
        f"{results.info.about.phrase(finding.subject)}. Survival changes by {size} over "
        f"{counted(found.seeds, 'seed')}, with a plain 95% interval from {low} to {high}."
    )
