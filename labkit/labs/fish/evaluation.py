"""Scores and media: probes during training, held-out episodes after it, and videos of both.

Deaths are kept as an array (episodes, fish) of the step on which each fish died, counted from 1.
A survivor has 0.
"""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from labkit.envs.fish import drawing, physics
from labkit.envs.fish.arena import Arenas, Senses
from labkit.envs.fish.scripted import Policy, scripted_policy
from labkit.envs.fish.starts import Start
from labkit.labs.fish import task
from labkit.labs.fish.settings import Settings
from labkit.rewards.fish import FishReward
from labkit.runs import Run
from labkit.runs.video import write_mp4

FINAL_VIDEO, SURVIVAL_GIF = "media/final.mp4", "media/survival.gif"
HISTOGRAM_BIN = 25  # steps
HEADING_BIN, SPEED_BIN = 30, 0.4  # degrees, and distance per unit of time

_NO_NEIGHBORS = Senses(neighbor_features=False)
_BATCH_FISH = 4096
_SHARED_ACTION_EPISODES = 5
_SURVEY_EPISODES_PER_HELD_OUT, _MAX_SURVEY_EPISODES = 5, 5000
_CLUSTER_BINS = ["heading_from", "speed_from"]
_WORST_CLUSTERS = 6
_GIF_FRAMES = 32

