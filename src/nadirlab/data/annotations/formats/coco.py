"""COCO's JSON, with the extensions of CVAT, Detectron2, HIT-UAV, Roboflow and TinyPerson."""

import json
import math
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from nadirlab.data.annotations.formats.common import (
    NEGATIVE_SIZE,
    RawAnnotations,
    RawObject,
    compose_class_name,
    parse_flag,
)
from nadirlab.data.annotations.formats.polygons import (
    INVALID_POLYGON,
    Polygon,
    build_rectangle,
    build_rotated_rectangle,
    rotate_rectangle,
)
from nadirlab.errors import DataError
from nadirlab.structures import DIFFICULT, REGION

JsonObject = dict[str, Any]

_REGION_FLAGS = ("ignore", "uncertain", "logo")  # TinyPerson's
# The values of Detectron2's `bbox_mode`.
_XYXY_MODE = 0
_XYWH_MODE = 1
_XYWHA_MODE = 4


def is_coco_file(path: Path) -> bool:
    """False for COCO's other tasks, whose files are beside the detection files."""
    if path.name.startswith(("person_keypoints", "captions", "panoptic", "stuff")):
        return False
    content = path.read_bytes()
    return b'"images"' in content and b'"categories"' in content


def load_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}") from error


def read_annotations(
    path: Path, crowds_are_objects: bool = False, task: str = "detect"
) -> tuple[list[RawAnnotations], dict[str, int]]:
    """Returns each image's annotations, with its path as the file states it, and class name → id, sorted by id."""
    content = load_json(path)
    class_names: dict[Any, str] = {}
    images: dict[Any, RawAnnotations] = {}
    location = "the file"
    try:
        annotations = content.get("annotations", content.get("annotation", []))
        for number, category in enumerate(content["categories"], 1):
            location = f"category {number}"
            _add_unique(class_names, category["id"], _parse_category_name(category))
        for number, image in enumerate(content["images"], 1):
            location = f"image {number}"
            _add_unique(images, image["id"], _parse_image(image, path))
        for number, annotation in enumerate(annotations, 1):
            location = f"annotation {number}"
            for key, valid_ids in (("image_id", images), ("category_id", class_names)):
                if annotation[key] not in valid_ids:
                    raise ValueError(f"its {key}, {annotation[key]!r}, is not listed")
            raw_object = _parse_object(
                annotation, number, class_names[annotation["category_id"]], crowds_are_objects, task
            )
            images[annotation["image_id"]].objects.append(raw_object)
        used_ids = {annotation["category_id"] for annotation in annotations}
        skipped_ids = _find_parent_category_ids(content["categories"]) - used_ids
        category_ids = {class_names[key]: key for key in sorted(class_names) if key not in skipped_ids}
    except KeyError as error:
        raise DataError(f"{path}: {location} has no key {error}") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DataError(f"{path}: {location} is not valid COCO: {error}") from None
    return list(images.values()), category_ids


def _add_unique(values_by_id: dict[Any, Any], key: Any, value: Any) -> None:
    if values_by_id.setdefault(key, value) != value:
        raise ValueError(f"its id, {key!r}, is used twice")


def _parse_category_name(category: JsonObject) -> str:
    if category["name"] is None or not (name := compose_class_name(str(category["name"]))):
        raise ValueError("its name is empty")
    return name


def _find_parent_category_ids(categories: Sequence[JsonObject]) -> set[Any]:
    """Roboflow lists the supercategory of its classes as one more category."""
    parent_names = {category.get("supercategory") for category in categories}
    top_level = [category for category in categories if category.get("supercategory") == "none"]
    return {category["id"] for category in top_level if category["name"] in parent_names}


def _parse_image(image: JsonObject, path: Path) -> RawAnnotations:
    if image.get("corner"):
        raise ValueError("its `corner` makes it a crop of its file; use the annotations of whole images")
    file_name = (image.get("filename") or image["file_name"]).replace("\\", "/")
    width, height = int(image.get("width") or 0), int(image.get("height") or 0)
    size = (width, height) if width and height else None
    return RawAnnotations(Path(file_name), path, ", annotation ", size=size, id=image["id"])


