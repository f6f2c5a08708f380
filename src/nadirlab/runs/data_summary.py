"""What a run record stores about its dataset and about how its images were presented to the detector."""

from collections.abc import Sequence
from dataclasses import dataclass

NO_TEST_SPLIT = "no test split"  # in the warning of a run that asked for one, and evaluated the validation split


@dataclass(frozen=True)
class PreprocessingSettings:
    file_bands: int = 3
    bands: Sequence[int] = (1, 2, 3)  # band numbers in the file, from 1
    stretch: Sequence[Sequence[float]] | None = None  # for each band, the values that map to 1 and 255
    nodata: float | None = None  # in addition to the value that each file declares


@dataclass(frozen=True)
class ScaleStatistics:
    """Each range is the minimum, median and maximum over a dataset."""

    spans: Sequence[float]  # the image pixels that were resized to `imgsz`: a tile's side, or each image's long side
    metres: Sequence[Sequence[float]] | None = None  # the ground distance of such a span, along x and y


@dataclass(frozen=True, kw_only=True)
class TilingSummary:
    tile: int  # in scene pixels
    overlap: int
    scales: list[float]
    train: int  # tile counts
    val: int


@dataclass(frozen=True, kw_only=True)
class SplitCounts:
    images: int
    boxes: int  # including difficult objects, excluding ignored regions


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    name: str
    synthetic: bool
    classes: list[str]
    root: str
    format: str
    image_side: int  # the longest in the training split, in pixels
    scale: ScaleStatistics | None = None  # None in some records of format 1
    splits: dict[str, SplitCounts]
    scored: str  # the fingerprint of the evaluated split
    imagery: PreprocessingSettings
    tiling: TilingSummary | None
    repairs: dict[str, int]  # description → count
    warnings: list[str]
