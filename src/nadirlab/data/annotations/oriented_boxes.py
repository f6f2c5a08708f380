"""Converts a split's polygons to quadrilaterals and oriented boxes, and refuses labels without orientation."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch

from nadirlab.boxes.geometry import fit_rectangles
from nadirlab.boxes.polygons import clip_polygons, compute_polygon_areas
from nadirlab.data.annotations.formats.polygons import Polygon
from nadirlab.data.annotations.split_objects import EMPTY, MAX_OUTLIER_FRACTION, REPEATED, TOLERANCE, SplitObjects
from nadirlab.errors import DataError
from nadirlab.structures import REGION

FITTED = "polygons without four corners, replaced by their minimum-area rectangles"
REORDERED = "self-intersecting quadrilaterals, repaired by reordering their corners"
EXIF_ROTATED = "boxes rotated with their image, whose EXIF rotation the annotations ignore"
UNORIENTED = "axis-aligned boxes among oriented ones, read with angle 0"

# Fewer quadrilaterals than this can all be parallel to the image's axes by chance.
MIN_COUNT_TO_REQUIRE_ROTATION = 10
_CORNER_ORDERS = np.array([(0, 1, 2, 3), (0, 1, 3, 2), (0, 2, 1, 3)])
_REMEDY = "use task=detect, or select oriented labels with data.format (--format)"


def build_oriented_boxes(
    split: SplitObjects,
    polygons: Sequence[Polygon],
    scales: np.ndarray,
    labels: np.ndarray,
    ignore: np.ndarray,
    is_valid: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the boxes (N, 5), the quadrilaterals (N, 4, 2), and the mask of the objects to keep.

    `scales` (N, 2) converts `polygons` to pixels. Corners are not clipped, because that would rotate the box.
    """
    quadrilaterals, is_fitted = _build_quadrilaterals(polygons, scales, is_valid)
    is_exif_rotated = split.reconcile_image_sizes(quadrilaterals)
    is_reordered = _reorder_corners(quadrilaterals)
    boxes = fit_rectangles(torch.from_numpy(quadrilaterals.astype(np.float32))).numpy()

    has_area = boxes[:, 3] >= TOLERANCE
    has_area &= _compute_visible_areas(quadrilaterals, split.image_sizes) >= TOLERANCE**2
    # Sorting makes the key independent of the first corner and the winding. Adding 0 turns -0 into 0.
    keys = np.sort((quadrilaterals.round(2) + 0) @ np.array([1, 1j]), 1)
    is_duplicate = has_area & split.find_duplicates(labels, ignore, keys.real, keys.imag)
    is_kept = has_area & ~is_duplicate
    _check_orientation(split, boxes, is_kept & (ignore != REGION))
    split.report_repair(FITTED, is_kept & is_fitted)
    split.report_repair(REORDERED, is_kept & is_reordered)
    split.report_repair(EXIF_ROTATED, is_kept & is_exif_rotated)
    split.report_repair(EMPTY, is_valid & ~has_area)
    split.report_repair(REPEATED, is_duplicate)
    return boxes, quadrilaterals, is_kept


def require_rotation(boxes: np.ndarray, location: str) -> None:
    """Raises if no box (N, 5) is rotated, as when axis-aligned labels were exported as corners."""
    offsets = boxes[:, 2] * np.minimum(np.abs(np.sin(boxes[:, 4])), np.abs(np.cos(boxes[:, 4])))
    if not (offsets > TOLERANCE).any():
        raise DataError(
            f"{location}: task=obb needs oriented labels, but all {len(boxes)} boxes are parallel to the image's "
            f"axes, so they are the objects' bounds; {_REMEDY}"
        )


def _check_orientation(split: SplitObjects, boxes: np.ndarray, is_object: np.ndarray) -> None:
    """The bounds of a rotated object are a wrong oriented label, so only outliers may lack an orientation."""
    is_unoriented = is_object & ~np.array([raw_object.has_orientation for raw_object in split.objects], bool)
    count, total = is_unoriented.sum(), is_object.sum()
    if count and (count == total or count > max(1, MAX_OUTLIER_FRACTION * total)):
        subject = f"all {total} objects of the split" if count == total else f"{count} of the split's {total} objects"
        raise DataError(
            f"{split.format_location(is_unoriented.argmax())}: task=obb needs oriented labels, but {subject} are "
            f"axis-aligned boxes with no angle, corners or polygon; {_REMEDY}"
        )
    split.report_repair(UNORIENTED, is_unoriented)
    if total >= MIN_COUNT_TO_REQUIRE_ROTATION:
        require_rotation(boxes[is_object], split.format_location(is_object.argmax()))


def _build_quadrilaterals(
    polygons: Sequence[Polygon], scales: np.ndarray, is_valid: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the corners (N, 4, 2) in pixels, zero where not valid, and the mask of the fitted rectangles."""
    quadrilaterals = np.zeros((len(polygons), 4, 2))
    # A closed ring repeats its first point.
    polygons = [polygon[:8] if len(polygon) == 10 and polygon[:2] == polygon[8:] else polygon for polygon in polygons]
    is_fitted = is_valid & (np.fromiter(map(len, polygons), np.int64) != 8)
    rows = np.flatnonzero(is_valid & ~is_fitted)
    quadrilaterals[rows] = np.reshape([polygons[row] for row in rows.tolist()], (-1, 4, 2)) * scales[rows, None]
    # `fit_rectangles` is cubic in the number of points, and a mask's outline has hundreds.
    for row in np.flatnonzero(is_fitted):
        points = np.reshape(polygons[row], (-1, 2)) * scales[row]
        quadrilaterals[row] = cv2.boxPoints(cv2.minAreaRect((points - points[0]).astype(np.float32))) + points[0]
    return quadrilaterals, is_fitted


def _reorder_corners(quadrilaterals: np.ndarray) -> np.ndarray:
    """Repairs, in place, the quadrilaterals whose edges cross, and returns their mask. Concave ones are valid."""
    edges = np.roll(quadrilaterals, -1, 1) - quadrilaterals
    next_edges = np.roll(edges, -1, 1)
    turns = edges[..., 0] * next_edges[..., 1] - edges[..., 1] * next_edges[..., 0]
    is_crossed = ((turns > 0).sum(1) == 2) & ((turns < 0).sum(1) == 2)
    candidates = quadrilaterals[is_crossed][:, _CORNER_ORDERS]
    areas = compute_polygon_areas(torch.from_numpy(candidates.reshape(-1, 4, 2))).numpy().reshape(-1, 3)
    quadrilaterals[is_crossed] = candidates[np.arange(len(candidates)), areas.argmax(1)]
    return is_crossed


def _compute_visible_areas(quadrilaterals: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
    # The size of a missing image is infinite.
    limits = np.minimum(image_sizes, quadrilaterals.max(1).clip(0) + 1)
    windows = np.hstack([np.zeros_like(limits), limits])
    return compute_polygon_areas(clip_polygons(torch.from_numpy(quadrilaterals), torch.from_numpy(windows))).numpy()
