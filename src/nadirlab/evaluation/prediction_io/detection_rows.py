"""Validates the detections of a prediction file, and converts them to the kind of box that is evaluated."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nadirlab.boxes.geometry import fit_rectangles
from nadirlab.data.annotations.formats.common import compute_bounds
from nadirlab.data.annotations.formats.yolo import MAX_FRACTION
from nadirlab.errors import DataError
from nadirlab.structures import Instances

BOX_LENGTH, QUADRILATERAL_LENGTH = 4, 8
MIN_CROSSING_SIZE = 1  # pixels; rounding can make the sides of a thinner box cross
BOUNDS_WARNING = (
    "polygons are evaluated as their axis-aligned bounds, which gives Task 2's AP; --task obb scores them exactly"
)


class DetectionRow(NamedTuple):
    location: str  # the file and line, for error messages
    image_index: int
    label: int
    score: float
    coordinates: tuple[float, ...]  # pixels: xyxy, or x, y of each vertex of a polygon


def build_predictions(
    rows: Sequence[DetectionRow], image_count: int, task: str, path: Path
) -> tuple[list[Instances], list[str]]:
    """Each image's detections, in the order of `rows`, and any warnings. Oriented ones keep their `polygons`."""
    warnings = []
    polygons = file_indices = None
    if task == "obb":
        coordinates = _collect_quadrilaterals(rows)
        polygons = coordinates.view(-1, 4, 2)
        boxes, file_indices = fit_rectangles(polygons), torch.arange(len(rows))
        if rows and ((polygons - polygons.roll(1, 1)) == 0).any(2).all():
            warnings.append(f"no polygon in {path} is rotated; for an axis-aligned detector, use --task detect")
    else:
        coordinates = boxes = _collect_bounds(rows)
        if any(len(row.coordinates) > BOX_LENGTH for row in rows):
            warnings.append(BOUNDS_WARNING)
    if rows and coordinates.max() <= MAX_FRACTION:
        raise DataError(f"every box in {path} is within 2 px of the origin; this format takes pixels, not fractions")
    images = torch.tensor([row.image_index for row in rows], dtype=torch.long)
    labels = torch.tensor([row.label for row in rows], dtype=torch.long)
    scores = torch.tensor([row.score for row in rows], dtype=torch.float64)
    detections = Instances(boxes, labels, scores, polygons=polygons, file_indices=file_indices)
    indices_by_image = images.argsort(stable=True).split(images.bincount(minlength=image_count).tolist())
    return [detections[indices] for indices in indices_by_image], warnings


def _collect_bounds(rows: Sequence[DetectionRow]) -> Tensor:
    """(N, 4), xyxy."""
    bounds = [
        row.coordinates if len(row.coordinates) == BOX_LENGTH else compute_bounds(row.coordinates) for row in rows
    ]
    boxes = torch.from_numpy(np.array(bounds, np.float64).reshape(-1, BOX_LENGTH))
    _reject_rows(rows, (boxes[:, 2:] < boxes[:, :2]).any(1), "the box has a negative width or height")
    return boxes


def _collect_quadrilaterals(rows: Sequence[DetectionRow]) -> Tensor:
    """(N, 8)."""
    lengths = torch.tensor([len(row.coordinates) for row in rows])
    _reject_rows(
        rows, lengths == BOX_LENGTH, "the box is axis-aligned, and --task obb needs four corners; use --task detect"
    )
    _reject_rows(rows, lengths != QUADRILATERAL_LENGTH, "--task obb needs a polygon of exactly four corners")
    coordinates = torch.from_numpy(np.array([row.coordinates for row in rows], np.float64).reshape(-1, 8))
    polygons = coordinates.view(-1, 4, 2)
    sides = polygons.roll(-1, 1) - polygons
    turns = sides[..., 0] * sides[..., 1].roll(-1, 1) - sides[..., 1] * sides[..., 0].roll(-1, 1)
    # A simple quadrilateral turns the same way at three corners or more.
    tolerances = MIN_CROSSING_SIZE * sides.norm(dim=2).amax(1, keepdim=True)
    is_crossed = ((turns > tolerances).sum(1) == 2) & ((turns < -tolerances).sum(1) == 2)
    _reject_rows(rows, is_crossed, "two sides of the polygon cross; list its corners clockwise or counterclockwise")
    return coordinates


def _reject_rows(rows: Sequence[DetectionRow], is_invalid: Tensor, message: str) -> None:
    if is_invalid.any():
        raise DataError(f"{rows[int(is_invalid.nonzero()[0])].location}: {message}")
