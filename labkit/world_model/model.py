"""What the loss, imagination and evaluation ask of a model."""

from typing import NamedTuple, Protocol

from torch import Tensor


class Prediction(NamedTuple):
    belief: Tensor  # (batch, ...): the next state, in the form that the model reads
    state: Tensor  # (batch, ...): the state head's raw output, for `state_loss`
    rewards: Tensor  # (batch, agents)
    done_logits: Tensor  # (batch, agents)


class WorldModel(Protocol):
    """A state is the environment's own. A belief is the model's input, and may be uncertain."""

    def encode(self, states: Tensor) -> Tensor:
        """The beliefs that are sure of `states`."""

    def decode(self, beliefs: Tensor) -> Tensor:
        """The likeliest states."""

    def predict(self, beliefs: Tensor, actions: Tensor) -> Prediction:
        """One step ahead."""

    def state_loss(self, prediction: Prediction, states: Tensor) -> Tensor:
        """(batch,): how badly `prediction` foretold `states`."""
