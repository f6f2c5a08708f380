"""Layer-aggregation blocks and downsamplers of YOLOv7 and YOLOv9."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nadirlab.blocks.conv import Conv
from nadirlab.blocks.csp import C3, build_rep_bottleneck


class Gelan(nn.Module):
    """RepNCSPELAN4 (Wang et al. 2024) with `hidden` inner channels. Depth 0 is ELAN1: one convolution per stage."""

    def __init__(self, channels: int, out_channels: int, hidden: int, depth: int) -> None:
        super().__init__()
        half = hidden // 2

        def build_stage() -> nn.Module:
            conv = Conv(half, half, 3)
            return nn.Sequential(C3(half, half, depth, build_rep_bottleneck), conv) if depth else conv

        self.enter = Conv(channels, hidden)
        self.first = build_stage()
        self.second = build_stage()
        self.merge = Conv(2 * hidden, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        y = self.first(x.chunk(2, 1)[1])
        return self.merge(torch.cat([x, y, self.second(y)], 1))


class GelanBlock(Gelan):
    """`Gelan` with the arguments of the block slot. As in YOLOv9-T and -S, its inner width is `out_channels`."""

    def __init__(self, channels: int, out_channels: int, depth: int) -> None:
        super().__init__(channels, out_channels, out_channels, depth)


class ADown(nn.Module):
    """Halves the size: half of the channels by a strided convolution, half by max pooling."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.strided = Conv(channels // 2, out_channels // 2, 3, 2)
        self.pooled = Conv(channels // 2, out_channels // 2)

    def forward(self, x: Tensor) -> Tensor:
        first, second = F.avg_pool2d(x, 2, 1).chunk(2, 1)
        return torch.cat([self.strided(first), self.pooled(F.max_pool2d(second, 3, 2, 1))], 1)


class AConv(nn.Module):
    """Halves the size: average pooling, then a strided convolution."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.strided = Conv(channels, out_channels, 3, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.strided(F.avg_pool2d(x, 2, 1))


class Elan(nn.Module):
    """YOLOv7's block. The backbone's keeps every second of its four convolutions, the neck's all four, half as wide."""

    def __init__(self, channels: int, out_channels: int, hidden: int, neck: bool = False) -> None:
        super().__init__()
        width = hidden // 2 if neck else hidden
        self.step = 1 if neck else 2
        self.bypass = Conv(channels, hidden)
        self.enter = Conv(channels, hidden)
        self.chain = nn.ModuleList(Conv(width if index else hidden, width, 3) for index in range(4))
        self.merge = Conv(4 * hidden, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.enter(x)]
        for conv in self.chain:
            maps.append(conv(maps[-1]))
        return self.merge(torch.cat([*maps[:: -self.step], self.bypass(x)], 1))


class MPDown(nn.Module):
    """YOLOv7's downsampler: a strided and a pooled path, each half of `out_channels` wide."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        half = out_channels // 2
        self.pooled = Conv(channels, half)
        self.strided = nn.Sequential(Conv(channels, half), Conv(half, half, 3, 2))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.strided(x), self.pooled(F.max_pool2d(x, 2))], 1)
