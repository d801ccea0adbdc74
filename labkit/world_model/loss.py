"""The discounted K-step loss."""

import torch
from torch import Tensor
from torch.nn import functional

from labkit.world_model.model import Prediction, WorldModel
from labkit.world_model.trajectories import Trajectories


def k_step_loss(
    model: WorldModel, windows: Trajectories, k: int, discount: float = 0.9
) -> dict[str, Tensor]:
    """Σ discount^(i-1) · loss(prediction i steps ahead), over the total weight of real steps.

    The model starts from a true state, follows the recorded actions and reads its own beliefs, with
    gradients. It gets the true state again every `k` steps, so that any `k` can train on the same
    windows, and k = 1 is ordinary one-step training.

    Returns the terms `state`, `reward` and `done`. The loss is their sum.
    """
    if not 1 <= k <= len(windows.ends):
        raise ValueError(f"k must be from 1 to the windows' length, {len(windows.ends)}, not {k}.")
    chains = _as_chains(windows.first_episodes(), k)
    belief, predictions = model.encode(chains.states[0]), []
    for actions in chains.actions:
        predictions.append(model.predict(belief, actions))
        belief = predictions[-1].belief

    # Padding is left out, not multiplied by zero, so it may hold anything finite.
    valid = chains.valid
    said = Prediction(*(torch.stack(field)[valid] for field in zip(*predictions, strict=True)))
    live, dones = chains.live[valid], chains.dones[valid].float()
    done_loss = functional.binary_cross_entropy_with_logits(
        said.done_logits, dones, reduction="none"
    )
    terms = {
        "state": model.state_loss(said, chains.next_states[valid]),
        "reward": ((said.rewards - chains.rewards[valid]).square() * live).sum(-1),
        "done": (done_loss * live).sum(-1),
    }
    weights = (discount ** torch.arange(k)[:, None]).expand_as(valid)[valid]
    return {name: (weights * term).sum() / weights.sum() for name, term in terms.items()}


def _as_chains(windows: Trajectories, k: int) -> Trajectories:
    """Cut windows into pieces of k steps, side by side, and drop those that are all padding."""
    length = len(windows.ends)
    steps = torch.arange(k)[:, None] + torch.arange(0, length, k)  # (k, pieces)
    piece, column = windows.valid[::k].nonzero().T
    steps = steps[:, piece]
    chains = Trajectories(*(field[steps.clamp(max=length - 1), column] for field in windows))
    return chains._replace(live=chains.live & (steps < length)[..., None])
