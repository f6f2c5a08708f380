"""YOLO text: one object per line, as a class index and a box or a polygon, normalized by the image size."""

from collections.abc import Sequence
from pathlib import Path

from nadirlab.data.annotations.formats.common import (
    NEGATIVE_SIZE,
    RawAnnotations,
    RawObject,
    compute_bounds,
    read_lines,
)
from nadirlab.data.annotations.formats.polygons import Polygon, build_rectangle
from nadirlab.errors import DataError

MAX_FRACTION = 2  # a larger coordinate suggests pixels or percentages
BOX_LENGTH = 4


def read_annotations(path: Path, image: Path, keypoint_shape: tuple[int, int] | None = None) -> RawAnnotations:
    """`keypoint_shape` is data.yaml's `kpt_shape`. Keypoints are skipped."""
    annotations = RawAnnotations(image, path)
    location_prefix = f"{path}:"
    for line_number, line in read_lines(path):
        label, values = parse_line(line, location_prefix, line_number)
        if len(values) > BOX_LENGTH and (keypoint_shape or _has_visibility_flags(values)):
            if keypoint_shape and len(values) != BOX_LENGTH + keypoint_shape[0] * keypoint_shape[1]:
                raise DataError(
                    f"{path}:{line_number}: expected a class, a box and the keypoints of "
                    f"kpt_shape={list(keypoint_shape)}, not {1 + len(values)} values"
                )
            values = values[:BOX_LENGTH]
        polygon = _build_polygon(values, location_prefix, line_number)
        repair = NEGATIVE_SIZE if len(values) == BOX_LENGTH and (values[2] < 0 or values[3] < 0) else None
        annotations.objects.append(
            RawObject(line_number, label, polygon, 0, repair, has_orientation=len(values) > BOX_LENGTH)
        )
    return annotations


def parse_line(line: str, location_prefix: str, line_number: int) -> tuple[int, list[float]]:
    """The class index and the remaining values."""
    try:
        label, *values = map(float, line.split())
    except ValueError:
        raise DataError(
            f"{location_prefix}{line_number}: expected numbers separated by spaces, with decimal points, "
            f"not {line[:60]!r}"
        ) from None
    if not label.is_integer():
        raise DataError(f"{location_prefix}{line_number}: class {label:g} is not an integer")
    return int(label), values


def parse_predicted_box(
    values: Sequence[float], location_prefix: str, line_number: int
) -> tuple[float, float, float, float]:
    """The normalized xyxy bounds of `parse_predicted_polygon`."""
    return compute_bounds(parse_predicted_polygon(values, location_prefix, line_number))


def parse_predicted_polygon(values: Sequence[float], location_prefix: str, line_number: int) -> Polygon:
    """A predicted box or polygon, normalized. Unlike an annotation, an invalid one is an error."""
    polygon = _build_polygon(values, location_prefix, line_number)
    if not all(abs(value) <= MAX_FRACTION for value in values):
        raise DataError(
            f"{location_prefix}{line_number}: coordinates must be fractions of the image, 0 to 1, not {values[:4]}"
        )
    if len(values) == BOX_LENGTH and min(values[2:]) < 0:
        raise DataError(f"{location_prefix}{line_number}: a box cannot have a negative width or height")
    return polygon


def _build_polygon(values: Sequence[float], location_prefix: str, line_number: int) -> Polygon:
    if len(values) == BOX_LENGTH:
        x, y, width, height = values
        return build_rectangle(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    if len(values) < BOX_LENGTH or len(values) % 2:
        raise DataError(
            f"{location_prefix}{line_number}: expected `class x y width height` or a polygon, "
            f"not {1 + len(values)} values"
        )
    return values


def _has_visibility_flags(values: Sequence[float]) -> bool:
    """Whether (x, y, visibility) triples follow the box. A polygon on the image's edge also contains 0 and 1."""
    if (len(values) - BOX_LENGTH) % 3:
        return False
    flags = set(values[BOX_LENGTH + 2 :: 3])
    could_be_polygon = len(values) % 2 == 0 and 2 not in flags and any(values[BOX_LENGTH:])
    return flags <= {0, 1, 2} and not could_be_polygon
