"""Pascal VOC's XML, and the XML of roLabelImg, DIOR-R, FAIR1M and HRSC2016."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from lxml import etree

from nadirlab.data.annotations.formats.common import (
    NEGATIVE_SIZE,
    REGION_NAME,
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

UNNAMED = "objects with no class name, read as ignored regions"
HRSC_CLASS = "ship"  # the benchmark's single-class task

_HRSC_ROOT = "hrsc_image"
_SHAPE_TAGS = ("robndbox", "rotated_bndbox", "polygon")
_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
_ROLABELIMG_TAGS = ("cx", "cy", "w", "h", "angle")
_HRSC_TAGS = ("mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang")
_DIOR_TAGS = (
    *("x_left_top", "y_left_top", "x_right_top", "y_right_top"),
    *("x_right_bottom", "y_right_bottom", "x_left_bottom", "y_left_bottom"),
)

type Element = etree._Element
Fields = dict[str, str]
"""Tag → stripped text, for the children of one element."""


def contains_annotations(paths: Sequence[Path]) -> bool:
    """False for other XML, such as a GeoTIFF's metadata. The first valid file decides."""
    for path in paths:
        try:
            return load_xml(path).tag.startswith(("annotation", _HRSC_ROOT))
        except DataError:
            continue
    return b"<annotation" in paths[0].read_bytes().lower()


def read_annotations(path: Path, image: Path, task: str = "detect") -> RawAnnotations:
    root = load_xml(path)
    parse_object: Callable[[Element, int], RawObject]
    if root.tag == _HRSC_ROOT:
        size = parse_size(_get_fields([root]), "img_sizewidth", "img_sizeheight")
        elements, parse_object = root.iter("hrsc_object"), _parse_hrsc_object
    elif root.tag == "annotation":
        size = parse_size(_get_fields(root.iterchildren("size")), "width", "height")
        elements, parse_object = root.iter("object"), partial(_parse_object, task=task)
    else:
        raise DataError(f"{path} is not a Pascal VOC file: its root is <{root.tag}>, not <annotation>")
    annotations = RawAnnotations(image, path, ", object ", size=size)
    for number, element in enumerate(elements, 1):
        try:
            annotations.objects.append(parse_object(element, number))
        except ValueError as error:
            raise DataError(f"{annotations.format_location(number)}: expected pixel coordinates: {error}") from None
    return annotations


def load_xml(path: Path) -> Element:
    """The root element, with every tag in lowercase and without its namespace."""
    try:
        # A declaration must come first, and editors leave blank lines before it.
        root = etree.fromstring(path.read_bytes().lstrip(), etree.XMLParser(remove_comments=True, remove_pis=True))
    except etree.XMLSyntaxError as error:
        raise DataError(f"{path} is not valid XML: {error.msg}") from error
    for element in root.iter(etree.Element):
        tag = element.tag
        if not tag.islower() or tag[0] == "{":
            element.tag = tag.rpartition("}")[2].lower()
    return root


def _get_fields(elements: Iterable[Element]) -> Fields:
    """The fields of the first of `elements`, if any. The first occurrence of a tag takes precedence."""
    for element in elements:
        return {child.tag: (child.text or "").strip() for child in reversed(element)}
    return {}


def _parse_values(fields: Fields, tags: Iterable[str]) -> list[float]:
    """A missing value is NaN, so that its object is dropped and counted."""
    return [float(fields.get(tag) or "nan") for tag in tags]


def parse_size(fields: Fields, width_tag: str, height_tag: str) -> tuple[int, int] | None:
    try:
        width, height = int(float(fields[width_tag])), int(float(fields[height_tag]))
    except (KeyError, ValueError, OverflowError):
        return None
    return (width, height) if width > 0 and height > 0 else None


