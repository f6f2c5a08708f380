"""The parsers' result types, and the text and number parsing that they share."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from nadirlab.data.annotations.formats.polygons import Polygon
from nadirlab.errors import DataError

NEGATIVE_SIZE = "boxes with a negative width or height, repaired by swapping their edges"
REGION_NAME = "ignored region"
_REGION_KEYS = {"dontcare", "ignore", "ignored", "ignoredregion", "ignoredregions"}


@dataclass(slots=True)
class RawObject:
    """One annotated object, before validation."""

    number: int  # its line, or its position in a JSON or XML file, from 1
    label: int | str  # a class index or name
    polygon: Polygon
    ignore: int = 0  # 0, DIFFICULT or REGION
    repair: str | None = None  # what the parser changed, as a key of `Repairs`
    area: float = math.nan  # COCO's `area`, in pixels²
    angle: float = 0  # a rotation whose unit the file does not state; `polygon` assumes radians
    is_truncated: bool = False  # by the DOTA devkit's tiling
    has_orientation: bool = False  # the file states corners, a polygon or an angle, which may be 0


@dataclass(slots=True)
class RawAnnotations:
    """One image's objects, as its annotation file states them."""

    image: Path
    file: Path | None = None
    separator: str = ":"  # between `file` and an object's number in messages
    objects: list[RawObject] = field(default_factory=list)
    size: tuple[int, int] | None = None  # the image's width and height, if the file states them
    id: int | str | None = None
    gsd: float | None = None  # meters per pixel

    def format_location(self, number: int) -> str:
        return f"{self.file}{self.separator}{number}"


@cache
def normalize_class_name(name: str) -> str:
    """`Small vehicle`, `small-vehicle` and `small_vehicle` are one class, as are the file names made from them."""
    return re.sub(r'[\s_/\\:*?"<>|-]', "", unicodedata.normalize("NFC", name)).casefold()


@cache
def compose_class_name(name: str) -> str:
    """In Unicode's composed form. macOS tools write accents as separate characters."""
    return unicodedata.normalize("NFC", name.strip())


def is_region(name: str) -> bool:
    """Whether the class `name` denotes ignored regions."""
    return normalize_class_name(name) in _REGION_KEYS


def read_lines(path: Path) -> list[tuple[int, str]]:
    """(line number, stripped text) of each line that is neither blank nor a comment."""
    try:
        lines = path.read_bytes().decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from error
    return [(number, line) for number, line in enumerate(map(str.strip, lines), 1) if line[:2] not in ("", "#", "# ")]


def parse_numbers(fields: Sequence[str]) -> list[float]:
    """Raises ValueError unless every field is a finite number."""
    values = list(map(float, fields))
    if not math.isfinite(sum(values)):
        raise ValueError(f"{list(fields)} contains a value that is not finite")
    return values


def parse_flag(value: object) -> bool:
    """True for `true`, `yes` and any nonzero number, as a JSON value or as text."""
    if not isinstance(value, str):
        return bool(value)
    try:
        return abs(float(value)) > 0
    except ValueError:
        return value.strip().lower() in ("true", "yes")


def compute_bounds(points: Sequence[float]) -> tuple[float, float, float, float]:
    """x, y, x, y, … → xyxy."""
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])
