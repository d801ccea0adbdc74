import dataclasses
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from labkit.reports import charts, claims, static
from labkit.reports.about import About
from labkit.reports.blocks import Answer
from labkit.reports.findings import (
    NO_DIFFERENCE,
    compute_findings,
    difference_and_ends,
    in_brief,
    leads,
    sentences,
    verdicts_frame,
)
from labkit.reports.results import Claim, Results, Row, StudyInfo
from labkit.reports.tables import summary_frame
from labkit.reports.text import interval_text
from labkit.runs import Metric
from labkit.stats import UNDECIDED, Verdict

NEVER, DIVERGED = [np.nan], [np.inf]


class FakeRun:
    """A finished run that took a minute. It has no score if given NEVER, or fails on DIVERGED."""

    def __init__(self, name, seed, values, with_items):
        self.id, self.seed, self.needs, self.record = f"{name}{seed}", seed, {}, {"seconds": 60}
        self.state = "failed" if np.isinf(values[0]) else "done"
        self.error = "FloatingPointError: the run diverged"
        self.stale, self.settings = None, types.SimpleNamespace(origin=None)
        self.metrics = {"score": values.mean() if np.isfinite(values[0]) else None}
        self.items = (
            pd.DataFrame({"item": range(len(values)), "score": values}) if with_items else {}
        )
        self._values = values

    @property
    def train_log(self):
        return pd.DataFrame({"step": [0, 1000], "score": self._values[0] * np.array([0.5, 1])})


def results_of(scores, with_items=True, claims=(), **metric):
    """`scores` has an array (seeds, items) for each arm, or for each (arm, size) of a grid."""
    rows = []
    for key, by_seed in scores.items():
        arm, point = (key, {}) if isinstance(key, str) else (key[0], {"size": key[1]})
        for seed, values in enumerate(np.asarray(by_seed, float)):
            rows.append(Row(arm, point, FakeRun(key, seed, values, with_items)))
    arms = list(dict.fromkeys(row.arm for row in rows))
    info = StudyInfo("toy/main", "?", "quick", "", [], [], {}, arms, Path(), Path(), claims)
    return Results(info, types.SimpleNamespace(metrics={"score": Metric("Score", **metric)}), rows)


def verdicts(results, **options):
    found = compute_findings(results, ["score"], **options)
    return {(finding.subject, finding.reference): finding.verdict for finding in found}


def claimed(scores, margin=None, with_items=False, **metric):
    """Return the results, finding and answer of a claim about `new` against `old`."""
    results = results_of(
        scores, with_items, [Claim("score", "new", "old", {}, {}, margin)], **metric
    )
    (finding,) = claims.judge_claims(results)
    return results, finding, claims.answer(results, finding)


def column(*values):
    return [value if isinstance(value, list) else [value] for value in values]


def test_reports_on_pure_noise_find_a_difference_at_most_5_percent_of_the_time():
    generator, reports = np.random.default_rng(0), 400
    false = 0
    for _ in range(reports):
        scores = {arm: generator.normal(size=(3, 1)) for arm in ("fixed", "random", "best", "ppo")}
        said = verdicts(results_of(scores, with_items=False), against=["random", "best"])
        assert len(said) == 5
        false += set(said.values()) != {NO_DIFFERENCE}
    assert false <= stats.binom.ppf(0.975, reports, 0.05)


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


@pytest.mark.parametrize(
    ("new", "margin", "expected"),
    [
        (
            (1, 2, 3, 2, 2),
            0.5,
            "new is better than old. The difference is +2.000 over 5 seeds, with",
        ),
        ((1, 2, 3, 2, 2), 5, "inside the margin of 5, so the gain is too small to matter"),
        ((-1, 0, 1, 0, 0), 5, "new is equivalent to old"),
        (
            (-1, 0, 1, 0, 0),
            0.5,
            "About 18 seeds would decide it, and the 13 more would take about 26 min",
        ),
        ((-1, 0, 1, 0, 0), None, "The claim has no margin"),
        ((9, 9.1, 9.2, 9.3, -5), 0.5, "new collapsed in 1 run"),
    ],
)
def test_a_claim_is_answered_in_words(new, margin, expected):
    assert expected in claimed({"old": column(*[0] * 5), "new": column(*new)}, margin)[2]


def test_an_interval_that_just_holds_zero_shows_it():
    result = Verdict(0.015, -0.0004, 0.0304, UNDECIDED, 10, 0.03)
    assert difference_and_ends(result) == ["+0.015", "−0.000", "+0.030"]
    assert interval_text(result.low, result.high) == "[−0.000, +0.030]"


def test_a_sentence_that_begins_with_a_label_has_a_capital():
    scores = {"old": column(*[0] * 5), "new": column(9, 9.1, 9.2, 9.3, -5)}
    results, finding, _ = claimed(scores, 0.5)
    info = dataclasses.replace(results.info, about=About(labels={"new": "warm training"}))
    text = claims.answer(Results(info, results.lab, results.rows), finding)
    assert "whether warm training (new) differs" in text
    assert ". Warm training (new) collapsed in 1 run" in text


def test_a_claim_between_two_metrics_of_one_arm_names_both():
    claim = Claim("score", "new", "before", None, {})
    results = results_of({"new": column(5, 5.1, 5.2)}, False, [claim])
    results.lab.metrics["before"] = Metric("Score before")
    for row in results.rows:
        row.run.metrics["before"] = 1.0
    assert claims.answers(results)[0].startswith("For new: “Score” is better than “Score before”.")


