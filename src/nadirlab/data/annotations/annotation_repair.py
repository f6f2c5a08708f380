"""Converts a split's raw objects to valid boxes inside their images, and reports each repair."""

import math
from collections.abc import Sequence

import numpy as np

from nadirlab.data.annotations.formats.common import RawAnnotations, is_region, normalize_class_name
from nadirlab.data.annotations.formats.polygons import Polygon, compute_polygon_bounds, rotate_rectangle
from nadirlab.data.annotations.formats.yolo import MAX_FRACTION
from nadirlab.data.annotations.oriented_boxes import build_oriented_boxes
from nadirlab.data.annotations.split_objects import EMPTY, MAX_OUTLIER_FRACTION, REPEATED, TOLERANCE, SplitObjects
from nadirlab.data.dataset import ImageMetadata, Repairs, Sample
from nadirlab.errors import DataError
from nadirlab.structures import ANY_CLASS, REGION

CLIPPED = "boxes clipped to their image"
INVALID = "boxes dropped for missing or non-finite coordinates"
NOT_NORMALIZED = "boxes dropped for coordinates that are not fractions of the image"
IN_DEGREES = "rotated boxes whose angle is read in degrees, since angles in their split exceed 2π"

UNKNOWN_LABEL = -2  # the label of a class name that is not in the class list
MAX_RADIANS = 2 * math.pi + 0.01


def build_samples(
    entries: Sequence[RawAnnotations],
    metadata: Sequence[ImageMetadata],
    classes: Sequence[str],
    is_normalized: bool,
    repairs: Repairs,
    task: str = "detect",
) -> list[Sample]:
    """Adds to `repairs`. Metadata with size 0 denotes a missing image, whose boxes are not clipped."""
    split = SplitObjects(entries, metadata, repairs)
    labels = _resolve_labels(split, classes)
    ignore = np.array([raw_object.ignore for raw_object in split.objects], np.int8)
    ignore[labels == ANY_CLASS] = REGION
    areas = np.array([raw_object.area for raw_object in split.objects])

    polygons = _resolve_angle_unit(split)
    bounds = compute_polygon_bounds(polygons)
    is_valid = _check_coordinates(split, bounds, is_normalized)
    scales = split.image_sizes if is_normalized else np.ones((len(polygons), 2))
    quadrilaterals = None
    if task == "obb":
        boxes, quadrilaterals, is_kept = build_oriented_boxes(split, polygons, scales, labels, ignore, is_valid)
        quadrilaterals = quadrilaterals[is_kept].astype(np.float32)
    else:
        bounds[~is_valid] = 0
        boxes, is_kept = _clip_bounds(split, bounds * np.tile(scales, 2), labels, ignore, is_valid)
    for index, raw_object in enumerate(split.objects):
        if raw_object.repair and is_kept[index]:
            repairs.setdefault(raw_object.repair, []).append(split.format_location(index))

    boxes = boxes[is_kept].astype(np.float32)
    labels, ignore, areas = labels[is_kept], ignore[is_kept], areas[is_kept]
    has_areas = not np.isnan(areas).all()
    starts = np.searchsorted(split.image_indices[is_kept], np.arange(len(entries) + 1)).tolist()
    return [
        Sample(
            entry.image,
            image,
            boxes[rows],
            labels[rows],
            ignore[rows],
            entry.id,
            areas=areas[rows] if has_areas else None,
            gsd=entry.gsd,
            polygons=None if quadrilaterals is None else quadrilaterals[rows],
        )
        for entry, image, rows in zip(entries, metadata, map(slice, starts, starts[1:]))
    ]


def map_class_names(names: Sequence[int | str], classes: Sequence[str]) -> np.ndarray:
    """The label of each class index or name. Without an exact match, letter case and separators are ignored."""
    labels_by_key = {normalize_class_name(name): label for label, name in enumerate(classes)}
    labels: dict[int | str, int] = {name: label for label, name in enumerate(classes)}
    for name in set(names) - labels.keys():
        if isinstance(name, str):
            labels[name] = labels_by_key.get(
                normalize_class_name(name), ANY_CLASS if is_region(name) else UNKNOWN_LABEL
            )
        else:
            labels[name] = name if 0 <= name < len(classes) else UNKNOWN_LABEL
    return np.array([labels[name] for name in names], np.int64)


