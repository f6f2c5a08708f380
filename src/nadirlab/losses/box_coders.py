"""How an anchor-free head's logits encode a box: four distances from a cell's center to the sides, and an angle."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from nadirlab.boxes.geometry import is_oriented, normalize_boxes, rotate_vectors
from nadirlab.losses.anchor_points import Grid

BIN_COUNT = 16
MIN_ANGLE = -math.pi / 4


def decode_bounded_angles(logits: Tensor) -> Tensor:
    """Angles in (−π/4, 3π/4), so that the range ends at neither horizontal nor vertical boxes."""
    return logits.sigmoid() * math.pi + MIN_ANGLE


class BoxCoder(ABC):
    term_name: str  # of the loss on the distances
    channel_count: int

    @abstractmethod
    def decode_distances(self, logits: Tensor) -> Tensor:
        """(..., channel_count) → (..., 4): left, top, right and bottom, in cells."""

    @abstractmethod
    def decode_angles(self, logits: Tensor) -> Tensor:
        """Radians."""

    @abstractmethod
    def compute_loss(self, logits: Tensor, true_boxes: Tensor, cells: Tensor, grid: Grid) -> Tensor:
        """(P, channel_count) → (P,)."""

    def decode_boxes(self, logits: Tensor, angle_logits: Tensor | None, cells: Tensor | slice, grid: Grid) -> Tensor:
        """Logits (..., N, channel_count) at `cells` → (..., N, 4), or with `angle_logits` (..., N, 1) → (..., N, 5).

        Oriented boxes are not normalized, which would make them discontinuous in the logits.
        """
        distances = self.decode_distances(logits) * grid.get_cell_strides(cells)[:, None]
        centers, before, after = grid.centers[cells], distances[..., :2], distances[..., 2:]
        if angle_logits is None:
            return torch.cat([centers - before, centers + after], -1)
        angles = self.decode_angles(angle_logits)
        return torch.cat([centers + rotate_vectors((after - before) / 2, angles[..., 0]), before + after, angles], -1)

    def encode_distances(self, boxes: Tensor, cells: Tensor, grid: Grid) -> Tensor:
        """The distances (P, 4), in cells, that give `boxes` at their true angle."""
        centers, strides = grid.centers[cells], grid.get_cell_strides(cells)[:, None]
        if not is_oriented(boxes):
            return torch.cat([centers - boxes[:, :2], boxes[:, 2:] - centers], 1) / strides
        # Turning a box by π exchanges its opposite sides, so the truth must be in the head's range of angles.
        boxes = normalize_boxes(boxes, MIN_ANGLE)
        offsets, half_sizes = rotate_vectors(boxes[:, :2] - centers, -boxes[:, 4]), boxes[:, 2:4] / 2
        return torch.cat([half_sizes - offsets, half_sizes + offsets], 1) / strides


class DistributionCoder(BoxCoder):
    """Each distance is the mean of a distribution over BIN_COUNT bins (distribution focal loss, Li et al. 2020)."""

    term_name = "dfl"
    channel_count = 4 * BIN_COUNT

    def decode_distances(self, logits: Tensor) -> Tensor:
        bins = torch.arange(BIN_COUNT, device=logits.device, dtype=logits.dtype)
        return logits.unflatten(-1, (4, BIN_COUNT)).softmax(-1) @ bins

    def decode_angles(self, logits: Tensor) -> Tensor:
        return decode_bounded_angles(logits)

    def compute_loss(self, logits: Tensor, true_boxes: Tensor, cells: Tensor, grid: Grid) -> Tensor:
        """Cross-entropy on the two bins around each true distance."""
        distances = self.encode_distances(true_boxes, cells, grid).clamp(0, BIN_COUNT - 1.01)
        weights = (1 - (torch.arange(BIN_COUNT, device=logits.device) - distances[..., None]).abs()).clamp(min=0)
        return -(weights * logits.unflatten(1, (4, BIN_COUNT)).log_softmax(-1)).sum(-1).mean(1)


class DirectCoder(BoxCoder):
    """YOLO26's: the logits are the distances and the angle. A distance has no limit, and can be negative."""

    term_name = "l1"
    channel_count = 4

    def decode_distances(self, logits: Tensor) -> Tensor:
        return logits

    def decode_angles(self, logits: Tensor) -> Tensor:
        return logits

    def compute_loss(self, logits: Tensor, true_boxes: Tensor, cells: Tensor, grid: Grid) -> Tensor:
        """The mean absolute error, in fractions of the image's width and height."""
        errors = (logits - self.encode_distances(true_boxes, cells, grid)).abs()
        return (errors.unflatten(1, (2, 2)) / grid.sizes[grid.levels[cells], None]).mean((1, 2))
