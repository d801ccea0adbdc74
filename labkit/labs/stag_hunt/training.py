"""A run of self-play, or of adaptation from one."""

import pandas as pd

from labkit.labs.stag_hunt.agent import Agent
from labkit.labs.stag_hunt.clock import Clock
from labkit.labs.stag_hunt.evaluation import Score, clip_frames, evaluate, scripted_scores
from labkit.labs.stag_hunt.learner import Learner
from labkit.labs.stag_hunt.settings import MET, Settings
from labkit.labs.stag_hunt.streams import stream
from labkit.labs.stag_hunt.subgoals import pretrain_prior
from labkit.runs import Run
from labkit.runs.video import write_mp4

_LATE_MEANS = ("value_loss", "subgoal_loss", "model_accuracy", "opponent_accuracy")


def train_agent(run: Run) -> dict[str, float | None]:
    s: Settings = run.settings
    learner = Learner(s, stream(run.seed, f"training against {s.opponents}"))
    agent, per_update = learner.agent, s.steps_per_update
    total = -(-s.stage.timesteps // per_update) * per_update
    clock = Clock()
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
        run.log(step, **row, cpu_seconds=clock.seconds)
        run.checkpoint(step, total)

    with run.writing("media/clip.mp4") as path:
        frames = clip_frames(agent, s.rules, s.opponents, s.clip_games, stream(run.seed, "clip"))
        write_mp4(path, frames, fps=2)
    return _from_log(run.stored().train_log, s) | _from_evaluation(run, agent, total)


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


def _from_evaluation(run: Run, agent: Agent, total: int) -> dict[str, float | None]:
    """Scores after training and, for adaptation, before it, on the same first boards."""
    s: Settings = run.settings
    kinds = (s.opponents, *MET) if s.opponents == "mix" else (s.opponents,)

    def scores(of: Agent) -> dict[str, Score]:
        return {
            kind: evaluate(of, s.rules, kind, s.eval_episodes, stream(run.seed, f"meeting {kind}"))
            for kind in kinds
        }

    after, rng = scores(agent), stream(run.seed, "scripts")
    scripted = {kind: scripted_scores(s.rules, kind, s.eval_episodes, rng) for kind in kinds}
    run.describe(scripted=scripted)
    own = after[s.opponents]
    metrics: dict[str, float | None] = {
        "reward": own.mean,
        "reward_se": own.standard_error,
        "stag_rate": own.stag_rate,
        **{f"reward_{kind}": after[kind].mean for kind in kinds[1:]},
        **{f"script_{name}": score for name, score in scripted[s.opponents].items()},
    }
    if s.adapts:
        earlier = Agent(s)
        earlier.load_first_learner(run.needs["self_play"].checkpoint()["agent"])
        before = {kind: float(score.mean) for kind, score in scores(earlier).items()}
        run.describe(before=before)
        metrics["reward_before"] = before[s.opponents]
        run.log_eval(0, reward=before[s.opponents])
    else:
        metrics["reached_stag"] = float(own.stag_rate > 0.5)
    run.log_eval(total, reward=float(own.mean))
    return metrics
