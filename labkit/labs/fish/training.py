"""A PPO run from start to finish. A step is an iteration: one rollout and one update."""

import copy
import dataclasses
import time
from pathlib import Path
from typing import Any

import numpy as np

from labkit.envs.fish.scripted import Policy
from labkit.envs.fish.starts import Velocity
from labkit.labs.fish import evaluation, held_out, media, prewarm, schedules, seeds
from labkit.labs.fish.checks import check
from labkit.labs.fish.coach import Coach
from labkit.labs.fish.control import make_env, next_living
from labkit.labs.fish.policy import greedy
from labkit.labs.fish.ppo import SchoolPPO
from labkit.labs.fish.probes import probe
from labkit.labs.fish.settings import EARLIER_RUN, HOLD_RUN, Settings
from labkit.rewards.fish import FishReward
from labkit.runs import Run, load_function
from labkit.runs.sb3 import Learner

SINGLE_EVAL_EPISODES = 5
_DIAGNOSTICS = ("value_loss", "policy_gradient_loss", "approx_kl", "clip_fraction")


def train_ppo(run: Run) -> dict[str, float]:
    s: Settings = run.settings
    for warning in check(s):
        run.warn(warning)
    env, coach, velocities = make_env(s, run.seed), Coach(s), _prewarm_velocities(run)
    school, model = env.school, SchoolPPO(env, s)
    learner, policy = Learner(model), greedy(model.policy, s)
    best: dict[str, Any] = {}
    done = run.resume(learner=learner, env=env, coach=coach, best=best)
    if s.final_policy == "last":  # a parent may have kept another
        best.clear()
    for iteration in range(done + 1, s.iterations + 1):
        now, began = coach.begin(iteration), time.process_time()
        school.start = dataclasses.replace(s.start, boost=now.boost)
        school.reward = _reward(s, now.density_coef)
        school.prewarm_velocities = velocities if now.phase == 1 else ()
        resized = school.arenas.alive.shape[1] != now.num_fish  # by a continuation's curriculum
        if new_phase := schedules.place(s, iteration).offset == 0 or resized:
            school.restart(now.num_fish)
        model.prepare(now.learning_rate, now.ent_coef, restarted=new_phase)
        diagnostics = learner.update()
        if not np.isfinite(diagnostics["loss"]):
            raise FloatingPointError(f"the run diverged at iteration {iteration}")
        statistics = school.take_statistics()
        coach.after_training(statistics["first_death_p10"])
        run.log(
            iteration,
            **now._asdict(),
            **statistics,
            transitions=len(model.rollout_buffer.chosen),
            entropy=-diagnostics["entropy_loss"],
            **{name: diagnostics[name] for name in _DIAGNOSTICS},
            rollout_seconds=round(model.rollout_seconds, 4),
            update_seconds=round(time.process_time() - began - model.rollout_seconds, 4),
        )
        if s.multi_eval_interval and iteration % s.multi_eval_interval == 0:
            deaths = probe(run, iteration, policy, school.start, coach)
            if s.final_policy == "best_probe" and deaths <= best.get("deaths", deaths):
                weights = copy.deepcopy(model.policy.state_dict())
                best.update(deaths=deaths, iteration=iteration, policy=weights)
        run.checkpoint(iteration, s.iterations)
    if best:
        model.policy.load_state_dict(best["policy"])
    run.describe(scored_iteration=best.get("iteration", s.iterations))
    return _finish(run, policy)


def _finish(run: Run, policy: Policy) -> dict[str, float]:
    s: Settings = run.settings
    train_log = run.stored().train_log
    if train_log["survival_rate"].isna().all():
        run.warn("No training episode finished, so its curves are empty: the phases are too short.")
    if s.video_num_fish:
        shown = dataclasses.replace(held_out.held_out_episodes(s)[:1], num_fish=s.video_num_fish)
        media.film(run, media.FINAL_CLIP, shown, evaluation.play(shown, policy, s.senses)[1], 0)
        media.reveal_survival(run, train_log)
    last_reward = _reward(s, train_log["density_coef"].iloc[-1])
    return held_out.score(run, policy, s.senses) | _single_fish_eval(s, policy, last_reward)


def _single_fish_eval(s: Settings, policy: Policy, reward: FishReward) -> dict[str, float]:
    """The original's other score: greedy episodes under shared control."""
    chosen = seeds.held_out(s.eval_seed, SINGLE_EVAL_EPISODES)
    episodes = evaluation.Episodes(s.held_out_start, chosen, s.curriculum[-1].fish, s.episode_steps)
    arenas = episodes.begin(s.senses)
    seen, shown, total = arenas.observe(), np.zeros(len(chosen), np.int64), 0.0
    for _ in range(episodes.steps):
        actions = policy(seen[np.arange(len(chosen)), shown])
        seen, rewards, _ = arenas.step(np.broadcast_to(actions[:, None], seen.shape[:2]), reward)
        shown, total = next_living(arenas.alive, shown), total + float(rewards.mean())
    return {"single_eval_alive": arenas.alive.sum(axis=1).mean(), "single_eval_return": total}


def _reward(s: Settings, density_coef: float) -> FishReward:
    own = load_function(s.reward_function) if s.reward_function else None
    return FishReward(s.reward, s.divergence_reward_coef, density_coef, s.density_target, own)


def _prewarm_velocities(run: Run) -> list[Velocity]:
    s: Settings = run.settings
    velocities = []
    path, earlier = s.tail_seed_replay_path, run.needs.get("worst_seeds")
    if path and (earlier or path not in (EARLIER_RUN, HOLD_RUN)):
        velocities = prewarm.read_worst_seeds(earlier.path if earlier else Path(path).expanduser())
        if not velocities:
            run.warn("The worst-seeds file is empty: no fish died on step one of the earlier run.")
    return velocities + prewarm.from_headings(s.tail_seed_extra_velocities)
