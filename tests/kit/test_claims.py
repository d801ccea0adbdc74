"""Claims, `seeds: auto` and `search`, on a lab whose runs take no time."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml
from support import ROOT, Checkout, run_study

from labkit import InputError, Study, stats
from labkit.reports import Report
from labkit.reports.claims import answers
from labkit.reports.folder import headline, read_card, write_tables
from labkit.studies import status

LAB = """
import math
from typing import Literal

import numpy as np

from labkit.runs import Metric, RunSettings, setting

METRICS = {"score": Metric("Score", margin=0.5), "blind": Metric("Blind", better=None)}


class Settings(RunSettings):
    method: Literal["learn", "script"] = setting("learn", "A script has nothing random in it.")
    shift: float = setting(0.0, "This is added to the score.")
    noise: float = setting(1.0, "The score's s.d. over seeds.")
    rate: float = setting(0.001, "The best is 0.03, and above 0.5 the run diverges.", gt=0)
    size: int = setting(1, "A tenth of this is added to the score.")
    data: int = setting(0, "This picks the evaluation data.")
    tensorboard: bool = setting(False, "Write TensorBoard scalars.", identity=False)


def reads(settings):
    return {"method", "shift", "data", "size", *(["rate", "noise"] if uses_seed(settings) else [])}


def uses_seed(settings):
    return settings.method == "learn"


def tuning_settings(settings):
    return settings.replace(data=1)


