"""The stag hunt lab's own figures and tables: what its notebooks import."""

from labkit.labs.stag_hunt.report_agents import (
    before_and_after,
    clips,
    imagination_curves,
    loss_curves,
    reward_by_time,
    reward_curve,
    scripted_teams,
    scripts_in_the_seat,
    seeds_at_the_stag,
    worth_of_knowing,
)
from labkit.labs.stag_hunt.report_models import (
    error_by_horizon,
    imagined_boards,
    loss_weights,
    model_loss_curve,
)
from labkit.labs.stag_hunt.report_study import (
    protocol,
    published_adaptation,
    published_self_play,
    steps_saved,
)

__all__ = [
    "before_and_after",
    "clips",
    "error_by_horizon",
    "imagination_curves",
    "imagined_boards",
    "loss_curves",
    "loss_weights",
    "model_loss_curve",
    "protocol",
    "published_adaptation",
    "published_self_play",
    "reward_by_time",
    "reward_curve",
    "scripted_teams",
    "scripts_in_the_seat",
    "seeds_at_the_stag",
    "steps_saved",
    "worth_of_knowing",
]
