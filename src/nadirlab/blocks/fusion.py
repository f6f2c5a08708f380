"""Fusion of feature maps of one size in the neck. Each is built from its inputs' channel counts."""

import torch
from torch import Tensor, nn


class Concat(nn.Module):
    def __init__(self, in_channels: list[int]) -> None:
        super().__init__()

    def forward(self, maps: list[Tensor]) -> Tensor:
        return torch.cat(maps, 1)


class AdaptiveConcat(nn.Module):
    """Scales input i by wᵢ / (Σw + 0.0001), with learned w (SED-YOLO). Unlike BiFPN, no ReLU is applied to w."""

    def __init__(self, in_channels: list[int]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(len(in_channels)))

    def forward(self, maps: list[Tensor]) -> Tensor:
        weights = self.weight / (self.weight.sum() + 1e-4)
        return torch.cat([x * weights[index] for index, x in enumerate(maps)], 1)
