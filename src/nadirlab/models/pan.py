"""The path aggregation neck: a top-down pass from the coarsest level to the finest, then a bottom-up pass."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from nadirlab.blocks.conv import Conv
from nadirlab.blocks.fusion import Concat
from nadirlab.errors import ConfigError
from nadirlab.models.families.family import Family
from nadirlab.models.slots import ModuleFactory, Site, Slots
from nadirlab.structures import Channels, Features


class FusionNode(nn.Module):
    """Fuses feature maps of one size, then applies a block and an attention."""

    def __init__(self, fusion: nn.Module, block: nn.Module, attention: nn.Module) -> None:
        super().__init__()
        self.fusion, self.block, self.attention = fusion, block, attention

    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.attention(self.block(self.fusion(maps)))


class Pan(nn.Module):
    """The family's neck over the levels in `channels`.

    attention: follows the top-down block at `attention_levels`. P3 and P4, the default, are assumed: they fit the
        improved YOLOv9's parameter count, and do not change when P2 is added.
    fusion: weights and concatenates the inputs of every block.
    skip_levels: these bottom-up blocks also read the backbone's map, as in BiFPN.
    wide: SED-YOLO's four-level neck (assumed), in which P2 is as wide as P3 and P3's top-down block as wide as P4.
    """

    def __init__(
        self,
        channels: Channels,
        family: Family,
        slots: Slots,
        attention: ModuleFactory | None = None,
        attention_levels: Sequence[str] | None = None,
        fusion: ModuleFactory | None = None,
        skip_levels: Sequence[str] = (),
        wide: bool = False,
    ) -> None:
        super().__init__()
        levels = list(channels)
        if attention_levels is not None and attention is None:
            raise ConfigError("neck.attention_levels is set, but the neck has no attention; add neck=se")
        if attention_levels is None:
            attention_levels = [level for level in ("p3", "p4") if attention and level in levels[:-1]]
        _validate_levels("attention_levels", attention_levels, levels[:-1], required=attention is not None)
        _validate_levels("skip_levels", skip_levels, levels[1:-1])
        if wide and levels[:2] != ["p2", "p3"]:
            raise ConfigError("neck.wide=true widens the path to P2, which this head lacks; use head=p2")
        if fusion and len(levels) == 1:
            raise ConfigError("neck.fusion has no effect with one level; use neck=none")
        self.skip_levels = [
            level
            for level in levels[1:-1]
            if level in skip_levels or slots.has_skip_connection(Site("bottom_up", level))
        ]
        self.last_level = levels[-1]
        widths = family.widths | ({"p2": family.widths["p3"]} if wide else {})

        def build_node(site: Site, input_widths: list[int], width: int) -> FusionNode:
            has_attention = site.part == "top_down" and site.level in attention_levels
            for group, is_set in (("attention", has_attention), ("fusion", fusion)):
                if is_set and slots.applies_at(group, site):
                    raise ConfigError(
                        f"neck.{group} and the {group} option both apply at {site.part}.{site.level}; use neck=none"
                    )
            node_fusion, fused_width = slots.build_fusion(site, input_widths, fusion or Concat)
            build_stock = partial(family.build_neck_block, site, fused_width, width)
            block = slots.build_block(site, fused_width, width, family.neck_depth, build_stock)
            node_attention = attention(width) if attention and has_attention else slots.build_attention(site, width)
            return FusionNode(node_fusion, block, node_attention)

        self.lateral, self.upsample, self.top_down = nn.ModuleDict(), nn.ModuleDict(), nn.ModuleDict()
        width = channels[self.last_level]
        lateral_widths = {}
        for coarse, level in pairwise(reversed(levels)):
            site = Site("top_down", level)
            lateral_widths[coarse] = widths[level] if family.has_laterals else width
            self.lateral[coarse] = Conv(width, lateral_widths[coarse]) if family.has_laterals else nn.Identity()
            self.upsample[level] = slots.build_upsampler(site, lateral_widths[coarse])
            width = widths["p4" if wide and level == "p3" else level]
            self.top_down[level] = build_node(site, [lateral_widths[coarse], channels[level]], width)

        self.down, self.bottom_up = nn.ModuleDict(), nn.ModuleDict()
        self.channels = {levels[0]: width}
        for level in levels[1:]:
            site = Site("bottom_up", level)
            stock_downsampler, down_width = family.build_neck_downsampler(level, width)
            self.down[level] = slots.build_downsampler(site, width, down_width, stock_downsampler)
            input_widths = [down_width, lateral_widths[level]]
            if level in self.skip_levels:
                input_widths.append(channels[level])
            width = self.channels[level] = widths[level]
            self.bottom_up[level] = build_node(site, input_widths, width)

    def forward(self, features: Features) -> Features:
        x = features[self.last_level]
        lateral_maps = {}
        for (coarse, lateral), (level, node) in zip(self.lateral.items(), self.top_down.items()):
            lateral_maps[coarse] = lateral(x)
            x = node([self.upsample[level](lateral_maps[coarse]), features[level]])

        outputs = {next(iter(self.channels)): x}
        for level, node in self.bottom_up.items():
            skip = [features[level]] if level in self.skip_levels else []
            x = outputs[level] = node([self.down[level](x), lateral_maps[level], *skip])
        return outputs


def _validate_levels(key: str, levels: Sequence[str], allowed: list[str], required: bool = False) -> None:
    if set(levels) - set(allowed) or (required and not levels):
        raise ConfigError(f"neck.{key}={list(levels)}: with this head, choose from {', '.join(allowed) or 'no level'}")
