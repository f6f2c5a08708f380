"""The EXIF orientation tag of TIFF files, which GDAL ignores."""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

ORIENTATION_TAG = 274
BIGTIFF_VERSION = 43
# The stored image becomes upright by a transposition, followed by flips.
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
X_FLIPPED_ORIENTATIONS = (2, 3, 6, 7)
Y_FLIPPED_ORIENTATIONS = (3, 4, 7, 8)


def read_tiff_orientation(path: Path) -> int:
    """The tag of the first page of a valid TIFF file, or 1."""
    with path.open("rb") as file:
        header = file.read(16)
        byte_order = "<" if header.startswith(b"II") else ">"
        is_bigtiff = struct.unpack_from(f"{byte_order}H", header, 2)[0] == BIGTIFF_VERSION
        # An entry has a tag, a type, a value count and a field whose first two bytes hold a SHORT.
        layouts = ("8xQ", "Q", "H10xH6x") if is_bigtiff else ("4xI", "H", "H6xH2x")
        offset_layout, count_layout, entry_layout = (struct.Struct(byte_order + layout) for layout in layouts)
        file.seek(offset_layout.unpack_from(header)[0])
        (entry_count,) = count_layout.unpack(file.read(count_layout.size))
        tags = dict(entry_layout.iter_unpack(file.read(entry_count * entry_layout.size)))
    return tags.get(ORIENTATION_TAG, 1)


def to_stored_window(window: Sequence[int], width: int, height: int, orientation: int) -> tuple[int, int, int, int]:
    """`window` (xyxy) of an upright image of `width` × `height`, in the coordinates of the stored image."""
    left, top, right, bottom = window
    if orientation in X_FLIPPED_ORIENTATIONS:
        left, right = width - right, width - left
    if orientation in Y_FLIPPED_ORIENTATIONS:
        top, bottom = height - bottom, height - top
    return (top, left, bottom, right) if orientation in TRANSPOSED_ORIENTATIONS else (left, top, right, bottom)


def apply_orientation(image: np.ndarray, orientation: int) -> np.ndarray:
    """Turns stored pixels (H, W, ...) upright."""
    if orientation == 1:
        return image
    if orientation in TRANSPOSED_ORIENTATIONS:
        image = image.swapaxes(0, 1)
    if orientation in X_FLIPPED_ORIENTATIONS:
        image = image[:, ::-1]
    if orientation in Y_FLIPPED_ORIENTATIONS:
        image = image[::-1]
    return image.copy()
