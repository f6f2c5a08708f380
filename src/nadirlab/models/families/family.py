"""The interface of a YOLO family: the blocks and widths from which the builder and the ablation groups work."""

from collections.abc import Sequence

from torch import nn

from nadirlab.blocks.conv import Conv
from nadirlab.blocks.csp import SPP
from nadirlab.errors import ConfigError
from nadirlab.models.heads import HeadOptions
from nadirlab.models.slots import Site
from nadirlab.structures import LEVELS, Channels


class Family:
    """`widths` are the channel counts of the stem and of P2–P5; `depths` count the units in each backbone stage."""

    name = "this model"  # for messages
    fixed_groups: tuple[str, ...] = ()  # the ablation groups that this family does not support
    neck_class: type[nn.Module] | None = None  # None: `Pan`
    has_c3_backbone = False
    has_laterals = False
    has_anchors = False

    def __init__(self, widths: Sequence[int], depths: Sequence[int], neck_depth: int) -> None:
        self.stem_width = widths[0]
        self.widths: Channels = dict(zip(LEVELS, widths[1:], strict=True))
        self.stage_widths = self.widths
        self.depths = self.c3_depths = dict(zip(LEVELS, depths, strict=True))
        self.neck_depth = neck_depth

    def get_spp_width(self, level: str) -> int:
        """The channel count after the pyramid pooling, which follows the stage at the head's coarsest `level`."""
        return self.widths[level]

    def resolve_levels(self, requested: Sequence[str]) -> Sequence[str]:
        """The levels that the head detects on."""
        return requested

    def build_stem(self, bands: int) -> nn.Module:
        return Conv(bands, self.stem_width, 3, 2)

    def build_downsampler(self, level: str, channels: int) -> nn.Module:
        """The backbone's downsampler into `level`, with `widths[level]` output channels."""
        return Conv(channels, self.widths[level], 3, 2)

    def build_stage(self, level: str) -> nn.Module:
        """The backbone's block, from `widths[level]` to `stage_widths[level]` channels."""
        raise ConfigError(f"the family {type(self).__name__} must define build_stage")

    def build_spp(self, channels: int, out_channels: int) -> nn.Module:
        return SPP(channels, out_channels)

    def build_context(self, channels: int) -> nn.Module:
        """The block after the pyramid pooling, such as YOLO11's C2PSA. It keeps the shape."""
        return nn.Identity()

    def build_neck_block(self, site: Site, channels: int, out_channels: int) -> nn.Module:
        raise ConfigError(f"the family {type(self).__name__} must define build_neck_block")

    def build_neck_downsampler(self, level: str, channels: int) -> tuple[nn.Module, int]:
        """The bottom-up downsampler into `level`, and its output channel count."""
        return Conv(channels, channels, 3, 2), channels

    def build_auxiliary_branch(self, bands: int, channels: Channels, levels: Sequence[str]) -> nn.Module | None:
        return None

    def build_head(
        self, channels: Channels, neck_channels: Channels, class_count: int, options: HeadOptions
    ) -> nn.Module:
        """A head on `channels`. Its hidden widths follow `neck_channels`, so that a tower does not change them."""
        raise ConfigError(f"the family {type(self).__name__} must define build_head")
