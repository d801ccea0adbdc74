import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from labkit.reports.findings import NO_DIFFERENCE, compute_findings, in_brief, leads, sentences
from labkit.reports.results import Results, Row, StudyInfo
from labkit.reports.statistics import Scores, paired_difference
from labkit.runs import Metric


def results_of(scores, with_items=True, better="higher"):
    """scores: arm -> (seeds, items)"""
    rows = []
    for arm, by_seed in scores.items():
        for seed, values in enumerate(np.asarray(by_seed, float)):
            items = {"item": range(len(values)), "score": values} if with_items else {}
            run = types.SimpleNamespace(id=f"{arm}{seed}", seed=seed, state="done")
            run.metrics, run.items = {"score": values.mean()}, pd.DataFrame(items)
            rows.append(Row(arm, {}, run))
    info = StudyInfo("toy/main", "?", "quick", "", [], [], {}, list(scores), Path(), Path())
    return Results(
        info, types.SimpleNamespace(metrics={"score": Metric("Score", "", better)}), rows
    )


def verdicts(results, **options):
    found = compute_findings(results, ["score"], **options)
    return {(finding.subject, finding.reference): finding.verdict for finding in found}


@pytest.mark.parametrize(
    ("seed_spread", "item_spread", "own_spread", "with_items"),
    [(1, 0, 0, False), (0, 1, 0, True), (0.2, 0, 1, True), (0.2, 1, 1, True)],
    ids=["seeds", "items", "seeds-near-the-noise", "both"],
)
def test_reports_on_pure_noise_claim_a_difference_at_most_5_percent_of_the_time(
    seed_spread, item_spread, own_spread, with_items
):
    generator, reports = np.random.default_rng(0), 400
    claims = 0
    for _ in range(reports):
        scores = {
            arm: generator.normal(0, seed_spread, (3, 1))
            + generator.normal(0, item_spread, (1, 40))
            + generator.normal(0, own_spread, (3, 40))
            for arm in ("fixed", "random", "best_fixed", "ppo")
        }
        said = verdicts(results_of(scores, with_items), against=["random", "best_fixed"])
        assert len(said) == 5
        claims += set(said.values()) != {NO_DIFFERENCE}
    assert claims <= stats.binom.ppf(0.975, reports, 0.05)


@pytest.mark.parametrize(
    ("better", "up", "down"),
    [("higher", "better", "worse"), ("lower", "worse", "better"), (None, "higher", "lower")],
)
def test_a_real_difference_is_found(better, up, down):
    noise = np.random.default_rng(0).normal(0, 0.1, (3, 3, 50))
    results = results_of(
        {"base": noise[0], "up": noise[1] + 1, "down": noise[2] - 1}, better=better
    )
    assert verdicts(results) == {("up", "base"): up, ("down", "base"): down}


def test_seeds_that_agree_do_not_hide_the_spread_over_items():
    scores = {"a": [[0, 0, 0, 0]] * 3, "b": [[1, -1, 1, 0]] * 3}
    assert verdicts(results_of(scores)) == {("b", "a"): NO_DIFFERENCE}
    assert verdicts(results_of(scores, with_items=False)) == {("b", "a"): "better"}


def test_one_seed_gets_no_verdict_and_says_so():
    results = results_of({"a": [[0, 0.1]], "b": [[5, 5.1]]})
    assert sentences(results, compute_findings(results, ["score"])) == [
        "Score: b gets no verdict against a, as there is only one seed."
    ]


def test_a_difference_that_the_adjustment_hides_is_a_lead_and_fewer_subjects_find_it():
    scores = {"base": [[0], [0], [0]], "near": [[0.7], [1], [1.3]]}
    results = results_of(scores | {name: [[-1], [0], [1]] for name in "xyz"}, with_items=False)
    found = compute_findings(results, ["score"])
    assert sentences(results, found) == [
        "Score: near, x, y and z show no detectable difference from base."
    ]
    assert leads(results, found).endswith("worth a larger study: near − base = +1.000.")
    (alone,) = compute_findings(results, ["score"], subjects=["near"])
    assert (alone.verdict, leads(results, [alone])) == ("better", None)


def test_long_findings_are_cut_to_what_was_detected():
    scores = {"base": [[0], [0], [0]], "far": [[9], [9.1], [9.2]], "same": [[-1], [0], [1]]}
    results = results_of(scores, with_items=False)
    found = compute_findings(results, ["score"])
    assert in_brief(results, found, ["short"] * 8) == ["short"] * 8
    assert in_brief(results, found, ["long"] * 9) == [
        "Score: far is better than base.",
        "Comparisons with no detectable difference: 1 of 2. Findings has them all.",
    ]


def test_over_seeds_alone_the_interval_is_scipys_paired_t():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 5))
    difference = paired_difference(Scores(pd.Series(ours)), Scores(pd.Series(theirs)))
    test = stats.ttest_rel(ours, theirs)
    assert difference.interval() == pytest.approx(tuple(test.confidence_interval(0.95)))
    assert difference.interval(5) == pytest.approx(tuple(test.confidence_interval(0.99)))


@given(st.lists(st.tuples(st.floats(-9, 9), st.floats(-9, 9)), min_size=2, max_size=6))
def test_swapping_the_arms_mirrors_the_verdict(pairs):
    a, b = (Scores(pd.Series(values)) for values in zip(*pairs, strict=True))
    assert paired_difference(a, b).sign() == -paired_difference(b, a).sign()
