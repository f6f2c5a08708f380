"""Detection heads. `forward` returns raw maps, `decode` boxes and scores, and `loss` the loss terms."""

from nadirlab.models.heads.anchor import AnchorHead, Anchors, ImplicitHead
from nadirlab.models.heads.anchor_free import DflHead, DistanceHead, DualHead
from nadirlab.models.heads.builders import (
    build_anchor_head,
    build_yolo11_head,
    build_yolo26_head,
    build_yolov8_head,
    build_yolov9_head,
)
from nadirlab.models.heads.options import HeadOptions

__all__ = [
    "AnchorHead",
    "Anchors",
    "DflHead",
    "DistanceHead",
    "DualHead",
    "HeadOptions",
    "ImplicitHead",
    "build_anchor_head",
    "build_yolo11_head",
    "build_yolo26_head",
    "build_yolov8_head",
    "build_yolov9_head",
]
