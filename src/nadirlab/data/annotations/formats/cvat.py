"""CVAT for images 1.1: one XML file for all images of a task or a project."""

import math
from pathlib import Path

import numpy as np

from nadirlab.data.annotations.formats.common import RawAnnotations, RawObject, compose_class_name
from nadirlab.data.annotations.formats.polygons import INVALID_POLYGON, Polygon, build_rectangle, rotate_rectangle
from nadirlab.data.annotations.formats.voc import Element, load_xml, parse_ignore_flag, parse_size
from nadirlab.errors import DataError

FILE_NAME = "annotations.xml"
SHAPE_TAGS = ("box", "polygon", "ellipse", "mask")  # the others have no area
ELLIPSE_POINT_COUNT = 64


def is_cvat_file(path: Path) -> bool:
    """False for CVAT for video, which has tracks instead of images."""
    content = path.read_bytes()
    return b"<annotations" in content and b"<image " in content


def read_annotations(path: Path) -> tuple[list[RawAnnotations], dict[str, int]]:
    """Returns each image's annotations, with its path as the file states it, and class name → id, from 1."""
    root = load_xml(path)
    names = [compose_class_name(name.text or "") for name in root.iterfind("meta/*/labels/label/name")]
    entries = []
    for image in root.iterchildren("image"):
        # A project's export has one image directory for each subset.
        image_path = Path(image.get("subset", ""), image.get("name", "").replace("\\", "/"))
        size = parse_size(dict(image.attrib), "width", "height")
        entry = RawAnnotations(image_path, path, size=size)
        for shape in image.iterchildren(*SHAPE_TAGS):
            try:
                entry.objects.append(_parse_object(shape))
            except (KeyError, ValueError) as error:
                problem = f"has no attribute {error}" if isinstance(error, KeyError) else f"is not valid: {error}"
                raise DataError(f"{path}:{shape.sourceline}: <{shape.tag}> {problem}") from None
        entries.append(entry)
    names = names or sorted({str(raw_object.label) for entry in entries for raw_object in entry.objects})
    return entries, {name: number for number, name in enumerate(dict.fromkeys(names), 1)}


def _parse_object(shape: Element) -> RawObject:
    attributes = {child.get("name", "").lower(): child.text or "" for child in shape.iterchildren("attribute")}
    name = compose_class_name(shape.attrib["label"])
    raw_object = RawObject(shape.sourceline or 0, name, _parse_polygon(shape), parse_ignore_flag(attributes))
    raw_object.has_orientation = shape.tag != "mask"  # CVAT omits a rotation of 0
    return raw_object


def _parse_polygon(shape: Element) -> Polygon:
    def parse_values(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    angle = math.radians(float(shape.get("rotation") or 0))
    if not math.isfinite(angle):
        return INVALID_POLYGON
    match shape.tag:
        case "box":
            rectangle = build_rectangle(*parse_values("xtl", "ytl", "xbr", "ybr"))
            return rotate_rectangle(rectangle, angle) if angle else rectangle
        case "mask":
            left, top, width, height = parse_values("left", "top", "width", "height")
            return build_rectangle(left, top, left + width, top + height)
        case "ellipse":
            center_x, center_y, radius_x, radius_y = parse_values("cx", "cy", "rx", "ry")
            phases = np.linspace(0, 2 * np.pi, ELLIPSE_POINT_COUNT, endpoint=False)
            offsets = (radius_x * np.cos(phases) + 1j * radius_y * np.sin(phases)) * np.exp(1j * angle)
            return np.c_[center_x + offsets.real, center_y + offsets.imag].ravel().tolist()
    points = (point.partition(",") for point in shape.attrib["points"].split(";"))
    return [float(value) for x, _, y in points for value in (x, y)]
