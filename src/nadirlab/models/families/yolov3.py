"""YOLOv3-tiny with SiLU and YOLOv5's loss: a comparison detector on P4 and P5, with a fixed backbone and neck."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import nn

from nadirlab.blocks.conv import Conv
from nadirlab.errors import ConfigError
from nadirlab.models.families.family import Family
from nadirlab.models.heads import Anchors, HeadOptions, build_anchor_head
from nadirlab.models.slots import Site, Slots
from nadirlab.structures import Channels, Features

ANCHORS: Anchors = {"p4": [(10, 14), (23, 27), (37, 58)], "p5": [(81, 82), (135, 169), (344, 319)]}


class TinyNeck(nn.Module):
    def __init__(self, channels: Channels, slots: Slots) -> None:
        super().__init__()
        site = Site("top_down", "p4")
        self.channels = {"p4": 256, "p5": 512}
        self.lateral = Conv(channels["p5"], 128)
        self.upsample = slots.build_upsampler(site, 128)
        self.fusion, fused_width = slots.build_fusion(site, [128, channels["p4"]])
        self.p4 = slots.build_block(site, fused_width, 256, 1, partial(Conv, fused_width, 256, 3))
        self.attention = slots.build_attention(site, 256)
        self.p5 = Conv(channels["p5"], 512, 3)

    def forward(self, features: Features) -> Features:
        inputs = self.fusion([self.upsample(self.lateral(features["p5"])), features["p4"]])
        return {"p4": self.attention(self.p4(inputs)), "p5": self.p5(features["p5"])}


class YoloV3Tiny(Family):
    name = "YOLOv3-tiny"
    has_anchors = True
    fixed_groups = ("backbone", "neck")
    neck_class = TinyNeck

    def __init__(self) -> None:
        super().__init__([32, 32, 64, 128, 256], depths=[1, 1, 1, 1], neck_depth=1)
        self.stage_widths = {level: 2 * width for level, width in self.widths.items()}

    def resolve_levels(self, requested: Sequence[str]) -> Sequence[str]:
        if list(requested) not in (["p3", "p4", "p5"], list(ANCHORS)):
            raise ConfigError(f"head.levels={list(requested)}: {self.name} detects on P4 and P5 only")
        return list(ANCHORS)

    def get_spp_width(self, level: str) -> int:
        return 256

    def build_stem(self, bands: int) -> nn.Module:
        return nn.Sequential(Conv(bands, 16, 3), nn.MaxPool2d(2), Conv(16, 32, 3))

    def build_downsampler(self, level: str, channels: int) -> nn.Module:
        return nn.MaxPool2d(2)

    def build_stage(self, level: str) -> nn.Module:
        return Conv(self.widths[level], self.stage_widths[level], 3)

    def build_spp(self, channels: int, out_channels: int) -> nn.Module:
        pool = [nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(2, 1)]
        return nn.Sequential(*pool, Conv(channels, 1024, 3), Conv(1024, out_channels))

    def build_head(
        self, channels: Channels, neck_channels: Channels, class_count: int, options: HeadOptions
    ) -> nn.Module:
        options.require_default("objectness_from", self.name)
        return build_anchor_head(
            self.name, channels, class_count, replace(options, objectness_from="position"), ANCHORS
        )
