"""Dynamic head (Dai et al. 2021): attention across scales, positions and channels, between the neck and the head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nadirlab.blocks.conv import Conv
from nadirlab.blocks.deform import deform_conv, deform_conv_channels_last
from nadirlab.errors import ConfigError
from nadirlab.structures import Channels, Features, get_p3_width

NORM_GROUPS = 16


class DeformConvNorm(nn.Module):
    """A deformable convolution and its norm."""

    def __init__(self, width: int, stride: int = 1) -> None:
        super().__init__()
        self.stride = stride
        self.conv = nn.Conv2d(width, width, 3, bias=False)
        self.norm = nn.GroupNorm(NORM_GROUPS, width)
        self.is_fused = False

    def forward(self, x: Tensor, offsets: Tensor, masks: Tensor) -> Tensor:
        is_cpu_inference = self.is_fused and x.is_cpu and not torch.compiler.is_exporting()
        convolve = deform_conv_channels_last if is_cpu_inference else deform_conv
        return self.norm(convolve(x, offsets, masks, self.conv.weight, self.stride))

    def fused(self) -> "DeformConvNorm":
        self.is_fused = True
        return self


class DyBlock(nn.Module):
    """One block, shared by all levels. Each level aggregates itself and its two adjacent levels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.offsets = nn.Conv2d(width, 27, 3, padding=1)
        self.same = DeformConvNorm(width)
        self.finer = DeformConvNorm(width, stride=2)
        self.coarser = DeformConvNorm(width)
        self.scale = nn.Conv2d(width, 1, 1)
        self.task = nn.Sequential(nn.Linear(width, width // 4), nn.ReLU(), nn.Linear(width // 4, 4 * width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in (*self.offsets.parameters(), *self.scale.parameters()):
            nn.init.zeros_(parameter)
        nn.init.normal_(self.scale.weight, std=0.01)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return [self._apply_attention(self.compute_terms(maps, index)) for index in range(len(maps))]

    def compute_terms(self, maps: list[Tensor], index: int) -> list[Tensor]:
        """The spatially aligned contributions to level `index`, from itself and its adjacent levels.

        Offsets are in cells of the level that predicts them, so they are converted for each adjacent level. The
        original code passes them unchanged, and its three terms sample three different positions.
        """
        predicted = self.offsets(maps[index])
        offsets, masks = predicted[:, :18], predicted[:, 18:].sigmoid()
        terms = [self.same(maps[index], offsets, masks)]
        if index > 0:
            # A cell's center lies between two finer cells, and a stride of 2 selects the first of them.
            terms.append(self.finer(maps[index - 1], 2 * offsets + 0.5, masks))
        if index + 1 < len(maps):
            coarse = self.coarser(maps[index + 1], F.avg_pool2d(offsets, 2) / 2, F.avg_pool2d(masks, 2))
            terms.append(F.interpolate(coarse, scale_factor=2.0, mode="bilinear"))
        return terms

    def _apply_attention(self, terms: list[Tensor]) -> Tensor:
        weighted = [term * F.hardsigmoid(self.scale(term.mean((2, 3), keepdim=True)).relu()) for term in terms]
        y = sum(weighted[1:], weighted[0]) / len(terms)
        # Dynamic ReLU (Chen et al. 2020): the maximum of two learned linear functions.
        coefficients = F.hardsigmoid(self.task(y.mean((2, 3)))) - 0.5
        slope_1, bias_1, slope_2, bias_2 = coefficients[..., None, None].chunk(4, 1)
        return torch.maximum((1 + 2 * slope_1) * y + bias_1, 2 * slope_2 * y + bias_2)


class DyHead(nn.Module):
    """Projects every level to `width` channels (by default half of P3's), then applies `depth` blocks."""

    def __init__(self, channels: Channels, width: int | None = None, depth: int = 2) -> None:
        super().__init__()
        width = width or get_p3_width(channels) // 2
        if width % NORM_GROUPS:
            raise ConfigError(f"DyHead's width is {width}; set head.tower.width to a multiple of {NORM_GROUPS}")
        self.channels = dict.fromkeys(channels, width)
        self.project = nn.ModuleDict({level: Conv(count, width) for level, count in channels.items()})
        self.blocks = nn.Sequential(*(DyBlock(width) for _ in range(depth)))

    def forward(self, features: Features) -> Features:
        maps = [project(features[level]) for level, project in self.project.items()]
        return dict(zip(self.project, self.blocks(maps)))
