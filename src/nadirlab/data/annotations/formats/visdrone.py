"""VisDrone's detection annotations: left, top, width, height, score, class, truncation, occlusion."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nadirlab.data.annotations.formats.common import NEGATIVE_SIZE, REGION_NAME, RawAnnotations, RawObject, read_lines
from nadirlab.data.annotations.formats.polygons import build_rectangle, compute_polygon_bounds
from nadirlab.errors import DataError
from nadirlab.structures import REGION

CLASSES = ("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor")
COVERED = "objects ignored because ignored regions cover half of them or more"
MIN_IGNORED_COVERAGE = 0.5  # as in the toolkit's dropObjectsInIgr.m
REGION_CATEGORY = 0
# Category 11 is "others", which the benchmark does not evaluate either.
_NAMES_BY_CATEGORY: dict[float, str] = dict(enumerate((REGION_NAME, *CLASSES, REGION_NAME)))
_SEPARATOR_PATTERN = re.compile(r"\s*[,;\s]\s*")


def is_visdrone_line(line: str) -> bool:
    """A YOLO line with decimal commas, or with one keypoint, also splits into eight fields."""
    fields = _split_fields(line)
    if len(fields) != 8 or len(line.split()) == 5:
        return False
    return "," in line or not (fields[3].startswith("0.") and fields[4].startswith("0."))


def read_annotations(path: Path, image: Path) -> RawAnnotations:
    annotations = RawAnnotations(image, path)
    regions = []
    for line_number, line in read_lines(path):
        fields = _split_fields(line)
        if not any(fields):
            continue
        try:
            x, y, width, height, score, category, _, _ = map(float, fields)
            name = _NAMES_BY_CATEGORY[category]
        except (ValueError, KeyError):
            raise DataError(
                f"{path}:{line_number}: expected `left,top,width,height,score,class,truncation,occlusion` "
                f"with a class from 0 to 11, not {line[:60]!r}"
            ) from None
        polygon = build_rectangle(x, y, x + width, y + height)
        ignore = REGION if not score or name == REGION_NAME else 0
        repair = NEGATIVE_SIZE if width < 0 or height < 0 else None
        annotations.objects.append(RawObject(line_number, name, polygon, ignore, repair))
        if category == REGION_CATEGORY:
            regions.append(annotations.objects[-1])
    if regions:
        _ignore_covered_objects([raw_object for raw_object in annotations.objects if not raw_object.ignore], regions)
    return annotations


def _split_fields(line: str) -> list[str]:
    """Spreadsheets add quotes and trailing separators."""
    return _SEPARATOR_PATTERN.split(line.replace('"', "").rstrip(",; \t"))


def _ignore_covered_objects(objects: Sequence[RawObject], regions: Sequence[RawObject]) -> None:
    boxes = compute_polygon_bounds([raw_object.polygon for raw_object in objects])
    region_boxes = compute_polygon_bounds([region.polygon for region in regions])
    with np.errstate(invalid="ignore"):  # an empty or invalid box has NaN coverage, and is dropped later
        coverage = _compute_coverage(boxes, region_boxes[np.isfinite(region_boxes).all(1)])
    for index in np.flatnonzero(coverage >= MIN_IGNORED_COVERAGE).tolist():
        objects[index].ignore = REGION
        objects[index].repair = COVERED


def _compute_coverage(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """The fraction of each box (N, 4) inside the union of `regions` (M, 4), on the grid of the regions' edges."""
    x_edges = np.unique(regions[:, ::2])
    y_edges = np.unique(regions[:, 1::2])
    is_in_column = (regions[:, :1] <= x_edges[:-1]) & (x_edges[1:] <= regions[:, 2:3])
    is_in_row = (regions[:, 1:2] <= y_edges[:-1]) & (y_edges[1:] <= regions[:, 3:])
    is_cell_covered = is_in_column.T @ is_in_row
    widths = np.diff(x_edges.clip(boxes[:, :1], boxes[:, 2:3]))
    heights = np.diff(y_edges.clip(boxes[:, 1:2], boxes[:, 3:]))
    return (widths @ is_cell_covered * heights).sum(1) / (boxes[:, 2:] - boxes[:, :2]).prod(1)
