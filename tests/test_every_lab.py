"""The kit's mechanisms, on each lab at smoke scale."""

import itertools
import multiprocessing
import os
import re
import shutil
import signal

import nbformat
import pytest
from support import assert_same_numbers, run_evaluation, run_study, train

from labkit import InputError, Study
from labkit.runs.spec import make_spec
from labkit.runs.training import train_run
from labkit.studies import catalog

#: A learner of each lab: its study, its arm, and what makes it longer, differ, and be scored anew.
LEARNERS = {
    "fish": (
        "fish/main",
        "ppo",
        {"extra_phases": "5:3"},
        {"learning_rate": 0.05},
        {"eval_multi_fish": 7},
    ),
    "rag": (
        "rag/main",
        "ppo",
        {"total_timesteps": 512},
        {"learning_rate": 0.05},
        {"reward_mode": "C"},
    ),
    "rv_filter": (
        "rv_filter/main",
        "filter",
        {"total_training_steps": 5},
        {"learning_rate": 0.05},
        {"success_rate": 0.1},
    ),
    "stag_hunt": (
        "stag_hunt/main",
        "goal8",
        {"total_timesteps": 1536},
        {"learning_rate": 0.05},
        {"opponents": "nh"},
    ),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("labs")


def smoke_run(study, arm, out, **settings):
    settings = {"tensorboard": False, "checkpoint_seconds": 0, **settings}
    return run_study(study, scale="smoke", arms=[arm], seeds=[0], settings=settings, out=out).runs[
        0
    ]


def kill_at_write(spec, out, count):
    """Train in a copy of this process, which is killed as it finishes its count-th file."""

    def work():
        writes = itertools.count(1)
        os.fsync = lambda _: next(writes) == count and os.kill(os.getpid(), signal.SIGKILL)
        train_run(spec, out)

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(300)
    return process.exitcode


@pytest.mark.parametrize("lab", LEARNERS)
def test_a_run_killed_at_many_points_ends_as_an_undisturbed_one(lab, out, tmp_path):
    whole = smoke_run(*LEARNERS[lab][:2], out)
    for needed in whole.needs.values():
        shutil.copytree(needed.path, tmp_path / "runs" / lab / needed.id)
    spec = make_spec(whole.lab, whole.settings, 0)
    # Each attempt gets further: through a log, a checkpoint, its manifest and the record.
    kills = list(
        itertools.takewhile(
            lambda code: code == -signal.SIGKILL,
            (kill_at_write(spec, tmp_path, count) for count in range(4, 13)),
        )
    )
    assert len(kills) >= 4
    assert list(spec.folder(tmp_path).glob("checkpoints/*.json"))
    assert_same_numbers(train(whole.lab, whole.settings, tmp_path), whole)


@pytest.mark.parametrize("lab", LEARNERS)
def test_a_continuation_goes_on_from_its_parent_under_its_own_settings(lab, out):
    study, arm, longer, other, _ = LEARNERS[lab]
    parent = smoke_run(study, arm, out)
    before = {file: file.read_bytes() for file in parent.path.rglob("*") if file.is_file()}
    child, faster = (
        run_study(continue_from=parent.id, settings=settings, out=out).runs[0]
        for settings in (longer, longer | other)
    )
    log, rows = child.train_log, len(parent.train_log)
    assert log.head(rows)[list(parent.train_log)].equals(parent.train_log)
    assert len(log) > rows
    assert log["step"].diff().dropna().nunique() == 1
    assert child.eval_log["step"].is_unique
    timeless = [name for name in log if "seconds" not in name and name != "learning_rate"]
    assert not faster.train_log[timeless].equals(log[timeless])
    assert before == {file: file.read_bytes() for file in parent.path.rglob("*") if file.is_file()}
    with pytest.raises(InputError, match="these settings end at"):
        run_study(continue_from=parent.id, out=out)


@pytest.mark.parametrize("lab", LEARNERS)
def test_an_evaluation_repeats_the_runs_score_and_follows_other_settings(lab, out):
    study, arm, _, training, scoring = LEARNERS[lab]
    run = smoke_run(study, arm, out)
    same, other = (run_evaluation(run.id, out, **settings).runs[0] for settings in ({}, scoring))
    main = next(iter(run.lab.metrics))
    assert same.metrics[main] == run.metrics[main]
    assert other.metrics != same.metrics
    assert other.train_log.empty
    with pytest.raises(InputError, match="an evaluation of this run does not read it"):
        run_evaluation(run.id, out, **training)


def test_a_tweak_lets_derived_settings_follow(out):
    parent = smoke_run("fish/main", "ppo", out)
    assert Study(based_on=parent.id, out=out).results().runs[0].id == parent.id
    (tweaked,) = Study(based_on=parent.id, settings={"arena": "v12"}, out=out).results().runs
    assert (tweaked.settings.predator_pre_roll_steps, parent.settings.predator_pre_roll_steps) == (
        0,
        20,
    )
    assert tweaked.settings.curriculum == parent.settings.curriculum
    with pytest.raises(InputError, match="policy_hidden_sizes can't change"):
        run_study(
            continue_from=parent.id,
            settings={"policy_hidden_sizes": "9", "extra_phases": "5:1"},
            out=out,
        )


def test_an_adapted_hunter_is_scored_without_training_its_self_play_again(out):
    settings = {"opponents": "nh", "tensorboard": False}
    (run,) = run_study(
        "stag_hunt/main", scale="smoke", arms=["nogoal"], seeds=[0], settings=settings, out=out
    ).runs
    scored = run_evaluation(run.id, out, opponents="self", eval_episodes=50)
    assert scored.prerequisites == []
    assert "reached_stag" in scored.runs[0].metrics
    child = run_study(
        continue_from=run.id, settings={"adapt_timesteps": 1536, "n_epochs": 1}, out=out
    )
    assert child.prerequisites == []
    assert child.runs[0].metrics["reward_before"] == run.metrics["reward_before"]


def test_a_fish_reward_and_a_filter_score_of_ones_own(out, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def per_step(now, usual):\n    return 0 * usual + 1\n"
        "def nothing(group):\n    return 0 * group.rewards.sum() * group.lengths.sum()\n"
    )
    fish = smoke_run("fish/main", "ppo", out, reward_function=f"{tmp_path}/mine.py:per_step")
    log = fish.train_log.dropna(subset="return")
    assert len(log) and (log["return"] >= log["survival_rate"] * fish.settings.episode_steps).all()
    assert (log["return"] <= fish.settings.episode_steps).all()
    own = {"score_function": f"{tmp_path}/mine.py:nothing", "rollout_filter_include_zero": False}
    assert smoke_run("rv_filter/main", "filter", out, **own).metrics["kept_ratio"] == 0


@pytest.mark.parametrize(
    ("study", "metric"),
    [("rag/reward_shaping", "reward"), ("stag_hunt/world_model", "catch_error_soft")],
)
def test_a_notebooks_own_function_example_works(study, metric, out, tmp_path, monkeypatch):
    cells = nbformat.read(catalog.notebook_path(study), as_version=4).cells
    (text,) = [cell.source for cell in cells if re.match("## A .* of your own", cell.source)]
    function, parameters = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    (tmp_path / re.search(r"Save this as `(.+?)`", text)[1]).write_text(function)
    exec(parameters, given := {})
    results = run_study(study, scale="smoke", arms=given["arms"], grid={}, seeds=[0], out=out)
    assert results.table()[metric].nunique() == 2
