"""The boxes that planned canvases show."""

import math

import numpy as np
import torch

from nadirlab.boxes import geometry
from nadirlab.boxes.polygons import clip_polygons, compute_polygon_areas
from nadirlab.data.array_geometry import call_with_arrays
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.transforms.canvas_plan import BoxTable, CanvasPlan, Patches
from nadirlab.structures import ANY_CLASS

MIN_VISIBLE_FRACTION = 0.1  # of a box's area


class BoxIndex:
    """A split's boxes in tile pixels, sorted by tile and left edge, so that a patch tests only those in its columns."""

    def __init__(self, tiles: TileDataset) -> None:
        tile_indices = tiles.box_tile_indices
        bounds = call_with_arrays(geometry.compute_bounds, tiles.resized_boxes)
        order = np.lexsort((bounds[:, 0], tile_indices))
        self.boxes, self.bounds = tiles.resized_boxes[order], bounds[order]
        self.labels = np.where(tiles.ignore != 0, ANY_CLASS, tiles.labels)[order]
        self.tile_sizes, self.is_oriented = tiles.sizes, tiles.is_oriented
        self.tile_pitch = 2.0 * tiles.sizes.max() + 16
        # The corners of an oriented box may lie far outside its tile, but its key must not lie among another tile's.
        x_ranges = self.bounds[:, ::2].clip(0, self.tile_pitch / 2)
        self.left_keys, right_keys = tile_indices * self.tile_pitch + x_ranges.T
        self.max_right_keys = np.maximum.accumulate(right_keys)

    def transform_boxes(self, plan: CanvasPlan, min_side: float) -> BoxTable:
        """The boxes that the canvases show, clipped to their patches, in output pixels."""
        patch_indices, box_indices = self._find_candidates(plan.patches)
        pairs, labels = plan.patches[patch_indices], self.labels[box_indices]
        clip_boxes = self._clip_oriented_boxes if self.is_oriented else self._clip_aligned_boxes
        boxes, visible_areas, full_sizes = clip_boxes(self.boxes[box_indices], pairs)
        short_sides = call_with_arrays(geometry.get_sizes, boxes).min(1)
        is_visible = visible_areas > MIN_VISIBLE_FRACTION * full_sizes[:, 0] * full_sizes[:, 1]
        kept = np.flatnonzero(np.where(labels == ANY_CLASS, visible_areas > 0, is_visible & (short_sides > min_side)))
        canvases = pairs.canvases[kept]
        flip_boxes = _flip_oriented_boxes if self.is_oriented else CanvasPlan.flip_rectangles
        boxes = flip_boxes(plan, boxes[kept], canvases).astype(np.float32)
        return BoxTable(call_with_arrays(geometry.normalize_boxes, boxes), labels[kept], canvases)

    def _find_candidates(self, patches: Patches) -> tuple[np.ndarray, np.ndarray]:
        """The patch indices and box indices of the pairs that may overlap."""
        sources = patches.compute_source_bounds()
        low_keys, high_keys = patches.tiles * self.tile_pitch + sources[..., 0].clip(0, self.tile_pitch / 2).T
        starts = np.searchsorted(self.max_right_keys, low_keys, "right")
        counts = (np.searchsorted(self.left_keys, high_keys) - starts).clip(0)
        patch_indices = np.repeat(np.arange(len(patches)), counts)
        box_indices = np.arange(len(patch_indices)) + np.repeat(starts + counts - counts.cumsum(), counts)
        tops, bottoms = sources[patch_indices, :, 1].T
        is_in_rows = (self.bounds[box_indices, 3] >= tops) & (self.bounds[box_indices, 1] <= bottoms)
        return patch_indices[is_in_rows], box_indices[is_in_rows]

    def _clip_aligned_boxes(self, boxes: np.ndarray, patches: Patches) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each box's visible part on its patch's canvas, that part's area, and the size (N, 2) of the whole box."""
        complete = boxes.reshape(-1, 2, 2) * patches.scales[:, None, None] + patches.origins[:, None]
        visible = complete.clip(patches.regions[:, :1], patches.regions[:, 1:])
        return visible.reshape(-1, 4), (visible[:, 1] - visible[:, 0]).prod(1), complete[:, 1] - complete[:, 0]

    def _clip_oriented_boxes(self, boxes: np.ndarray, patches: Patches) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `_clip_aligned_boxes`. The visible part is bounded in the box's own axes."""
        polygons = call_with_arrays(geometry.compute_corners, boxes.astype(np.float64))
        if patches.angles.any():  # otherwise each region lies within its tile
            tile_bounds = np.pad(self.tile_sizes[patches.tiles], ((0, 0), (2, 0))).astype(np.float64)
            polygons = call_with_arrays(clip_polygons, polygons, tile_bounds)
        regions = patches.regions.reshape(-1, 4).astype(np.float64)
        visible = clip_polygons(torch.from_numpy(patches.map_to_canvas(polygons)), torch.from_numpy(regions))
        clipped = geometry.bound_points(visible, torch.from_numpy(boxes[:, 4] + patches.angles))
        return clipped.numpy(), compute_polygon_areas(visible).numpy(), boxes[:, 2:4] * patches.scales[:, None]


def _flip_oriented_boxes(plan: CanvasPlan, boxes: np.ndarray, canvases: np.ndarray) -> np.ndarray:
    centers = plan.flip_rectangles(boxes[:, [0, 1, 0, 1]], canvases)[:, :2]
    mirrors_x, mirrors_y, transposes = plan.styles.flips[canvases].T
    angles = np.where(mirrors_x != mirrors_y, -boxes[:, 4], boxes[:, 4])
    return np.c_[centers, boxes[:, 2:4], np.where(transposes, math.pi / 2 - angles, angles)]
