"""Attention blocks. Each is built from its channel count and keeps the shape (B, C, H, W)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nadirlab.blocks.conv import Conv
from nadirlab.errors import ConfigError


def _build_excitation_mlp(channels: int, reduction: int) -> nn.Module:
    if reduction < 1:
        raise ConfigError(f"reduction={reduction}: it divides the channels, so it must be at least 1")
    hidden_channels = max(channels // reduction, 1)
    return nn.Sequential(
        nn.Linear(channels, hidden_channels, bias=False), nn.ReLU(), nn.Linear(hidden_channels, channels, bias=False)
    )


class SE(nn.Module):
    """Squeeze-and-excitation (Hu et al. 2018), without biases."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        self.excite = _build_excitation_mlp(channels, reduction)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.excite(x.mean((2, 3))).sigmoid()[..., None, None]


class EMA(nn.Module):
    """Efficient multi-scale attention (Ouyang et al. 2023). SED-YOLO does not give its group count."""

    def __init__(self, channels: int, groups: int = 32) -> None:
        super().__init__()
        if groups < 1 or channels % groups:
            raise ConfigError(f"EMA's groups={groups} does not divide its {channels} channels; choose one that does")
        self.width = channels // groups
        self.strips = nn.Conv2d(self.width, self.width, 1)
        self.norm = nn.GroupNorm(self.width, self.width)
        self.local = nn.Conv2d(self.width, self.width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        grouped = x.reshape(-1, self.width, *x.shape[2:])
        rows, columns = (self.strips(grouped.mean(axis, keepdim=True)).sigmoid() for axis in (3, 2))
        gated = self.norm(grouped * rows * columns)
        local = self.local(grouped)
        gated_term = gated.mean((2, 3)).softmax(1)[:, None] @ local.flatten(2)
        local_term = local.mean((2, 3)).softmax(1)[:, None] @ gated.flatten(2)
        gate = gated_term + local_term
        return (grouped * gate.sigmoid().reshape(-1, 1, *x.shape[2:])).reshape(x.shape)


class CBAM(nn.Module):
    """Channel, then spatial attention, each from a mean and a maximum (Woo et al. 2018)."""

    def __init__(self, channels: int, reduction: int = 16, kernel: int = 7) -> None:
        super().__init__()
        self.excite = _build_excitation_mlp(channels, reduction)
        self.spatial = nn.Conv2d(2, 1, kernel, padding="same", bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x * (self.excite(x.mean((2, 3))) + self.excite(x.amax((2, 3)))).sigmoid()[..., None, None]
        return x * self.spatial(torch.stack([x.mean(1), x.amax(1)], 1)).sigmoid()


class ECA(nn.Module):
    """A 1-D convolution across pooled channels, whose length grows with log₂ C (Wang et al. 2020)."""

    def __init__(self, channels: int, gamma: float = 2, offset: float = 1) -> None:
        super().__init__()
        kernel = int((math.log2(channels) + offset) / gamma) | 1
        self.conv = nn.Conv1d(1, 1, kernel, padding=kernel // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.conv(x.mean((2, 3))[:, None]).sigmoid()[:, 0, :, None, None]


class CoordinateAttention(nn.Module):
    """One gate per row and one per column (Hou et al. 2021)."""

    def __init__(self, channels: int, reduction: int = 32) -> None:
        super().__init__()
        hidden_channels = max(channels // reduction, 8)
        self.shared = Conv(channels, hidden_channels, activate=False)
        self.rows = nn.Conv2d(hidden_channels, channels, 1)
        self.columns = nn.Conv2d(hidden_channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        height = x.shape[2]
        strips = F.hardswish(self.shared(torch.cat([x.mean(3), x.mean(2)], 2)[..., None]))
        rows = self.rows(strips[:, :, :height])
        columns = self.columns(strips[:, :, height:])
        return x * rows.sigmoid() * columns.sigmoid().transpose(2, 3)


class SimAM(nn.Module):
    """Weights each value by its deviation from the channel mean; no parameters (Yang et al. 2021)."""

    def __init__(self, channels: int, regulariser: float = 1e-4) -> None:
        super().__init__()
        self.regulariser = regulariser

    def forward(self, x: Tensor) -> Tensor:
        deviation = (x - x.mean((2, 3), keepdim=True)).square()
        variance = deviation.sum((2, 3), keepdim=True) / max(x.shape[2] * x.shape[3] - 1, 1)
        return x * (deviation / (4 * (variance + self.regulariser)) + 0.5).sigmoid()