def _parse_object(element: Element, number: int, task: str) -> RawObject:
    fields = _get_fields([element])
    if "attributes" in fields:  # CVAT's
        attributes = (_get_fields([attribute]) for attribute in element.iterfind("attributes/attribute"))
        fields = {attribute.get("name", "").lower(): attribute.get("value", "") for attribute in attributes} | fields
    name = fields.get("name") or _get_fields(element.iterchildren("possibleresult")).get("name")
    raw_object = RawObject(number, compose_class_name(name or REGION_NAME), INVALID_POLYGON, parse_ignore_flag(fields))

    # Roboflow writes a <polygon> beside the box.
    uses_shape = fields.get("type") == "robndbox" or (task == "obb" and not fields.keys().isdisjoint(_SHAPE_TAGS))
    if "bndbox" in fields and not uses_shape:
        # CVAT and roLabelImg can rotate a box, so one that they did not rotate has angle 0.
        raw_object.has_orientation = "rotation" in fields or fields.get("type") == "bndbox"
        x1, y1, x2, y2 = _parse_values(_get_fields(element.iterchildren("bndbox")), _BOX_TAGS)
        raw_object.repair = NEGATIVE_SIZE if x2 < x1 or y2 < y1 else None
        left, right = _convert_interval(x1, x2)
        top, bottom = _convert_interval(y1, y2)
        raw_object.polygon = build_rectangle(left, top, right, bottom)
        if degrees := float(fields.get("rotation") or 0):
            raw_object.polygon = rotate_rectangle(raw_object.polygon, math.radians(degrees))
    elif "points" in fields:
        raw_object.has_orientation = True
        raw_object.polygon = _parse_fair1m_points(element, fields.get("coordinate") or "pixel")
    else:
        raw_object.has_orientation = True
        shape = _get_fields(element.iterchildren(*_SHAPE_TAGS)) or _get_fields(element.iterchildren("bndbox"))
        if "cx" in shape:
            _set_rotated_rectangle(raw_object, shape, _ROLABELIMG_TAGS)
        else:
            raw_object.polygon = _parse_corners(shape)
    if not name:
        raw_object.repair = UNNAMED
    return raw_object


def _parse_hrsc_object(element: Element, number: int) -> RawObject:
    fields = _get_fields([element])
    raw_object = RawObject(number, HRSC_CLASS, INVALID_POLYGON, parse_ignore_flag(fields))
    if fields.get("mbox_cx"):
        raw_object.has_orientation = True
        _set_rotated_rectangle(raw_object, fields, _HRSC_TAGS)
    else:
        raw_object.polygon = build_rectangle(*_parse_values(fields, (f"box_{tag}" for tag in _BOX_TAGS)))
    return raw_object


def parse_ignore_flag(fields: Fields) -> int:
    if parse_flag(fields.get("ignore")):
        return REGION
    return DIFFICULT if parse_flag(fields.get("difficult")) else 0


def _convert_interval(first: float, last: float) -> tuple[float, float]:
    """VOC's pixels count from 1. The length is `last` − `first`, as in MMDetection, but is never 0."""
    if last < first:
        first, last = last, first
    # Many tools write 0 for the image's edge, which is not reported as a repair.
    start = first - 1 if first else 0
    end = last - 1 if last else 0
    return start, end + 1 if end == start else end


def _set_rotated_rectangle(raw_object: RawObject, fields: Fields, tags: Sequence[str]) -> None:
    center_x, center_y, width, height, angle = _parse_values(fields, tags)
    raw_object.polygon = build_rotated_rectangle(center_x, center_y, width, height, angle)
    raw_object.angle = angle
    raw_object.repair = NEGATIVE_SIZE if width < 0 or height < 0 else None


def _parse_corners(shape: Fields) -> Polygon:
    """DIOR-R's named corners, or <x1>, <y1>, <x2>, … as in SSDD and DroneVehicle."""
    if _DIOR_TAGS[0] in shape:
        return _parse_values(shape, _DIOR_TAGS)
    indices = sorted({int(tag[1:]) for tag in shape if tag[0] in "xy" and tag[1:].isdecimal()})
    return _parse_values(shape, (f"{axis}{index}" for index in indices for axis in "xy")) or INVALID_POLYGON


def _parse_fair1m_points(element: Element, unit: str) -> Polygon:
    if unit.lower() != "pixel":
        raise ValueError(f"<coordinate> is {unit!r}")
    points = [(point.text or "").strip() or "nan,nan" for point in element.iterfind("points/point")]
    if len(points) > 1 and points[0] == points[-1]:
        points.pop()
    polygon: list[float] = []
    for point in points:
        x, _, y = point.partition(",")
        polygon += float(x), float(y)
    return polygon or INVALID_POLYGON
