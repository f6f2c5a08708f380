"""Training crops. Overhead images are mostly background, so a crop is a collage of patches around objects."""

from dataclasses import dataclass

import numpy as np

from nadirlab.boxes.geometry import compute_bounds, get_centers, get_sizes, rotate_vectors
from nadirlab.config.schema import AugmentationConfig
from nadirlab.data.array_geometry import call_with_arrays
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.imagery.image_ops import round_up_to_stride
from nadirlab.data.transforms.canvas_plan import Patches, Table, clip_to_tiles, sample_angles, sample_scales

MIN_CROP = 128
MIN_PATCH = 40  # five cells of P3
MIN_EXTENT = 8  # bounds the number of patches that a tile of a few pixels causes
CONTEXT_RATIO = 1.5  # a patch's minimum side over its object's
PACKING_DENSITY = 0.5  # the share of a collage that the patches' minimum areas can be relied on to fill
FILLER_DRAWS = 4


@dataclass(frozen=True)
class FocusPoints(Table):
    """What patches are centered on: objects, or background points of size 0."""

    tiles: np.ndarray  # (N,)
    centers: np.ndarray  # (N, 2), tile pixels
    scales: np.ndarray  # (N,)
    angles: np.ndarray  # (N,), by which the tile is rotated
    sizes: np.ndarray  # (N, 2), canvas pixels, along the canvas's axes


