"""YOLOv9 (Wang et al. 2024): GELAN blocks, an auxiliary branch and two distribution heads."""

from collections.abc import Sequence

from torch import nn

from nadirlab.blocks.elan import AConv, ADown, Gelan
from nadirlab.models.auxiliary import AuxiliaryBackbone, AuxiliaryTopDown
from nadirlab.models.families.family import Family
from nadirlab.models.heads import HeadOptions, build_yolov9_head
from nadirlab.models.slots import Site
from nadirlab.structures import LEVELS, Channels

# The only depths that give the improved YOLOv9's published counts.
C3_DEPTHS = (2, 3, 2, 1)


class YoloV9(Family):
    """Sizes t and s."""

    name = "YOLOv9"
    downsampler_class: type[AConv | ADown] = AConv

    def __init__(self, widths: Sequence[int], depths: Sequence[int], neck_depth: int) -> None:
        super().__init__(widths, depths, neck_depth)
        self.c3_depths = dict(zip(LEVELS, C3_DEPTHS))

    def build_downsampler(self, level: str, channels: int) -> nn.Module:
        if level == "p2":
            return super().build_downsampler(level, channels)
        return self.downsampler_class(channels, self.widths[level])

    def build_stage(self, level: str) -> nn.Module:
        return Gelan(self.widths[level], self.stage_widths[level], self.widths[level], self.depths[level])

    def build_neck_block(self, site: Site, channels: int, out_channels: int) -> nn.Module:
        return Gelan(channels, out_channels, out_channels, self.neck_depth)

    def build_neck_downsampler(self, level: str, channels: int) -> tuple[nn.Module, int]:
        return AConv(channels, self.widths[level] // 2), self.widths[level] // 2

    def build_auxiliary_branch(self, bands: int, channels: Channels, levels: Sequence[str]) -> nn.Module:
        return AuxiliaryTopDown(channels, self, levels)

    def build_head(
        self, channels: Channels, neck_channels: Channels, class_count: int, options: HeadOptions
    ) -> nn.Module:
        return build_yolov9_head(channels, neck_channels, class_count, options)


class YoloV9Compact(YoloV9):
    """Size c, whose stages widen their input and whose auxiliary branch is a second backbone."""

    downsampler_class = ADown

    def __init__(self, widths: Sequence[int], depths: Sequence[int], neck_depth: int) -> None:
        super().__init__(widths, depths, neck_depth)
        self.stage_widths = dict(zip(LEVELS, [*widths[2:], widths[-1]]))

    def build_neck_downsampler(self, level: str, channels: int) -> tuple[nn.Module, int]:
        return ADown(channels, channels), channels

    def build_auxiliary_branch(self, bands: int, channels: Channels, levels: Sequence[str]) -> nn.Module:
        return AuxiliaryBackbone(bands, channels, self, levels)
