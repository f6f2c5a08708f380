"""Reads windows of an image's values from an array, a raster file, or a file that OpenCV decodes."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import cv2
import numpy as np

from nadirlab.data.dataset import Sample
from nadirlab.data.imagery.orientation import TRANSPOSED_ORIENTATIONS, apply_orientation, to_stored_window
from nadirlab.errors import DataError

LARGE_IMAGE_PIXELS = 2**26

WindowReader = Callable[[Sequence[int], Sequence[int]], tuple[np.ndarray, np.ndarray]]
"""Maps a window (xyxy) and a size (width, height) that it may be subsampled to, to values (H, W, bands) and a mask
of valid pixels, (H, W) or (1, 1)."""

_large_image_lock = threading.Lock()  # OpenCV decodes whole images, so only one large one is held at a time


def open_window_reader(sample: Sample, bands: Sequence[int], as_stored: bool) -> AbstractContextManager[WindowReader]:
    """`bands` count from 1. `Raster.read_window` describes `as_stored`."""
    if sample.values is not None:
        return nullcontext(_build_array_reader(sample.values, bands, sample.metadata.masked))
    if sample.metadata.raster:
        return _open_raster_reader(sample, bands, as_stored)
    return _open_opencv_reader(sample, bands)


def is_tiled_raster(sample: Sample) -> bool:
    if not sample.metadata.raster:
        return False
    from nadirlab.data.imagery.rasters import open_raster

    with open_raster(sample.path) as raster:
        return raster.is_tiled


def _build_array_reader(array: np.ndarray, bands: Sequence[int], is_masked: bool) -> WindowReader:
    def read_window(window: Sequence[int], max_size: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        left, top, right, bottom = window
        crop = array[top:bottom, left:right].take(np.subtract(bands, 1), 2)
        values = np.ma.getdata(crop)
        valid = (np.isfinite(values) & ~np.ma.getmask(crop)).any(2) if is_masked else np.ones((1, 1), bool)
        return values, valid

    return read_window


@contextmanager
def _open_raster_reader(sample: Sample, bands: Sequence[int], as_stored: bool) -> Iterator[WindowReader]:
    from nadirlab.data.imagery.rasters import open_raster

    metadata = sample.metadata
    with open_raster(sample.path) as raster:
        # An ordinary TIFF is never subsampled, so that it gives the same pixels as a PNG of the same image.
        is_ordinary = (
            raster.dataset.driver == "GTiff"
            and (metadata.dtype, metadata.bands) == ("uint8", 3)
            and not (metadata.masked or raster.has_alpha)
            and metadata.width * metadata.height <= LARGE_IMAGE_PIXELS
        )

        def read_window(window: Sequence[int], max_size: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
            size = np.subtract(window[2:], window[:2])
            if not is_ordinary:
                size = np.minimum(size, max_size)
            stored_size = size[::-1] if metadata.orientation in TRANSPOSED_ORIENTATIONS else size
            stored_window = to_stored_window(window, metadata.width, metadata.height, metadata.orientation)
            values, valid = raster.read_window(stored_window, stored_size.tolist(), bands, as_stored)
            return apply_orientation(values, metadata.orientation), apply_orientation(valid, metadata.orientation)

        yield read_window


@contextmanager
def _open_opencv_reader(sample: Sample, bands: Sequence[int]) -> Iterator[WindowReader]:
    metadata = sample.metadata
    with _large_image_lock if metadata.width * metadata.height > LARGE_IMAGE_PIXELS else nullcontext():
        # imread cannot open non-ASCII paths on Windows.
        image = cv2.imdecode(np.fromfile(sample.path, np.uint8), cv2.IMREAD_COLOR)
        if image is None:
            raise DataError(f"{sample.path} is damaged and cannot be decoded; replace or remove it")
        if image.shape[:2] != (metadata.height, metadata.width):
            raise DataError(
                f"{sample.path} decodes to {image.shape[1]} × {image.shape[0]} px, but its header declares "
                f"{metadata.width} × {metadata.height} px; save it again without an EXIF orientation"
            )
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB, image)
        if list(bands) != [1, 2, 3]:
            image = image.take(np.subtract(bands, 1), 2)

        def read_window(window: Sequence[int], max_size: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
            left, top, right, bottom = window
            return image[top:bottom, left:right], np.ones((1, 1), bool)

        yield read_window
