import base64
import copy
import io
import json
import pickle
import zipfile

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from PIL import Image
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from support import ROOT, assert_resumes_exactly, assert_same_numbers, run_evaluation, train

from labkit import InputError, Study
from labkit.envs import fish_parallel_env
from labkit.envs.fish import drawing, physics
from labkit.labs import find_lab
from labkit.labs import fish as fish_lab
from labkit.labs.fish import evaluation, task
from labkit.labs.fish.settings import Settings
from labkit.labs.fish.training import SchoolEnv, SchoolPPO
from labkit.runs.sb3 import Learner

LAB = find_lab("fish")
TINY = Settings(
    arena="v12",
    curriculum="6:3,9:3,12:4",
    num_envs=3,
    n_steps=16,
    episode_steps=20,
    n_epochs=1,
    batch_size=64,
    policy_hidden_sizes="8",
    eval_multi_episodes=6,
    multi_eval_interval=0,
    video_num_fish=0,
    tensorboard=False,
)
# Every piece that carries state: a gate that opens, the adaptive boost, and the prewarm queue.
EVERYTHING = TINY.replace(
    density_penalty_phase_targets="0,0.02,0.06",
    multi_eval_interval=1,
    multi_eval_probe_episodes=3,
    penalty_gate=True,
    penalty_gate_phases="1,2,3",
    penalty_gate_failure_p10=0,
    penalty_gate_success_p10=0,
    penalty_gate_success_early_death=1,
    penalty_gate_success_step_one_rate=1,
    adaptive_boost=True,
    adaptive_boost_from=2,
    adaptive_boost_stage_floor="0:0.78,1:0.79",
    tail_seed_extra_velocities="90:1",
    tail_seed_prewarm_iterations=2,
    max_transitions_per_iteration=100,
    final_policy="best_probe",
)


def started(settings, fish=30):
    env = SchoolEnv(settings.replace(curriculum=f"{fish}:1"), seed=0)
    env.control.school.restart(fish)
    env.reset()
    return env


@pytest.mark.parametrize("control", ["per_fish", "shared"])
def test_a_run_resumes_exactly_across_school_sizes_and_gate_stages(tmp_path, control):
    settings = EVERYTHING.replace(control=control)
    assert_resumes_exactly(LAB, settings, tmp_path, shares=(0.1, 0.3, 0.5))
    log = train(LAB, settings, tmp_path / "resumed").train_log
    assert log["gate_stage"].tolist() == [0] * 4 + [1] * 5 + [2]
    assert log["density_coef"].tolist() == [0] * 4 + [0.02] * 5 + [0.06]
    assert log["boost"].nunique() > 1
    assert log["transitions"].max() == (100 if control == "per_fish" else 48)


def test_new_first_deaths_leave_out_the_episodes_of_earlier_iterations():
    school = task.School(TINY.replace(num_envs=1, episode_steps=3), seed=0)
    school.restart(1)
    logged = []
    for fatal_step in (1, 3):
        school.arenas.fish[0, 0], school.arenas.predator[0] = (5, 0, 0, 0), (-5, 0, 0, 0)
        for step in range(1, fatal_step + 1):
            if step == fatal_step:
                school.arenas.predator[0] = (5, 0, 0, 0)
            school.step(np.full((1, 1), physics.HOLD))
        logged.append(school.take_statistics())
    logged.append(school.take_statistics())
    assert [row["first_death"] for row in logged] == [1, 2, 2]
    assert [row["new_first_death"] for row in logged] == [1, 3, None]


def test_a_scripted_run_resumes_exactly(tmp_path):
    settings = TINY.replace(method="random", eval_multi_fish=1024, eval_multi_episodes=14)
    assert_resumes_exactly(LAB, settings, tmp_path)


@pytest.mark.parametrize("method", ["hold", "random", "brake", "flee"])
def test_a_rule_is_said_to_use_its_seed_only_if_its_scores_do(tmp_path, method):
    settings = TINY.replace(method=method, eval_multi_fish=200)
    first, second = (train(LAB, settings, tmp_path, seed).items for seed in (0, 1))
    assert LAB.uses_seed(settings) != first.equals(second)