def test_a_full_stop_in_a_name_does_not_end_the_bold_sentence():
    scores = {"old": column(0, 0.1, 0), "Dr. New": column(5, 5.1, 5.2)}
    results = results_of(scores, False, [Claim("score", "Dr. New", "old", {}, {})])
    assert "is better than old.</strong>" in Answer(claims.answers(results)).bundle()["text/html"]


def test_a_claim_asks_for_items_where_they_set_the_width():
    gains = np.random.default_rng(0).normal(size=100)
    scores = {"old": np.zeros((5, 100)), "new": [gains - gains.mean()] * 5}
    _, finding, answer = claimed(scores, 0.05, with_items=True)
    assert (finding.verdict, finding.result.seeds_needed) == ("undecided", None)
    assert finding.result.items_needed > 1000 and "more seeds can't decide it" in answer


def test_seeds_that_never_got_there_count_as_the_runs_length():
    scores = {"old": column(200, 201, 202, 203, 204), "new": column(100, 102, 104, NEVER, NEVER)}
    results, finding, answer = claimed(scores, better="lower", censored_at="step", digits=0)
    assert finding.result.difference == pytest.approx((306 + 2000 - 1010) / 5)
    assert finding.verdict == "undecided" and "new got there in 3 of 5 seeds" in answer
    assert summary_frame(results, ["score"])["Score"][1] == "461 ± 492 (3 of 5 got there)"


def test_runs_that_grid_points_share_are_counted_once():
    seeds = column(100, 102, NEVER)
    scores = {(arm, size): seeds for arm in ("old", "new") for size in (1, 2)}
    claim = Claim("score", "new", "old", {}, {}, None)
    results = results_of(scores, False, [claim], better="lower", censored_at="step")
    for row in (row for row in results.rows if row.arm == "old"):
        row.run.id = f"old{row.run.seed}"
    new, old = claims.judge_claims(results)[0].caveats()
    assert "new got there in 4 of 6 runs" in new and "old got there in 2 of 3 seeds" in old


def test_runs_too_short_to_get_there_are_not_called_equivalent():
    never = {"old": column(NEVER, NEVER, NEVER), "new": column(NEVER, NEVER, NEVER)}
    mostly = {"old": column(990, 991, NEVER), "new": column(991, 990, NEVER)}
    for scores, margin in ((never, 100), (mostly, 1000)):
        _, finding, answer = claimed(scores, margin, better="lower", censored_at="step")
        assert finding.verdict == "undecided" and "needs longer runs" in answer
    assert claimed(mostly, 100, better="lower", censored_at="step")[1].verdict == "equivalent"


def test_a_gap_that_the_lab_does_not_explain_gives_no_verdict_from_the_lucky_seeds():
    scores = {"old": column(200, 201, 202, 203, 204), "new": column(100, 102, 104, NEVER, NEVER)}
    results = results_of(scores, with_items=False, better="lower")
    (said,) = sentences(results, compute_findings(results, ["score"]))
    assert NO_DIFFERENCE in said and "new has a value in only 3 of 5 seeds" in said


def test_a_diverged_seed_counts_against_its_arm():
    old = column(0, 0, 0, 0, 0)
    _, finding, answer = claimed({"old": old, "new": column(5, 5, 5, DIVERGED, DIVERGED)}, 1)
    assert (finding.result.difference, finding.verdict) == (3, "undecided")
    assert "new diverged in 2 of 5 seeds" in answer
    assert claimed({"old": old, "new": column(0, 0, 0, 0, DIVERGED)}, 1)[1].verdict == "undecided"


def test_a_claim_over_a_grid_with_one_seed_is_pooled_over_its_points():
    gains = [1.0, 1.5, 0.5, 1.2, 0.8, 1.0]
    scores = {("old", size): [[10 * size]] for size in range(6)}
    scores |= {("new", size): [[10 * size + gain]] for size, gain in enumerate(gains)}
    results, finding, answer = claimed(scores, 0.2)
    interval = stats.ttest_1samp(gains, 0).confidence_interval()
    assert (finding.result.low, finding.result.high) == pytest.approx(tuple(interval))
    assert answer.startswith("Score (pooled over 6 grid points): new is better than old.")
    found = [finding for kind in claims.all_findings(results, {}) for finding in kind]
    table = verdicts_frame(results, found)
    assert list(table["claim"]) == ["true"] + ["false"] * 6
    assert list(table["size"]) == [None, *range(6)]
    row = claims.claims_table(results, [finding]).frame.iloc[0]
    assert (row["IQMs"], row["P(improvement)"]) == ("26.000 / 25.000", "1.00")
    chart = charts.forest(results, found, "")
    drawn = chart.data().groupby("series")["x"].apply(list)
    assert drawn[f"{finding.label}, margin"] == [-0.2, 0.2, 0.2, -0.2]
    assert drawn[f"{finding.label}, interval"] == pytest.approx(list(interval), rel=1e-5)
    assert static.png(chart.figure).startswith(b"\x89PNG")


def test_a_curves_band_is_the_t_interval_of_its_mean():
    chart = charts.curves(results_of({"a": column(1, 2, 6)}), "score", "", "", log="train_log")
    ends = chart.data().groupby("series")["y"].last()
    interval = stats.ttest_1samp([1, 2, 6], 0).confidence_interval()
    assert (ends["a, 95% low"], ends["a, 95% high"]) == pytest.approx(tuple(interval), rel=1e-5)
    assert [trace.name for trace in chart.figure.data if trace.showlegend] == ["a"]
