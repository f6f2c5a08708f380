"""The layers of the heads. Each maps a dict of levels to another."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from nadirlab.blocks.conv import Conv
from nadirlab.structures import Channels, Features, get_stride

NORM_GROUP_COUNT = 16


def count_cells_at_640(level: str) -> float:
    return (640 / get_stride(level)) ** 2


class LevelBranches(nn.ModuleDict):
    """One module for each level, which `build_branch` builds from that level's channel count."""

    def __init__(self, channels: Channels, build_branch: Callable[[int], nn.Module]) -> None:
        super().__init__({level: build_branch(width) for level, width in channels.items()})

    def forward(self, features: Features) -> Features:
        return {level: branch(features[level]) for level, branch in self.items()}

    def get_output_biases(self) -> dict[str, Tensor]:
        """Level → the bias of its branch's last layer."""
        return {level: list(branch.parameters())[-1].data for level, branch in self.items()}


def build_conv_branch(channels: int, width: int, out_channels: int, groups: int = 1) -> nn.Module:
    return nn.Sequential(
        Conv(channels, width, 3), Conv(width, width, 3, groups=groups), nn.Conv2d(width, out_channels, 1, groups=groups)
    )


def build_depthwise_branch(channels: int, width: int, out_channels: int) -> nn.Module:
    """YOLO11's class branch: both 3×3 convolutions are depthwise separable."""
    stages = (nn.Sequential(Conv(size, size, 3, groups=size), Conv(size, width)) for size in (channels, width))
    return nn.Sequential(*stages, nn.Conv2d(width, out_channels, 1))


class SharedTrunk(nn.Module):
    """A 1×1 convolution for each level to `width` channels, then two 3×3 convolutions that all levels share.

    The norm is group norm, as in FCOS (Tian et al. 2019): the levels have different statistics.
    """

    def __init__(self, channels: Channels, width: int) -> None:
        super().__init__()
        self.inputs = LevelBranches(channels, lambda in_channels: _build_group_norm_conv(in_channels, width, 1))
        self.convs = nn.Sequential(*(_build_group_norm_conv(width, width, 3) for _ in range(2)))

    def forward(self, features: Features) -> Features:
        return {level: self.convs(x) for level, x in self.inputs(features).items()}


class SharedOutput(nn.Module):
    """One 1×1 convolution for all levels. If it is `scaled`, each level has a learned factor."""

    def __init__(self, levels: Iterable[str], channels: int, out_channels: int, scaled: bool = False) -> None:
        super().__init__()
        self.levels = list(levels)
        self.conv = nn.Conv2d(channels, out_channels, 1)
        self.scales = nn.Parameter(torch.ones(len(self.levels))) if scaled else None

    def forward(self, features: Features) -> Features:
        outputs = {level: self.conv(features[level]) for level in self.levels}
        if self.scales is None:
            return outputs
        return {level: x * scale for (level, x), scale in zip(outputs.items(), self.scales.unbind())}

    def get_output_biases(self) -> dict[str, Tensor]:
        """The one bias, under the finest level, which has most of the cells."""
        return {self.levels[0]: self.conv.get_parameter("bias").data}


def _build_group_norm_conv(channels: int, out_channels: int, kernel: int) -> Conv:
    conv = Conv(channels, out_channels, kernel)
    conv.norm = nn.GroupNorm(math.gcd(NORM_GROUP_COUNT, out_channels), out_channels)
    return conv
