"""Fusion by a weighted sum. Inputs are projected to the width of the last, which is the map of the node's own level."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from nadirlab.blocks.conv import Conv
from nadirlab.errors import ConfigError


def _build_projections(in_channels: Sequence[int]) -> nn.ModuleList:
    if len(in_channels) < 2:
        raise ConfigError("a weighted fusion needs at least two maps; add a level to head.levels")
    width = in_channels[-1]
    return nn.ModuleList(
        nn.Identity() if count == width else Conv(count, width, activate=False) for count in in_channels
    )


def _compute_weighted_sum(maps: Sequence[Tensor], weights: Iterable[Tensor]) -> Tensor:
    terms = [x * weight.to(x.dtype) for x, weight in zip(maps, weights)]
    return sum(terms[1:], terms[0])


class BiFPNFusion(nn.Module):
    """Fast normalized fusion (Tan et al. 2020): Σ wᵢxᵢ / (Σw + 0.0001), with w the ReLU of learned scalars."""

    def __init__(self, in_channels: Sequence[int]) -> None:
        super().__init__()
        self.project = _build_projections(in_channels)
        self.weight = nn.Parameter(torch.ones(len(in_channels)))

    def forward(self, maps: list[Tensor]) -> Tensor:
        weights = self.weight.relu()
        projected = [project(x) for project, x in zip(self.project, maps)]
        return _compute_weighted_sum(projected, (weights / (weights.sum() + 1e-4)).unbind())


class ASFF(nn.Module):
    """Adaptively spatial feature fusion (Liu et al. 2019): a sum with per-pixel softmax weights, then a 3×3.

    As in the authors' code, the weights come from all the inputs together, each compressed to `hidden` channels.
    """

    def __init__(self, in_channels: Sequence[int], hidden: int = 16) -> None:
        super().__init__()
        if hidden < 1:
            raise ConfigError(f"fusion.hidden={hidden}: it is a channel count, so it must be at least 1")
        self.project = _build_projections(in_channels)
        width = in_channels[-1]
        self.compress = nn.ModuleList(Conv(width, hidden) for _ in in_channels)
        self.logits = nn.Conv2d(len(in_channels) * hidden, len(in_channels), 1)
        self.merge = Conv(width, width, 3)

    def forward(self, maps: list[Tensor]) -> Tensor:
        projected = [project(x) for project, x in zip(self.project, maps)]
        logits = self.logits(torch.cat([compress(x) for compress, x in zip(self.compress, projected)], 1))
        return self.merge(_compute_weighted_sum(projected, logits.softmax(1).split(1, 1)))
