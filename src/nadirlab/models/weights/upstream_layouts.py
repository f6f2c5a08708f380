"""The layer index at which each upstream YOLO keeps each of nadirlab's modules."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from torch import nn

from nadirlab.blocks.c3k2 import C3k2, ResidualSPP
from nadirlab.blocks.conv import Conv, RepConv
from nadirlab.blocks.csp import C3, SPP, SPPCSPC, C2f
from nadirlab.blocks.elan import AConv, ADown, Elan, Gelan, MPDown
from nadirlab.blocks.psa import C2PSA
from nadirlab.structures import LEVELS

HEAD_LEVELS = LEVELS[1:]


@dataclass(frozen=True)
class Layout:
    name: str
    head_index: int
    indices: dict[str, int]  # by module name
    block_types: set[type]  # of those modules
    levels: tuple[str, ...] = HEAD_LEVELS
    # The head's child → its name here. The angles exist in oriented heads only.
    branches: dict[str, str] = field(
        default_factory=lambda: {"cv2": "head.sides", "cv3": "head.scores", "cv4": "head.angles"}
    )


def _map_backbone_layers(prefix: str, first: int) -> dict[str, int]:
    parts = [f"stages.{level}.{part}" for level in LEVELS for part in ("down", "block")]
    return {f"{prefix}.{part}": index for index, part in enumerate(["stem", *parts], first)}


def _map_neck_layers(first: int, levels: tuple[str, ...] = HEAD_LEVELS) -> dict[str, int]:
    """From the index of the first upsampler. Each node is three layers: resampling, concatenation and a block."""
    indices = {}
    for level in reversed(levels[:-1]):
        indices[f"neck.top_down.{level}.block"] = first + 2
        first += 3
    for level in levels[1:]:
        indices |= {f"neck.down.{level}": first, f"neck.bottom_up.{level}.block": first + 2}
        first += 3
    return indices


BACKBONE = _map_backbone_layers("backbone", 0) | {"spp": 9}
ANCHOR_BRANCHES = dict.fromkeys(("m", "ia", "im"), "head.outputs")

V5 = Layout(
    "YOLOv5",
    24,
    BACKBONE | _map_neck_layers(12) | {"neck.lateral.p5": 10, "neck.top_down.p4.block": 13, "neck.lateral.p4": 14},
    {Conv, C3, SPP},
    branches=ANCHOR_BRANCHES | {"cv2": "head.sides", "cv3": "head.scores"},  # Ultralytics' YOLOv5u has YOLOv8's head
)
V7 = Layout(
    "YOLOv7",
    105,
    {f"backbone.stem.{index}": index for index in range(3)}
    | dict(zip(list(_map_backbone_layers("backbone", 0))[1:], (3, 4, 12, 17, 25, 30, 38, 43)))
    | {"spp": 51, "neck.lateral.p5": 52, "neck.side.p4": 54, "neck.top_down.p4": 56, "neck.lateral.p4": 64}
    | {"neck.side.p3": 66, "neck.top_down.p3": 68, "neck.down.p4": 76, "neck.bottom_up.p4": 81, "neck.down.p5": 89}
    | {"neck.bottom_up.p5": 94, "neck.out.p3": 102, "neck.out.p4": 103, "neck.out.p5": 104},
    {Conv, Elan, MPDown, SPPCSPC, RepConv},
    branches=ANCHOR_BRANCHES,
)
V8 = Layout("YOLOv8", 22, BACKBONE | _map_neck_layers(10), {Conv, C2f, SPP})
GELAN = replace(V8, name="YOLOv9", block_types={Conv, Gelan, AConv, ADown, SPP, nn.Conv2d})  # no auxiliary branch
V9_SMALL = replace(
    GELAN,
    head_index=29,
    indices=GELAN.indices | {"auxiliary.spp": 22, "auxiliary.top_down.p4": 25, "auxiliary.top_down.p3": 28},
    branches={"cv2": "auxiliary_head.sides", "cv3": "auxiliary_head.scores", "cv4": "head.sides", "cv5": "head.scores"},
)
V9_COMPACT = replace(
    V9_SMALL,
    head_index=38,
    indices={role: index + 1 for role, index in GELAN.indices.items()}
    | {f"auxiliary.taps.{level}": index for index, level in enumerate(HEAD_LEVELS, 23)}
    | dict(zip(_map_backbone_layers("auxiliary.backbone", 0), (26, 27, 28, 29, 31, 32, 34, 35, 37))),
)
V11 = Layout("YOLO11", 23, BACKBONE | {"context": 10} | _map_neck_layers(11), {Conv, C3k2, SPP, C2PSA})
V26 = replace(
    V11,
    name="YOLO26",
    block_types={Conv, C3k2, ResidualSPP, C2PSA},
    branches={
        f"{prefix}{child}": branch.replace("head.", f"head.{head}.")
        for prefix, head in (("", "one_to_many"), ("one2one_", "one_to_one"))
        for child, branch in V11.branches.items()
    },
)


def _add_p2(layout: Layout) -> Layout:
    return replace(layout, head_index=29, indices=layout.indices | _map_neck_layers(11, LEVELS), levels=LEVELS)


# Several layouts have the same head index. Each is listed with a tensor that those after it lack.
LAYOUTS = (
    (V26, "model.22.m.0.1.attn.qkv.conv.weight"),
    (_add_p2(V26), "model.28.m.0.1.attn.qkv.conv.weight"),
    (V11, "model.10.m.0.attn.qkv.conv.weight"),
    (_add_p2(V11), "model.10.m.0.attn.qkv.conv.weight"),
    (V9_COMPACT, "model.3.cv4.conv.weight"),
    (V9_SMALL, "model.2.cv4.conv.weight"),
    (GELAN, "model.2.cv4.conv.weight"),
    (V8, "model.0.conv.weight"),
    (V7, "model.0.conv.weight"),
    (V5, "model.0.conv.weight"),  # before release 6.0, the stem is another block
)


def find_layout(tensor_names: Collection[str]) -> Layout | None:
    head_index = max(
        (int(match[1]) for name in tensor_names if (match := re.match(r"model\.(\d+)\.", name))), default=0
    )
    return next((layout for layout, name in LAYOUTS if layout.head_index == head_index and name in tensor_names), None)