def _parse_object(
    annotation: JsonObject, number: int, class_name: str, crowds_are_objects: bool, task: str
) -> RawObject:
    attributes = annotation.get("attributes")
    if not isinstance(attributes, dict):
        attributes = {}
    raw_object = RawObject(number, class_name, INVALID_POLYGON)
    raw_object.ignore = _parse_ignore_flag(attributes | annotation, crowds_are_objects)
    raw_object.area = _parse_area(annotation.get("area"))

    mode = annotation.get("bbox_mode", _XYWH_MODE)
    if mode not in (_XYXY_MODE, _XYWH_MODE, _XYWHA_MODE):
        raise ValueError(f"its bbox_mode is {mode!r}; the supported values are 0 (xyxy), 1 (xywh) and 4 (xywha)")
    width = height = 0.0
    is_rotated = False
    coordinates = _parse_coordinates(annotation.get("bbox") or [])
    raw_object.has_orientation = len(coordinates) != 4
    match coordinates:
        case [x1, y1, x2, y2] if mode == _XYXY_MODE:
            width, height = x2 - x1, y2 - y1
            raw_object.polygon = build_rectangle(x1, y1, x2, y2)
        case [x, y, width, height]:
            raw_object.polygon = build_rectangle(x, y, x + width, y + height)
            # CVAT stores the box before its rotation. Beside a polygon, `bbox` is already the bounds.
            degrees = attributes.get("rotation")
            if degrees is None and not annotation.get("segmentation"):
                degrees = annotation.get("rotation")
            raw_object.has_orientation = degrees is not None
            radians = math.radians(float(degrees or 0))
            if is_rotated := bool(radians):
                raw_object.polygon = rotate_rectangle(raw_object.polygon, radians)
        case [x, y, width, height, degrees] if mode == _XYWHA_MODE:  # counterclockwise
            raw_object.polygon = build_rotated_rectangle(x, y, width, height, -math.radians(degrees))
        case [x, y, width, height, angle]:
            raw_object.polygon = build_rotated_rectangle(x, y, width, height, angle)
            raw_object.angle = angle
        case corners if len(corners) == 8:
            raw_object.polygon = corners
        case _:
            raw_object.polygon = _parse_segmentation(annotation.get("segmentation"))
    if task == "obb" and len(coordinates) == 4 and not is_rotated:
        outline = _parse_segmentation(annotation.get("segmentation"))
        if outline is not INVALID_POLYGON:
            raw_object.polygon, raw_object.has_orientation = outline, True
            return raw_object
    if width < 0 or height < 0:
        raw_object.repair = NEGATIVE_SIZE
    return raw_object


def _parse_ignore_flag(fields: JsonObject, crowds_are_objects: bool) -> int:
    if not crowds_are_objects and parse_flag(fields.get("iscrowd")):
        return REGION
    for key in _REGION_FLAGS:
        if key in fields and parse_flag(fields[key]):
            return REGION
    return DIFFICULT if parse_flag(fields.get("difficult")) else 0


def _parse_area(value: Any) -> float:
    """Converters write 0, -1 or null as a placeholder."""
    area = float(value or 0) if isinstance(value, int | float | str) else 0
    return area if 0 < area < math.inf else math.nan


def _parse_coordinates(values: Any) -> list[float]:
    """JavaScript serializes NaN as null."""
    if not isinstance(values, list):
        raise ValueError(f"expected a list of coordinates, not {values!r:.60}")
    return [math.nan if value is None else float(value) for value in values]


def _parse_segmentation(segmentation: Any) -> Polygon:
    """The points of all parts of a polygon mask."""
    if not isinstance(segmentation, list) or not segmentation:
        return INVALID_POLYGON
    parts = segmentation if isinstance(segmentation[0], list) else [segmentation]
    if any(len(part) % 2 for part in parts):
        return INVALID_POLYGON
    return _parse_coordinates(list(chain.from_iterable(parts))) or INVALID_POLYGON