class CropSampler:
    """Plans canvases of up to three sizes. Each object belongs to the smallest tier whose canvas holds it in context.

    An object is drawn with weight (its class's count)^-rarity, whatever its tier.
    """

    def __init__(self, tiles: TileDataset, augmentation: AugmentationConfig) -> None:
        self.tiles, self.augmentation = tiles, augmentation
        is_target = tiles.ignore == 0
        self.box_tiles = tiles.box_tile_indices[is_target]
        self.boxes = tiles.resized_boxes[is_target]
        labels = tiles.labels[is_target]
        weights = np.bincount(labels)[labels] ** -float(augmentation.rarity)
        # The tiers depend on the data alone, so one fixed draw stands for the rotations of each box.
        angles = sample_angles(augmentation.rotation, len(labels), np.random.default_rng(0))
        box_sizes = _compute_rotated_sizes(self.boxes, angles)
        long_sides = box_sizes.max(1)

        median_side, large_side = np.quantile(long_sides, [0.5, 0.95])
        self.min_patch = max(round(CONTEXT_RATIO * median_side), MIN_PATCH)
        smallest = augmentation.crop or min(
            max(round_up_to_stride(2 * large_side), MIN_CROP), round_up_to_stride(tiles.sizes.max(0).min())
        )
        largest = round_up_to_stride(min(CONTEXT_RATIO * long_sides.max(), tiles.sizes.max()))
        middle = round_up_to_stride(np.sqrt(smallest * largest)) if largest > 2 * smallest else smallest
        self.sides = np.unique([smallest, middle, max(largest, smallest)])
        tiers = np.searchsorted(self.sides, CONTEXT_RATIO * long_sides).clip(max=len(self.sides) - 1)
        self.tier_boxes = [np.flatnonzero(tiers == tier) for tier in range(len(self.sides))]
        self.tier_cumulative_weights = [weights[members].cumsum() for members in self.tier_boxes]

        # Per focus point: the probability of each tier, and the mean canvas area that is used.
        box_probabilities = augmentation.crop_on_object * weights / weights.sum()
        background_probability = 1 - augmentation.crop_on_object
        probabilities = np.bincount(tiers, box_probabilities, len(self.sides))
        probabilities[0] += background_probability
        patch_areas = np.minimum(np.maximum(CONTEXT_RATIO * box_sizes, self.min_patch), self.sides[tiers, None]).prod(1)
        areas = np.bincount(tiers, box_probabilities * patch_areas, len(self.sides)) / PACKING_DENSITY
        areas[0] += background_probability * min(self.min_patch, smallest) ** 2 / PACKING_DENSITY
        self.background_share = background_probability / probabilities[0] if len(self.tier_boxes[0]) else 1
        self.small_patch_area = areas[0] / probabilities[0] if probabilities[0] else self.min_patch**2
        # A large object takes a canvas of its tier. Small ones fill the rest of it, and canvases of tier 0.
        canvas_areas = probabilities * self.sides**2
        areas = np.minimum(areas, canvas_areas)
        collage_area = max(areas.sum() - canvas_areas[1:].sum(), 0)
        canvas_areas[0] += augmentation.collage * (collage_area - canvas_areas[0])
        self.pixel_shares = canvas_areas / canvas_areas.sum()

    def sample_patches(self, tier: int, canvas_count: int, rng: np.random.Generator) -> Patches:
        """Fills all open windows at once; what their focus points do not need opens the next round's windows."""
        side = int(self.sides[tier])
        is_collage = rng.random(canvas_count) < self.augmentation.collage
        canvases = rng.permutation(canvas_count)  # windows get points by size, and batches must not be sorted by it
        windows = np.tile([[0, 0], [side, side]], (canvas_count, 1, 1))
        rounds: list[Patches] = []
        queue = None
        while len(windows):
            window_sizes = windows[:, 1] - windows[:, 0]
            if tier and not rounds:
                points = self._sample_points(tier, canvas_count, rng)
            else:
                if queue is None:
                    counts = np.where(is_collage[canvases], window_sizes.prod(1) / self.small_patch_area, 1)
                    queue = self._sample_points(0, round(counts.sum()), rng)
                points, queue = self._match_points(queue, window_sizes, rng)
            required = np.where(is_collage[canvases, None], self._get_patch_sizes(points), side)
            extents = np.maximum(points.scales[:, None] * self.tiles.sizes[points.tiles], MIN_EXTENT).astype(int)
            remainders, parents = self._cut_windows(windows, required, extents, rng)
            origins = self._position_tiles(points, windows, rng)
            layers = np.zeros_like(canvases)
            rounds.append(Patches(canvases, layers, points.tiles, points.scales, origins, windows, points.angles))
            windows, canvases = remainders, canvases[parents]
        return clip_to_tiles(Patches.concatenate(rounds), self.tiles.sizes)

    def _sample_points(self, tier: int, count: int, rng: np.random.Generator, background: bool = False) -> FocusPoints:
        tiles = rng.choice(self.tiles.nonempty_indices, count)
        centers, sizes = rng.random((count, 2)) * self.tiles.sizes[tiles], np.zeros((count, 2))
        angles = sample_angles(self.augmentation.rotation, count, rng)
        background_share = 1 if background else 0 if tier else self.background_share
        rows = np.flatnonzero(rng.random(count) >= background_share)
        if len(rows):
            cumulative = self.tier_cumulative_weights[tier]
            indices = self.tier_boxes[tier][np.searchsorted(cumulative, rng.random(len(rows)) * cumulative[-1])]
            tiles[rows], centers[rows] = self.box_tiles[indices], call_with_arrays(get_centers, self.boxes[indices])
            sizes[rows] = _compute_rotated_sizes(self.boxes[indices], angles[rows])
        scales = np.minimum(sample_scales(self.augmentation.scale, count, rng), self.sides[tier] / sizes.max(1).clip(1))
        return FocusPoints(tiles, centers, scales, angles, sizes * scales[:, None])

    def _get_patch_sizes(self, points: FocusPoints) -> np.ndarray:
        return np.maximum(CONTEXT_RATIO * points.sizes, self.min_patch)

    def _match_points(
        self, queue: FocusPoints, window_sizes: np.ndarray, rng: np.random.Generator
    ) -> tuple[FocusPoints, FocusPoints]:
        """Give each window the largest queued point that fits, or else a filler. Also returns the rest of the queue.

        Drawing again whenever a point does not fit would undersample the larger objects.
        """
        required = self._get_patch_sizes(queue).max(1).clip(max=self.sides[0])
        queue_order = np.argsort(-required, kind="stable")
        window_order = np.argsort(-window_sizes.min(1), kind="stable")
        first_fits = np.searchsorted(-required[queue_order], -window_sizes.min(1)[window_order])
        ranks = np.arange(len(window_order))
        positions = ranks + np.maximum.accumulate(first_fits - ranks)
        matched = queue_order[positions[positions < len(queue)]]
        fillers = self._sample_fillers(window_sizes[window_order[len(matched) :]], rng)
        points = FocusPoints.concatenate([queue[matched], fillers])[window_order.argsort()]
        return points, queue[np.delete(np.arange(len(queue)), matched)]

    def _sample_fillers(self, window_sizes: np.ndarray, rng: np.random.Generator) -> FocusPoints:
        """For each window, the first of a few draws that fits, or else a background point."""
        count = len(window_sizes)
        draws = [self._sample_points(0, FILLER_DRAWS * count, rng), self._sample_points(0, count, rng, True)]
        points = FocusPoints.concatenate(draws)
        fits = (points.sizes.reshape(FILLER_DRAWS + 1, count, 2) <= window_sizes).all(2)
        return points[fits.argmax(0) * count + np.arange(count)]

    def _cut_windows(
        self, windows: np.ndarray, required: np.ndarray, extents: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Shrink `windows` (N, 2, 2) in place, until they lie within `extents` and no patch fits beside `required`.

        Returns the parts cut off, and the index of each one's window.
        """
        required = np.ceil(np.minimum(required, extents)).astype(int)
        remainders, parents, rows = [], [], np.arange(len(windows))
        while len(rows):
            sizes = windows[rows, 1] - windows[rows, 0]
            can_cut = (sizes >= required[rows] + self.min_patch) | (sizes > extents[rows])
            axes = (can_cut * (sizes / required[rows] + 1e-3 * rng.random(sizes.shape))).argmax(1)
            rows, axes = rows[can_cut.any(1)], axes[can_cut.any(1)]
            low = required[rows, axes]
            high = (windows[rows, 1, axes] - windows[rows, 0, axes] - self.min_patch).clip(low, extents[rows, axes])
            lengths, ends = rng.integers(low, high + 1), rng.integers(2, size=len(rows))
            cuts = windows[rows, ends, axes] + (1 - 2 * ends) * lengths
            remainders.append(windows[rows])
            parents.append(rows)
            remainders[-1][np.arange(len(rows)), ends, axes] = windows[rows, 1 - ends, axes] = cuts
        return np.concatenate(remainders), np.concatenate(parents)

    def _position_tiles(self, points: FocusPoints, windows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Origins (N, 2) that put each object at a random position in its window, and fill the window."""
        sizes, scales = windows[:, 1] - windows[:, 0], points.scales[:, None]
        positions = sizes / 2 + rng.uniform(-0.5, 0.5, sizes.shape) * (sizes - points.sizes).clip(0)
        slack = sizes - scales * self.tiles.sizes[points.tiles]
        origins = (positions - scales * points.centers).clip(slack.clip(max=0), slack.clip(0))
        if len(rows := np.flatnonzero(points.angles)):
            origins[rows] = self._position_rotated_tiles(points[rows], sizes[rows], positions[rows])
        return windows[:, 0] + origins

    def _position_rotated_tiles(self, points: FocusPoints, sizes: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Origins relative to windows of `sizes`. A window leaves its tile only as far as its object requires."""

        def rotate_points(vectors: np.ndarray, direction: int) -> np.ndarray:
            return call_with_arrays(rotate_vectors, vectors, direction * points.angles)

        scales = points.scales[:, None]
        tile_sizes, centers = scales * self.tiles.sizes[points.tiles], scales * points.centers
        margins = (
            np.minimum(_compute_rotated_sizes(np.c_[sizes, sizes, np.zeros(len(sizes))], points.angles), tile_sizes) / 2
        )
        window_centers = (centers + rotate_points(sizes / 2 - positions, -1)).clip(margins, tile_sizes - margins)
        max_offsets = (sizes - points.sizes).clip(0) / 2
        offsets = rotate_points(centers - window_centers, 1).clip(-max_offsets, max_offsets)
        return sizes / 2 + offsets - rotate_points(centers, 1)


def _compute_rotated_sizes(boxes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """The sizes (N, 2) of the bounds of `boxes`. Oriented boxes are first rotated by `angles`."""
    if angles.any():
        boxes = np.c_[boxes[:, :4], boxes[:, 4] + angles]
    return call_with_arrays(lambda tensor: get_sizes(compute_bounds(tensor)), boxes)
