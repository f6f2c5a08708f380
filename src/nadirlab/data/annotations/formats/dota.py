"""DOTA's labelTxt: four corners in pixels, a class name, and an optional `difficult` flag."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from nadirlab.data.annotations.formats.common import (
    RawAnnotations,
    RawObject,
    compose_class_name,
    normalize_class_name,
    read_lines,
)
from nadirlab.errors import DataError
from nadirlab.structures import DIFFICULT

CLASSES = (
    *("plane", "ship", "storage-tank", "baseball-diamond", "tennis-court", "basketball-court", "ground-track-field"),
    *("harbor", "bridge", "large-vehicle", "small-vehicle", "helicopter", "roundabout", "soccer-ball-field"),
    "swimming-pool",
)
LATER_CLASSES = ("container-crane", "airport", "helipad")  # v1.5 added the first, and v2.0 the others
COORDINATE_COUNT = 8
TRUNCATED_FLAG = 2  # the devkit's splitter gives it to an object that a tile cuts

_HEADER_PATTERN = re.compile(r"(imagesource|gsd|acquisition dates)\s*:", re.IGNORECASE)
_GSD_PATTERN = re.compile(r"gsd\s*:\s*(\d*[.,]?\d+(?:e[-+]?\d+)?)", re.IGNORECASE)
_FLAG_PATTERN = re.compile(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_VERSION_PATTERN = re.compile(r"(?:dota|labeltxt)[-_ ]*v?(1[._-]?[05]|2[._-]0)(?!\d)|dota[-_ ]*v([12])(?!\d)")


def is_dota_class(name: str) -> bool:
    return normalize_class_name(name) in map(normalize_class_name, (*CLASSES, *LATER_CLASSES))


def is_dota_line(line: str) -> bool:
    fields = line.split()
    # The ninth value of a YOLO polygon can be `nan`.
    has_class_name = len(fields) > COORDINATE_COUNT and fields[8][0].isalpha() and fields[8] not in ("nan", "inf")
    return has_class_name or bool(_HEADER_PATTERN.match(line))


def read_annotations(path: Path, image: Path) -> RawAnnotations:
    annotations = RawAnnotations(image, path)
    for line_number, line in read_lines(path):
        if line[0].isalpha() and _HEADER_PATTERN.match(line):
            if match := _GSD_PATTERN.match(line):  # the value is often `null`
                annotations.gsd = float(match[1].replace(",", ".")) or None
            continue
        try:
            annotations.objects.append(_parse_object(line, line_number))
        except ValueError:
            raise DataError(
                f"{path}:{line_number}: expected `x1 y1 x2 y2 x3 y3 x4 y4 class difficult`, not {line[:80]!r}"
            ) from None
    return annotations


def clear_difficult_flags(entries: Sequence[RawAnnotations], classes: Sequence[str]) -> list[str]:
    """From v1.5, the devkit evaluates difficult objects like any other. Modifies `entries`, and returns notes.

    The version is the one in the nearest directory name, or else follows from `classes`.
    """
    has_later_class = normalize_class_name(LATER_CLASSES[0]) in map(normalize_class_name, classes)
    cleared_count = 0
    versions: dict[Path, str | None] = {}
    for entry in entries:
        objects = [raw_object for raw_object in entry.objects if raw_object.ignore and not raw_object.is_truncated]
        if not objects or entry.file is None:
            continue
        directory = entry.file.parent
        if directory not in versions:
            versions[directory] = _find_version(directory)
        if versions[directory] in ("15", "20") or (versions[directory] is None and has_later_class):
            cleared_count += len(objects)
            for raw_object in objects:
                raw_object.ignore = 0
    note = "the labels are DOTA v1.5 or later, so difficult objects are trained on and evaluated, as in the devkit"
    return [note] if cleared_count else []


def _find_version(directory: Path) -> str | None:
    """`10`, `15` or `20`, from a name such as `labelTxt-v1.5` or `DOTAv2`."""
    for name in reversed(directory.absolute().parts):
        if match := _VERSION_PATTERN.search(name.lower()):
            return re.sub(r"\D", "", match[1] or match[2]).ljust(2, "0")
    return None


def _parse_object(line: str, line_number: int) -> RawObject:
    *coordinates, description = line.split(maxsplit=COORDINATE_COUNT)
    if len(coordinates) < COORDINATE_COUNT:
        raise ValueError("too few fields")
    name, flag = _parse_name_and_flag(description)
    raw_object = RawObject(line_number, name, tuple(map(float, coordinates)), has_orientation=True)
    if flag:
        raw_object.ignore = DIFFICULT
        raw_object.is_truncated = flag == TRUNCATED_FLAG
    return raw_object


@cache
def _parse_name_and_flag(description: str) -> tuple[str, float]:
    """A class name may contain spaces."""
    if not description[0].isalpha():
        raise ValueError("no class name")
    words = description.split()
    flag = 0.0
    if len(words) > 1 and _FLAG_PATTERN.fullmatch(words[-1]):
        flag = float(words.pop())
    elif len(words) > 1 and words[-1].lower() in ("true", "false"):
        flag = float(words.pop().lower() == "true")
    return compose_class_name(" ".join(words)), flag
