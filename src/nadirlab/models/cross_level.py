"""Fusion of all of the neck's levels at each level, before the head. With `fusion=asff` it is Liu et al. 2019."""

from torch import nn

from nadirlab.blocks.conv import Conv
from nadirlab.models.slots import Site, Slots
from nadirlab.structures import Channels, Features, get_stride


def build_cross_level_fusion(channels: Channels, slots: Slots) -> tuple[nn.Module, Channels]:
    """The module, or an identity if the `fusion` option selects no level of the head, and its output channels."""
    fusions, out_channels = {}, dict(channels)
    for level, width in channels.items() if len(channels) > 1 else ():
        site = Site("head", level)
        fusion, fused_width = slots.build_fusion(site, [width] * len(channels), nn.Identity)
        if slots.applies_at("fusion", site):
            fusions[level], out_channels[level] = fusion, fused_width
    return CrossLevelFusion(channels, fusions) if fusions else nn.Identity(), out_channels


class CrossLevelFusion(nn.Module):
    """Each level in `fusions` gets every level, resized to its own size and width."""

    def __init__(self, channels: Channels, fusions: dict[str, nn.Module]) -> None:
        super().__init__()
        self.resize, self.fusion = nn.ModuleDict(), nn.ModuleDict(fusions)
        for level in fusions:
            self.resize[level] = nn.ModuleDict({source: _build_resizer(source, level, channels) for source in channels})

    def forward(self, features: Features) -> Features:
        outputs = dict(features)
        for level, fusion in self.fusion.items():
            resizers = self.resize[level].named_children()
            outputs[level] = fusion([resize(features[source]) for source, resize in resizers])
        return outputs


def _build_resizer(source: str, target: str, channels: Channels) -> nn.Module:
    ratio = get_stride(source) / get_stride(target)
    if ratio == 1:
        return nn.Identity()
    if ratio > 1:
        return nn.Sequential(Conv(channels[source], channels[target]), nn.Upsample(scale_factor=ratio))
    pools = [nn.MaxPool2d(3, 2, 1) for _ in range(int(target[1:]) - int(source[1:]) - 1)]
    return nn.Sequential(*pools, Conv(channels[source], channels[target], 3, 2))
