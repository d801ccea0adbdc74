"""The final score on held-out episodes and its records, for learned and scripted policies alike."""

import json
from collections.abc import Sequence

import numpy as np

from labkit.envs.fish.arena import Senses
from labkit.envs.fish.scripted import Policy, scripted_policy
from labkit.labs.fish import evaluation, seeds, step_one
from labkit.labs.fish.evaluation import Episodes
from labkit.labs.fish.prewarm import WORST_SEEDS
from labkit.labs.fish.settings import Settings
from labkit.runs import Run

SURVEY_EPISODES_PER_HELD_OUT = 5
_MOST_SURVEYED = 5000

Played = tuple[np.ndarray, np.ndarray]  # a batch's death steps, and its first actions


def held_out_episodes(s: Settings) -> Episodes:
    chosen = seeds.held_out(s.eval_seed, s.eval_multi_episodes)
    return Episodes(s.held_out_start, chosen, s.eval_multi_fish, s.episode_steps)


def score(run: Run, policy: Policy, senses: Senses) -> dict[str, float]:
    batches = held_out_episodes(run.settings).batches()
    return _conclude(run, policy, senses, [_play(batch, policy, senses) for batch in batches])


def score_in_batches(run: Run, trained: Policy | None = None) -> dict[str, float]:
    """A whole run, of a scripted policy or a trained one. A step is a batch of episodes."""
    generator = np.random.default_rng(run.seed)
    senses = run.settings.senses if trained else Senses(neighbor_features=False)
    policy = trained or scripted_policy(run.settings.method, generator)
    batches = held_out_episodes(run.settings).batches()
    progress: dict[str, list[Played]] = {"played": []}
    for step in range(run.resume(generator=generator, progress=progress), len(batches)):
        deaths, first_actions = _play(batches[step], policy, senses)
        progress["played"].append((deaths, first_actions))
        run.log_to("batches", step + 1, episodes=len(deaths), survival=(deaths == 0).mean())
        run.checkpoint(step + 1, len(batches))
    return _conclude(run, policy, senses, progress["played"])


def _play(episodes: Episodes, policy: Policy, senses: Senses) -> Played:
    deaths, actions = evaluation.play(episodes, policy, senses)
    return deaths, actions[0].copy()


def _conclude(
    run: Run, policy: Policy, senses: Senses, played: Sequence[Played]
) -> dict[str, float]:
    episodes = held_out_episodes(run.settings)
    deaths, first_actions = (np.concatenate(parts) for parts in zip(*played, strict=True))
    starts, captured = step_one.first_step(episodes, first_actions)
    items = evaluation.by_episode(deaths)
    items["survival_ceiling"] = step_one.survival_ceiling(starts, episodes.num_fish)
    items.insert(0, "item", episodes.seeds)
    run.save_table("items", items)
    run.save_table("death_histogram", evaluation.death_histogram(deaths, episodes.steps))
    run.save_table("step_one_deaths", captured)
    run.save_table("clusters", step_one.clusters(starts))
    _survey(run, policy, senses)
    ceiling = items["survival_ceiling"].mean()
    return {**evaluation.summary(deaths, episodes.steps), "survival_ceiling": ceiling}


def _survey(run: Run, policy: Policy, senses: Senses) -> None:
    """Step one of many fresh episodes in the run's own arena. Later runs train on the worst seeds,
    so those must not come from held-out episodes."""
    s: Settings = run.settings
    count = min(SURVEY_EPISODES_PER_HELD_OUT * s.eval_multi_episodes, _MOST_SURVEYED)
    episodes = Episodes(s.start, seeds.survey(run.seed, count), s.eval_multi_fish, steps=1)
    actions = np.concatenate([_play(batch, policy, senses)[1] for batch in episodes.batches()])
    starts, _ = step_one.first_step(episodes, actions)
    ranked = step_one.clusters(starts)
    run.save_table("survey_clusters", ranked)
    run.save_table("pre_roll", step_one.pre_roll_statistics(starts))
    with run.writing(WORST_SEEDS) as path:
        path.write_text(json.dumps(step_one.worst_seeds(ranked), indent=1), encoding="utf-8")
