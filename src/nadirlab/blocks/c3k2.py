"""The convolutional blocks of YOLO11 and YOLO26. All keep the map's size."""

from torch import Tensor, nn

from nadirlab.blocks.conv import Conv
from nadirlab.blocks.csp import C3, Bottleneck, C2f, pool_pyramid
from nadirlab.blocks.psa import PSA


class C3k2(C2f):
    """A C2f whose residual units have `expansion` × `out_channels` channels.

    A unit is a bottleneck that halves the width or, with `c3k`, a C3 block. With `attention`, a PSA follows it.
    """

    def __init__(
        self,
        channels: int,
        out_channels: int,
        depth: int,
        c3k: bool = False,
        expansion: float = 0.5,
        attention: bool = False,
    ) -> None:
        def build_unit(width: int) -> nn.Module:
            unit = C3(width, width, 2, _build_bottleneck) if c3k else _build_bottleneck(width, reduction=2)
            return nn.Sequential(unit, PSA(width)) if attention else unit

        super().__init__(channels, out_channels, depth, build_unit=build_unit, hidden=int(expansion * out_channels))


def _build_bottleneck(width: int, reduction: int = 1) -> Bottleneck:
    return Bottleneck(Conv(width, width // reduction, 3), Conv(width // reduction, width, 3), residual=True)


class ResidualSPP(nn.Module):
    """YOLO26's SPPF: the first convolution is linear, and the input is added to an output of its width."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.residual = channels == out_channels
        self.enter = Conv(channels, out_channels // 2, activate=False)
        self.merge = Conv(4 * (out_channels // 2), out_channels)

    def forward(self, x: Tensor) -> Tensor:
        y = self.merge(pool_pyramid(self.enter(x)))
        return x + y if self.residual else y
