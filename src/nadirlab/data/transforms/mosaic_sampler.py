"""Mosaics and single whole images, as the YOLO recipes draw them."""

import numpy as np

from nadirlab.boxes.geometry import rotate_vectors
from nadirlab.config.schema import AugmentationConfig
from nadirlab.data.array_geometry import call_with_arrays
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.transforms.canvas_plan import Patches, clip_to_tiles, sample_angles, sample_scales

QUADRANTS = np.array([(1, 1), (0, 1), (1, 0), (0, 0)])  # 1 where the tile lies before the junction
MIXUP_BETA = 32


def sample_mosaics(
    tiles: TileDataset,
    indices: np.ndarray,
    size: tuple[int, int],
    augmentation: AugmentationConfig,
    mosaic_probability: float,
    rng: np.random.Generator,
) -> tuple[Patches, np.ndarray]:
    """One canvas of `size` for each tile in `indices`. Returns the patches and each canvas's mixup weight."""
    canvas_size, bounds = np.array(size), np.array([(0, 0), size])

    def sample_centers(count: int) -> np.ndarray:
        return canvas_size * (0.5 + rng.uniform(-1, 1, (count, 2)) * augmentation.translate)

    def sample_single_images(canvases: np.ndarray) -> Patches:
        scales = sample_scales(augmentation.scale, len(canvases), rng)
        angles = sample_angles(augmentation.rotation, len(canvases), rng)
        half_sizes = scales[:, None] * tiles.sizes[indices[canvases]] / 2
        origins = sample_centers(len(canvases)) - call_with_arrays(rotate_vectors, half_sizes, angles)
        regions = np.tile(bounds, (len(canvases), 1, 1))
        return Patches(canvases, np.zeros_like(canvases), indices[canvases], scales, origins, regions, angles)

    def sample_layer(canvases: np.ndarray, first_tiles: np.ndarray, layer: int) -> Patches:
        """Four tiles meet at a random junction of a mosaic twice the canvas's size, which is warped as a whole."""
        count = len(canvases)
        members = rng.permuted(np.c_[first_tiles, rng.choice(tiles.nonempty_indices, (count, 3))], axis=1)
        scales, centers = sample_scales(augmentation.scale, count, rng)[:, None, None], sample_centers(count)[:, None]
        junctions = rng.uniform(-0.5, 0.5, (count, 1, 2)) * canvas_size
        angles = sample_angles(augmentation.rotation, count, rng)
        offsets = scales * (junctions - tiles.sizes[members] * QUADRANTS)
        origins = centers + call_with_arrays(rotate_vectors, offsets, angles[:, None])
        extents = (centers + scales * canvas_size * np.array([[-1], [1]])).clip(0, canvas_size)
        return Patches(
            canvases.repeat(4),
            np.full(4 * count, layer),
            members.ravel(),
            scales.repeat(4),
            origins.reshape(-1, 2),
            extents.repeat(4, 0),
            angles.repeat(4),
        )

    is_mosaic = rng.random(len(indices)) < mosaic_probability
    mosaics = np.flatnonzero(is_mosaic)
    blended = mosaics[rng.random(len(mosaics)) < augmentation.mixup]
    parts = [
        sample_single_images(np.flatnonzero(~is_mosaic)),
        sample_layer(mosaics, indices[mosaics], 0),
        sample_layer(blended, rng.choice(tiles.nonempty_indices, len(blended)), 1),
    ]
    mixup_weights = np.ones(len(indices))
    mixup_weights[blended] = rng.beta(MIXUP_BETA, MIXUP_BETA, len(blended))
    return clip_to_tiles(Patches.concatenate(parts), tiles.sizes), mixup_weights
