"""Grids of images with their boxes."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from nadirlab.boxes.geometry import compute_corners
from nadirlab.data.imagery.image_ops import pad_image, resize_image, to_rgb
from nadirlab.data.text_rendering import draw_text
from nadirlab.structures import ANY_CLASS, Instances

CELL_SIDE = 448
CELL_SPACING = 4
TITLE_HEIGHT = 28
TITLE_ORIGIN = (6, 20)
TITLE_FONT_SIZE = 16
LABEL_FONT_SIZE = 12
LABEL_OFFSET = 3
MAX_LABELED_BOXES = 12  # with more boxes, only the first of each class is labeled
WHITE = (255, 255, 255)
# Okabe and Ito's colorblind-safe palette.
PALETTE = [(230, 159, 0), (86, 180, 233), (0, 158, 115), (240, 228, 66), (0, 114, 178), (213, 94, 0), (204, 121, 167)]


def draw_image_grid(
    annotated_images: Sequence[tuple[np.ndarray, Instances]], classes: Sequence[str], title: str
) -> np.ndarray:
    """Images are uint8 (H, W, bands), with boxes in their pixels. Returns an RGB image."""
    cells = [_draw_cell(image, instances, classes) for image, instances in annotated_images]
    column_count = math.ceil(math.sqrt(len(cells)))
    cell_width = max(cell.shape[1] for cell in cells) + CELL_SPACING
    cell_height = max(cell.shape[0] for cell in cells) + CELL_SPACING
    cells = [pad_image(cell, cell_width, cell_height)[0] for cell in cells]
    cells += [np.zeros_like(cells[0])] * (-len(cells) % column_count)
    rows = [np.hstack(cells[start : start + column_count]) for start in range(0, len(cells), column_count)]
    title_bar = np.zeros((TITLE_HEIGHT, column_count * cell_width, 3), np.uint8)
    draw_text(title_bar, title, TITLE_ORIGIN, TITLE_FONT_SIZE, WHITE)
    return np.vstack([title_bar, *rows])


def _draw_cell(image: np.ndarray, instances: Instances, classes: Sequence[str]) -> np.ndarray:
    scale = CELL_SIDE / max(image.shape[:2])
    cell = resize_image(to_rgb(image), (math.ceil(image.shape[1] * scale), math.ceil(image.shape[0] * scale)))
    polygons = (compute_corners(instances.boxes) * scale).round().int().numpy()
    drawn_labels = set()
    for polygon, label in zip(polygons, instances.labels.tolist()):
        color = WHITE if label == ANY_CLASS else PALETTE[label % len(PALETTE)]
        cv2.polylines(cell, [polygon], True, color)
        left, top = polygon.min(0).tolist()
        if label not in drawn_labels or len(instances) <= MAX_LABELED_BOXES:
            name = "ignored" if label == ANY_CLASS else classes[label]
            draw_text(cell, name, (left, max(top - LABEL_OFFSET, LABEL_FONT_SIZE)), LABEL_FONT_SIZE, color)
        drawn_labels.add(label)
    return cell