def test_seeds_differ_in_training_and_share_their_held_out_episodes(tmp_path):
    first, second = (train(LAB, TINY, tmp_path, seed) for seed in (0, 1))
    assert not first.train_log["return"].equals(second.train_log["return"])
    columns = ["item", "survival_ceiling"]
    assert first.items[columns].equals(second.items[columns])
    assert (first.items["avg_final_survival"] <= first.items["survival_ceiling"] + 1e-9).all()


@pytest.mark.parametrize("control", ["per_fish", "shared"])
def test_rollouts_are_those_that_stable_baselines3_would_collect(control):
    settings = TINY.replace(control=control, n_steps=45)

    class Stock(SchoolPPO):
        collect_rollouts = PPO.collect_rollouts

    buffers = []
    for kind in (SchoolPPO, Stock):
        torch.manual_seed(0)
        model = kind(started(settings), settings)
        model.train = lambda: None
        Learner(model).update()
        buffers.append(model.rollout_buffer)
    for name in ("observations", "actions", "rewards", "episode_starts", "advantages"):
        np.testing.assert_allclose(*(getattr(b, name) for b in buffers), atol=1e-4, err_msg=name)


def test_the_network_scores_actions_as_stable_baselines3s_does():
    env = started(TINY)
    network = SchoolPPO(env, TINY).policy
    torch.nn.init.normal_(network.action_net.weight, std=2)
    obs = torch.from_numpy(env.reset())
    actions = torch.arange(len(obs)) % 5
    stock = ActorCriticPolicy.evaluate_actions(network, obs, actions)
    torch.testing.assert_close(network.evaluate_actions(obs, actions), stock)
    torch.manual_seed(0)
    drawn = network(obs[:1].expand(20_000, -1))[0].bincount(minlength=5) / 20_000
    torch.testing.assert_close(drawn, network.logits(obs[:1]).softmax(0)[:, 0], atol=0.015, rtol=0)


def test_only_living_fish_are_learned_from_and_each_death_once():
    settings = TINY.replace(reward="survival", n_steps=20)
    model = SchoolPPO(started(settings), settings)
    Learner(model).update()
    buffer = model.rollout_buffer
    rewards = buffer.rewards.ravel()
    assert (rewards == -50).any() and (rewards == 0).any()
    assert buffer.selected.tolist() == np.flatnonzero(rewards).tolist()
    assert buffer.returns.ravel()[rewards == -50] == pytest.approx(-50, abs=1e-3)
    assert sum(len(batch.actions) for batch in buffer.get(64)) == len(buffer.selected)


def test_shared_control_steers_every_fish_and_pays_the_mean():
    env = started(TINY.replace(control="shared"))
    twin = copy.deepcopy(env.control.school.arenas)
    actions = np.array([physics.LEFT, physics.BRAKE, physics.ACCELERATE])
    step = env.transition(actions)
    obs, rewards, _ = twin.step(np.repeat(actions[:, None], 30, axis=1), env.control.school.reward)
    assert (env.control.school.arenas.fish == twin.fish).all()
    assert (step.rewards == rewards.mean(axis=1)).all()
    assert (step.obs == obs[range(3), twin.alive[:, 1:].argmax(axis=1) + 1]).all()


def test_the_shown_fish_goes_round_the_living():
    alive = np.array([[1, 0, 1], [1, 0, 1], [0, 1, 0]], bool)
    assert task.next_living(alive, np.array([0, 2, 1])).tolist() == [2, 0, 1]


