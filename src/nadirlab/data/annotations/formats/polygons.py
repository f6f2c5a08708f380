"""Polygons, the geometry that every parser returns. The y axis points down, so positive angles are clockwise."""

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np

Polygon = Sequence[float]
"""x, y, x, y, …, with at least one point."""

INVALID_POLYGON: Polygon = (math.nan, math.nan)
_CORNER_SIGNS = ((-1, -1), (1, -1), (1, 1), (-1, 1))


def build_rectangle(x1: float, y1: float, x2: float, y2: float) -> Polygon:
    return x1, y1, x2, y1, x2, y2, x1, y2


def build_rotated_rectangle(center_x: float, center_y: float, width: float, height: float, angle: float) -> Polygon:
    """`angle` is in radians."""
    if not math.isfinite(angle):
        return INVALID_POLYGON
    cos, sin = math.cos(angle), math.sin(angle)
    polygon: list[float] = []
    for x_sign, y_sign in _CORNER_SIGNS:
        x, y = x_sign * width / 2, y_sign * height / 2
        polygon += center_x + (x * cos - y * sin), center_y + (x * sin + y * cos)
    return polygon


def rotate_rectangle(rectangle: Polygon, angle: float) -> Polygon:
    """Rotates four corners about their center by `angle` radians."""
    if not math.isfinite(angle + sum(rectangle)):
        return INVALID_POLYGON
    cos, sin = math.cos(angle), math.sin(angle)
    corners = np.reshape(rectangle, (4, 2))
    center = corners.mean(0)
    return ((corners - center) @ np.array([[cos, sin], [-sin, cos]]) + center).ravel().tolist()


def is_axis_aligned(polygon: Polygon) -> bool:
    """Whether `polygon` has at most two distinct values on each axis, apart from floating-point error."""
    return all(len({round(value, 5) for value in polygon[axis::2]}) <= 2 for axis in (0, 1))


def compute_polygon_bounds(polygons: Sequence[Polygon]) -> np.ndarray:
    """(N, 4), xyxy, float64. A NaN coordinate makes its axis NaN."""
    if not polygons:
        return np.empty((0, 4))
    points = np.fromiter(chain.from_iterable(polygons), np.float64).reshape(-1, 2)
    point_counts = np.fromiter(map(len, polygons), np.int64) // 2
    starts = point_counts.cumsum() - point_counts
    with np.errstate(invalid="ignore"):
        return np.hstack([np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)])
