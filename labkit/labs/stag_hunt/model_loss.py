"""The world model's loss: the K-step one, or the user's own."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from labkit.errors import InputError
from labkit.labs.stag_hunt.settings import Settings
from labkit.runs import load_function
from labkit.world_model.loss import k_step_loss
from labkit.world_model.model import WorldModel
from labkit.world_model.trajectories import Trajectories

#: Its terms by name. The loss is their sum.
Loss = Callable[[WorldModel, Trajectories], Mapping[str, Tensor]]


def model_loss(s: Settings) -> Loss:
    if s.wm_loss_function is None:
        return functools.partial(k_step_loss, k=s.wm_k, discount=s.wm_discount)
    own = load_function(s.wm_loss_function)

    def loss(model: WorldModel, windows: Trajectories) -> Mapping[str, Tensor]:
        result: Any = own(model, windows, s.wm_k, s.wm_discount)
        terms = result if isinstance(result, Mapping) else {"own": result}
        are_scalars = all(isinstance(term, Tensor) and not term.ndim for term in terms.values())
        if not (are_scalars and any(term.requires_grad for term in terms.values())):
            raise InputError(
                "wm_loss_function: it must return a scalar tensor with a gradient, or a dict of "
                "them."
            )
        return terms

    return loss
