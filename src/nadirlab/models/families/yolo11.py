"""YOLO11 and YOLO26: C3k2 blocks, and self-attention after the pyramid pooling."""

from collections.abc import Sequence

from torch import nn

from nadirlab.blocks.c3k2 import C3k2, ResidualSPP
from nadirlab.blocks.psa import C2PSA
from nadirlab.models.families.family import Family
from nadirlab.models.heads import HeadOptions, build_yolo11_head, build_yolo26_head
from nadirlab.models.slots import Site
from nadirlab.structures import Channels


class Yolo11(Family):
    """With `all_c3k`, as in sizes m and l, every unit is a C3k. Otherwise only those at the coarse levels are."""

    name = "YOLO11"

    def __init__(self, widths: Sequence[int], depths: Sequence[int], neck_depth: int, all_c3k: bool = False) -> None:
        super().__init__(widths, depths, neck_depth)
        self.all_c3k = all_c3k
        self.stage_widths = self.widths | {"p2": self.widths["p3"], "p3": self.widths["p4"]}

    def build_stage(self, level: str) -> nn.Module:
        is_coarse = level in ("p4", "p5")
        widths = self.widths[level], self.stage_widths[level]
        return C3k2(*widths, self.depths[level], c3k=self.all_c3k or is_coarse, expansion=0.5 if is_coarse else 0.25)

    def build_context(self, channels: int) -> nn.Module:
        return C2PSA(channels, self.neck_depth)

    def build_neck_block(self, site: Site, channels: int, out_channels: int) -> nn.Module:
        return C3k2(channels, out_channels, self.neck_depth, c3k=self.all_c3k or site.level == "p5")

    def build_head(
        self, channels: Channels, neck_channels: Channels, class_count: int, options: HeadOptions
    ) -> nn.Module:
        return build_yolo11_head(channels, neck_channels, class_count, options)


class Yolo26(Yolo11):
    """It trains two heads. `nms` selects the one-to-many head for inference; otherwise the one-to-one head is used."""

    name = "YOLO26"

    def __init__(
        self, widths: Sequence[int], depths: Sequence[int], neck_depth: int, all_c3k: bool = False, nms: bool = True
    ) -> None:
        super().__init__(widths, depths, neck_depth, all_c3k)
        self.nms = nms

    def build_spp(self, channels: int, out_channels: int) -> nn.Module:
        return ResidualSPP(channels, out_channels)

    def build_neck_block(self, site: Site, channels: int, out_channels: int) -> nn.Module:
        if site.level == "p5":
            return C3k2(channels, out_channels, 1, attention=True)
        return C3k2(channels, out_channels, self.neck_depth, c3k=True)

    def build_head(
        self, channels: Channels, neck_channels: Channels, class_count: int, options: HeadOptions
    ) -> nn.Module:
        return build_yolo26_head(channels, neck_channels, class_count, options, self.nms)
