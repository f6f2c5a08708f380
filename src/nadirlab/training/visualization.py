"""The two images that each run saves: a training batch, and detections on some validation images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from nadirlab.data.datasets.batch_dataset import TrainingBatches
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.imagery.image_ops import to_rgb, write_image
from nadirlab.data.visualization import draw_image_grid
from nadirlab.structures import Instances

IMAGE_COUNT = 9


@dataclass(frozen=True)
class AnnotatedImage:
    pixels: np.ndarray  # (H, W, 3)
    ground_truth: Instances
    detections: Instances


def draw_batch(path: Path, batches: TrainingBatches, classes: Sequence[str], caption: str) -> None:
    pixels, targets = batches.load_batch(0, 0)
    parts = [targets] if targets.ignored is None else [targets, targets.ignored]
    instances = Instances(torch.cat([part.boxes for part in parts]), torch.cat([part.labels for part in parts]))
    image_indices = torch.cat([part.images for part in parts])
    images = [(image.numpy(), instances[image_indices == index]) for index, image in enumerate(pixels[:IMAGE_COUNT])]
    write_image(path, draw_image_grid(images, classes, f"{caption}: the first training batch"))


def select_annotated_images(
    tiles: TileDataset, predictions: Sequence[Instances], confidence: float
) -> list[AnnotatedImage]:
    """Evenly spaced tiles, with their detections at or above `confidence`."""
    images = []
    for index in range(0, len(tiles), max(len(tiles) // IMAGE_COUNT, 1))[:IMAGE_COUNT]:
        objects = tiles.get_object_range(index)
        instances = Instances(torch.from_numpy(tiles.resized_boxes[objects]), torch.from_numpy(tiles.labels[objects]))
        ground_truth = instances[torch.from_numpy(tiles.ignore[objects] == 0)]
        boxes = torch.from_numpy(tiles.resize_boxes(predictions[index].boxes.numpy(), index))
        detections = replace(predictions[index], boxes=boxes)
        assert detections.scores is not None
        pixels = to_rgb(tiles.read_pixels(index))
        images.append(AnnotatedImage(pixels, ground_truth, detections[detections.scores >= confidence]))
    return images


def draw_predictions(path: Path, images: Sequence[AnnotatedImage], classes: Sequence[str], caption: str) -> None:
    write_image(path, draw_image_grid([(image.pixels, image.detections) for image in images], classes, caption))
