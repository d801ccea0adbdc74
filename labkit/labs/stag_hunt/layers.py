"""Layers that hold several independent learners, so that one call serves them all.

Inputs are (learners, batch, features), and every parameter's first axis is the learner.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from labkit.labs.stag_hunt.sparse import Nonzeros, nonzeros, sparse_backward, sparse_forward


class Dense(nn.Module):
    """Each learner's own linear layer, initialised orthogonally."""

    def __init__(
        self, learners: int, inputs: int, outputs: int, gain: float = math.sqrt(2)
    ) -> None:
        super().__init__()
        weights = [nn.init.orthogonal_(torch.empty(inputs, outputs), gain) for _ in range(learners)]
        self.weight = nn.Parameter(torch.stack(weights))
        self.bias = nn.Parameter(torch.zeros(learners, 1, outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, inputs, self.weight)


class SparseDense(Dense):
    """`Dense` for data that is mostly zeros, as a board's planes are. Inputs get no gradient."""

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return _SparseProduct.apply(inputs, self.weight, self.bias)
        return _sparse_product(inputs, self.weight, self.bias)[0]


def _sparse_product(inputs: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Nonzeros]:
    if (len(inputs), inputs.shape[-1]) != weight.shape[:2]:  # compiled code checks no bounds
        raise ValueError(f"Inputs of {inputs.shape} don't fit weights of {weight.shape}.")
    found = nonzeros(inputs.numpy())
    outputs = torch.empty(*inputs.shape[:2], weight.shape[-1])
    sparse_forward(*found, weight.detach().numpy(), bias.detach().numpy(), outputs.numpy())
    return outputs, found


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        outputs, ctx.found = _sparse_product(inputs, weight, bias)
        ctx.shape = weight.shape
        return outputs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, Tensor]:
        gradient = torch.zeros(ctx.shape)
        sparse_backward(*ctx.found, upstream.contiguous().numpy(), gradient.numpy())
        return None, gradient, upstream.sum(1, keepdim=True)


def mlp(learners: int, inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        Dense(learners, inputs, hidden), nn.ReLU(inplace=True), Dense(learners, hidden, outputs, 1)
    )


class GruCell(nn.Module):
    """`torch.nn.GRUCell` on sparse inputs, for each learner."""

    def __init__(self, learners: int, inputs: int, units: int) -> None:
        super().__init__()
        self.from_input = SparseDense(learners, inputs, 3 * units, 1)
        self.from_state = Dense(learners, units, 3 * units, 1)

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        sizes = [2 * state.shape[-1], state.shape[-1]]
        input_gates, input_new = self.from_input(inputs).split(sizes, -1)
        state_gates, state_new = self.from_state(state).split(sizes, -1)
        reset, keep = (input_gates + state_gates).sigmoid().chunk(2, -1)
        return torch.lerp(torch.addcmul(input_new, reset, state_new).tanh(), state, keep)


def adam(module: nn.Module, rate: float, beta2: float = 0.999) -> torch.optim.Adam:
    """Adam works number by number, so one optimiser keeps the learners apart."""
    return torch.optim.Adam(module.parameters(), rate, (0.9, beta2), fused=True)


def world_model_adam(model: nn.Module, rate: float) -> torch.optim.Adam:
    """The loss falls a hundredfold early on. Adam's usual long memory of those first gradients
    would keep its steps too small to learn rare events, such as a caught stag leaving."""
    return adam(model, rate, beta2=0.95)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float | None = None) -> None:
    """One step on `loss`, summed over learners. Each learner's gradient is clipped by itself."""
    optimizer.zero_grad()
    loss.sum().backward()
    if max_norm is not None:
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
        norms = torch.cat([g.flatten(1) for g in gradients], 1).norm(dim=1)
        scale = (max_norm / (norms + 1e-6)).clamp(max=1)[:, None, None]
        for gradient in gradients:
            gradient.mul_(scale)
    optimizer.step()
