"""A split as a detector's input: whole images or tiles, preprocessed and resized."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from nadirlab.boxes.geometry import transform_boxes
from nadirlab.code_versions import compute_code_digest
from nadirlab.data.array_geometry import call_with_arrays
from nadirlab.data.dataset import Sample, concatenate_field
from nadirlab.data.datasets.pixel_cache import PixelCache, open_pixel_cache
from nadirlab.data.datasets.tiling import Tiling, WindowLayout, clip_objects, compute_overlap_ratio
from nadirlab.data.imagery.preprocessing import ImagePreprocessor
from nadirlab.data.imagery.resolution import TrainingScale, measure_training_scale
from nadirlab.runs.data_summary import DataSummary, ScaleStatistics
from nadirlab.serialization import compute_digest

PREPROCESSING_CODE = "nadirlab.data.imagery.preprocessing.ImagePreprocessor"


class TileDataset:
    """Each tile is one window of one sample, which may be the whole image.

    Without `scale`, as in training, a full tile or the long side of an untiled image is resized to `imgsz`. With it,
    each image follows the scaling rule, and an untiled image that then exceeds `imgsz` is split with `overlap_ratio`.
    The objects of all tiles are stored in flat arrays, which loader workers share without copying them.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        imgsz: int,
        preprocessor: ImagePreprocessor | None = None,
        tiling: Tiling | None = None,
        scale: TrainingScale | None = None,
        overlap_ratio: float = 0,
    ) -> None:
        self.samples = samples
        self.imgsz = imgsz
        self.tiling = tiling
        self.scale = scale
        self.preprocessor = preprocessor or ImagePreprocessor()
        self.preprocessor.check_samples(samples)
        self.band_count = len(self.preprocessor.bands)

        layout = WindowLayout(imgsz, tiling.overlap / tiling.tile if tiling else overlap_ratio, tiling)
        sample_windows, sample_sizes, objects = [], [], []
        for sample in samples:
            image_size = (sample.metadata.width, sample.metadata.height)
            windows, sizes = layout.generate_windows(image_size, self._compute_span(sample))
            sample_windows.append(windows)
            sample_sizes.append(sizes)
            if tiling or len(windows) > 1:
                objects += [clip_objects(sample, window) for window in windows]
            else:
                objects.append(sample)
        self.windows = np.concatenate(sample_windows)  # (tiles, 4), xyxy, in image pixels
        self.sizes = np.concatenate(sample_sizes)  # (tiles, 2), after resizing
        self.image_indices = np.repeat(np.arange(len(samples)), list(map(len, sample_windows)))
        window_sizes = self.windows[:, 2:] - self.windows[:, :2]
        self.scales = np.tile(self.sizes / window_sizes, 2).astype(np.float32)  # (tiles, 4), factors for boxes

        # Boxes are in window coordinates, before resizing.
        self.boxes, self.labels, self.ignore = (
            concatenate_field(objects, name) for name in ("boxes", "labels", "ignore")
        )
        has_polygons = all(tile.polygons is not None for tile in objects)
        self.polygons = concatenate_field(objects, "polygons") if has_polygons else None
        self.object_starts = np.cumsum([0, *(len(tile.boxes) for tile in objects)])
        self._tile_starts = np.searchsorted(self.image_indices, np.arange(len(samples) + 1))
        self._byte_starts = np.concatenate([[0], (self.band_count * self.sizes.prod(1)).cumsum()])
        self._cache: PixelCache | None = None
        self._cache_keys = np.array([], str)

    def __len__(self) -> int:
        return len(self.windows)

    @property
    def is_oriented(self) -> bool:
        return self.boxes.shape[1] == 5

    @property
    def box_tile_indices(self) -> np.ndarray:
        """The tile index of each row of `boxes`."""
        return np.repeat(np.arange(len(self)), np.diff(self.object_starts))

    @cached_property
    def resized_boxes(self) -> np.ndarray:
        """`boxes` in the pixels of their resized tiles."""
        return self.resize_boxes(self.boxes, self.box_tile_indices)

    def resize_boxes(self, boxes: np.ndarray, indices: np.ndarray | int) -> np.ndarray:
        """Boxes of either kind, from window coordinates to the resized tiles `indices` (one, or one for each box)."""
        return call_with_arrays(transform_boxes, boxes, self.scales[indices, :2], np.zeros(2, np.float32))

    @cached_property
    def nonempty_indices(self) -> np.ndarray:
        """The tiles that contain an object or a pixel that is not no-data."""

        def has_data(index: int) -> bool:
            middle_row = self.sizes[index, 1] // 2  # one row decides for most tiles
            return bool(self.read_pixels(index, middle_row, middle_row + 1).any() or self.read_pixels(index).any())

        is_masked = np.array([self.preprocessor.is_masked(sample) for sample in self.samples])[self.image_indices]
        candidates = np.flatnonzero(is_masked & (np.diff(self.object_starts) == 0))
        return np.setdiff1d(np.arange(len(self)), [index for index in candidates.tolist() if not has_data(index)])

    def get_tile_range(self, image_index: int) -> slice:
        return slice(*self._tile_starts[image_index : image_index + 2])

    def get_object_range(self, index: int) -> slice:
        """The rows of `boxes`, `labels` and `ignore` that belong to tile `index`."""
        return slice(self.object_starts[index], self.object_starts[index + 1])

    def to_samples(self) -> list[Sample]:
        """Each tile as a separate sample, named as in DOTA's devkit."""
        samples = []
        for index, (left, top, right, bottom) in enumerate(self.windows.tolist()):
            scene = self.samples[self.image_indices[index]]
            rows = self.get_object_range(index)
            path = scene.path.with_stem(f"{scene.path.stem}__{max(right - left, bottom - top)}__{left}___{top}")
            metadata = replace(scene.metadata, width=right - left, height=bottom - top)
            objects = self.boxes[rows], self.labels[rows], self.ignore[rows]
            polygons = None if self.polygons is None else self.polygons[rows]
            samples.append(Sample(path, metadata, *objects, polygons=polygons))
        return samples

    def read_pixels(self, index: int, first_row: int = 0, end_row: int | None = None) -> np.ndarray:
        """Rows of tile `index`: uint8 (H, W, bands), read-only."""
        image_index = self.image_indices[index]
        if self._cache is None:
            (image,) = self._decode_tiles(image_index, slice(index, index + 1))
            return image[first_row:end_row]
        width, height = self.sizes[index].tolist()
        image = np.empty((len(range(height)[first_row:end_row]), width, self.band_count), np.uint8)
        tile_offset = self._byte_starts[index] - self._byte_starts[self._tile_starts[image_index]]
        self._cache.read_into(self._cache_keys[image_index], tile_offset + first_row * width * self.band_count, image)
        return image

    def cache_pixels(self, limit_gb: float) -> Self:
        """Decodes each image once, into the pixel cache, unless the split needs more than `limit_gb`.

        A tiled split is cached regardless of the limit, since each tile would otherwise decode its whole scene.
        """
        is_tiled = self.tiling is not None or len(self) > len(self.samples)
        if not is_tiled and self._byte_starts[-1] > limit_gb * 2**30:
            return self
        keys = [self._compute_cache_key(image_index) for image_index in range(len(self.samples))]
        image_indices = {key: image_index for image_index, key in enumerate(keys)}
        byte_counts = np.diff(self._byte_starts[self._tile_starts]).tolist()
        settings_digest = compute_digest(compute_code_digest(PREPROCESSING_CODE), cv2.__version__, self.preprocessor)
        cache = open_pixel_cache(settings_digest, dict(zip(keys, byte_counts)))
        cache.fill_entries(lambda key: self._decode_tiles(image_indices[key], self.get_tile_range(image_indices[key])))
        self._cache = cache
        self._cache_keys = np.array(keys)
        return self

    def _compute_span(self, sample: Sample) -> Sequence[float]:
        if self.scale:
            return self.scale.compute_sample_span(sample).tolist()
        return [self.tiling.tile if self.tiling else sample.metadata.long_side] * 2

    def _compute_cache_key(self, image_index: int) -> str:
        """The metadata includes the digest of the file. Labels do not affect the key."""
        tiles = self.get_tile_range(image_index)
        description = repr(self.samples[image_index].metadata).encode()
        return hashlib.sha256(description + self.windows[tiles].tobytes() + self.sizes[tiles].tobytes()).hexdigest()[
            :32
        ]

    def _decode_tiles(self, image_index: int, tiles: slice) -> Iterator[np.ndarray]:
        return self.preprocessor.read_windows(self.samples[image_index], self.windows[tiles], self.sizes[tiles])


