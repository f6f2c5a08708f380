"""The rotated IoU loss (Zhou et al. 2019), in a closed form with fixed shapes."""

import torch
from torch import Tensor

from nadirlab.boxes.geometry import compute_corners, rotate_vectors
from nadirlab.boxes.iou import EPS, compute_area

MIN_EXTENT = 1e-4  # pixels; a shorter edge projection counts as zero


def riou(predicted: Tensor, true: Tensor) -> Tensor:
    """1 − IoU of boxes (N, 5), plus a center distance term as in DIoU, which gives disjoint boxes a gradient."""
    offsets = rotate_vectors(predicted[:, :2] - true[:, :2], -true[:, 4])
    sizes, true_sizes = predicted[:, 2:4].abs(), true[:, 2:4]
    corners = compute_corners(torch.cat([offsets, sizes, predicted[:, 4:] - true[:, 4:]], 1))
    intersection = _compute_clipped_area(corners, true_sizes[:, None] / 2)
    iou = intersection / (compute_area(sizes) + compute_area(true_sizes) - intersection + EPS)
    squared_distance = offsets.square().sum(1)
    squared_diagonal = true_sizes.square().sum(1)
    return 1 - iou + squared_distance / (squared_distance + squared_diagonal + EPS)


def _compute_clipped_area(corners: Tensor, half_sizes: Tensor) -> Tensor:
    """The area (N,) of polygons (N, 4, 2) within ± `half_sizes` (N, 1, 2).

    It is ∮ x dy along the outline with both coordinates clamped. That is continuous, so collinear edges need no care.
    """
    (x0, y0), (x1, y1) = corners.unbind(2), corners.roll(-1, 1).unbind(2)
    half_width, half_height = half_sizes.unbind(2)
    start_y, end_y, start, end = _clamp_segments(y0, y1, half_height)
    start_x, end_x, start, end = _clamp_segments(x0.lerp(x1, start), x0.lerp(x1, end), half_width)
    mean_x = end_x.lerp(start_x, (start + end) / 2)
    return (mean_x * (end_y - start_y)).sum(1).abs()


def _clamp_segments(starts: Tensor, ends: Tensor, limits: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Both ends clamped to ± `limits`, and the position of each along its segment, from 0 to 1."""
    clamped_starts, clamped_ends = starts.clamp(-limits, limits), ends.clamp(-limits, limits)
    extents = ends - starts
    extents = torch.where(extents.abs() < MIN_EXTENT, MIN_EXTENT, extents)
    start_positions = ((clamped_starts - starts) / extents).clamp(0, 1)
    end_positions = (1 - (ends - clamped_ends) / extents).clamp(0, 1)
    return clamped_starts, clamped_ends, start_positions, end_positions