def train(run):
    s = run.settings
    score = s.shift + s.size / 10
    if uses_seed(s):
        luck = np.random.default_rng([run.seed, round(s.shift * 100)]).normal()
        score += s.noise * luck - abs(math.log10(s.rate / 0.03)) + math.log10(30)
        score = math.nan if s.rate > 0.5 else score
    for step in range(1, 7):
        run.log(step, height=step + s.shift, phase=1 + step // 4)
    return {"score": score, "blind": 0.1}
"""
ARMS = {
    "script": {"method": "script"},
    "far": {"shift": 9},
    "near": {"shift": 0.6},
    "idle": {"shift": 1},
}
CLAIMS = [{"metric": "score", "arm": arm, "against": "script"} for arm in ("far", "near")]
AUTO = {"arms": ARMS, "claims": CLAIMS, "seeds": "auto"}
SPACE = {"rate": {"low": 1e-4, "high": 10, "log": True}}


@pytest.fixture(autouse=True)
def lab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(LAB)


def tables(results):
    write_tables(results)
    return {path.stem: pd.read_csv(path) for path in results.info.folder.glob("*.csv")}


def test_auto_adds_seeds_only_where_a_claim_is_undecided_and_reports_the_deciding_look():
    assert (
        "may add up to 50 more runs"
        in status.planned([Study("mine.py", **AUTO)._plan], False, 1).outlook
    )
    results = run_study("mine.py", **AUTO)
    found = tables(results)
    rows, claims = found["results"], found["verdicts"].query("claim").set_index("arm")
    level = stats.look_level((5, 10, 15, 20, 30), 0.025)

    def at(count):
        return stats.verdict(
            rows[rows["seed"] < count], "score", "near", "script", 0.5, level=level
        )

    decided = next(count for count in (5, 10, 15, 20, 30) if at(count).verdict != "undecided")
    assert decided > 5 and results.state == "done"
    assert rows.groupby("arm").size().to_dict() == {
        "far": 5,
        "idle": 5,
        "near": decided,
        "script": decided,
    }
    assert rows.query("arm == 'script'")["run"].nunique() == 1
    assert claims["seeds"].to_dict() == {"far": 5, "near": decided}
    assert claims.loc["near", "low"] == pytest.approx(at(decided).low)
    assert list(found["verdicts"].query("not claim")["arm"]) == ["idle"]

    # Seeds that the folder happens to hold change nothing.
    run_study("mine.py", arms={"far": ARMS["far"]}, seeds=range(10))
    pd.testing.assert_frame_equal(
        tables(Study("mine.py", **AUTO).results())["verdicts"], found["verdicts"]
    )


def test_no_verdict_is_given_before_the_first_look():
    run_study("mine.py", arms=ARMS, seeds=[0, 1, 2])
    results = Study("mine.py", **AUTO).results()
    assert set(tables(results)["verdicts"].query("claim")["verdict"]) == {"undecided"}
    assert "The first verdict comes after 5 seeds" in read_card(results)["answers"][0]


@pytest.mark.parametrize(
    ("options", "seeds"),
    [
        ({"scale": "smoke"}, 2),
        ({"scale": "smoke", "max_seeds": 10}, 5),
        ({"min_seeds": 40}, 40),
        ({"max_seeds": 3}, 3),
        ({"claims": []}, 5),
    ],
)
def test_the_first_look(options, seeds):
    assert Study("mine.py", **AUTO | options).results().table()["seed"].nunique() == seeds


def test_claims_on_a_window_of_a_log_a_metric_and_two_grid_points():
    metrics = {
        "late": {"column": "height", "window": {"phase": 2}, "value": "least"},
        "early": {"column": "height", "window": {"step": [None, 2]}},
        "typo": {"column": "heigth"},
    }
    claims = [
        {"metric": "late", "arm": "default", "against": 3, "where": {"size": 1}},
        {"metric": "score", "arm": "default", "against": "blind"},
        {"metric": "score", "arm": "default", "where": {"size": 21}, "against": {"size": 1}},
        {"metric": "typo", "arm": "default", "against": 0},
    ]
    options = {"settings": {"noise": 0}, "grid": {"size": [1, 21]}, "seeds": [0, 1]}
    results = run_study("mine.py", metrics=metrics, claims=claims, **options)
    found = tables(results)
    assert found["results"].loc[0, ["late", "early"]].tolist() == [4, 1.5]
    judged = found["verdicts"].query("claim")
    assert judged["difference"][:3].tolist() == pytest.approx([1, 1, 2])
    assert judged["against"].tolist() == ["3", "blind", "size=1", "0"]
    assert "no column 'heigth'. Did you mean 'height'?" in read_card(results)["answers"][3]


def test_an_answer_counts_many_undecided_claims_and_keeps_the_rest():
    close = [
        {"metric": "score", "arm": "default", "against": n / 10, "margin": 0.01} for n in range(5)
    ]
    far = {"metric": "score", "arm": "default", "against": -100}
    few, many = (
        answers(run_study("mine.py", claims=[*some, far], seeds=[0, 1, 2]))
        for some in (close[:4], close)
    )
    assert ["undecided" in text for text in few] == [True] * 4 + [False]
    assert len(many) == 2
    assert "is better than the threshold of" in many[0]
    assert many[1].startswith("Of the 6 claims, 5 are undecided.")


def test_the_means_under_an_answer_are_of_its_metric():
    claims = [{"metric": "blind", "arm": "default", "against": 0}]
    results = run_study("mine.py", claims=claims, seeds=[0, 1])
    assert headline(results).startswith("Blind: ")


def claim(**changes):
    return {"claims": [CLAIMS[0] | changes]}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (claim(arm="fra"), r"claims\[1\].arm: there is no arm 'fra'. Did you mean 'far'"),
        (claim(against="scrpt"), "Did you mean 'script'"),
        (claim(against="blnd"), "Did you mean 'blind'"),
        (claim(against="far"), "with itself"),
        (claim(metric="scroe"), "Did you mean 'score'"),
        (claim(margin=0), "expected a positive number"),
        (claim(margin=True), "expected a positive number"),
        (claim(margn=1), "Did you mean 'margin'"),
        (claim(where={"size": 1}), "The study has no grid"),
        (claim(where={"sise": 1}) | {"grid": {"size": [1]}}, "Did you mean 'size'"),
        (claim(against={"size": 1}) | {"grid": {"size": [1, 2]}}, "say which size"),
        ({"claims": [{"metric": "score", "arm": "far"}]}, "against: it is missing"),
        ({"claims": CLAIMS[:1] * 2}, "repeats an earlier claim"),
        ({"seeds": "atuo"}, "Did you mean 'auto'"),
        ({"min_seeds": 9, "max_seeds": 8}, "less than min_seeds"),
        ({"max_seeds": 1}, "from 2 to 1,000"),
        ({"metrics": {"score": {"column": "height"}}}, "Choose another"),
        ({"metrics": {"m": {"column": "height", "window": {"step": [5, 2]}}}}, "is empty"),
        ({"metrics": {"m": {"column": "height", "log": "../x"}}}, "a log's name"),
        ({"search": {"space": {"rat": [1]}}}, "Did you mean 'rate'"),
        ({"search": {"space": {"rate": []}}}, "the list is empty"),
        ({"search": {"space": {"rate": {"low": 2, "high": 1}}}}, "Did you mean low: 1, high: 2"),
        ({"search": {"space": {"rate": {"low": 0, "high": 1}}}}, "should be greater than 0"),
        ({"search": {"space": {"shift": {"low": 0, "high": 1, "log": True}}}}, "start above 0"),
        ({"search": {"space": {"size": [1, "big"]}}}, "search.space.size"),
        ({"search": {"space": {"keep_checkpoints": [1, 2]}}}, "no arm's numbers depend on it"),
        ({"search": {"space": SPACE, "metric": "scor"}}, "Did you mean 'score'"),
        ({"search": {"space": SPACE, "metric": "blind"}}, "no declared direction"),
        ({"search": {"space": SPACE, "trials": 0}}, "search.trials"),
        ({"search": {"space": SPACE}, "grid": {"rate": [0.1]}}, "it is a grid axis"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused_before_any_training(options, cause):
    with pytest.raises(InputError, match=cause):
        Study("mine.py", arms=ARMS, **options)


def test_inherited_claims_about_what_is_gone_are_dropped_with_a_note():
    claims = [*CLAIMS, CLAIMS[0] | {"where": {"size": 2}}]
    given = {"study": "mine.py", "arms": ARMS, "grid": {"size": [1, 2]}, "claims": claims}
    Path("base.yaml").write_text(yaml.safe_dump(given))
    info = Study(params="base.yaml", arms=["script", "far"], grid={"size": [3]}).results().info
    assert [claim.arm for claim in info.claims] == ["far"]
    assert "no arm 'near'" in info.notices[0] and "no grid point with size=2" in info.notices[1]
    # The notebook that reports gets these parameters as one layer, and must find the same study.
    again = Study(**{key: v for key, v in info.parameters.items() if key != "notes"}).results().info
    assert (again.claims, again.folder) == (info.claims, info.folder)
    Path("base.yaml").write_text(yaml.safe_dump(given | claim(arm="fra")))
    with pytest.raises(InputError, match="no arm 'fra'"):
        Study(params="base.yaml", arms=["script", "far"])


def test_a_summary_follows_its_studies_claims_unless_it_has_its_own():
    for name, size in (("a", 1), ("b", 2)):
        given = AUTO | {"study": "mine.py", "settings": {"size": size}, "max_seeds": 10}
        given["arms"] = {arm: ARMS[arm] for arm in ("script", "far", "near")}
        Path(f"{name}.yaml").write_text(yaml.safe_dump(given))
    Path("all.yaml").write_text("study: mine.py\ninclude: [a.yaml, b.yaml]")
    both = tables(run_study(params="all.yaml"))["verdicts"].query("claim")
    alone = tables(Study(params="a.yaml").results())["verdicts"].query("claim")
    assert both.query("study == 'a.yaml'")["low"].tolist() == alone["low"].tolist()
    assert len(both) == 4
    pooled = tables(Study(params="all.yaml", **claim()).results())["verdicts"].query("claim")
    assert pooled["verdict"].tolist() == ["better"] and pooled["study"].isna().all()


def test_a_search_tunes_on_other_seeds_and_data_and_is_confirmed_on_the_studys_own(capsys):
    arms = {"script": ARMS["script"], "a": {}, "b": {"shift": 1}}
    options = {"arms": arms, "settings": {"noise": 0.01}, "seeds": [0, 1, 2]}
    results = run_study("mine.py", search={"trials": 16, "space": SPACE}, **options)
    found = tables(results)
    trials, rows = found["trials"], found["results"]
    assert results.state == "done"
    assert trials.groupby("arm").size().to_dict() == {"a": 16, "b": 16}
    assert not set(trials["seed"]) & set(rows["seed"]) and not set(trials["run"]) & set(rows["run"])
    assert ((trials["state"] == "failed") == (trials["rate"] > 0.5)).all()
    assert (trials["state"] == "failed").any()
    assert {trial.run.settings.data for trial in results.searches[0].trials} == {1}
    tuned = [row.run for row in results.rows if row.arm == "a_tuned"]
    best = trials.query("arm == 'a'").sort_values("score").dropna(subset="score").iloc[-1]
    assert [(r.seed, r.settings.data, r.settings.rate) for r in tuned] == [
        (seed, 0, best["rate"]) for seed in (0, 1, 2)
    ]
    assert 0.01 < best["rate"] < 0.1
    confirmed = found["verdicts"].query("claim")
    assert confirmed[["arm", "against", "verdict"]].values.tolist() == [
        ["a_tuned", "a", "better"],
        ["b_tuned", "b", "better"],
    ]
    again = Study(params=results.info.folder / "best.yaml").results()
    assert again.state == "done" and set(again.table()["arm"]) == {"a_tuned", "b_tuned"}

    # A larger budget keeps the trials that are done, failed ones included.
    longer = Study("mine.py", search={"trials": 20, "space": SPACE}, **options)._plan
    waiting = [e for e in status.planned([longer], False, 1).entries if e["state"] == "new"]
    assert len(waiting) == 8

    Report(results).findings()
    assert {"forest", "search_progress", "search_settings"} <= results.shown.keys()


def test_a_search_warns_of_a_best_value_on_the_edge_and_of_no_score_at_all():
    search = {"trials": 6, "space": {"size": {"low": 1, "high": 3}}}
    (found,) = run_study("mine.py", settings={"noise": 0}, search=search).searches
    assert found.best.settings == {"size": 3} and "upper edge" in found.warnings()[0]
    results = run_study("mine.py", search={"trials": 2, "space": {"rate": [1, 2]}})
    assert results.state == "failed" and "diverged" in results.searches[0].warnings()[0]


def test_the_command_pauses_and_carries_on_to_the_same_tables_as_an_undisturbed_study(tmp_path):
    arms = {"script": ARMS["script"], "near": ARMS["near"]}
    options = {"arms": arms, "seeds": "auto", "min_seeds": 2, "max_seeds": 5, "claims": CLAIMS[1:]}
    search = {"trials": 10, "space": SPACE}
    expected = tables(run_study("mine.py", search=search, out="whole", **options))
    shutil.rmtree("whole")
    Path("my.yaml").write_text(yaml.safe_dump({"study": "mine.py", "arms": arms}, sort_keys=False))
    study = Study(params="my.yaml", search=search, **options)
    assert study.run(jobs=2, max_runs=7).state == "paused"
    words = ["--seeds", "auto", "--min-seeds", 2, "--max-seeds", 5, "--claim", CLAIMS[1]]
    ended = Checkout(ROOT, tmp_path).run("run", "my.yaml", *words, "--search", search, "--jobs", 1)
    folder = study.results().info.folder
    for name, table in expected.items():
        pd.testing.assert_frame_equal(pd.read_csv(folder / f"{name}.csv"), table)
    answer = read_card(study.results())["answers"][0]
    assert answer in ended.stdout and (folder / "figures" / "forest.pdf").exists()
