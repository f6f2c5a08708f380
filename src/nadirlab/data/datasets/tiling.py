"""The windows that an image is split into, and the clipping of objects to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nadirlab.boxes.geometry import compute_corners, get_sizes, is_oriented
from nadirlab.boxes.polygons import clip_boxes
from nadirlab.data.dataset import Dataset, Sample
from nadirlab.data.imagery.image_ops import round_up_to_stride
from nadirlab.errors import ConfigError
from nadirlab.structures import DIFFICULT

DEFAULT_TILE_SIDE = 1024
MAX_UNTILED_SIDE = 4096  # by default, a dataset is tiled only if an image is longer than this
MAX_OVERLAP_RATIO = 0.75
MAX_UNTILED_OVERLAP_RATIO = 0.5
# An object with a smaller visible fraction is ignored: it is neither a usable target nor background.
MIN_VISIBLE_FRACTION = 0.3


@dataclass(frozen=True)
class Tiling:
    tile: int  # the side, in scene pixels
    overlap: int
    scales: Sequence[float] = (1.0,)  # at 0.5 the scene is halved first, so a tile covers twice the side

    def generate_windows(self, width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
        """The result of `WindowLayout.generate_windows` for `imgsz` equal to `tile`."""
        return WindowLayout(self.tile, self.overlap / self.tile, self).generate_windows(
            (width, height), [self.tile] * 2
        )


@dataclass(frozen=True)
class WindowLayout:
    """Generates the windows of training, validation, evaluation and prediction."""

    imgsz: int
    overlap_ratio: float  # as a fraction of `imgsz`
    tiling: Tiling | None = None
    # In network pixels. If set, the fewest windows of at most this side are spaced evenly, in place of `imgsz` tiles.
    max_side: int | None = None

    def generate_windows(self, image_size: Sequence[int], span: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
        """Windows (T, 4), xyxy, and the size (T, 2) that each is resized to, so that `span` pixels become `imgsz`.

        `image_size` and `span` are (x, y). The last window of each row and column ends at the edge of the image.
        """
        windows, sizes = [], []
        for scale in self.tiling.scales if self.tiling else [1]:
            x_starts, width, resized_width = self._split_axis(image_size[0], span[0], scale)
            y_starts, height, resized_height = self._split_axis(image_size[1], span[1], scale)
            windows += [(x, y, x + width, y + height) for y in y_starts for x in x_starts]
            sizes += [(resized_width, resized_height)] * (len(x_starts) * len(y_starts))
        return np.array(windows, np.int64), np.array(sizes, np.int64)

    def _split_axis(self, length: int, span: float, scale: float) -> tuple[list[int], int, int]:
        """The starts and the extent of the windows in image pixels, and their extent in network pixels."""
        scaled_span = max(round(span / scale), 1)
        if self.max_side is None:
            extent = min(scaled_span, length)
            step = round((span - round(self.overlap_ratio * span)) / scale)
        else:
            extent, step = self._balance_windows(length, self.imgsz / scaled_span, self.max_side)
        starts = [*range(0, length - extent, max(step, 1)), length - extent]
        resized_extent = max(round(extent * self.imgsz / scaled_span), 1)
        return starts, extent, min(resized_extent, self.max_side or self.imgsz)

    def _balance_windows(self, length: int, zoom: float, max_side: int) -> tuple[int, int]:
        """The extent and the step of the windows, in image pixels."""
        overlap = min(self.overlap_ratio * self.imgsz, MAX_OVERLAP_RATIO * max_side)
        window_count = math.ceil((round(length * zoom) - overlap) / (max_side - overlap))
        if window_count <= 1:
            return length, length
        side = min(round_up_to_stride((length * zoom + (window_count - 1) * overlap) / window_count), max_side)
        extent = min(max(round(side / zoom), 1), length)
        return extent, math.ceil((length - extent) / (window_count - 1))


def compute_overlap_ratio(tiling: Tiling | None, overlap: int, max_training_side: int) -> float:
    """`overlap` (data.overlap) as a fraction of a window. Without tiling, it applies to images that need windows."""
    return tiling.overlap / tiling.tile if tiling else min(overlap / max_training_side, MAX_UNTILED_OVERLAP_RATIO)


def choose_tiling(dataset: Dataset, tile: int | None, overlap: int, scales: Sequence[float]) -> Tiling | None:
    """None if whole images are used: with `tile` 0, or if every image fits in one tile."""
    max_side = max(sample.metadata.long_side for samples in dataset.splits.values() for sample in samples)
    is_rescaled = list(scales) != [1]
    if tile is None:
        tile = DEFAULT_TILE_SIDE if dataset.format == "dota" or max_side > MAX_UNTILED_SIDE or is_rescaled else 0
    if tile and overlap > MAX_OVERLAP_RATIO * tile:
        raise ConfigError(f"data.overlap={overlap} is more than three quarters of a {tile} px tile; lower it")
    if not tile and is_rescaled:
        raise ConfigError("data.scales applies to tiles, but data.tile=0 disables tiling; remove one of them")
    return Tiling(tile, overlap, list(scales)) if tile and (max_side > tile or is_rescaled) else None


def clip_objects(sample: Sample, window: np.ndarray) -> Sample:
    """`sample` with only the objects in `window` (xyxy), clipped and in window coordinates.

    An oriented box that is cut bounds its visible part in its own axes, and its corners replace its quadrilateral.
    """
    origin, end = window.astype(np.float32).reshape(2, 2)
    boxes, polygons = torch.from_numpy(sample.boxes), sample.polygons
    if is_oriented(boxes):
        # A box is within half its diagonal, and so within its longer side, of its center.
        centers, radii = sample.boxes[:, :2], sample.boxes[:, 2:4].max(1, keepdims=True)
        indices = np.flatnonzero(((centers + radii > origin) & (centers - radii < end)).all(1))
        clipped, fractions = clip_boxes(boxes[indices].double(), torch.tensor(window, dtype=torch.float64))
        sizes, offset = sample.boxes[indices, 2:4], np.pad(origin, (0, 3))
        visible_areas, clipped_boxes = fractions.numpy() * sizes.prod(1), clipped.float().numpy()
        if polygons is not None:
            is_cut = (fractions < 1).numpy()[:, None, None]
            polygons = np.where(is_cut, compute_corners(clipped).float().numpy(), polygons[indices]) - origin
    else:
        indices = np.flatnonzero(((sample.boxes[:, 2:] > origin) & (sample.boxes[:, :2] < end)).all(1))
        sizes, offset = get_sizes(boxes[indices]).numpy(), np.tile(origin, 2)
        clipped_boxes = sample.boxes[indices].clip(offset, np.tile(end, 2))
        visible_areas = (clipped_boxes[:, 2:] - clipped_boxes[:, :2]).prod(1)
    # The size is capped at the window's, since a larger object would otherwise be ignored in every tile.
    full_areas, ignore = np.minimum(sizes, end - origin).prod(1), sample.ignore[indices]
    ignore[(visible_areas < MIN_VISIBLE_FRACTION * full_areas) & (ignore == 0)] = DIFFICULT
    kept = np.flatnonzero(visible_areas)
    objects = clipped_boxes[kept] - offset, sample.labels[indices][kept], ignore[kept]
    return Sample(sample.path, sample.metadata, *objects, polygons=None if polygons is None else polygons[kept])
