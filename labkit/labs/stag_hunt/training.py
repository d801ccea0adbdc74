"""A run of self-play, or of adaptation from one."""

import math

import pandas as pd

from labkit.labs.stag_hunt.agent import Agent
from labkit.labs.stag_hunt.clock import Clock
from labkit.labs.stag_hunt.evaluation import Score, clip_frames, evaluate, scripted_scores
from labkit.labs.stag_hunt.learner import Learner
from labkit.labs.stag_hunt.settings import MET, Settings, steps
from labkit.labs.stag_hunt.streams import stream
from labkit.labs.stag_hunt.subgoals import pretrain_prior
from labkit.runs import Run, StoredRun
from labkit.runs.video import write_mp4

_LATE_MEANS = ("value_loss", "subgoal_loss", "model_accuracy", "opponent_accuracy")


def train_agent(run: Run) -> dict[str, float | None]:
    s: Settings = run.settings
    learner = Learner(s, stream(run.seed, f"training against {s.opponents}"))
    agent, per_update = learner.agent, s.steps_per_update
    total, clock = steps(s), Clock()
    step = run.resume(**learner.holders(), clock=clock)
    if not step and s.adapts:
        agent.load_first_learner(run.needs["self_play"].checkpoint()["agent"])
    elif not step and agent.prior is not None:
        with clock.running():
            run.describe(prior_loss=pretrain_prior(agent.prior, s, learner.rng, learner.generator))
    while step < total:
        with clock.running():
            row = learner.iterate(step / total)
        step += per_update
        if not all(value is None or math.isfinite(value) for value in row.values()):
            raise FloatingPointError(f"the run diverged at step {step}")
        run.log(step, **row, cpu_seconds=clock.seconds)
        run.checkpoint(step, total)

    _film(run, agent)
    metrics = _from_log(run.stored().train_log, s) | _final_scores(run, agent)
    metrics |= _before_adapting(run) if s.adapts else {}
    run.log_eval(total, reward=metrics["reward"])
    return metrics


def plateau_row(log: pd.DataFrame, level: float) -> "pd.Series[float] | None":
    """The first row from which the trailing mean stays at or above `level`."""
    stays = (log["reward"].astype(float) >= level)[::-1].cummin()[::-1]
    return log[stays].iloc[0] if stays.any() else None


def _from_log(log: pd.DataFrame, settings: Settings) -> dict[str, float | None]:
    metrics: dict[str, float | None] = {"train_seconds": log["cpu_seconds"].iloc[-1]}
    rewards = log["reward"].astype(float).dropna()
    metrics["training_reward"] = rewards.mean() if len(rewards) else None
    for name in log.columns.intersection(_LATE_MEANS):
        # Only an update that was skipped has no policy loss. Any other NaN must fail the run.
        values = log[name][log["policy_loss"].notna()]
        metrics[name] = values.tail(max(len(values) // 10, 1)).mean(skipna=False)
    if not settings.adapts:
        row = plateau_row(log, settings.plateau_level)
        metrics["plateau_step"] = None if row is None else row["step"]
        metrics["plateau_seconds"] = None if row is None else row["cpu_seconds"]
    return metrics


def evaluate_agent(run: Run, source: StoredRun) -> dict[str, float | None]:
    """Against scripts, the first seat's learner plays. In self-play, an adapted one plays all."""
    s: Settings = run.settings
    agent = Agent(s.replace(shared_network=True) if source.settings.adapts else s)
    agent.load_first_learner(source.checkpoint()["agent"])
    _film(run, agent)
    return _final_scores(run, agent)


def _film(run: Run, agent: Agent) -> None:
    s: Settings = run.settings
    with run.writing("media/clip.mp4") as path:
        frames = clip_frames(agent, s.rules, s.opponents, s.clip_games, stream(run.seed, "clip"))
        write_mp4(path, frames, fps=2)


def _scores(run: Run, agent: Agent) -> dict[str, Score]:
    """By kind of opponent. Any agent meets the same first boards."""
    s: Settings = run.settings
    return {
        kind: evaluate(agent, s.rules, kind, s.eval_episodes, stream(run.seed, f"meeting {kind}"))
        for kind in ((s.opponents, *MET) if s.opponents == "mix" else (s.opponents,))
    }


def _final_scores(run: Run, agent: Agent) -> dict[str, float | None]:
    s: Settings = run.settings
    scores, rng = _scores(run, agent), stream(run.seed, "scripts")
    scripted = {kind: scripted_scores(s.rules, kind, s.eval_episodes, rng) for kind in scores}
    run.describe(scripted=scripted)
    own = scores.pop(s.opponents)
    return {
        "reward": own.mean,
        "reward_se": own.standard_error,
        "stag_rate": own.stag_rate,
        **{f"reward_{kind}": score.mean for kind, score in scores.items()},
        **{f"script_{name}": score for name, score in scripted[s.opponents].items()},
        **({} if s.adapts else {"reached_stag": float(own.stag_rate > 0.5)}),
    }


def _before_adapting(run: Run) -> dict[str, float | None]:
    s: Settings = run.settings
    if "self_play" in run.needs:  # a continuation has its parent's scores, if that had finished
        earlier = Agent(s)
        earlier.load_first_learner(run.needs["self_play"].checkpoint()["agent"])
        run.describe(before={kind: float(x.mean) for kind, x in _scores(run, earlier).items()})
    before = run.details.get("before", {}).get(s.opponents)
    if before is not None:
        run.log_eval(0, reward=before)
    return {"reward_before": before}
