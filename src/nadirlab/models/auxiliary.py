"""YOLOv9's auxiliary branches, which give the backbone a second gradient path and are removed for inference."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nadirlab.models.backbones import StagedBackbone
from nadirlab.models.families.family import Family
from nadirlab.models.slots import Site, Slots
from nadirlab.structures import Channels, Features


class AuxiliaryBackbone(nn.Module):
    """Size c: a second backbone. Each stage adds projections of the first one's maps of that and coarser levels."""

    def __init__(self, bands: int, channels: Channels, family: Family, levels: Sequence[str]) -> None:
        super().__init__()
        self.backbone = StagedBackbone(bands, family, Slots(), levels[-1])
        self.channels = {level: self.backbone.channels[level] for level in levels}
        self.fused_levels = [level for level in levels if level != "p2"]
        self.widths = [family.widths[level] for level in self.fused_levels]
        self.taps = nn.ModuleDict(
            {
                level: nn.Conv2d(channels[level], sum(self.widths[: i + 1]), 1)
                for i, level in enumerate(self.fused_levels)
            }
        )

    def forward(self, images: Tensor, features: Features) -> Features:
        projections = [
            tap(features[level]).split(self.widths[: i + 1], 1) for i, (level, tap) in enumerate(self.taps.items())
        ]
        x = self.backbone.stem(images)
        outputs = {}
        for level, stage in self.backbone.stages.items():
            down, block = stage.children()
            x = down(x)
            if level in self.fused_levels:
                index = self.fused_levels.index(level)
                x = sum((F.interpolate(projection[index], x.shape[2:]) for projection in projections[index:]), x)
            x = outputs[level] = block(x)
        return {level: outputs[level] for level in self.channels}


class AuxiliaryTopDown(nn.Module):
    """Sizes t and s: a second SPP and top-down path on the same backbone. Unlike upstream's, it can reach P2."""

    def __init__(self, channels: Channels, family: Family, levels: Sequence[str]) -> None:
        super().__init__()
        self.channels = {level: family.widths[level] for level in levels}
        self.last_level = levels[-1]
        self.spp = family.build_spp(channels[self.last_level], self.channels[self.last_level])
        self.top_down = nn.ModuleDict(
            {
                level: family.build_neck_block(
                    Site("top_down", level), self.channels[coarse] + channels[level], self.channels[level]
                )
                for coarse, level in pairwise(reversed(levels))
            }
        )

    def forward(self, images: Tensor, features: Features) -> Features:
        x = self.spp(features[self.last_level])
        outputs = {self.last_level: x}
        for level, block in self.top_down.items():
            x = outputs[level] = block(torch.cat([F.interpolate(x, scale_factor=2.0), features[level]], 1))
        return {level: outputs[level] for level in self.channels}
