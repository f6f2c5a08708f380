"""Cross-stage-partial blocks and pyramid pooling. All keep the map's size."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nadirlab.blocks.conv import Conv, RepConv


class Bottleneck(nn.Module):
    """Two layers of equal width, with or without a shortcut."""

    def __init__(self, first: nn.Module, second: nn.Module, residual: bool) -> None:
        super().__init__()
        self.first, self.second, self.residual = first, second, residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x))
        return x + y if self.residual else y


def build_bottleneck(width: int, residual: bool = True) -> Bottleneck:
    return Bottleneck(Conv(width, width), Conv(width, width, 3), residual)


class C3(nn.Module):
    """Half of the channels pass through `depth` units, each `build_unit(width)`, and half bypass them."""

    def __init__(
        self, channels: int, out_channels: int, depth: int, build_unit: Callable[[int], nn.Module] = build_bottleneck
    ) -> None:
        super().__init__()
        half_width = out_channels // 2
        self.enter = Conv(channels, half_width)
        self.bypass = Conv(channels, half_width)
        self.units = nn.Sequential(*(build_unit(half_width) for _ in range(depth)))
        self.merge = Conv(2 * half_width, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.units(self.enter(x)), self.bypass(x)], 1))


def build_rep_bottleneck(width: int) -> Bottleneck:
    return Bottleneck(RepConv(width, width), Conv(width, width, 3), residual=True)


class C2f(nn.Module):
    """YOLOv8's block: the output of every unit reaches the last convolution.

    Units have `hidden` channels, by default half of `out_channels`. Each is `build_unit(hidden)`, by default two 3×3
    convolutions, with a shortcut if `residual`.
    """

    def __init__(
        self,
        channels: int,
        out_channels: int,
        depth: int,
        residual: bool = True,
        *,
        build_unit: Callable[[int], nn.Module] | None = None,
        hidden: int | None = None,
    ) -> None:
        super().__init__()
        hidden = hidden or out_channels // 2
        build_unit = build_unit or (lambda width: Bottleneck(Conv(width, width, 3), Conv(width, width, 3), residual))
        self.enter = Conv(channels, 2 * hidden)
        self.units = nn.ModuleList(build_unit(hidden) for _ in range(depth))
        self.merge = Conv((2 + depth) * hidden, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        maps = list(self.enter(x).chunk(2, 1))
        for unit in self.units:
            maps.append(unit(maps[-1]))
        return self.merge(torch.cat(maps, 1))


def pool_pyramid(x: Tensor) -> Tensor:
    """The map and its 5×5, 9×9 and 13×13 max pools: (B, C, H, W) → (B, 4C, H, W)."""
    maps = [x]
    for _ in range(3):
        maps.append(F.max_pool2d(maps[-1], 5, 1, 2))
    return torch.cat(maps, 1)


class SPP(nn.Module):
    """SPPF of YOLOv5 and v8, and SPPELAN of YOLOv9. Both work at half of the output's width."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.enter = Conv(channels, out_channels // 2)
        self.merge = Conv(4 * (out_channels // 2), out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(pool_pyramid(self.enter(x)))


class SPPCSPC(nn.Module):
    """YOLOv7's pyramid pooling, with a bypass."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.before = nn.Sequential(
            Conv(channels, out_channels), Conv(out_channels, out_channels, 3), Conv(out_channels, out_channels)
        )
        self.after = nn.Sequential(Conv(4 * out_channels, out_channels), Conv(out_channels, out_channels, 3))
        self.bypass = Conv(channels, out_channels)
        self.merge = Conv(2 * out_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.after(pool_pyramid(self.before(x))), self.bypass(x)], 1))