def describe_unknown_class(name: int | str, classes: Sequence[str]) -> str:
    valid_values = f"0 to {len(classes) - 1}" if isinstance(name, int) else ", ".join(classes[:20])
    return f"class {name!r} is not one of the {len(classes)} named classes, {valid_values}"


def _resolve_labels(split: SplitObjects, classes: Sequence[str]) -> np.ndarray:
    labels = map_class_names([raw_object.label for raw_object in split.objects], classes)
    if (labels == UNKNOWN_LABEL).any():
        index = (labels == UNKNOWN_LABEL).argmax()
        raise DataError(
            f"{split.format_location(index)}: {describe_unknown_class(split.objects[index].label, classes)}"
        )
    # A class such as `DontCare` stays in a declared list, so that the later classes keep their indices.
    labels[np.isin(labels, [label for label, name in enumerate(classes) if is_region(name)])] = ANY_CLASS
    return labels


def _resolve_angle_unit(split: SplitObjects) -> list[Polygon]:
    """The objects' polygons, rotated again if the split's angles are degrees."""
    polygons = [raw_object.polygon for raw_object in split.objects]
    angles = np.array([raw_object.angle for raw_object in split.objects], np.float64)
    is_rotated = np.isfinite(angles) & (angles != 0)
    if (np.abs(angles[is_rotated]) > MAX_RADIANS).sum() > MAX_OUTLIER_FRACTION * is_rotated.sum():
        split.report_repair(IN_DEGREES, is_rotated)
        for index in np.flatnonzero(is_rotated):
            polygons[index] = rotate_rectangle(polygons[index], math.radians(angles[index]) - angles[index])
    return polygons


def _check_coordinates(split: SplitObjects, boxes: np.ndarray, is_normalized: bool) -> np.ndarray:
    """Returns the mask of usable boxes, and reports the others. Raises if the fault is systematic."""
    is_finite = np.isfinite(boxes).all(1)
    if (~is_finite).sum() > max(1, len(boxes) / 2):
        raise DataError(
            f"{split.format_location(is_finite.argmin())}: the coordinates are missing or not finite, "
            f"as in {(~is_finite).sum()} of the split's {len(boxes)} objects"
        )
    split.report_repair(INVALID, ~is_finite)
    if not is_finite.any():
        return is_finite

    boxes = np.where(is_finite[:, None], boxes, 0)
    is_large = np.abs(boxes).max(1) > MAX_FRACTION
    if not is_normalized:
        if not is_large.any() and (boxes % 1).any():
            raise DataError(
                f"{split.format_location(is_finite.argmax())}: every box of the split is within {MAX_FRACTION} px of "
                "the origin; this format takes pixels, not normalized fractions of the image"
            )
        return is_finite

    # A box of normal size far outside its image is only dropped as empty.
    is_oversized = (boxes[:, 2:] - boxes[:, :2]).min(1) > MAX_FRACTION
    if is_oversized.sum() > max(1, MAX_OUTLIER_FRACTION * len(boxes)) or is_large.mean() > 1 - MAX_OUTLIER_FRACTION:
        index = (is_oversized if is_oversized.any() else is_large).argmax()
        raise DataError(
            f"{split.format_location(index)}: coordinates must be fractions of the image, 0 to 1, not pixels or "
            f"percentages; {is_large.sum()} of the split's {len(boxes)} boxes exceed {MAX_FRACTION}"
        )
    split.report_repair(NOT_NORMALIZED, is_oversized)
    return is_finite & ~is_oversized


def _clip_bounds(
    split: SplitObjects, bounds: np.ndarray, labels: np.ndarray, ignore: np.ndarray, is_valid: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `bounds` (N, 4) inside their images, and the mask of the objects to keep."""
    corners = bounds.reshape(-1, 2, 2)
    is_exif_rotated = split.reconcile_image_sizes(corners)
    corners[is_exif_rotated] = np.sort(corners[is_exif_rotated], 1)
    bounds = corners.reshape(-1, 4)
    boxes = bounds.clip(0, np.tile(split.image_sizes, 2))
    has_area = (boxes[:, 2:] - boxes[:, :2]).min(1) >= TOLERANCE
    is_duplicate = has_area & split.find_duplicates(labels, ignore, boxes)
    is_kept = has_area & ~is_duplicate
    split.report_repair(CLIPPED, is_kept & (np.abs(bounds - boxes).max(1) > TOLERANCE))
    split.report_repair(EMPTY, is_valid & ~has_area)
    split.report_repair(REPEATED, is_duplicate)
    return boxes, is_kept
