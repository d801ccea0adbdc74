"""On made-up outcomes, where each question's best action is known."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
import yaml
from stable_baselines3 import PPO
from support import assert_resumes_exactly, train

from labkit import InputError, Study
from labkit.labs import find_lab
from labkit.labs.rag import Settings, export_policy, tuning_settings, uses_seed
from labkit.labs.rag.live import fit_cost_model
from labkit.labs.rag.luck import lead_of_best
from labkit.labs.rag.pipeline import Usage
from labkit.labs.rag.settings import Action, ActionSpace
from labkit.labs.rag.task import load_outcomes, score_answer

ACTIONS, RETRIEVALS = ActionSpace().actions, ActionSpace().retrievals
LAB = find_lab("rag")
BASE = Settings(dataset="builtin", sample=300, eval_episodes=90, tensorboard=False)
#: By kind of question. Any other action gives a wrong answer.
BEST = [Action(5, False, 0.0), Action(50, True, 0.0), Action(10, True, 1.0)]
KINDS = np.hstack(
    [np.eye(3), np.zeros((3, 2)), np.full((3, 11), 7)]
)  # These are their observations.
ROW = {"question": "?", "gold": "1990"}


def made_up_outcomes(run):
    """Training questions are mostly of kind 1, and held-out ones mostly of kind 0."""
    generator = np.random.default_rng(0)
    temperatures = [0.0, *np.repeat([0.3, 0.7, 1.0], 3)]
    run.resume()
    for n in range(run.settings.sample + run.settings.eval_episodes):
        held_out = n >= run.settings.sample
        kind = ([0, 0, 0, 1, 1, 2] if held_out else [0, 0, 1, 1, 1, 2, 2])[n % (7 - held_out)]
        lists = {
            "observation": [*np.eye(3)[kind], *generator.normal(size=2), *[7.0] * 11],
            "answers": [
                ["1990" if Action(*retrieval, t) == BEST[kind] else "None" for t in temperatures]
                for retrieval in RETRIEVALS
            ],
            "aliases": ["The", "1990"],
            "new_tokens": [[2] * 10] * 8,
            "prompt_tokens": [100] * 8,
            "retrieved": [top_k for top_k, _ in RETRIEVALS],
        }
        row = {name: json.dumps(value) for name, value in lists.items()}
        run.log_to("outcomes", n, held_out=held_out, id=f"0{n}", **ROW, **row)


@pytest.fixture(autouse=True)
def no_reader(monkeypatch):
    monkeypatch.setattr("labkit.labs.rag.pipeline.store_outcomes", made_up_outcomes)


def test_ppo_finds_each_questions_best_action(tmp_path):
    run = train(LAB, BASE.replace(total_timesteps=10_000), tmp_path)
    assert run.metrics["em"] > 0.95
    assert [ACTIONS[action] for action in run.policy()(KINDS)] == BEST
    assert run.train_log["step"].tolist() == list(range(1, 10_049))
    assert run.eval_log["step"].tolist() == [*range(0, 10_001, 500), 10_048]
    assert run.eval_log["avg_em"].iloc[0] < 0.6


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_lead_of_the_best_is_its_mean_over_every_draw(count):
    rewards = np.random.default_rng(0).integers(3, size=(7, 5))
    best = [rewards[:, list(draw)].max(axis=1) for draw in itertools.combinations(range(5), count)]
    assert lead_of_best(rewards, count) == pytest.approx(np.mean(best) - rewards.mean())


def test_best_fixed_is_chosen_on_training_questions_and_the_oracle_is_greedy(tmp_path):
    run = train(LAB, BASE.replace(method="best_fixed"), tmp_path)
    assert ACTIONS[run.policy()(np.zeros((1, 16)))[0]] == BEST[1]
    assert run.metrics["em"] == pytest.approx(2 / 6)
    assert run.items["oracle_em"].mean() == pytest.approx(5 / 6)


@pytest.mark.parametrize(("mode", "reward"), [("A", 0.5 - 0.075), ("B", 0.5 - 0.075), ("C", 1 / 3)])
def test_latency_is_charged_by_the_cost_model_and_reward_is_not_clipped(tmp_path, mode, reward):
    costs = {"call": 0.1, "prompt_token": 0.002, "new_token": 0.1, "reranked_passage": 0.02}
    settings = BASE.replace(method="fixed", reward_mode=mode, **BEST[1]._asdict())
    run = train(LAB, settings.replace(**{f"cost_per_{n}": c for n, c in costs.items()}), tmp_path)
    assert run.metrics["latency"] == pytest.approx(0.1 + 0.2 + 0.2 + 1.0)
    assert run.metrics["reward"] == pytest.approx(reward)


def test_each_score_is_the_best_over_the_accepted_answers(tmp_path, monkeypatch):
    assert score_answer("red fox", "fox", ("The", "fox red")) == (0, 1)
    assert score_answer("", "fox", ("The",)) == (0, 0)
    monkeypatch.setitem(ROW, "gold", "the year of the flood")
    assert train(LAB, BASE.replace(method="router"), tmp_path).metrics["em"] == 1


def test_tuning_is_scored_on_other_questions_than_the_report(tmp_path):
    for scored_on in ("held_out", "validation"):
        reported = BASE.replace(method="best_fixed", scored_on=scored_on)
        runs = [train(LAB, each, tmp_path) for each in (reported, tuning_settings(reported))]
        assert len(runs[1].items) > 50
        assert not set(runs[0].items["item"]) & set(runs[1].items["item"])


@pytest.mark.parametrize("method", ["fixed", "best_fixed", "router", "random", "ppo"])
def test_the_lab_knows_which_methods_use_their_seed(tmp_path, method):
    settings = BASE.replace(method=method, total_timesteps=64)
    first, second = (train(LAB, settings, tmp_path, seed).items for seed in (0, 1))
    assert uses_seed(settings) != first.equals(second)


def test_another_reader_with_the_default_costs_is_warned_of():
    larger = Settings(reader="google/flan-t5-base")
    (warning,) = LAB.check(larger)
    assert "flan-t5-base" in warning and "cost_per_prompt_token" in warning
    assert LAB.check(larger.replace(cost_per_new_token=0.095)) == LAB.check(Settings()) == []


def test_a_long_run_without_a_gpu_is_estimated_and_warned_of(monkeypatch):
    ((_, run),) = Study("rag/main", scale="colab").results().prerequisites
    monkeypatch.setattr("labkit.labs.rag.estimates._has_gpu", lambda: False)
    assert LAB.expected_cost(run.settings).seconds > 3 * 3600
    assert LAB.check(run.settings)[0].startswith("No GPU was found")
    assert LAB.check(run.settings.replace(device="cpu")) == []
    monkeypatch.setattr("labkit.labs.rag.estimates._has_gpu", lambda: True)
    assert LAB.expected_cost(run.settings).seconds < 3600
    assert LAB.check(run.settings) == []


def test_the_router_finds_each_questions_best_action(tmp_path):
    run = train(LAB, BASE.replace(method="router"), tmp_path)
    assert run.metrics["em"] == 1
    assert [ACTIONS[action] for action in run.policy()(KINDS)] == BEST


@pytest.mark.parametrize("reranking", ["never", "always"])
@pytest.mark.parametrize("method", ["router", "ppo"])
def test_forced_reranking_halves_the_actions(tmp_path, method, reranking):
    run = train(
        LAB, BASE.replace(method=method, reranking=reranking, total_timesteps=4000), tmp_path
    )
    taken = [*run.items["action"], *run.train_log.get("action", [])]
    assert {ACTIONS[action].rerank_on for action in taken} == {reranking == "always"}
    assert run.metrics["em"] == pytest.approx(3 / 6)  # either half holds three in six


def test_an_exported_policy_takes_raw_observations_and_gives_action_numbers(tmp_path):
    run = train(LAB, BASE.replace(reranking="always", total_timesteps=640), tmp_path)
    export_policy(run, tmp_path)
    policy = run.policy()
    seen = KINDS.repeat(30, axis=0) + np.random.default_rng(0).normal(size=(90, 16))
    exported = PPO.load(tmp_path / "policy.zip", device="cpu")
    assert len(set(policy(seen))) > 1
    assert exported.predict(seen, deterministic=True)[0].tolist() == policy(seen).tolist()
    with pytest.raises(InputError, match="is fixed, not ppo"):
        train(LAB, BASE.replace(method="fixed"), tmp_path).policy().export(tmp_path / "no.zip")


def test_an_observation_is_chosen_without_the_held_out_questions(tmp_path):
    settings = BASE.replace(
        method="router", observation="selected", observation_candidates="none,basic"
    )
    run = train(LAB, settings, tmp_path)
    assert run.details["observation"] == "basic"
    assert run.needs["none"].metrics["em"] < 0.5 < run.needs["basic"].metrics["em"]
    for trial in (run.needs["none"], run.needs["basic"]):
        assert trial.items["item"].astype(int).tolist() == list(range(225, 300))
    assert run.items["item"].astype(int).tolist() == list(range(300, 390))


def test_a_draft_is_paid_for_unless_it_is_the_answer(tmp_path, monkeypatch):
    def blank_features(run):
        run.resume()
        for n in range(390):
            run.log_to("features", n, observation="[0]")

    monkeypatch.setattr("labkit.labs.rag.features.store_features", blank_features)
    needs = train(LAB, BASE.replace(method="router", observation="draft"), tmp_path).needs
    plain, drafted = (
        load_outcomes(needs, BASE, kind)[0].latency[0, :, 0] for kind in ("basic", "draft")
    )
    assert drafted == pytest.approx([plain[0], *(plain[1:] + plain[0])])


def test_weights_and_functions_of_ones_own(tmp_path):
    fixed = BASE.replace(method="fixed", top_k=5, temperature=0)
    run = train(LAB, fixed.replace(em_weight=4, latency_weight=1), tmp_path)
    assert run.metrics["reward"] == pytest.approx(4.5 * 0.5 - run.metrics["latency"])
    (tmp_path / "mine.py").write_text(
        "def pay(o):\n    return o.action.top_k * (o.answer == o.gold)\ndef bad(o):\n    pass"
    )
    run = train(LAB, fixed.replace(reward_function=f"{tmp_path}/mine.py:pay"), tmp_path)
    assert run.metrics["reward"] == pytest.approx(2.5)
    broken = fixed.replace(reward_function=f"{tmp_path}/mine.py:bad")
    assert "must return a number" in train(LAB, broken, tmp_path, expect="failed").error


def test_the_cost_model_is_recovered_from_calls():
    calls = pd.DataFrame(np.random.default_rng(0).integers(50, size=(30, 3)), columns=Usage._fields)
    calls["seconds"] = 0.02 + calls @ np.array([0.001, 0.04, 0.03])
    fitted = Settings(**yaml.safe_load(fit_cost_model(calls, "here"))["settings"])
    assert [getattr(fitted, f"cost_per_{name[:-1]}") for name in Usage._fields] == [
        0.001,
        0.04,
        0.03,
    ]
    assert fitted.cost_per_call == 0.02


def test_the_rerank_reward_and_observation_studies_share_mains_outcomes():
    found = {
        run.id
        for study in ("main", "rerank", "reward_shaping", "observations", "multi_query")
        for name, run in Study(f"rag/{study}").results().prerequisites
        if name == "outcomes"
    }
    assert len(found) == 1


def test_the_random_arm_follows_its_seed(tmp_path):
    runs = [
        train(LAB, BASE.replace(method="random"), tmp_path / out, seed)
        for out, seed in (("a", 0), ("b", 0), ("a", 1))
    ]
    first, again, other = (run.items["action"].tolist() for run in runs)
    assert first == again != other


def test_ppo_resumes_exactly(tmp_path):
    assert_resumes_exactly(LAB, BASE.replace(total_timesteps=640, eval_freq=100), tmp_path)


def test_all_arms_seeds_and_rewards_share_one_outcomes_run():
    def outcome_runs(**grid):
        return len(Study("rag/main", grid=grid).results().prerequisites)

    assert outcome_runs(reward_mode=["A", "B", "C"], cost_per_call=[0, 1], n_epochs=[1, 2]) == 1
    assert outcome_runs(prompt=["strict", "loose"], sample=[10, 20]) == 4


def test_baselines_do_not_depend_on_ppos_settings():
    table = Study("rag/main", grid={"total_timesteps": [100, 200]}, seeds=[0]).results().table()
    runs = table.groupby("arm")["run"].nunique().to_dict()
    assert runs == {"fixed": 1, "random": 1, "best_fixed": 1, "ppo": 2}
