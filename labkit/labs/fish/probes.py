"""A probe: a small evaluation during training, on fresh episodes, which the gate then judges."""

import numpy as np
import pandas as pd

from labkit.envs.fish.scripted import Policy
from labkit.envs.fish.starts import Start
from labkit.labs.fish import evaluation, gate, media, seeds, step_one
from labkit.labs.fish.coach import Coach
from labkit.labs.fish.settings import Settings
from labkit.runs import Run


def probe(run: Run, iteration: int, policy: Policy, start: Start, coach: Coach) -> int:
    """Returns the deaths beyond the unavoidable ones, which vary less with the episodes drawn."""
    s: Settings = run.settings
    chosen = seeds.probe(s.multi_eval_seed_base, iteration, s.multi_eval_probe_episodes)
    episodes = evaluation.Episodes(start, chosen, s.eval_multi_fish, s.episode_steps)
    deaths, actions = evaluation.play(episodes, policy, s.senses)
    starts, captured = step_one.first_step(episodes, actions[0])
    scores = evaluation.summary(deaths, episodes.steps) | {"step_one_deaths": len(captured)}
    run.log_eval(iteration, **scores, unavoidable_deaths=starts["doomed"].sum(), boost=start.boost)

    ranked = step_one.clusters(starts)
    _log(run, "probe_histograms", iteration, evaluation.death_histogram(deaths, episodes.steps))
    _log(run, "probe_step_one_deaths", iteration, captured)
    _log(run, "probe_clusters", iteration, ranked[ranked["deaths"] > 0])

    survivors = (deaths == 0).sum(axis=1)
    for rank, index in enumerate(np.argsort(survivors, kind="stable")[: s.tail_replay_count], 1):
        clip = f"media/tail_iteration{iteration:03d}_rank{rank}_episode{index:02d}.mp4"
        media.film(run, clip, episodes, actions, index)
        run.log_to(
            "tail_replays",
            iteration,
            rank=rank,
            episode=index,
            episode_seed=chosen[index],
            survivors=survivors[index],
            clip=clip,
        )

    if s.penalty_gate:
        event = coach.after_probe(iteration, gate.Probe(*(scores[n] for n in gate.Probe._fields)))
        state = {name: value for name, value in coach.gate._asdict().items() if name != "p10s"}
        allowed = gate.allowed_phase(s, coach.gate)
        run.log_to("gate_events", iteration, event=event, **state, allowed_phase=allowed)
    return int((deaths > 0).sum() - starts["doomed"].sum())


def _log(run: Run, name: str, iteration: int, table: pd.DataFrame) -> None:
    for row in table.to_dict("records"):
        run.log_to(name, iteration, **row)
