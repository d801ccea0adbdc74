"""Learning an environment's dynamics, and measuring how far ahead they hold.

These names serve any model that follows `WorldModel`. `stag_hunt.py` has the stag hunt's.
"""

from labkit.world_model.evaluation import evaluate_by_horizon
from labkit.world_model.imagination import imagine, imagined_step
from labkit.world_model.loss import k_step_loss
from labkit.world_model.model import Prediction, WorldModel
from labkit.world_model.trajectories import Trajectories, WindowSampler

__all__ = [
    "Prediction",
    "Trajectories",
    "WindowSampler",
    "WorldModel",
    "evaluate_by_horizon",
    "imagine",
    "imagined_step",
    "k_step_loss",
]
