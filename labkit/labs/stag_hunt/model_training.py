"""A run that trains a world model alone, on games among scripted players."""

import numpy as np
import pandas as pd
import torch

from labkit.envs.stag_hunt.drawing import contact_sheet, draw_board
from labkit.envs.stag_hunt.game import StagHunt
from labkit.envs.stag_hunt.rules import PLAYERS, SCRIPTS, Rules
from labkit.envs.stag_hunt.scripts import scripted_moves
from labkit.labs.stag_hunt.clock import Clock
from labkit.labs.stag_hunt.layers import descend, world_model_adam
from labkit.labs.stag_hunt.model_loss import model_loss
from labkit.labs.stag_hunt.settings import FEEDBACKS, HORIZONS, Settings
from labkit.labs.stag_hunt.streams import stream
from labkit.learning import cosine_decay
from labkit.runs import Run
from labkit.world_model.evaluation import Evaluation, evaluate_by_horizon
from labkit.world_model.stag_hunt import StagHuntModel, as_trajectories
from labkit.world_model.trajectories import Trajectories, WindowSampler

_PICTURED_STEPS = (0, 1, 3, 5, 10, 20, 30)


def scripted_games(rules: Rules, episodes: int, rng: np.random.Generator) -> Trajectories:
    """Each seat of each game draws its own script."""
    scripts = rng.integers(len(SCRIPTS), size=(episodes, PLAYERS))
    return as_trajectories(scripted_moves(StagHunt(rules, episodes, rng), scripts))


def train_model(run: Run) -> dict[str, float | None]:
    """The games, the windows and the first weights depend on the seed, and not on `wm_k`."""
    s: Settings = run.settings
    model, rng = StagHuntModel(s.rules), stream(run.seed, "windows")
    optimizer = world_model_adam(model, s.wm_learning_rate)
    games = scripted_games(s.rules, s.wm_episodes, stream(run.seed, "training games"))
    sampler = WindowSampler(games, s.wm_window)
    clock, loss_of = Clock(), model_loss(s)
    step = run.resume(model=model, optimizer=optimizer, rng=rng, clock=clock)
    while step < s.wm_batches:
        optimizer.param_groups[0]["lr"] = s.wm_learning_rate * cosine_decay(step / s.wm_batches)
        with clock.running():
            terms = loss_of(model, sampler.sample(s.wm_batch_size, rng))
            loss = torch.stack(list(terms.values())).sum()
            descend(optimizer, loss)
        if not loss.isfinite():
            raise FloatingPointError("the world model diverged. Lower wm_learning_rate.")
        step += 1
        parts = {f"{name}_loss": term.item() for name, term in terms.items()}
        run.log(step, **{"model_loss": loss.item()} | parts, cpu_seconds=clock.seconds)
        run.checkpoint(step, s.wm_batches)
    run.describe(transitions=int(games.valid.sum()))
    return {"train_seconds": clock.seconds} | score_model(run, model)


def score_model(run: Run, model: StagHuntModel) -> dict[str, float | None]:
    s: Settings = run.settings
    held_out = scripted_games(s.rules, s.eval_episodes, stream(run.seed, "held-out games"))
    found = {name: evaluate_by_horizon(model, held_out, hard=name == "hard") for name in FEEDBACKS}
    tables = [evaluation.by_horizon.assign(feedback=name) for name, evaluation in found.items()]
    run.save_table("horizons", pd.concat(tables))
    _draw_boards(run, held_out, found)
    metrics: dict[str, float | None] = {}
    for name, evaluation in found.items():
        exact = evaluation.by_horizon.set_index("horizon")["exact"]
        metrics |= {f"exact_{horizon}_{name}": exact.get(horizon) for horizon in HORIZONS}
        metrics[f"catch_error_{name}"] = evaluation.reward_error
        metrics[f"done_f1_{name}"] = evaluation.done_f1
    return metrics


def _draw_boards(run: Run, real: Trajectories, found: dict[str, Evaluation]) -> None:
    """The first of the longest held-out games with two catches: chosen without seeing the model."""
    lengths, catches = real.valid.sum(0), (real.rewards > 0).any(-1).sum(0)
    game = int((lengths * (catches >= 2)).argmax())
    steps = [step for step in _PICTURED_STEPS if step <= lengths[game]]
    rows = []
    for name, played in {"real": real, **{n: e.imagined for n, e in found.items()}}.items():
        boards, truth = (torch.cat([t.states[:1], t.next_states])[:, game] for t in (played, real))
        rows.append(
            [
                draw_board(
                    boards[n].numpy(), 200, f"{name}, step {n}", not boards[n].equal(truth[n])
                )
                for n in steps
            ]
        )
    with run.writing("media/boards.png") as path:
        contact_sheet(rows).quantize(64).save(path, "png")