def test_prewarm_takes_an_earlier_runs_file_and_counts_its_hits_in_phase_one(tmp_path):
    settings = TINY.replace(tail_seed_replay_path="earlier_run", tail_seed_prewarm_iterations=2)
    run = train(LAB, settings, tmp_path)
    assert run.train_log["prewarm_hits"].tolist() == [0, 3, 3] + [0] * 7
    assert run.train_log["prewarm_hit_share"].dropna().tolist()[:3] == [1, 1, 0]
    file = run.needs["worst_seeds"].path / "worst_seeds.json"
    (cluster,) = json.loads(file.read_text())["clusters"]
    assert cluster["predator_velocity"] == [1.5, 0.05]  # v12's predator after a step
    from_file = train(LAB, settings.replace(tail_seed_replay_path=str(file)), tmp_path)
    assert from_file.train_log["return"].equals(run.train_log["return"])


def test_queued_velocities_are_dealt_in_turn_to_each_arenas_first_episodes():
    settings = TINY.replace(
        num_envs=2,
        episode_steps=1,
        tail_seed_extra_velocities="0:1",
        tail_seed_prewarm_iterations=2,
    )
    school = task.School(settings, seed=0)
    school.prewarm_velocities = task.velocities_from_headings([(90, 1), (90, 2), (90, 3)])
    school.restart(6)
    for velocities in ([[0, 1], [0, 2]], [[0, 3], [0, 1]], [[1.5, 0], [1.5, 0]]):
        np.testing.assert_allclose(school.arenas.predator[:, 2:], velocities, atol=1e-12)
        school.step(np.full((2, 6), physics.HOLD))


def test_tail_replays_are_the_scored_episodes_and_every_clip_plays(tmp_path, monkeypatch):
    filmed, draw = [], drawing.draw_arena

    def watching(arenas, size):
        filmed.append((arenas.steps[0], arenas.alive.sum(), np.hypot(*arenas.fish[0, 0, 2:])))
        return draw(arenas, size)

    monkeypatch.setattr(drawing, "draw_arena", watching)
    settings = TINY.replace(
        multi_eval_interval=5,
        multi_eval_probe_episodes=6,
        tail_replay_count=2,
        escape_boost_phase_speeds="0.1,0.2,0.3",
        multi_eval_probe_fish=10,
        video_num_fish=4,
        video_pixels=200,
        video_stride=2,
    )
    run = train(LAB, settings, tmp_path)
    replays = run.table("tail_replays")
    assert [alive for step, alive, _ in filmed if step == 20][:4] == replays["survivors"].tolist()
    speeds = [speed for step, _, speed in filmed if step == 0]
    assert speeds[:4] == pytest.approx([0.4, 0.4, 0.6, 0.6])  # the probe's boost, not the first
    worst = replays[replays["rank"] == 1]["survivors"] / 10
    assert worst.tolist() == pytest.approx(run.eval_log["min_final_survival"].tolist())
    assert set(replays["episode_seed"][:2]) < set(
        task.probe_seeds(settings.multi_eval_seed_base, 5, 6)
    )
    clips = list(run.path.glob("media/*.mp4"))
    assert len(clips) == 5
    facts, *frames = imageio_ffmpeg.read_frames(str(clips[0]))
    assert (facts["size"], facts["fps"], len(frames)) == ((200, 200), 10, 11)
    with Image.open(run.path / "media/survival.gif") as gif:
        assert gif.n_frames > 5
        first = np.array(gif.convert("RGB"), int)
        gif.seek(gif.n_frames - 1)
        last = np.array(gif.convert("RGB"), int)
    assert first[0, 0].min() > 250
    blue_pixels = [(frame[..., 2] - frame[..., 0] > 100).sum() for frame in (first, last)]
    assert blue_pixels[0] == 0 < blue_pixels[1]


def test_the_default_reward_function_changes_nothing_and_a_wrong_shape_is_named(tmp_path):
    settings = TINY.replace(curriculum="6:2", divergence_reward_coef=0.2)
    explicit = settings.replace(reward_function=f"{ROOT}/labkit/rewards/fish.py:default_reward")
    assert_same_numbers(train(LAB, explicit, tmp_path), train(LAB, settings, tmp_path))
    (tmp_path / "mine.py").write_text("\ndef mean(situation, rewards): return rewards.mean(1)")
    wrong = settings.replace(reward_function=f"{tmp_path}/mine.py:mean")
    error = train(LAB, wrong, tmp_path, expect="failed").error
    assert "reward_function (mine.py, line 2)" in error and "(3, 6)" in error


