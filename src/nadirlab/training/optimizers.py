"""SGD, AdamW and Muon on flat buffers.

Their hyperparameters are device tensors, because a Python number would be frozen into a CUDA graph.
"""

import math
from abc import ABC, abstractmethod
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nadirlab.training.flat_parameters import FlatParameters

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 3
# Makes the update as large as Adam's, so that both share one learning rate (Liu et al. 2025).
UPDATE_RMS = 0.2
ADAM_EPSILON = 1e-8


class Hyperparameters[T](NamedTuple):
    """Those of one optimizer step."""

    lr: T
    bias_lr: T
    momentum: T
    update_number: T  # from 1
    ema_weight: T  # 1 - decay


class FlatOptimizer(ABC):
    state: dict[str, Tensor]

    def __init__(self, model: nn.Module, weight_decay: float) -> None:
        self.flat, self.weight_decay = FlatParameters(model, _get_matrix_shape), weight_decay

    @abstractmethod
    def step(self, values: Hyperparameters[Tensor]) -> None:
        """Update `flat.weights` from `flat.gradients`, which may be overwritten."""


class GroupedOptimizer(FlatOptimizer):
    """The YOLO recipes' groups: only matrices and kernels decay, and biases have their own learning rate."""

    def __init__(self, model: nn.Module, weight_decay: float) -> None:
        super().__init__(model, weight_decay)
        self.decays = self.flat.build_mask(lambda name, parameter: parameter.ndim > 1)
        self.is_bias = self.flat.build_mask(lambda name, parameter: parameter.ndim <= 1 and name.endswith("bias"))
        self.state = {"velocity": torch.zeros_like(self.flat.weights)}

    def get_learning_rates(self, values: Hyperparameters[Tensor]) -> Tensor:
        return torch.where(self.is_bias, values.bias_lr, values.lr)


class SGD(GroupedOptimizer):
    """With Nesterov momentum."""

    def step(self, values: Hyperparameters[Tensor]) -> None:
        weights, gradients, velocity = self.flat.weights, self.flat.gradients, self.state["velocity"]
        gradients.addcmul_(weights, self.decays, value=self.weight_decay)
        velocity.mul_(values.momentum).add_(gradients)
        weights.addcmul_(gradients.addcmul_(velocity, values.momentum), self.get_learning_rates(values), value=-1)


class AdamW(GroupedOptimizer):
    def __init__(self, model: nn.Module, weight_decay: float) -> None:
        super().__init__(model, weight_decay)
        self.state["square"] = torch.zeros_like(self.flat.weights)

    def step(self, values: Hyperparameters[Tensor]) -> None:
        weights, gradients, velocity = self.flat.weights, self.flat.gradients, self.state["velocity"]
        weights.addcmul_(weights, self.decays * values.lr, value=-self.weight_decay)
        velocity.lerp_(gradients, 1 - values.momentum)
        direction = _compute_adam_direction(gradients, velocity, self.state["square"], 0.999, values)
        weights.addcmul_(direction, self.get_learning_rates(values), value=-1)


class Muon(FlatOptimizer):
    """Muon (Jordan et al. 2024) for hidden weight matrices, and Adam for every other parameter.

    torch's Muon takes no convolution kernels, and orthogonalizes in bfloat16, which is very slow on most CPUs.
    """

    def __init__(self, model: nn.Module, weight_decay: float, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(model, weight_decay)
        weights = self.flat.weights
        shapes = [_get_matrix_shape(parameter) for parameter in self.flat.parameters if is_hidden_matrix(parameter)]
        self.hidden_count = sum(short * long for short, long, _ in shapes)
        self.state = {"velocity": torch.zeros_like(weights), "square": torch.zeros_like(weights[self.hidden_count :])}
        self.directions = torch.zeros_like(weights[: self.hidden_count])
        # Zero columns do not change a Newton-Schulz result, so matrices of one height can share a batched product.
        # On a GPU that saves kernel launches; on a CPU it would only add arithmetic.
        self.stacks: list[tuple[Tensor, list[Tensor]]] = []
        offset = 0
        for _, stack_shapes in groupby(shapes, lambda shape: shape[: 1 if weights.is_cuda else 2]):
            members = []
            for (short, long, is_tall), repeats in groupby(stack_shapes):
                part = self.directions.narrow(0, offset, len(list(repeats)) * short * long)
                members.append(part.view(-1, long, short).mT if is_tall else part.view(-1, short, long))
                offset += len(part)
            self.stacks.append((weights.new_zeros(sum(map(len, members)), short, long, dtype=dtype), members))

    def step(self, values: Hyperparameters[Tensor]) -> None:
        weights, gradients, velocity = self.flat.weights, self.flat.gradients, self.state["velocity"]
        hidden, rest = slice(self.hidden_count), slice(self.hidden_count, None)
        velocity.lerp_(gradients, 1 - values.momentum)
        torch.lerp(gradients[hidden], velocity[hidden], values.momentum, out=self.directions)  # Nesterov
        for stack, members in self.stacks:
            counts = list(map(len, members))
            for member, slot in zip(members, stack.split(counts)):
                slot[..., : member.shape[2]] = member
            for member, result in zip(members, orthogonalize_matrices(stack).split(counts)):
                torch.mul(result[..., : member.shape[2]], UPDATE_RMS * math.sqrt(member.shape[2]), out=member)
        weights[hidden].addcmul_(self.directions.add_(weights[hidden], alpha=self.weight_decay), values.lr, value=-1)
        direction = _compute_adam_direction(gradients[rest], velocity[rest], self.state["square"], 0.99, values)
        weights[rest].addcmul_(direction, values.lr, value=-1)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix of (N, rows, columns) towards 1. Rows should not outnumber columns."""
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    if x.dtype == torch.float32 and x.shape[2] >= 2 * x.shape[1]:
        # The same iteration on the small Gram matrix takes half the arithmetic, but needs float32.
        gram, product = x @ x.mT, None
        for step in range(NEWTON_SCHULZ_STEPS):
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            product = factor if product is None else factor @ product
            if step + 1 < NEWTON_SCHULZ_STEPS:
                gram = factor @ gram @ factor
        return product @ x
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def is_hidden_matrix(parameter: Tensor) -> bool:
    """Not a bias, a norm, the stem, a depthwise kernel or a narrow output."""
    return parameter.ndim in (2, 4) and parameter.shape[0] >= 16 and parameter.shape[1] >= 16


def _get_matrix_shape(parameter: Tensor) -> tuple[int, int, bool]:
    """A hidden matrix's short side, its long side, and whether it is tall. Other parameters sort after these."""
    if not is_hidden_matrix(parameter):
        return 2**63, 0, False
    row_count, column_count = len(parameter), parameter[0].numel()
    return min(row_count, column_count), max(row_count, column_count), row_count > column_count


def _compute_adam_direction(
    gradients: Tensor, velocity: Tensor, square: Tensor, beta2: float, values: Hyperparameters[Tensor]
) -> Tensor:
    """Also updates `square`. `velocity` must be up to date."""
    square.lerp_(gradients.square(), 1 - beta2)
    denominator = (square / -torch.expm1(values.update_number * math.log(beta2))).sqrt_().add_(ADAM_EPSILON)
    return velocity / denominator.mul_(1 - values.momentum**values.update_number)
