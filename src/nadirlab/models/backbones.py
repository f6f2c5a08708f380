"""Backbones: (B, bands, H, W) → `Features`, with the channel count of each level declared in `channels`."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from nadirlab.blocks.conv import Conv
from nadirlab.blocks.csp import C3, Bottleneck, build_bottleneck
from nadirlab.blocks.sac import SAC
from nadirlab.errors import ConfigError
from nadirlab.models.families.family import Family
from nadirlab.models.slots import Site, Slots
from nadirlab.structures import LEVELS, Features


class StagedBackbone(nn.Module):
    """A family's stem, then at each level up to `last_level` a downsampler, a block and an optional attention.

    The block is `build_stage(level)`, by default the family's.
    """

    def __init__(
        self,
        bands: int,
        family: Family,
        slots: Slots,
        last_level: str,
        build_stage: Callable[[str], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        self.channels = {level: family.stage_widths[level] for level in LEVELS if level <= last_level}
        self.stem = family.build_stem(bands)
        self.stages = nn.ModuleDict()
        in_channels = family.stem_width
        for level, out_channels in self.channels.items():
            site = Site("backbone", level)
            width = family.widths[level]
            build_block = partial(build_stage or family.build_stage, level)
            layers = OrderedDict(
                down=slots.build_downsampler(site, in_channels, width, family.build_downsampler(level, in_channels)),
                block=slots.build_block(site, width, out_channels, family.depths[level], build_block),
            )
            if not isinstance(attention := slots.build_attention(site, out_channels), nn.Identity):
                layers["attention"] = attention
            self.stages[level] = nn.Sequential(layers)
            in_channels = out_channels

    def forward(self, images: Tensor) -> Features:
        x = self.stem(images)
        features = {}
        for level, stage in self.stages.items():
            x = features[level] = stage(x)
        return features


def _build_c3_stage(family: Family, level: str, build_unit: Callable[[int], nn.Module] = build_bottleneck) -> C3:
    return C3(family.widths[level], family.stage_widths[level], family.c3_depths[level], build_unit)


def _list_stock_block_levels(slots: Slots, last_level: str) -> list[str]:
    """The levels whose block the `block` option leaves to the backbone."""
    return [level for level in LEVELS if level <= last_level and not slots.applies_at("block", Site("backbone", level))]


def c3_backbone(bands: int, family: Family, slots: Slots, last_level: str) -> StagedBackbone:
    """The family's backbone with a C3 block at each stage."""
    if family.has_c3_backbone:
        raise ConfigError(f"backbone=c3 has no effect: it is {family.name}'s stock backbone. Use backbone=stock")
    if not _list_stock_block_levels(slots, last_level):
        raise ConfigError("backbone=c3 has no effect: the block option replaces every stage. Set block.parts=[neck]")
    return StagedBackbone(bands, family, slots, last_level, partial(_build_c3_stage, family))


def sac_backbone(
    bands: int, family: Family, slots: Slots, last_level: str, levels: Sequence[str] = ("p2", "p3"), rate: int = 5
) -> StagedBackbone:
    """`c3_backbone` with SAC for each 3×3 at `levels`. SED-YOLO says only "shallow layers": P2 and P3 are assumed."""
    allowed = _list_stock_block_levels(slots, last_level)
    if not levels or set(levels) - set(allowed):
        reason = ", since head.levels or the block option removes the other stages" if allowed != list(LEVELS) else ""
        raise ConfigError(f"backbone.levels={list(levels)}: choose from {', '.join(allowed) or 'no level'}{reason}")

    def build_sac_bottleneck(width: int) -> Bottleneck:
        return Bottleneck(Conv(width, width), SAC(width, rate), residual=True)

    def build_stage(level: str) -> C3:
        return _build_c3_stage(family, level, build_sac_bottleneck if level in levels else build_bottleneck)

    return StagedBackbone(bands, family, slots, last_level, build_stage)
