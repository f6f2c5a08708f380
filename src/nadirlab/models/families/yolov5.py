"""YOLOv5, release 7.0: C3 blocks, lateral convolutions and an anchor head."""

from functools import partial

from torch import nn

from nadirlab.blocks.conv import Conv
from nadirlab.blocks.csp import C3, build_bottleneck
from nadirlab.models.families.family import Family
from nadirlab.models.heads import Anchors, HeadOptions, build_anchor_head
from nadirlab.models.slots import Site
from nadirlab.structures import Channels

ANCHORS: Anchors = {
    "p2": [(5, 6), (8, 14), (15, 11)],
    "p3": [(10, 13), (16, 30), (33, 23)],
    "p4": [(30, 61), (62, 45), (59, 119)],
    "p5": [(116, 90), (156, 198), (373, 326)],
}


class YoloV5(Family):
    name = "YOLOv5"
    has_c3_backbone = True
    has_laterals = True
    has_anchors = True

    def build_stem(self, bands: int) -> nn.Module:
        return Conv(bands, self.stem_width, 6, 2)

    def build_stage(self, level: str) -> nn.Module:
        return C3(self.widths[level], self.widths[level], self.depths[level], build_bottleneck)

    def build_neck_block(self, site: Site, channels: int, out_channels: int) -> nn.Module:
        return C3(channels, out_channels, self.neck_depth, partial(build_bottleneck, residual=False))

    def build_head(
        self, channels: Channels, neck_channels: Channels, class_count: int, options: HeadOptions
    ) -> nn.Module:
        return build_anchor_head(self.name, channels, class_count, options, ANCHORS)