#: A batch's result is its deaths and the actions of its first step, both (episodes, fish).
BatchResult = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Episodes:
    """A set of episodes to play. Each seed fixes where the fish and the predator start."""

    start: Start
    seeds: Sequence[int]
    num_fish: int
    steps: int

    def begin(self, senses: Senses = _NO_NEIGHBORS) -> Arenas:
        return Arenas.seeded(self.start, self.seeds, self.num_fish, senses)

    def __getitem__(self, which: slice) -> "Episodes":
        return dataclasses.replace(self, seeds=self.seeds[which])

    def batches(self) -> list["Episodes"]:
        """Split the episodes into batches of a few thousand fish, which bounds the memory used."""
        size = max(_BATCH_FISH // self.num_fish, 1)
        return [self[first : first + size] for first in range(0, len(self.seeds), size)]


def held_out_episodes(settings: Settings) -> Episodes:
    seeds = task.held_out_seeds(settings.eval_seed, settings.eval_multi_episodes)
    return Episodes(
        settings.held_out_start, seeds, settings.eval_multi_fish, settings.episode_steps
    )


def play(episodes: Episodes, policy: Policy, senses: Senses) -> tuple[np.ndarray, np.ndarray]:
    """Play the episodes, and return their deaths and their actions (steps, episodes, fish)."""
    arenas = episodes.begin(senses)
    deaths = np.zeros(arenas.alive.shape, np.int64)
    actions = np.full((episodes.steps, *deaths.shape), physics.HOLD, np.int8)
    for step, step_actions in enumerate(actions, 1):
        living = np.flatnonzero(arenas.alive)
        if not len(living):
            break
        obs = arenas.observe().reshape(deaths.size, -1).take(living, axis=0)
        step_actions.ravel()[living] = policy(obs)
        deaths[arenas.move(step_actions)] = step
    return deaths, actions


def probe(run: Run, iteration: int, policy: Policy, start: Start) -> tuple[dict[str, Any], int]:
    """Score the policy on fresh episodes during training, log the result, and film the worst.

    Returns the scores, and the number of deaths beyond those that no action could avoid. That
    number depends less on the episodes drawn than survival does.
    """
    settings: Settings = run.settings
    count = settings.multi_eval_probe_episodes
    seeds = task.probe_seeds(settings.multi_eval_seed_base, iteration, count)
    episodes = Episodes(start, seeds, settings.probe_fish, settings.episode_steps)
    deaths, actions = play(episodes, policy, settings.senses)
    starts, captured = first_step(episodes, actions[0])
    scores = summarize(deaths, episodes.steps) | {"step_one_deaths": len(captured)}
    unavoidable = starts["doomed"].sum()
    run.log_eval(iteration, **scores, unavoidable_deaths=unavoidable, boost=start.boost)

    clusters = predator_clusters(starts)
    for name, table in (
        ("probe_histograms", death_histogram(deaths, episodes.steps)),
        ("probe_step_one_deaths", captured),
        ("probe_clusters", clusters[clusters["deaths"] > 0]),
    ):
        for row in table.to_dict("records"):
            run.log_to(name, iteration, **row)

    survivors = (deaths == 0).sum(axis=1)
    worst = np.argsort(survivors, kind="stable")[: settings.tail_replay_count]
    for rank, index in enumerate(worst, 1):
        clip = f"media/tail_iteration{iteration:03d}_rank{rank}_episode{index:02d}.mp4"
        record_video(run, clip, episodes, actions, index)
        run.log_to(
            "tail_replays",
            iteration,
            rank=rank,
            episode=index,
            episode_seed=seeds[index],
            survivors=survivors[index],
            clip=clip,
        )
    return scores, int((deaths > 0).sum() - unavoidable)


def score_held_out(run: Run, policy: Policy) -> dict[str, float]:
    """Score a policy that the run has just trained."""
    policy = _as_scored(policy, run.settings, np.random.default_rng(run.seed))
    senses, batches = run.settings.senses, held_out_episodes(run.settings).batches()
    return _save_scores(run, policy, senses, [_play_batch(b, policy, senses) for b in batches])


def score_as_a_run(run: Run, trained: Policy | None = None) -> dict[str, float]:
    """Do the whole work of a run that trains nothing, and only scores a policy.

    The policy is `trained`, or else the scripted one that the settings name. A step of such a run
    is a batch of held-out episodes, so it can pause and resume like any other.
    """
    rng = np.random.default_rng(run.seed)
    senses = run.settings.senses if trained else _NO_NEIGHBORS
    if trained:
        policy = _as_scored(trained, run.settings, rng)
    else:
        policy = scripted_policy(run.settings.method, rng)
    batches = held_out_episodes(run.settings).batches()
    progress: dict[str, list[BatchResult]] = {"played": []}
    for step in range(run.resume(generator=rng, progress=progress), len(batches)):
        deaths, first_actions = _play_batch(batches[step], policy, senses)
        progress["played"].append((deaths, first_actions))
        run.log_to("batches", step + 1, episodes=len(deaths), survival=(deaths == 0).mean())
        run.checkpoint(step + 1, len(batches))
    return _save_scores(run, policy, senses, progress["played"])


def score_shared_action(settings: Settings, policy: Policy, reward: FishReward) -> dict[str, float]:
    """Compute the original study's other score, in which one greedy action steers the school."""
    seeds = task.held_out_seeds(settings.eval_seed, _SHARED_ACTION_EPISODES)
    num_fish = settings.curriculum[-1].fish
    arenas = Arenas.seeded(settings.held_out_start, seeds, num_fish, settings.senses)
    obs, shown, total = arenas.observe(), np.zeros(len(seeds), np.int64), 0.0
    for _ in range(settings.episode_steps):
        actions = policy(obs[np.arange(len(seeds)), shown])
        obs, rewards, _ = arenas.step(np.broadcast_to(actions[:, None], obs.shape[:2]), reward)
        shown = task.next_living(arenas.alive, shown)
        total += float(rewards.mean())
    return {"single_eval_alive": arenas.alive.sum(axis=1).mean(), "single_eval_return": total}


def _as_scored(trained: Any, settings: Settings, rng: np.random.Generator) -> Policy:
    return functools.partial(trained, rng=rng) if settings.eval_actions == "sampled" else trained


def _play_batch(episodes: Episodes, policy: Policy, senses: Senses) -> BatchResult:
    deaths, actions = play(episodes, policy, senses)
    return deaths, actions[0].copy()


def _save_scores(
    run: Run, policy: Policy, senses: Senses, results: Sequence[BatchResult]
) -> dict[str, float]:
    """Write the tables of the held-out episodes, and return the final metrics."""
    episodes = held_out_episodes(run.settings)
    deaths, first_actions = (np.concatenate(parts) for parts in zip(*results, strict=True))
    starts, captured = first_step(episodes, first_actions)
    items = episode_scores(deaths)
    items["survival_ceiling"] = 1 - starts["doomed"] / episodes.num_fish
    items.insert(0, "item", episodes.seeds)
    run.save_table("items", items)
    run.save_table("death_histogram", death_histogram(deaths, episodes.steps))
    run.save_table("step_one_deaths", captured)
    run.save_table("clusters", predator_clusters(starts))
    _survey_first_steps(run, policy, senses)
    ceiling = items["survival_ceiling"].mean()
    return {**summarize(deaths, episodes.steps), "survival_ceiling": ceiling}


def _survey_first_steps(run: Run, policy: Policy, senses: Senses) -> None:
    """Play step one of many fresh episodes in the run's own arena, and write the worst seeds.

    Later runs train on the worst seeds, so those must not come from the held-out episodes.
    """
    settings: Settings = run.settings
    count = min(_SURVEY_EPISODES_PER_HELD_OUT * settings.eval_multi_episodes, _MAX_SURVEY_EPISODES)
    seeds = task.survey_seeds(run.seed, count)
    episodes = Episodes(settings.start, seeds, settings.eval_multi_fish, steps=1)
    actions = np.concatenate([_play_batch(b, policy, senses)[1] for b in episodes.batches()])
    starts, _ = first_step(episodes, actions)
    clusters = predator_clusters(starts)
    run.save_table("survey_clusters", clusters)
    run.save_table("pre_roll", pre_roll_statistics(starts))
    worst = [
        {
            **{name: row[name] for name in (*_CLUSTER_BINS, "deaths", "share", "base_rate")},
            "predator_velocity": [row["predator_vx"], row["predator_vy"]],
        }
        for row in clusters[clusters["deaths"] > 0].head(_WORST_CLUSTERS).to_dict("records")
    ]
    with run.writing(task.WORST_SEEDS) as path:
        path.write_text(json.dumps({"clusters": worst}, indent=1), encoding="utf-8")


def episode_scores(deaths: np.ndarray) -> pd.DataFrame:
    """Return a row for each episode, with the shares of its fish that survived or died early."""
    died = deaths > 0
    return pd.DataFrame(
        {
            "avg_final_survival": 1 - died.mean(axis=1),
            "early_death_fraction_100": (died & (deaths < 100)).mean(axis=1),
            "early_death_fraction_150": (died & (deaths < 150)).mean(axis=1),
            "step_one_death_fraction": (deaths == 1).mean(axis=1),
        }
    )


def summarize(deaths: np.ndarray, steps: int) -> dict[str, Any]:
    """Return the metrics over all episodes. In the percentiles, a survivor counts as `steps`."""
    episodes = episode_scores(deaths)
    p10, p25 = np.percentile(np.where(deaths > 0, deaths, steps), [10, 25]).tolist()
    # An episode without a death has no first death, and is left out of that mean.
    first_deaths = np.ma.masked_equal(deaths, 0).min(axis=1).compressed()
    return {
        **episodes.mean().to_dict(),
        "min_final_survival": float(episodes["avg_final_survival"].min()),
        "death_p10": p10,
        "death_p25": p25,
        "first_death": float(first_deaths.mean()) if len(first_deaths) else None,
    }


def death_histogram(deaths: np.ndarray, steps: int) -> pd.DataFrame:
    """Count the fish by the step of their death. The last bin holds the survivors too."""
    edges = np.arange(0, steps, HISTOGRAM_BIN)
    fish, _ = np.histogram(np.where(deaths > 0, deaths, steps), [*edges, steps])
    survivors = np.where(edges == edges[-1], (deaths == 0).sum(), 0)
    return pd.DataFrame({"from_step": edges, "fish": fish, "survivors": survivors})


def first_step(episodes: Episodes, actions: np.ndarray) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Replay step one with `actions` (episodes, fish), and describe the predators after it.

    The first table has a row for each episode, and the second a row for each fish captured.
    """
    arenas = episodes.begin()
    doomed, after_pre_roll = arenas.doomed(), _heading_and_speed(arenas.predator)
    captured = arenas.move(actions)
    predators = pd.DataFrame(
        arenas.predator, columns=[f"predator_{part}" for part in ("x", "y", "vx", "vy")]
    ).assign(**_heading_and_speed(arenas.predator))
    predators.insert(0, "episode_seed", episodes.seeds)
    episode, fish = np.nonzero(captured)
    x, y = arenas.fish[episode, fish, :2].T
    starts = predators.assign(
        deaths=captured.sum(axis=1),
        doomed=doomed,
        **{f"pre_roll_{name}": values for name, values in after_pre_roll.items()},
    )
    return starts, predators.iloc[episode].assign(fish=fish, x=x, y=y)


def predator_clusters(starts: pd.DataFrame) -> pd.DataFrame:
    """Bin the predators by heading and speed, and rank the bins by their deaths on step one.

    A bin's `share` is its share of those deaths, and its `base_rate` is its share of the episodes.
    Its velocity is that of its deadliest predator.
    """
    binned = starts.assign(
        heading_from=(starts["heading"] // HEADING_BIN * HEADING_BIN).astype(int),
        speed_from=(starts["speed"] // SPEED_BIN * SPEED_BIN).round(6),
    ).sort_values("deaths", ascending=False, kind="stable")
    table = binned.groupby(_CLUSTER_BINS, as_index=False).agg(
        deaths=("deaths", "sum"),
        episodes=("deaths", "size"),
        predator_vx=("predator_vx", "first"),
        predator_vy=("predator_vy", "first"),
    )
    table.insert(4, "share", table["deaths"] / max(table["deaths"].sum(), 1))
    table.insert(5, "base_rate", table["episodes"] / len(starts))
    return table.sort_values("deaths", ascending=False, kind="stable", ignore_index=True)


def pre_roll_statistics(starts: pd.DataFrame) -> pd.DataFrame:
    """Count the predators, and give their speeds, by the heading that pre-roll leaves them on."""
    edges = np.arange(0, 360, HEADING_BIN)
    speeds = starts["pre_roll_speed"].groupby(
        (starts["pre_roll_heading"] // HEADING_BIN * HEADING_BIN).astype(int)
    )
    table = speeds.agg(episodes="size", mean_speed="mean", top_speed="max").reindex(edges)
    table["episodes"] = table["episodes"].fillna(0).astype(int)
    return table.assign(share=table["episodes"] / len(starts)).reset_index(names="heading_from")


def _heading_and_speed(predators: np.ndarray) -> dict[str, np.ndarray]:
    vx, vy = predators[:, 2], predators[:, 3]
    # The remainder is taken twice, because that of a tiny negative angle rounds to 360.
    return {"heading": np.degrees(np.arctan2(vy, vx)) % 360 % 360, "speed": np.hypot(vx, vy)}


def record_final_media(run: Run, policy: Policy, train_log: pd.DataFrame) -> None:
    """Write a video of the first held-out episode, and a GIF of the training curve."""
    settings: Settings = run.settings
    episode = dataclasses.replace(held_out_episodes(settings)[:1], num_fish=settings.video_num_fish)
    _, actions = play(episode, policy, settings.senses)
    record_video(run, FINAL_VIDEO, episode, actions, 0)
    _record_survival_gif(run, train_log)


def record_video(run: Run, name: str, episodes: Episodes, actions: np.ndarray, index: int) -> None:
    size, stride = run.settings.video_pixels, run.settings.video_stride
    states = itertools.islice(_replay(episodes, actions, index), 0, None, stride)
    frames = (drawing.draw_arena(arenas, size) for arenas in states)
    with run.writing(name) as path:
        write_mp4(path, frames, drawing.FPS / stride)


def _replay(episodes: Episodes, actions: np.ndarray, index: int) -> Iterator[Arenas]:
    """Yield every state of one episode that was played.

    It repeats the recorded actions and does not ask the policy again, since a network's arithmetic
    can differ in the last bit with the size of its batch.
    """
    arenas = episodes[index : index + 1].begin()
    yield arenas
    for step_actions in actions[:, index : index + 1]:
        if not arenas.alive.any():
            return
        arenas.move(step_actions)
        yield arenas


def _record_survival_gif(run: Run, train_log: pd.DataFrame) -> None:
    """Write the training curve as a GIF that uncovers it from left to right."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure((5.6, 3.2), dpi=100)
    canvas, axes = FigureCanvasAgg(figure), figure.add_axes((0.16, 0.15, 0.81, 0.8))
    steps = train_log["step"]
    (curve,) = axes.plot(steps, train_log["survival_rate"].astype(float), ".-", color="#0072B2")
    axes.set(xlabel="Iteration", ylabel="Training survival", xlim=(0, steps.max() + 1))
    axes.spines[["top", "right"]].set_visible(False)

    def picture(with_curve: bool) -> np.ndarray:
        curve.set_visible(with_curve)
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3]

    # All frames share one palette, since choosing a palette is most of the work of a GIF.
    both = Image.fromarray(np.vstack([picture(True), picture(False)])).quantize()
    whole, empty = np.vsplit(np.array(both), 2)
    edges = np.linspace(axes.bbox.x0, axes.bbox.x1, _GIF_FRAMES).astype(int)
    first, *rest = (Image.fromarray(np.hstack([whole[:, :x], empty[:, x:]])) for x in edges)
    for frame in (first, *rest):
        frame.putpalette(both.getpalette() or [])
    with run.writing(SURVIVAL_GIF) as path:
        milliseconds = [100] * len(rest) + [2500]
        first.save(path, save_all=True, append_images=rest, duration=milliseconds, loop=0)
