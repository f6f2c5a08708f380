"""Renders planned canvases with OpenCV."""

from functools import partial

import cv2
import numpy as np

from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.imagery.image_ops import map_channel_chunks
from nadirlab.data.transforms.canvas_plan import CanvasPlan
from nadirlab.data.transforms.color_jitter import scale_hsv
from nadirlab.structures import PADDING_VALUE

KERNEL_RADIUS = 2  # of cubic interpolation
MASK_FLAGS = cv2.WARP_INVERSE_MAP | cv2.INTER_NEAREST


def render_on_host(tiles: TileDataset, plan: CanvasPlan) -> np.ndarray:
    """uint8 (N, height, width, bands)."""
    (width, height), patches = plan.output_size, plan.patches
    regions, matrices = plan.compute_warps()
    # Only the rows that a patch samples are read.
    sources, tile_sizes = patches.compute_source_bounds(), tiles.sizes[patches.tiles]
    row_ranges = np.floor(sources[..., 1]).astype(int) + np.array([-KERNEL_RADIUS, KERNEL_RADIUS + 1])
    row_ranges = row_ranges.clip([0, 1], tile_sizes[:, 1:] - [1, 0])
    needs_mask = (patches.angles != 0) & ((sources[:, 0] < 0) | (sources[:, 1] > tile_sizes)).any(1)
    matrices[:, 1, 2] -= row_ranges[:, 0]
    flags = cv2.WARP_INVERSE_MAP | (cv2.INTER_CUBIC if plan.is_cubic else cv2.INTER_LINEAR)
    warp = partial(cv2.warpAffine, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    columns = patches.layers, patches.tiles, regions, row_ranges, needs_mask
    rows = list(zip(*(column.tolist() for column in columns), matrices))

    output, starts = np.empty((len(plan), height, width, tiles.band_count), np.uint8), plan.patch_starts
    for index, (canvas, weight, gains) in enumerate(zip(output, plan.styles.mixup_weights, plan.styles.hsv_gains)):
        canvas.fill(round(PADDING_VALUE * gains[2]))  # jittering patches, not canvases, skips the padding
        layers = [canvas, canvas.copy()] if weight < 1 else [canvas]
        for layer, tile, region, row_range, is_masked, matrix in rows[starts[index] : starts[index + 1]]:
            left, top, right, bottom = region
            source, size = tiles.read_pixels(tile, *row_range), (right - left, bottom - top)
            patch = scale_hsv(map_channel_chunks(partial(warp, M=matrix, dsize=size), source), gains)
            destination = layers[layer][top:bottom, left:right]
            if is_masked:
                mask = cv2.warpAffine(np.ones(source.shape[:2], np.uint8), matrix, size, flags=MASK_FLAGS)
                cv2.copyTo(patch, mask, destination)
            else:
                destination[:] = patch
        if weight < 1:
            flat = canvas.reshape(height, -1)
            cv2.addWeighted(flat, weight, layers[1].reshape(height, -1), 1 - weight, 0, flat)
    return output
