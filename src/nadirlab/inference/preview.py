"""A downscaled image of a scene, with its detections and a legend."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from nadirlab.data.imagery.image_ops import to_rgb
from nadirlab.data.imagery.output_mark import build_output_exif
from nadirlab.data.text_rendering import draw_text, measure_text_width
from nadirlab.data.visualization import PALETTE
from nadirlab.inference.measurements import get_pixel_corners
from nadirlab.inference.sources import Scene
from nadirlab.structures import Instances

MIN_SIDE = 640
MAX_SIDE = 4096
THICK_LINE_SIDE = 2048  # a larger preview has 2 px boxes
BLOCK_SIDE = 512  # a large scene is read in blocks, so that memory does not depend on its size
LEGEND_LINE_HEIGHT = 22
LEGEND_BASELINE = 16
LEGEND_MARGIN = 6
LEGEND_SPACING = 18
LEGEND_FONT_SIZE = 14


def draw_preview(scene: Scene, instances: Instances, classes: Sequence[str]) -> Image.Image:
    zoom = np.clip(scene.size.max(), MIN_SIDE, MAX_SIDE) / scene.size.max()
    image = _read_overview(scene, zoom)
    labels = instances.labels.tolist()
    thickness = 2 if max(image.shape) > THICK_LINE_SIDE else 1
    for corners, label in zip((get_pixel_corners(instances) * zoom).round().astype(np.int32), labels):
        cv2.polylines(image, [corners], True, PALETTE[label % len(PALETTE)], thickness)
    legend = _draw_legend(image.shape[1], classes, np.bincount(labels).tolist())
    return Image.fromarray(np.vstack([image, legend]))


def save_preview(path: Path, preview: Image.Image) -> None:
    preview.save(path, exif=build_output_exif(), quality=90, compress_level=1)


def _read_overview(scene: Scene, zoom: float) -> np.ndarray:
    size = np.maximum(np.round(scene.size * zoom), 1).astype(int)
    width, height = size
    step = BLOCK_SIDE if zoom < 1 else MAX_SIDE
    origins = np.array([(x, y) for y, x in product(range(0, height, step), range(0, width, step))])
    blocks = np.c_[origins, np.minimum(origins + step, size)]
    windows = np.round(blocks * np.tile(scene.size / size, 2)).astype(int)
    tiles = scene.preprocessor.read_windows(scene.sample, windows, blocks[:, 2:] - origins)
    image = np.empty((height, width, 3), np.uint8)
    for (left, top, right, bottom), tile in zip(blocks, tiles, strict=True):
        image[top:bottom, left:right] = to_rgb(tile)
    return image


def _draw_legend(width: int, classes: Sequence[str], counts: Sequence[int]) -> np.ndarray:
    lines = [np.zeros((LEGEND_LINE_HEIGHT, width, 3), np.uint8)]
    x = LEGEND_MARGIN
    for label in np.flatnonzero(counts).tolist():
        text = f"{classes[label]} {counts[label]:,}"
        entry_width = measure_text_width(text, LEGEND_FONT_SIZE) + LEGEND_SPACING
        if x > LEGEND_MARGIN and x + entry_width > width:
            lines.append(np.zeros_like(lines[0]))
            x = LEGEND_MARGIN
        draw_text(lines[-1], text, (x, LEGEND_BASELINE), LEGEND_FONT_SIZE, PALETTE[label % len(PALETTE)])
        x += entry_width
    return np.vstack(lines)