def build_validation_tiles(train: TileDataset, samples: Sequence[Sample], overlap: int) -> TileDataset:
    """`samples` at the scale of `train`. `overlap` is data.overlap."""
    scale = measure_training_scale(train.samples, train.tiling.tile if train.tiling else None)
    overlap_ratio = compute_overlap_ratio(train.tiling, overlap, int(scale.spans[-1]))
    return TileDataset(samples, train.imgsz, train.preprocessor, train.tiling, scale, overlap_ratio)


def build_recorded_tiles(summary: DataSummary, samples: Sequence[Sample], imgsz: int, overlap: int) -> TileDataset:
    """`samples` as the run that recorded `summary` would validate them. `overlap` is data.overlap."""
    tiling = Tiling(summary.tiling.tile, summary.tiling.overlap, summary.tiling.scales) if summary.tiling else None
    overlap_ratio = compute_overlap_ratio(tiling, overlap, summary.image_side)
    preprocessor = ImagePreprocessor(**vars(summary.imagery))
    return TileDataset(samples, imgsz, preprocessor, tiling, get_recorded_scale(summary), overlap_ratio)


def get_recorded_scale(summary: DataSummary) -> TrainingScale:
    # Some records of format 1 have only the longest side of the training images.
    span = summary.tiling.tile if summary.tiling else summary.image_side
    return TrainingScale(**vars(summary.scale or ScaleStatistics([span] * 3)))
