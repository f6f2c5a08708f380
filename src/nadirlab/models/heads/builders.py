"""Each family's head for a choice of `HeadOptions`. Hidden widths follow `neck_channels`, not a tower's `channels`."""

import math
from functools import partial
from typing import Any

from nadirlab.errors import ConfigError
from nadirlab.losses.anchor import AnchorGains
from nadirlab.losses.assigners import TaskAligned
from nadirlab.losses.task_aligned import AnchorFreeGains
from nadirlab.models.heads.anchor import AnchorHead, Anchors
from nadirlab.models.heads.anchor_free import DflHead, DistanceHead, DualHead
from nadirlab.models.heads.options import HeadOptions
from nadirlab.structures import Channels

# P2 has four times P3's slots, so 16 gives each of them the weight of one at P3 or P4.
OBJECTNESS_BY_LEVEL = {"p2": 16, "p3": 4, "p4": 1, "p5": 0.4}
OBJECTNESS_BY_POSITION = {1: (4,), 2: (4, 1), 3: (4, 1, 0.4), 4: (4, 1, 0.25, 0.06)}
ONE_TO_ONE_TOP_K = 7


def build_anchor_head(
    family_name: str,
    channels: Channels,
    class_count: int,
    options: HeadOptions,
    anchors: Anchors,
    head_class: type[AnchorHead] = AnchorHead,
    objectness_gain: float = 1,
    class_gain: float = 0.5,
) -> AnchorHead:
    """With `objectness_from="position"`, as upstream, every gain decreases as levels are added."""
    for key in ("width_from", "grouped", "dfl_gain"):
        options.require_default(key, family_name)
    if options.shared:
        raise ConfigError(
            f"a shared head does not apply to {family_name}, whose head has no hidden layers, only one output layer "
            "for each level's anchors; choose head=p3 or an anchor-free model"
        )
    scale, weights = 1.0, [OBJECTNESS_BY_LEVEL[level] for level in channels]
    if options.objectness_from == "position":
        scale, weights = 3 / len(channels), list(OBJECTNESS_BY_POSITION[len(channels)])
    gains = AnchorGains(
        box=options.get_gain("box_gain", 0.05) * scale,
        classification=options.get_gain("class_gain", class_gain) * class_count / 80 * scale,
        objectness=tuple(options.get_gain("objectness_gain", objectness_gain) * scale * weight for weight in weights),
        angle=options.get_gain("angle_gain", AnchorGains.angle) * scale,
    )
    assigner = options.build_assigner(has_anchors=True)
    return head_class(
        channels, class_count, anchors, gains, options.keep_tiny, oriented=options.is_oriented, assigner=assigner
    )


def build_yolov8_head(channels: Channels, neck_channels: Channels, class_count: int, options: HeadOptions) -> DflHead:
    options.require_default("grouped", "YOLOv8")
    return DflHead(channels, **_get_anchor_free_arguments("YOLOv8", neck_channels, class_count, options))


def build_yolov9_head(channels: Channels, neck_channels: Channels, class_count: int, options: HeadOptions) -> DflHead:
    """Without `grouped`, the layers are YOLOv8's, as in Ultralytics' YOLOv9."""
    arguments = _get_anchor_free_arguments("YOLOv9", neck_channels, class_count, options)
    if options.shared:
        options.require_default("grouped", "a shared head")
    if options.grouped:
        class_width = max(options.get_base_width(neck_channels), min(2 * class_count, 128))
        arguments |= {"box_width": math.ceil(arguments["box_width"] / 4) * 4, "class_width": class_width, "groups": 4}
    return DflHead(channels, **arguments)


def build_yolo11_head(channels: Channels, neck_channels: Channels, class_count: int, options: HeadOptions) -> DflHead:
    options.require_default("grouped", "YOLO11")
    return DflHead(
        channels, **_get_anchor_free_arguments("YOLO11", neck_channels, class_count, options), depthwise=True
    )


def build_yolo26_head(
    channels: Channels, neck_channels: Channels, class_count: int, options: HeadOptions, nms: bool
) -> DualHead:
    """`options.assigner` trains the one-to-many head; the other's assigner is fixed."""
    options.require_default("grouped", "YOLO26")
    if not isinstance(nms, bool):
        raise ConfigError(f"model.nms={nms}: choose true or false")
    arguments = _get_anchor_free_arguments("YOLO26", neck_channels, class_count, options, min_box_width=16)
    build_head = partial(DistanceHead, channels, **arguments, depthwise=True)
    return DualHead(build_head(), build_head(assigner=TaskAligned(ONE_TO_ONE_TOP_K), one_to_one=True), nms)


def _get_anchor_free_arguments(
    family_name: str, neck_channels: Channels, class_count: int, options: HeadOptions, min_box_width: int = 64
) -> dict[str, Any]:
    """The arguments of `AnchorFreeHead` after `channels`, with YOLOv8's widths."""
    for key in ("objectness_from", "objectness_gain"):
        options.require_default(key, family_name)
    base_width, defaults = options.get_base_width(neck_channels), AnchorFreeGains()
    return {
        "classes": class_count,
        "box_width": max(base_width // 4, min_box_width),
        "class_width": max(base_width, min(class_count, 100)),
        "groups": 1,
        "keep_tiny": options.keep_tiny,
        "angle_width": max(base_width // 4, 1) if options.is_oriented else None,
        "shared_width": base_width if options.shared else None,
        "assigner": options.build_assigner(),
        "gains": AnchorFreeGains(
            box=options.get_gain("box_gain", defaults.box),
            classification=options.get_gain("class_gain", defaults.classification),
            distance=options.get_gain("dfl_gain", defaults.distance),
            angle=options.get_gain("angle_gain", defaults.angle),
        ),
    }
