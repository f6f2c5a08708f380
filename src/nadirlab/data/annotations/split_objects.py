"""The raw objects of a split as one list, and the repairs that do not depend on the kind of box."""

from collections.abc import Sequence

import numpy as np

from nadirlab.data.annotations.formats.common import RawAnnotations
from nadirlab.data.dataset import ImageMetadata, Repairs
from nadirlab.errors import DataError

EMPTY = "boxes dropped for having no area inside their image"
REPEATED = "duplicate boxes dropped"
RESIZED = "images whose size differs from the one in their annotations"

TOLERANCE = 0.1  # pixels; rounding in an annotation file moves an edge by less
# Up to this fraction of a split's boxes, or one box, values of another kind are outliers and not a convention.
MAX_OUTLIER_FRACTION = 0.02
# The EXIF orientations that swap width and height → the axes that they then mirror.
_MIRRORED_AXES = {5: (), 6: (0,), 7: (0, 1), 8: (1,)}


class SplitObjects:
    """The objects of all images of a split, in one list."""

    def __init__(self, entries: Sequence[RawAnnotations], metadata: Sequence[ImageMetadata], repairs: Repairs) -> None:
        self.entries = entries
        self.metadata = metadata
        self.repairs = repairs
        self.objects = [raw_object for entry in entries for raw_object in entry.objects]
        self.image_indices = np.repeat(np.arange(len(entries)), [len(entry.objects) for entry in entries])
        image_sizes = np.array([(image.width or np.inf, image.height or np.inf) for image in metadata])
        self.image_sizes = image_sizes[self.image_indices]  # (N, 2), infinite for a missing image

    def format_location(self, index: int | np.integer) -> str:
        return self.entries[self.image_indices[index]].format_location(self.objects[index].number)

    def report_repair(self, description: str, mask: np.ndarray) -> None:
        if mask.any():
            self.repairs.setdefault(description, []).extend(map(self.format_location, np.flatnonzero(mask)))

    def find_duplicates(self, *columns: np.ndarray) -> np.ndarray:
        """The mask of the objects that equal an earlier object of their image in all `columns`."""
        table = np.column_stack([self.image_indices, *columns])
        row_bytes = np.ascontiguousarray(table).view(f"V{table.itemsize * table.shape[1]}")
        is_duplicate = np.ones(len(table), bool)
        is_duplicate[np.unique(row_bytes, return_index=True)[1]] = False
        return is_duplicate

    def reconcile_image_sizes(self, points: np.ndarray) -> np.ndarray:
        """Rotates `points` (N, K, 2) in place where the annotation tool ignored an EXIF rotation.

        Returns the mask of the rotated objects, and reports other differences from the stated sizes.
        """
        is_rotated = np.zeros(len(points), bool)
        mismatches = []
        for image_index, (entry, image) in enumerate(zip(self.entries, self.metadata)):
            size = (image.width, image.height)
            if entry.size in (None, size):
                continue
            if entry.size == size[::-1] and image.orientation in _MIRRORED_AXES:
                rows = slice(*np.searchsorted(self.image_indices, [image_index, image_index + 1]))
                is_rotated[rows] = True
                points[rows] = points[rows][..., [1, 0]]
                for axis in _MIRRORED_AXES[image.orientation]:
                    points[rows, :, axis] = size[axis] - points[rows, :, axis]
            else:
                mismatches.append(
                    f"{entry.image} is {image.width} × {image.height} px, but its annotations state {entry.size}"
                )
        # A few mismatches are errors in the files. If most differ, the images were resized without their annotations.
        if 2 * len(mismatches) > len(self.entries):
            raise DataError(f"{mismatches[0]}; use the images that were annotated, or scale the annotations to match")
        if mismatches:
            self.repairs.setdefault(RESIZED, []).extend(mismatches)
        return is_rotated
