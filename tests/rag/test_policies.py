"""On made-up outcomes, where each question's best action is known."""

import json

import numpy as np
import pytest
from support import assert_resumes_exactly, train

from labkit import Study
from labkit.labs import find_lab
from labkit.labs.rag import Settings
from labkit.labs.rag.actions import ACTIONS, RETRIEVALS, Action

LAB = find_lab("rag")
BASE = Settings(dataset="builtin", sample=300, eval_episodes=90, tensorboard=False)
#: By kind of question. Any other action gives a wrong answer.
BEST = [Action(5, False, 0.0), Action(50, True, 0.0), Action(10, True, 1.0)]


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
            "new_tokens": [[2] * 10] * 8,
            "prompt_tokens": [100] * 8,
            "retrieved": [top_k for top_k, _ in RETRIEVALS],
        }
        row = {name: json.dumps(value) for name, value in lists.items()}
        run.log_to("outcomes", n, held_out=held_out, id=f"0{n}", question="?", gold="1990", **row)


@pytest.fixture(autouse=True)
def no_reader(monkeypatch):
    monkeypatch.setattr("labkit.labs.rag.build_outcomes.build_outcomes", made_up_outcomes)


def test_ppo_finds_each_questions_best_action(tmp_path):
    run = train(LAB, BASE.replace(total_timesteps=10_000), tmp_path)
    assert run.metrics["em"] > 0.95
    observations = np.hstack([np.eye(3), np.zeros((3, 2)), np.full((3, 11), 7)])
    assert [ACTIONS[action] for action in run.policy()(observations)] == BEST
    assert run.train_log["step"].tolist() == list(range(1, 10_049))
    assert run.eval_log["step"].tolist() == [*range(0, 10_001, 500), 10_048]
    assert run.eval_log["avg_em"].iloc[0] < 0.6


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
