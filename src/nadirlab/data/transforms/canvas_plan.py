"""The geometry of training canvases and their boxes, as arrays. Both renderers draw from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nadirlab.boxes.geometry import compute_corners, rotate_vectors
from nadirlab.data.array_geometry import call_with_arrays


class Table:
    """A dataclass of arrays with one row count."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(table).values() for table in tables))))


@dataclass(frozen=True)
class Patches(Table):
    """Each row draws part of one tile onto one canvas. Coordinates are canvas pixels, before flips.

    A rotated tile may cover only part of its region, and leaves the other pixels as they are.
    """

    canvases: np.ndarray  # (P,)
    layers: np.ndarray  # (P,): 1 for the second mosaic of a mixup, else 0
    tiles: np.ndarray  # (P,)
    scales: np.ndarray  # (P,)
    origins: np.ndarray  # (P, 2), of the tile's top left corner
    regions: np.ndarray  # (P, 2, 2), int: the two corners of the pixels drawn
    angles: np.ndarray  # (P,), radians, clockwise about the origin

    def map_to_canvas(self, points: np.ndarray) -> np.ndarray:
        """(P, K, 2), from tile pixels."""
        offsets = call_with_arrays(rotate_vectors, points * self.scales[:, None, None], self.angles[:, None])
        return self.origins[:, None] + offsets

    def map_to_tile(self, points: np.ndarray) -> np.ndarray:
        """(P, K, 2), from canvas pixels."""
        offsets = (points - self.origins[:, None]) / self.scales[:, None, None]
        return call_with_arrays(rotate_vectors, offsets, -self.angles[:, None])

    def compute_source_bounds(self) -> np.ndarray:
        """(P, 2, 2): the two corners that bound each region in its tile's pixels."""
        corners = self.map_to_tile(call_with_arrays(compute_corners, self.regions.reshape(-1, 4)))
        return np.stack([corners.min(1), corners.max(1)], 1)


@dataclass(frozen=True)
class CanvasStyles(Table):
    mixup_weights: np.ndarray  # (N,), of layer 0
    hsv_gains: np.ndarray  # (N, 3)
    flips: np.ndarray  # (N, 3), bool: mirror x, mirror y, then swap x and y
    transform_seeds: np.ndarray  # (N,), for albumentations
    active_transforms: np.ndarray  # (N, transforms), bool


@dataclass(frozen=True)
class BoxTable(Table):
    boxes: np.ndarray  # (M, 4) or (M, 5), float32
    labels: np.ndarray  # (M,); ANY_CLASS marks a region to ignore
    canvases: np.ndarray  # (M,), ascending


@dataclass(frozen=True)
class CanvasPlan:
    """Canvases of one size. If they are non-square, either all are transposed or none is."""

    size: tuple[int, int]  # width and height, before transposing
    output_size: tuple[int, int]
    is_cubic: bool  # else bilinear
    styles: CanvasStyles
    patches: Patches  # ordered by canvas

    def __len__(self) -> int:
        return len(self.styles)

    @property
    def patch_starts(self) -> np.ndarray:
        """(N + 1,): the index of each canvas's first patch."""
        return np.searchsorted(self.patches.canvases, np.arange(len(self) + 1))

    def select_canvases(self, indices: np.ndarray) -> Self:
        """`indices` must ascend."""
        patches = self.patches[np.isin(self.patches.canvases, indices)]
        patches = replace(patches, canvases=np.searchsorted(indices, patches.canvases))
        return replace(self, styles=self.styles[indices], patches=patches)

    def flip_rectangles(self, rectangles: np.ndarray, canvases: np.ndarray) -> np.ndarray:
        """Corner pairs (N, 2, 2) or (N, 4) on `canvases` → xyxy (N, 4) in the output."""
        flips, rectangles = self.styles.flips[canvases], rectangles.reshape(-1, 2, 2)
        mirrored = np.where(flips[:, None, :2], self.size - rectangles[:, ::-1], rectangles)
        return np.where(flips[:, 2, None, None], mirrored[..., ::-1], mirrored).reshape(-1, 4)

    def compute_warps(self) -> tuple[np.ndarray, np.ndarray]:
        """Each patch's output region (P, 4), xyxy, and the matrix (P, 2, 3) from its pixel indices to the tile's."""
        patches = self.patches
        flips = self.styles.flips[patches.canvases]
        steps = np.where(flips[:, :2], -1, 1) / patches.scales[:, None]
        first_centers = np.where(flips[:, :2], patches.regions[:, 1] - 0.5, patches.regions[:, 0] + 0.5)
        offsets = patches.map_to_tile(first_centers[:, None]) - 0.5
        axes = np.where(flips[:, 2, None, None], np.eye(2)[::-1], np.eye(2))
        columns = call_with_arrays(rotate_vectors, steps[:, None] * axes, -patches.angles[:, None])
        matrices = np.concatenate([columns, offsets], 1).transpose(0, 2, 1).copy()
        return self.flip_rectangles(patches.regions, patches.canvases), matrices


def clip_to_tiles(patches: Patches, tile_sizes: np.ndarray) -> Patches:
    """Shrink each region to the whole pixels within its tile's bounds, drop the empty ones, and order by canvas."""
    corners = patches.map_to_canvas(tile_sizes[patches.tiles, None] * np.array([(0, 0), (1, 0), (1, 1), (0, 1)]))
    extents = np.stack([corners.min(1), corners.max(1)], 1)
    regions = np.rint(extents.clip(patches.regions[:, :1], patches.regions[:, 1:])).astype(np.int64)
    rows = np.flatnonzero((regions[:, 1] > regions[:, 0]).all(1))
    return replace(patches, regions=regions)[rows[patches.canvases[rows].argsort(kind="stable")]]


def sample_scales(jitter: float, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count,), uniform in 1 ± jitter."""
    return 1 + rng.uniform(-1, 1, count) * jitter


def sample_angles(probability: float, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count,), radians: uniform over the circle with `probability`, else 0. At 0, `rng` is not advanced."""
    if not probability:
        return np.zeros(count)
    return rng.uniform(-np.pi, np.pi, count) * (rng.random(count) < probability)
