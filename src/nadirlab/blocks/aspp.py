"""Atrous spatial pyramid pooling (Chen et al. 2017, DeepLabv3)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nadirlab.blocks.conv import Conv
from nadirlab.errors import ConfigError


class DilatedConv(Conv):
    """A 3×3 `Conv` at dilation `rate`, which starts as its center tap alone.

    On a training crop of at most `rate` cells the outer taps read only padding and get no gradient. Random values
    would remain in them, and add noise on whole images.
    """

    def __init__(self, channels: int, out_channels: int, rate: int) -> None:
        super().__init__(channels, out_channels, 3)
        self.conv.dilation = self.conv.padding = (rate, rate)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        center = self.conv.weight.detach()[..., 1, 1]
        self.conv.weight.detach().copy_(nn.functional.pad(center[..., None, None], [1, 1, 1, 1]))


class ASPP(nn.Module):
    """Merges a 1×1, a dilated 3×3 for each of `rates`, and the map's mean. Each branch has half of `out_channels`."""

    def __init__(self, channels: int, out_channels: int, rates: Sequence[int] = (3, 6, 9)) -> None:
        super().__init__()
        if not isinstance(rates, Sequence) or min(rates, default=0) < 1:
            raise ConfigError(f"spp.rates={rates}: give a list of dilation rates, each at least 1, such as [3,6,9]")
        width = out_channels // 2
        self.branches = nn.ModuleList([Conv(channels, width), *(DilatedConv(channels, width, rate) for rate in rates)])
        # No batch norm, which cannot train on the single value per channel of a batch of one.
        self.pooled = nn.Conv2d(channels, width, 1)
        self.act = nn.SiLU()
        self.merge = Conv((len(rates) + 2) * width, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        maps = [branch(x) for branch in self.branches]
        context = self.act(self.pooled(x.mean((2, 3), keepdim=True)))
        return self.merge(torch.cat([*maps, torch.zeros_like(maps[0]) + context], 1))