@pytest.mark.parametrize("inputs", ["raw", "egocentric"])
def test_an_exported_policy_loads_without_labkit_and_acts_alike(tmp_path, inputs):
    run = train(LAB, TINY.replace(curriculum="6:1", policy_inputs=inputs), tmp_path)
    fish_lab.export_policy(run, tmp_path)
    obs = np.random.default_rng(0).normal(size=(500, 18)).astype(np.float32)
    obs[:50, 2:4] = 0
    actions, _ = PPO.load(tmp_path / "policy.zip").predict(obs, deterministic=True)
    assert (actions == run.policy()(obs)).all() and len(set(actions)) > 2

    class WithoutLabkit(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("labkit")
            return super().find_class(module, name)

    with zipfile.ZipFile(tmp_path / "policy.zip") as archive:
        for value in json.loads(archive.read("data")).values():
            if isinstance(value, dict) and ":serialized:" in value:
                WithoutLabkit(io.BytesIO(base64.b64decode(value[":serialized:"]))).load()


def test_a_scripted_rule_has_no_network_to_export(tmp_path):
    with pytest.raises(InputError, match="scripted rule hold"):
        fish_lab.export_policy(train(LAB, TINY.replace(method="hold"), tmp_path), tmp_path)


def test_the_recipe_learns_and_its_stored_policy_gives_its_score(tmp_path):
    recipe = Study("fish/main", arms=["ppo"], out=tmp_path).results().runs[0].settings
    settings = recipe.replace(
        curriculum="16:20",
        multi_eval_probe_episodes=30,
        multi_eval_probe_fish=12,
        video_num_fish=0,
        eval_multi_fish=12,
        eval_multi_episodes=80,
    )
    run = train(LAB, settings, tmp_path)
    assert run.metrics["avg_final_survival"] > 0.86  # doing nothing gets 0.74, and braking 0.83
    probes = run.eval_log.set_index("step")
    avoidable = ((1 - probes["avg_final_survival"]) * 360).round() - probes["unavoidable_deaths"]
    assert avoidable[run.details["scored_iteration"]] == avoidable.min()
    episodes = evaluation.Episodes(settings.start, task.held_out_seeds(0, 80), 12, 500)
    deaths, _ = evaluation.play(episodes, run.policy(), settings.senses)
    assert (deaths == 0).mean() == pytest.approx(run.metrics["avg_final_survival"])
    obs, _ = fish_parallel_env(2).reset(seed=0)
    assert run.policy()(obs["fish_0"]) == run.policy()(obs["fish_0"][:11])
    with pytest.raises(ValueError, match="reads 11 features"):
        run.policy()(np.zeros(5))


def test_sampled_scoring_draws_from_the_policy_and_leaves_training_alone(tmp_path):
    greedy, sampled = (
        train(LAB, TINY.replace(eval_actions=kind, eval_multi_episodes=40), tmp_path)
        for kind in ("greedy", "sampled")
    )
    assert greedy.train_log["entropy"].equals(sampled.train_log["entropy"])
    assert not greedy.items.equals(sampled.items)
    (evaluated,) = run_evaluation(greedy.id, tmp_path, eval_actions="sampled").runs
    assert evaluated.items.equals(sampled.items)
    # So short a run leaves the policy nearly uniform.
    actions = greedy.policy()(np.zeros((5000, 18)), np.random.default_rng(0))
    assert np.bincount(actions) / 5000 == pytest.approx([0.2] * 5, abs=0.03)


def test_the_recipe_study_ends_at_the_recipe_of_the_main_study():
    ours, main = (
        Study(study, arms=[arm], seeds=[0]).results().runs[0].settings.model_dump()
        for study, arm in (("fish/recipe", "ours"), ("fish/main", "ppo"))
    )
    differing = {name for name in ours if ours[name] != main[name]}
    assert differing == {"eval_multi_episodes", "video_num_fish", "video_pixels", "video_stride"}
