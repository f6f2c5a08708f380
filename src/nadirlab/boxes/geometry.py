"""Operations on boxes of either kind. The last dimension gives the kind.

(..., 4) is axis-aligned: x1, y1, x2, y2. (..., 5) is oriented: center x, center y, width, height and the angle of the
width's side in radians, clockwise on screen. A normalized oriented box has width ≥ height and an angle in [−π/2, π/2).
"""

import math

import torch
from torch import Tensor

FIT_CHUNK_SIZE = 4096  # polygons; bounds the temporary tensors


def is_oriented(boxes: Tensor) -> bool:
    return boxes.shape[-1] == 5


def get_centers(boxes: Tensor) -> Tensor:
    """(..., 2), xy."""
    return boxes[..., :2] if is_oriented(boxes) else (boxes[..., :2] + boxes[..., 2:]) / 2


def get_sizes(boxes: Tensor) -> Tensor:
    """(..., 2): width and height, along the box's own axes."""
    return boxes[..., 2:4] if is_oriented(boxes) else boxes[..., 2:] - boxes[..., :2]


def rotate_vectors(vectors: Tensor, angles: Tensor) -> Tensor:
    """Vectors (..., 2), turned clockwise on screen by `angles` (...), in radians."""
    cos, sin = angles.cos(), angles.sin()
    x, y = vectors.unbind(-1)
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1)


def normalize_boxes(boxes: Tensor, min_angle: float = -math.pi / 2) -> Tensor:
    """The same shapes, with width ≥ height and angles in [min_angle, min_angle + π). xyxy boxes are unchanged."""
    if not is_oriented(boxes):
        return boxes
    x, y, width, height, angles = boxes.unbind(-1)
    offsets = (torch.where(width < height, angles + math.pi / 2, angles) - min_angle) % math.pi
    # The remainder of a tiny negative number rounds to π.
    angles = torch.where(offsets < math.pi, offsets, 0) + min_angle
    return torch.stack([x, y, torch.maximum(width, height), torch.minimum(width, height), angles], -1)


def compute_corners(boxes: Tensor) -> Tensor:
    """(..., 4, 2), xy, clockwise on screen."""
    if not is_oriented(boxes):
        x1, y1, x2, y2 = boxes.unbind(-1)
        return torch.stack([x1, y1, x2, y1, x2, y2, x1, y2], -1).unflatten(-1, (4, 2))
    half_sizes = boxes[..., 2:4] / 2
    offsets = compute_corners(torch.cat([-half_sizes, half_sizes], -1))
    return boxes[..., None, :2] + rotate_vectors(offsets, boxes[..., 4:])


def compute_bounds(boxes: Tensor) -> Tensor:
    """The enclosing axis-aligned boxes (..., 4)."""
    if not is_oriented(boxes):
        return boxes
    x, y, width, height, angles = boxes.unbind(-1)
    cos, sin = angles.cos().abs(), angles.sin().abs()
    half_width, half_height = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return torch.stack([x - half_width, y - half_height, x + half_width, y + half_height], -1)


def bound_points(points: Tensor, angles: Tensor) -> Tensor:
    """The oriented boxes (..., 5) at `angles` (...) that enclose `points` (..., K, 2). They are not normalized."""
    origins = points[..., 0, :]
    local_points = rotate_vectors(points - origins[..., None, :], -angles[..., None])
    low, high = local_points.amin(-2), local_points.amax(-2)
    centers = origins + rotate_vectors((low + high) / 2, angles)
    return torch.cat([centers, high - low, angles.expand(centers.shape[:-1])[..., None]], -1)


def fit_rectangles(points: Tensor) -> Tensor:
    """The normalized minimum-area rectangles (N, 5) around `points` (N, K, 2), in any order. The cost is O(N·K³).

    That rectangle is parallel to an edge of the convex hull, and so to the line through some two of the points.
    """
    if len(points) > FIT_CHUNK_SIZE:
        return torch.cat([fit_rectangles(chunk) for chunk in points.split(FIT_CHUNK_SIZE)])
    exact_points = points.double()
    first, second = torch.triu_indices(points.shape[1], points.shape[1], 1, device=points.device)
    edges = exact_points[:, second] - exact_points[:, first]
    candidates = bound_points(exact_points[:, None], torch.atan2(edges[..., 1], edges[..., 0]))
    best = (candidates[..., 2] * candidates[..., 3]).argmin(1)
    return normalize_boxes(candidates[torch.arange(len(points), device=points.device), best].to(points.dtype))


def transform_boxes(boxes: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    """Boxes (N, 4 or 5) under xy → xy · `scales` + `offsets`, which broadcast to (N, 2). `scales` must be positive.

    Unequal scales shear an oriented box, which then becomes the minimum-area rectangle around its corners.
    """
    if not is_oriented(boxes):
        return (boxes.unflatten(-1, (2, 2)) * scales[..., None, :] + offsets[..., None, :]).flatten(-2)
    if (scales[..., 0] != scales[..., 1]).any():
        return fit_rectangles(compute_corners(boxes) * scales[..., None, :] + offsets[..., None, :])
    return torch.cat([boxes[:, :2] * scales + offsets, boxes[:, 2:4] * scales, boxes[:, 4:]], -1)
