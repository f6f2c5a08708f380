"""An annotated dataset, as every reader returns it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from nadirlab.runs.data_summary import SplitCounts
from nadirlab.structures import REGION

Repairs = dict[str, list[str]]
"""The description of a problem or a repair → its locations, such as "file:line"."""


@dataclass(frozen=True, slots=True)
class ImageMetadata:
    """An image file's header fields. The size is the one after EXIF rotation."""

    digest: str  # of the file's bytes
    width: int
    height: int
    bands: int = 3
    dtype: str = "uint8"
    raster: bool = False  # read through rasterio
    masked: bool = False  # can contain no-data pixels
    orientation: int = 1  # EXIF

    @property
    def long_side(self) -> int:
        return max(self.width, self.height)


@dataclass(frozen=True, slots=True)
class Sample:
    path: Path
    metadata: ImageMetadata
    boxes: np.ndarray  # (N, 4), or (N, 5) for task=obb; pixels of the upright image, float32
    labels: np.ndarray  # (N,), int64; ANY_CLASS for an ignored region of all classes
    ignore: np.ndarray  # (N,), int8: 0, DIFFICULT or REGION
    id: int | str | None = None  # in a COCO file
    values: np.ndarray | None = None  # (H, W, bands), for an in-memory image
    areas: np.ndarray | None = None  # (N,), COCO's `area` in pixels², NaN where the file states none
    gsd: float | None = None  # DOTA's ground sample distance, in meters per pixel
    polygons: np.ndarray | None = None  # (N, 4, 2), for task=obb: the quadrilaterals that `boxes` are fitted to


@dataclass(frozen=True)
class Dataset:
    classes: Sequence[str]
    splits: dict[str, list[Sample]]
    format: str
    repairs: Repairs
    notes: Sequence[str]
    category_ids: dict[int, int]  # COCO category id → label
    task: str = "detect"

    @property
    def train(self) -> list[Sample]:
        return self.splits["train"]

    @property
    def val(self) -> list[Sample]:
        return self.splits["val"]

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Split → a hash of its images, boxes, polygons, labels and class names, but not of file paths."""
        fingerprints = {}
        for name, samples in self.splits.items():
            digest = hashlib.sha256(json.dumps(list(self.classes)).encode())
            for sample in samples:
                digest.update(sample.metadata.digest.encode())
                digest.update(sample.boxes.tobytes() + sample.labels.tobytes() + sample.ignore.tobytes())
                if sample.polygons is not None:
                    digest.update(sample.polygons.tobytes())
            fingerprints[name] = digest.hexdigest()[:16]
        return fingerprints

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.fingerprints, sort_keys=True).encode()).hexdigest()[:16]

    def list_warnings(self) -> list[str]:
        """The notes, and one line for each kind of repair."""
        warnings = list(self.notes)
        for description, locations in self.repairs.items():
            warnings.append(f"{description}: {len(locations)} (first: {locations[0]})")
        return warnings

    def summarize_splits(self) -> dict[str, SplitCounts]:
        """`boxes` counts difficult objects, but not ignored regions."""
        return {
            name: SplitCounts(images=len(samples), boxes=int((concatenate_field(samples, "ignore") != REGION).sum()))
            for name, samples in self.splits.items()
        }


def concatenate_field(samples: Sequence[Sample], field: str) -> np.ndarray:
    """`boxes`, `labels` or `ignore` of all `samples`, concatenated."""
    return np.concatenate([getattr(sample, field) for sample in samples])
