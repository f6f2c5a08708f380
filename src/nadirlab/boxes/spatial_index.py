"""A k-d tree search for overlapping shapes, for scenes with too many to compare every pair.

Shapes are axis-aligned boxes (N, 4), xyxy, or polygons (N, K, 2).
"""

from itertools import chain

import numpy as np
import torch
from scipy.spatial import KDTree

from nadirlab.boxes.geometry import compute_corners
from nadirlab.boxes.polygons import compute_centroids, compute_polygon_areas, compute_polygon_iou

# A polygon's bounds grow by this fraction of their size on each side. If they cover half of a convex polygon, its
# centroid is outside them by 0.14 at most, as a triangle's is.
CENTROID_MARGIN = 0.25
MIN_PARALLEL_QUERIES = 4096  # fewer take less time than starting threads


def convert_to_shapes(boxes: np.ndarray) -> np.ndarray:
    """Axis-aligned boxes are unchanged, and oriented ones become their corners (N, 4, 2), in float64."""
    return boxes if boxes.shape[1] == 4 else compute_corners(torch.from_numpy(boxes).double()).numpy()


def compute_shape_bounds(shapes: np.ndarray) -> np.ndarray:
    """(N, 4), xyxy."""
    return shapes if shapes.ndim == 2 else torch.cat(torch.from_numpy(shapes).aminmax(dim=1), 1).numpy()


def compute_shape_areas(shapes: np.ndarray) -> np.ndarray:
    if shapes.ndim == 2:
        return (shapes[:, 2:] - shapes[:, :2]).prod(1)
    return compute_polygon_areas(torch.from_numpy(shapes)).numpy()


def find_centers_inside(
    inner: np.ndarray, outer: np.ndarray, inner_keys: np.ndarray | None = None, outer_keys: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Index pairs, with equal keys, where an `inner` shape's center lies in or near the bounds of an `outer` shape.

    That holds for every pair in which half of a convex inner shape is covered, and so for every IoU of 0.5 or more.
    """
    if inner.ndim == 3:
        inner = np.tile(compute_centroids(torch.from_numpy(inner)).numpy(), 2)
        outer = compute_shape_bounds(outer)
        margins = CENTROID_MARGIN * (outer[:, 2:] - outer[:, :2])
        outer = outer + np.c_[-margins, margins]
    inner_centers = (inner[:, :2] + inner[:, 2:]).astype(np.float64) / 2
    outer_centers = (outer[:, :2] + outer[:, 2:]).astype(np.float64) / 2
    radii = (outer[:, 2:] - outer[:, :2]) / 2 + 1
    points, queries = inner_centers, outer_centers
    if inner_keys is not None and outer_keys is not None:
        # The key is a third coordinate, spaced so that no radius reaches another key.
        spacing = 2 * float(radii.max(initial=1))
        points = np.c_[inner_centers, spacing * inner_keys]
        queries = np.c_[outer_centers, spacing * outer_keys]
    tree = KDTree(points, leafsize=64, balanced_tree=False, compact_nodes=False)  # fast to build; it is queried once
    workers = -1 if len(queries) >= MIN_PARALLEL_QUERIES else 1
    neighbors = tree.query_ball_point(queries, radii.max(1), p=np.inf, return_sorted=False, workers=workers)
    inner_indices = np.fromiter(chain.from_iterable(neighbors), np.int64)
    outer_indices = np.repeat(np.arange(len(outer)), np.fromiter(map(len, neighbors), np.int64))
    is_inside = (np.abs(inner_centers[inner_indices] - outer_centers[outer_indices]) <= radii[outer_indices]).all(1)
    return inner_indices[is_inside], outer_indices[is_inside]


def find_overlapping_boxes(a: np.ndarray, b: np.ndarray, keys_a: np.ndarray, keys_b: np.ndarray) -> np.ndarray:
    """Index pairs (2, P), with equal keys, of the axis-aligned boxes that overlap."""

    def expand_to_squares(boxes: np.ndarray) -> np.ndarray:
        centers, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).max(1, keepdims=True)
        return np.c_[centers - sides, centers + sides]

    # The smaller box's center is within the larger one's longest side of that one's center.
    forward = np.stack(find_centers_inside(a, expand_to_squares(b), keys_a, keys_b))
    backward = np.stack(find_centers_inside(b, expand_to_squares(a), keys_b, keys_a))[::-1]
    rows, columns = np.c_[forward, backward]
    is_overlapping = ((a[rows, :2] < b[columns, 2:]) & (b[columns, :2] < a[rows, 2:])).all(1)
    return np.stack(np.divmod(np.unique((rows * len(b) + columns)[is_overlapping]), len(b)))


def compute_paired_iou(a: np.ndarray, b: np.ndarray, of_first: np.ndarray | bool = False) -> np.ndarray:
    """The IoU of each pair of shapes, in float64; or, where `of_first`, the intersection over the area of `a`."""
    if a.ndim == 3:
        return compute_polygon_iou(torch.from_numpy(a), torch.from_numpy(b), torch.as_tensor(of_first)).numpy()
    a, b = a.astype(np.float64), b.astype(np.float64)
    intersection = np.multiply(*(np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).clip(0).T)
    area_a = np.multiply(*(a[:, 2:] - a[:, :2]).T)
    area_b = np.multiply(*(b[:, 2:] - b[:, :2]).T)
    return intersection / np.maximum(np.where(of_first, area_a, area_a + area_b - intersection), 1e-12)
