"""Operations on uint8 images (H, W, bands), for any number of bands."""

from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np

from nadirlab.file_io import atomic_write
from nadirlab.structures import MAX_STRIDE, PADDING_VALUE


def map_channel_chunks(operation: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> np.ndarray:
    """Applies `operation` to four bands at a time, which is OpenCV's limit, and preserves the band axis."""
    chunks = [np.atleast_3d(operation(image[..., start : start + 4])) for start in range(0, image.shape[2], 4)]
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks, 2)


def resize_image(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """`size` is (width, height)."""
    interpolation = cv2.INTER_AREA if size[0] < image.shape[1] else cv2.INTER_LINEAR
    return map_channel_chunks(lambda chunk: cv2.resize(chunk, tuple(size), interpolation=interpolation), image)


def round_up_to_stride(length: float) -> int:
    """The smallest multiple of MAX_STRIDE that is at least `length`."""
    return int(-(-length // MAX_STRIDE) * MAX_STRIDE)


def pad_image(image: np.ndarray, width: int, height: int) -> tuple[np.ndarray, tuple[int, int]]:
    """Returns `image` centered on a gray canvas, and its offset (left, top)."""
    canvas = np.empty((height, width, image.shape[2]), np.uint8)
    return canvas, pad_into(image, canvas)


def pad_into(image: np.ndarray, canvas: np.ndarray) -> tuple[int, int]:
    """Centers `image` on `canvas` and fills the margins with gray. Returns the offset (left, top) of the image."""
    left = (canvas.shape[1] - image.shape[1]) // 2
    top = (canvas.shape[0] - image.shape[0]) // 2
    right, bottom = left + image.shape[1], top + image.shape[0]
    canvas[:top] = canvas[bottom:] = canvas[top:bottom, :left] = canvas[top:bottom, right:] = PADDING_VALUE
    canvas[top:bottom, left:right] = image
    return left, top


def to_rgb(image: np.ndarray) -> np.ndarray:
    """For display: the first three bands, or the first band as gray."""
    return image.take([0, 1, 2] if image.shape[2] >= 3 else [0, 0, 0], 2)


def write_image(path: Path, image: np.ndarray) -> None:
    with atomic_write(path) as temporary_path:
        cv2.imencode(path.suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tofile(temporary_path)
