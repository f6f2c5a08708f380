"""YOLOv7 (Wang et al. 2023), the standard P5 model: a comparison detector, with a fixed backbone and neck."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from nadirlab.blocks.conv import Conv, RepConv
from nadirlab.blocks.csp import SPPCSPC
from nadirlab.blocks.elan import Elan, MPDown
from nadirlab.errors import ConfigError
from nadirlab.models.families.family import Family
from nadirlab.models.heads import Anchors, HeadOptions, ImplicitHead, build_anchor_head
from nadirlab.models.slots import Site, Slots
from nadirlab.structures import Channels, Features

ANCHORS: Anchors = {
    "p3": [(12, 16), (19, 36), (40, 28)],
    "p4": [(36, 75), (76, 55), (72, 146)],
    "p5": [(142, 110), (192, 243), (459, 401)],
}
NECK_WIDTHS = {"p3": 128, "p4": 256, "p5": 512}


class ElanNeck(nn.Module):
    """A PAN over P3–P5 that also reduces the backbone's channels, and ends each level with a RepConv."""

    def __init__(self, channels: Channels, slots: Slots) -> None:
        super().__init__()
        self.channels = {level: 2 * width for level, width in NECK_WIDTHS.items()}
        self.lateral, self.side, self.top_down, self.down, self.bottom_up = (nn.ModuleDict() for _ in range(5))
        self.upsample, self.fusion, self.attention = nn.ModuleDict(), nn.ModuleDict(), nn.ModuleDict()
        self.has_skip = slots.has_skip_connection(Site("bottom_up", "p4"))

        def build_block(site: Site, input_widths: list[int], width: int) -> nn.Module:
            name = f"{site.part}_{site.level}"
            self.fusion[name], fused_width = slots.build_fusion(site, input_widths)
            self.attention[name] = slots.build_attention(site, width)
            return slots.build_block(site, fused_width, width, 1, partial(Elan, fused_width, width, width, neck=True))

        for (fine, fine_width), (coarse, coarse_width) in pairwise(NECK_WIDTHS.items()):
            site = Site("top_down", fine)
            self.lateral[coarse] = Conv(coarse_width, fine_width)
            self.side[fine] = Conv(channels[fine], fine_width)
            self.upsample[fine] = slots.build_upsampler(site, fine_width)
            self.top_down[fine] = build_block(site, [fine_width] * 2, fine_width)
            site = Site("bottom_up", coarse)
            self.down[coarse] = slots.build_downsampler(
                site, fine_width, coarse_width, MPDown(fine_width, coarse_width)
            )
            skip_widths = [channels[coarse]] if self.has_skip and coarse == "p4" else []
            self.bottom_up[coarse] = build_block(site, [coarse_width, coarse_width, *skip_widths], coarse_width)
        self.out = nn.ModuleDict({level: RepConv(width, 2 * width) for level, width in NECK_WIDTHS.items()})

    def _run_node(self, part: str, level: str, inputs: list[Tensor]) -> Tensor:
        name = f"{part}_{level}"
        return self.attention[name](getattr(self, part)[level](self.fusion[name](inputs)))

    def forward(self, features: Features) -> Features:
        maps = {"p5": features["p5"]}
        for coarse, fine in pairwise(reversed(NECK_WIDTHS)):
            inputs = [self.side[fine](features[fine]), self.upsample[fine](self.lateral[coarse](maps[coarse]))]
            maps[fine] = self._run_node("top_down", fine, inputs)
        for fine, coarse in pairwise(NECK_WIDTHS):
            skip = [features[coarse]] if self.has_skip and coarse == "p4" else []
            maps[coarse] = self._run_node("bottom_up", coarse, [self.down[coarse](maps[fine]), maps[coarse], *skip])
        return {level: conv(maps[level]) for level, conv in self.out.items()}


class YoloV7(Family):
    name = "YOLOv7"
    has_anchors = True
    fixed_groups = ("backbone", "neck")
    neck_class = ElanNeck

    def __init__(self) -> None:
        super().__init__([64, 128, 256, 512, 1024], depths=[1, 1, 1, 1], neck_depth=1)
        self.stage_widths = {"p2": 256, "p3": 512, "p4": 1024, "p5": 1024}

    def resolve_levels(self, requested: Sequence[str]) -> Sequence[str]:
        if list(requested) != list(NECK_WIDTHS):
            raise ConfigError(f"head.levels={list(requested)}: {self.name} detects on P3, P4 and P5 only")
        return requested

    def get_spp_width(self, level: str) -> int:
        return NECK_WIDTHS[level]

    def build_stem(self, bands: int) -> nn.Module:
        return nn.Sequential(Conv(bands, 32, 3), Conv(32, 64, 3, 2), Conv(64, 64, 3))

    def build_downsampler(self, level: str, channels: int) -> nn.Module:
        return super().build_downsampler(level, channels) if level == "p2" else MPDown(channels, self.widths[level])

    def build_stage(self, level: str) -> nn.Module:
        return Elan(self.widths[level], self.stage_widths[level], self.stage_widths[level] // 4)

    def build_spp(self, channels: int, out_channels: int) -> nn.Module:
        return SPPCSPC(channels, out_channels)

    def build_head(
        self, channels: Channels, neck_channels: Channels, class_count: int, options: HeadOptions
    ) -> nn.Module:
        return build_anchor_head(
            self.name, channels, class_count, options, ANCHORS, ImplicitHead, objectness_gain=0.7, class_gain=0.3
        )
