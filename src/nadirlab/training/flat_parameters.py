"""A model's trainable parameters as views of one buffer, so that an update is a few kernels whatever the depth."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def flatten_tensors(tensors: Iterable[Tensor]) -> Tensor:
    """One vector. Convolution kernels are in channels-last order, as they are in memory."""
    return torch.cat([(tensor.movedim(1, -1) if tensor.ndim == 4 else tensor).flatten() for tensor in tensors])


def unflatten_tensors(flat: Tensor, templates: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `flatten_tensors`: views of `flat` with the shapes of `templates`."""
    return [
        part.view(template.movedim(1, -1).shape).movedim(-1, 1) if template.ndim == 4 else part.view(template.shape)
        for part, template in zip(flat.split([template.numel() for template in templates]), templates)
    ]


class FlatParameters:
    """The model must be on its device already: moving it would detach it from `weights`."""

    def __init__(self, model: nn.Module, sort_key: Callable[[Tensor], Any]) -> None:
        named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
        # Odd sizes go last, so that the other tensors stay aligned to 16 bytes.
        named.sort(key=lambda item: (sort_key(item[1]), item[1].numel() % 4 != 0))
        self.names, self.parameters = [name for name, _ in named], [parameter for _, parameter in named]
        self.weights = flatten_tensors(parameter.detach() for parameter in self.parameters)
        self.gradients = torch.zeros_like(self.weights)
        for parameter, view in zip(self.parameters, unflatten_tensors(self.weights, self.parameters)):
            parameter.data = view

    def accumulate_gradients(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        self.gradients += flatten_tensors(gradients)

    def build_mask(self, predicate: Callable[[str, Tensor], bool]) -> Tensor:
        """For each element of `weights`, the predicate's value on its parameter's name and tensor."""
        values = torch.tensor([predicate(*item) for item in zip(self.names, self.parameters)])
        counts = torch.tensor([parameter.numel() for parameter in self.parameters])
        return values.repeat_interleave(counts).to(self.weights.device)
