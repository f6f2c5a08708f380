"""The large selective kernel block of LSKNet (Li et al. 2023)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nadirlab.blocks.conv import build_batch_norm
from nadirlab.blocks.csp import C2f
from nadirlab.errors import ConfigError

INITIAL_LAYER_SCALE = 0.01


class DilatedDepthwiseConv(nn.Conv2d):
    """A depthwise 7×7 at dilation 3, in forms that oneDNN has kernels for. Its fallback is about ten times slower."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 7, padding=9, dilation=3, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return super().forward(x)
        if not self.training:
            return F.conv2d(F.pad(x, [9] * 4), self.weight, self.bias, dilation=3, groups=self.groups)
        # The backward kernel has no dilation. The cells at each of the 3 × 3 phases form an undilated map.
        batch_size, channels, height, width = x.shape
        padded = F.pad(x, [9, 9 + -width % 3, 9, 9 + -height % 3]).permute(0, 2, 3, 1)
        phases = padded.unflatten(2, (-1, 3)).unflatten(1, (-1, 3)).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
        y = F.conv2d(phases.permute(0, 3, 1, 2), self.weight, self.bias, groups=channels)
        y = y.unflatten(0, (batch_size, 3, 3)).permute(0, 4, 1, 5, 2, 3).flatten(3, 4).flatten(1, 2)
        return y[:, :height, :width].permute(0, 3, 1, 2)


class LargeKernelSelection(nn.Module):
    """Multiplies x by a per-pixel mixture of two contexts, 5 and 23 cells wide. Keeps the shape."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half_width = channels // 2
        self.small = nn.Conv2d(channels, channels, 5, padding=2, groups=channels)
        self.large = DilatedDepthwiseConv(channels)
        self.reduce_small = nn.Conv2d(channels, half_width, 1)
        self.reduce_large = nn.Conv2d(channels, half_width, 1)
        self.select = nn.Conv2d(2, 2, 7, padding=3)
        self.expand = nn.Conv2d(half_width, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        context = self.small(x)
        small, large = self.reduce_small(context), self.reduce_large(self.large(context))
        both = torch.cat([small, large], 1)
        descriptors = torch.cat([both.mean(1, keepdim=True), both.amax(1, keepdim=True)], 1)
        small_gate, large_gate = self.select(descriptors).sigmoid().chunk(2, 1)
        return x * self.expand(small * small_gate + large * large_gate)


class LSKUnit(nn.Module):
    """Kernel selection, then a feed-forward network. Each has a norm before it, a layer scale and a shortcut."""

    def __init__(self, channels: int, mlp_ratio: float) -> None:
        super().__init__()
        hidden = int(channels * mlp_ratio)
        if hidden < 1:
            raise ConfigError(f"block.mlp_ratio={mlp_ratio} leaves none of a unit's {channels} channels; increase it")
        self.selection_norm = build_batch_norm(channels)
        self.enter = nn.Conv2d(channels, channels, 1)
        self.selection = LargeKernelSelection(channels)
        self.project = nn.Conv2d(channels, channels, 1)
        self.selection_scale = nn.Parameter(torch.empty(channels))
        self.mlp_norm = build_batch_norm(channels)
        self.mlp = nn.Sequential(
            nn.Conv2d(channels, hidden, 1),
            nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden),
            nn.GELU(),
            nn.Conv2d(hidden, channels, 1),
        )
        self.mlp_scale = nn.Parameter(torch.empty(channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.selection_scale, INITIAL_LAYER_SCALE)
        nn.init.constant_(self.mlp_scale, INITIAL_LAYER_SCALE)

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.selection_norm(x)
        selected = self.project(self.selection(F.gelu(self.enter(normalized)))) + normalized
        x = x + selected * self.selection_scale.to(x.dtype)[:, None, None]
        return x + self.mlp(self.mlp_norm(x)) * self.mlp_scale.to(x.dtype)[:, None, None]


class LSKBlock(C2f):
    """C2f with LSKNet's units."""

    def __init__(self, channels: int, out_channels: int, depth: int, mlp_ratio: float = 4) -> None:
        super().__init__(channels, out_channels, depth, build_unit=lambda width: LSKUnit(width, mlp_ratio))
