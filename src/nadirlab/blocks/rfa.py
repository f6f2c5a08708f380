"""Receptive-field attention convolution (Zhang et al. 2023)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nadirlab.blocks.conv import Conv
from nadirlab.blocks.csp import Bottleneck, C2f

TAP_COUNT = 9


class RFAConv(nn.Module):
    """A 3×3 convolution whose nine taps are learned features, weighted per pixel and channel by a softmax.

    The paper lays the taps out as a 3H × 3W map and convolves at stride 3, which equals a 1×1 over 9C channels.
    Channel t·C + c holds tap t of channel c: the softmax then runs over contiguous channels, and the grouped
    convolution is a depthwise one.
    """

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        width = TAP_COUNT * channels
        self.features = Conv(width, width, 3, groups=width, activate=False)
        self.attention_weight = nn.Parameter(torch.empty(TAP_COUNT, channels))
        self.merge = Conv(width, out_channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.attention_weight, -1, 1)  # the default of a convolution with one input per output

    def forward(self, x: Tensor) -> Tensor:
        features = self.features(torch.cat([x] * TAP_COUNT, 1)).relu()
        average = F.avg_pool2d(x, 3, 1, 1).permute(0, 2, 3, 1)
        weights = (average[..., None, :] * self.attention_weight).softmax(3)
        return self.merge(features * weights.flatten(3).permute(0, 3, 1, 2).to(features.dtype))


class RFAConvBlock(C2f):
    """C2f in which each unit's second convolution is an RFAConv."""

    def __init__(self, channels: int, out_channels: int, depth: int, residual: bool = True) -> None:
        def build_unit(width: int) -> nn.Module:
            return Bottleneck(Conv(width, width, 3), RFAConv(width, width), residual)

        super().__init__(channels, out_channels, depth, build_unit=build_unit)
