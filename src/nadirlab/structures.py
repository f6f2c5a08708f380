"""Box containers, feature map types and constants that all packages share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

Features = dict[str, Tensor]
"""Level name → (B, C, H, W), finest level first."""

Channels = dict[str, int]
"""Level name → channel count, finest level first."""

BoxLoss = Callable[[Tensor, Tensor], Tensor]
"""Matched predicted and ground-truth boxes, each (N, 4), xyxy, input pixels → (N,), unreduced."""

CandidateCounter = Callable[[Tensor, int, int], Tensor]
"""Boxes (M, 4) on the CPU, image width and height → an upper bound (M,) on each box's candidates in the assigner."""

LEVELS = ("p2", "p3", "p4", "p5")
MAX_STRIDE = 32
PADDING_VALUE = 114  # uint8 value of padded pixels

# Ignore flags. Flagged boxes are neither positives nor background in training. In evaluation, a detection is ignored
# if it matches a DIFFICULT box or lies inside a REGION.
DIFFICULT, REGION = 1, 2
ANY_CLASS = -1


def get_stride(level: str) -> int:
    """Input pixels per cell: level `pN` has stride 2^N."""
    return 2 ** int(level[1:])


def get_p3_width(channels: Channels) -> int:
    """The channel count of P3, or else of the finest level. Head widths derive from it, so P2 changes none."""
    return channels.get("p3", next(iter(channels.values())))


@dataclass(frozen=True)
class Instances:
    """The ground-truth or predicted objects of one image."""

    boxes: Tensor  # (N, 4) or (N, 5), pixels; see `boxes.geometry`
    labels: Tensor  # (N,), int64
    scores: Tensor | None = None  # (N,), predictions only
    ignore: Tensor | None = None  # (N,), ground truth only: 0, DIFFICULT or REGION
    areas: Tensor | None = None  # (N,), ground truth only: COCO's `area`, in pixels; NaN if the file states none
    polygons: Tensor | None = None  # (N, 4, 2), oriented objects from a file: the quadrilaterals that it lists
    file_indices: Tensor | None = None  # (N,), oriented predictions from a file: their order in it

    def __len__(self) -> int:
        return len(self.boxes)

    def to(self, device: torch.device | str) -> "Instances":
        return Instances(**{name: tensor.to(device) for name, tensor in vars(self).items() if tensor is not None})

    def __getitem__(self, index: Tensor) -> "Instances":
        return Instances(**{name: tensor[index] for name, tensor in vars(self).items() if tensor is not None})


@dataclass(frozen=True)
class Targets:
    """The objects of a whole batch in one list. For a CUDA graph, the list is padded to a fixed length."""

    boxes: Tensor  # (M, 4) or (M, 5), input pixels
    labels: Tensor  # (M,)
    images: Tensor  # (M,), index of each box's image in the batch
    ignored: "Targets | None" = None  # regions that are excluded from the background loss
    valid: Tensor | None = None  # (M,), false for padding; None if there is none
    # Upper bounds on the assigner's candidates in the batch and in one image. None: use the exact counts.
    candidate_capacity: int | None = None
    image_candidate_capacity: int | None = None

    @property
    def mask(self) -> Tensor:
        """(M,), false for padding."""
        return torch.ones_like(self.labels, dtype=torch.bool) if self.valid is None else self.valid

    @classmethod
    def from_instances(cls, batch: Sequence[Instances]) -> Self:
        """Objects with the label ANY_CLASS go to `ignored`."""
        counts = torch.tensor([len(objects) for objects in batch])
        boxes = torch.cat([objects.boxes for objects in batch])
        labels = torch.cat([objects.labels for objects in batch])
        images = torch.repeat_interleave(counts).to(boxes.device)
        is_target = labels != ANY_CLASS
        ignored = None if is_target.all() else cls(boxes[~is_target], labels[~is_target], images[~is_target])
        return cls(boxes[is_target], labels[is_target], images[is_target], ignored)

    def to(self, device: torch.device | str) -> "Targets":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor | Targets)}
        return replace(self, **{name: value.to(device) for name, value in tensors.items()})  # type: ignore[arg-type]


@dataclass(frozen=True)
class NmsConfig:
    """The thresholds of non-maximum suppression."""

    confidence: float = 0.001
    iou: float = 0.6
    max_detections: int = 3000  # per image
