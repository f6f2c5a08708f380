"""The inputs of prediction: image files, directories, PIL images and arrays."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps

from nadirlab.data.dataset import ImageMetadata, Sample
from nadirlab.data.imagery.georeference import Georeference
from nadirlab.data.imagery.image_metadata import IMAGE_SUFFIXES, read_metadata
from nadirlab.data.imagery.output_mark import has_output_mark, read_file_header
from nadirlab.data.imagery.preprocessing import ImagePreprocessor
from nadirlab.errors import DataError

GSD_PATTERN = re.compile(rb"^\s*gsd\s*:\s*(\d*\.?\d+(?:e[-+]?\d+)?)\s*$", re.IGNORECASE | re.MULTILINE)
# Relative to the image's directory. DOTA v2.0 keeps the header in `meta`.
GSD_DIRECTORIES = (".", "../labelTxt", "../labelTxt-v1.0", "../labelTxt-v1.5", "../labelTxt-v2.0", "../meta")
EMPTY_ANNOTATIONS = np.zeros((0, 4), np.float32), np.zeros(0, np.int64), np.zeros(0, np.int8)
RGB_CONVERTIBLE_MODES = ("1", "P", "PA", "LA", "RGBA", "CMYK", "YCbCr", "HSV")

Source = str | os.PathLike | Image.Image | ArrayLike


@dataclass(frozen=True)
class Scene:
    name: str
    sample: Sample
    preprocessor: ImagePreprocessor
    georeference: Georeference | None

    @property
    def size(self) -> np.ndarray:
        return np.array([self.sample.metadata.width, self.sample.metadata.height])


def find_image_files(source: Path) -> dict[str, Path]:
    """Scene name → file. The name is the relative path, without its extension unless two files differ only in that."""
    if not source.exists():
        raise DataError(f"{source} does not exist")
    if not source.is_dir():
        return {source.stem: source}
    paths = sorted(path.relative_to(source) for path in source.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    paths = [path for path in paths if not _is_hidden(path) and not has_output_mark(source / path)]
    if not paths:
        raise DataError(f"{source} contains no images ({', '.join(IMAGE_SUFFIXES)})")
    stem_counts = Counter(path.with_suffix("") for path in paths)
    files = {}
    for path in paths:
        name = path if stem_counts[path.with_suffix("")] > 1 else path.with_suffix("")
        files[name.as_posix()] = source / path
    return files


def read_label_gsd(image_path: Path) -> float | None:
    """The `gsd` header of the image's DOTA label file, if there is one."""
    for directory in GSD_DIRECTORIES:
        if match := GSD_PATTERN.search(read_file_header(image_path.parent / directory / f"{image_path.stem}.txt")):
            return float(match[1])
    return None


def build_file_sample(path: Path) -> Sample:
    return Sample(path, read_metadata(path), *EMPTY_ANNOTATIONS)


def build_array_sample(image: Source, band_count: int) -> Sample:
    """`image` is a PIL image, or an array (H, W), (H, W, bands) or, as rasterio reads it, (bands, H, W).

    `band_count` is that of the training images.
    """
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
        if band_count == 3 and image.mode in RGB_CONVERTIBLE_MODES:
            image = image.convert("RGB")
    values = np.asanyarray(image)
    if values.ndim not in (2, 3) or values.dtype.kind not in "iuf" or not values.size:
        raise DataError(
            f"source must be a file, a directory or a numeric (H, W, bands) array, not {values.dtype} {values.shape}"
        )
    values = np.atleast_3d(values)
    if values.shape[2] not in (1, band_count) and values.shape[0] < min(values.shape[1:]):
        values = values.transpose(1, 2, 0)
    if values.shape[2] == 1 and band_count == 3 and values.dtype == np.uint8:  # like a gray file
        values = values.repeat(3, 2)
    height, width, array_band_count = values.shape
    is_masked = values.dtype.kind == "f" or bool(np.ma.is_masked(values))
    metadata = ImageMetadata("", width, height, array_band_count, values.dtype.name, masked=is_masked)
    return Sample(Path("the array"), metadata, *EMPTY_ANNOTATIONS, values=values)


def _is_hidden(relative_path: Path) -> bool:
    return any(part.startswith(".") for part in relative_path.parts)
