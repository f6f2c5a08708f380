"""YOLOv8: C2f blocks and a distribution head."""

from torch import nn

from nadirlab.blocks.csp import C2f
from nadirlab.models.families.family import Family
from nadirlab.models.heads import HeadOptions, build_yolov8_head
from nadirlab.models.slots import Site
from nadirlab.structures import Channels


class YoloV8(Family):
    name = "YOLOv8"

    def build_stage(self, level: str) -> nn.Module:
        return C2f(self.widths[level], self.widths[level], self.depths[level], residual=True)

    def build_neck_block(self, site: Site, channels: int, out_channels: int) -> nn.Module:
        return C2f(channels, out_channels, self.neck_depth, residual=False)

    def build_head(
        self, channels: Channels, neck_channels: Channels, class_count: int, options: HeadOptions
    ) -> nn.Module:
        return build_yolov8_head(channels, neck_channels, class_count, options)
