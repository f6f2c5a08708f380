"""CSP blocks that replace dense convolutions with partial or depthwise ones. All keep the map's size."""

import torch
from torch import Tensor, nn

from nadirlab.blocks.conv import Conv
from nadirlab.blocks.csp import C3, Bottleneck, C2f
from nadirlab.errors import ConfigError


class FasterNetUnit(nn.Module):
    """A 3×3 on the first 1/`divisor` of the channels (PConv), two 1×1s and a shortcut (Chen et al. 2023, Figure 4)."""

    def __init__(self, channels: int, divisor: int) -> None:
        super().__init__()
        if not 1 <= divisor <= channels:
            raise ConfigError(f"block.divisor={divisor}: a unit has {channels} channels, so choose 1 to {channels}")
        partial_width = channels // divisor
        self.split_sizes = [partial_width, channels - partial_width]
        self.partial = nn.Conv2d(partial_width, partial_width, 3, padding=1, bias=False)
        self.expand = Conv(channels, 2 * channels)
        self.project = nn.Conv2d(2 * channels, channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        convolved, unchanged = x.split(self.split_sizes, 1)
        return x + self.project(self.expand(torch.cat([self.partial(convolved), unchanged], 1)))


class PConvBlock(C2f):
    """C2f with FasterNet's units."""

    def __init__(self, channels: int, out_channels: int, depth: int, divisor: int = 4) -> None:
        super().__init__(channels, out_channels, depth, build_unit=lambda width: FasterNetUnit(width, divisor))


class GhostConv(nn.Module):
    """Half of the outputs come from a dense convolution, the rest from a depthwise one of those (Han et al. 2020)."""

    def __init__(
        self, channels: int, out_channels: int, kernel: int = 1, depthwise_kernel: int = 5, activate: bool = True
    ) -> None:
        super().__init__()
        if depthwise_kernel < 1 or depthwise_kernel % 2 == 0:
            raise ConfigError(f"block.kernel={depthwise_kernel}: it must be positive and odd, to keep the map's size")
        self.out_channels = out_channels
        half_width = (out_channels + 1) // 2
        self.dense = Conv(channels, half_width, kernel, activate=activate)
        self.depthwise = Conv(half_width, half_width, depthwise_kernel, groups=half_width, activate=activate)

    def forward(self, x: Tensor) -> Tensor:
        dense = self.dense(x)
        y = self.combine_halves(dense, self.depthwise(dense))
        return y[:, :-1] if self.out_channels % 2 else y

    def combine_halves(self, dense: Tensor, depthwise: Tensor) -> Tensor:
        return torch.cat([dense, depthwise], 1)


class GhostBlock(C3):
    """C3 with Ghost bottlenecks. As in YOLO papers they halve the width inside, where GhostNet's expand it."""

    def __init__(self, channels: int, out_channels: int, depth: int, kernel: int = 5) -> None:
        def build_unit(width: int) -> nn.Module:
            first = GhostConv(width, width // 2, depthwise_kernel=kernel)
            return Bottleneck(first, GhostConv(width // 2, width, depthwise_kernel=kernel, activate=False), True)

        super().__init__(channels, out_channels, depth, build_unit)


class GSConv(GhostConv):
    """A Ghost convolution whose two halves are interleaved (Li et al. 2022)."""

    def combine_halves(self, dense: Tensor, depthwise: Tensor) -> Tensor:
        # With channels as the last axis, one copy both concatenates and shuffles.
        return (
            torch.stack([dense.permute(0, 2, 3, 1), depthwise.permute(0, 2, 3, 1)], -1).flatten(3).permute(0, 3, 1, 2)
        )


class GSBottleneck(nn.Module):
    """A 1×1 and a 3×3 GSConv, added to a linear 1×1."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = GSConv(channels, channels // 2)
        self.second = GSConv(channels // 2, channels, 3, activate=False)
        self.shortcut = Conv(channels, channels, activate=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x)) + self.shortcut(x)


class GSConvBlock(C3):
    """VoV-GSCSP, the block of the slim neck (Li et al. 2022): C3 with GS bottlenecks."""

    def __init__(self, channels: int, out_channels: int, depth: int) -> None:
        super().__init__(channels, out_channels, depth, GSBottleneck)
