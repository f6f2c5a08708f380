"""Runs a detector on a split, and stores its predictions in image pixels."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from nadirlab.boxes.geometry import get_centers, transform_boxes
from nadirlab.boxes.tile_merge import merge_tiles
from nadirlab.data.dataset import Sample
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.imagery.image_ops import pad_into
from nadirlab.evaluation.box_table import build_columns
from nadirlab.file_io import save_arrays
from nadirlab.structures import Instances, NmsConfig

if TYPE_CHECKING:  # importing the models takes seconds, and evaluating a prediction file needs none
    from nadirlab.models.detector import Detector

YOLO_MARGIN = 16  # YOLO's validation pads each side by half a stride more than the minimum
YOLO_MAX_DETECTIONS = 300
MIN_DETECTION_LIMIT = 1000
MAX_GPU_BATCH_PIXELS = 2**24
GPU_BYTES_PER_PIXEL = 8192  # many times a large model's activations, since several runs may share the device


def build_nms_config(tiles: TileDataset, protocol: str, iou: float) -> NmsConfig:
    """Except under `yolo`, `max_detections` grows with the densest tile, so that it never limits recall."""
    if protocol == "yolo":
        return NmsConfig(iou=iou, max_detections=YOLO_MAX_DETECTIONS)
    max_object_count = int(np.diff(tiles.object_starts).max())
    return NmsConfig(iou=iou, max_detections=max(MIN_DETECTION_LIMIT, 3 * max_object_count))


def choose_batch_size(device: torch.device, size: Sequence[int], minimum: int = 1) -> int:
    """The number of images of `size` (width, height) in a batch: `minimum`, or on a GPU enough to saturate it."""
    if device.type != "cuda":
        return minimum
    pixel_count = torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_PIXEL
    return max(min(pixel_count, MAX_GPU_BATCH_PIXELS) // (size[0] * size[1]), minimum)


@torch.inference_mode()
def detect_objects(
    detector: "Detector",
    images: Sequence[np.ndarray],
    size: Sequence[int],
    nms_config: NmsConfig,
    is_masked: Sequence[bool],
    autocast_dtype: torch.dtype | None = None,
) -> list[Instances]:
    """Pads uint8 `images` (H, W, bands) to `size` (width, height), and returns CPU boxes in each image's pixels.

    Where `is_masked`, boxes centered on no-data are dropped. The network runs in float32 unless `autocast_dtype` is
    given. On a GPU, only the current stream is synchronized.
    """
    device = detector.get_device()
    shape = (len(images), size[1], size[0], images[0].shape[2])
    pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    offsets = [pad_into(image, canvas) for image, canvas in zip(images, pixels.numpy())]
    with torch.autocast(device.type, autocast_dtype, enabled=autocast_dtype is not None):
        outputs = detector.predict(detector.prepare_images(pixels), nms_config)

    # One transfer for the batch. float32 represents class indices exactly.
    columns = []
    for key in ("boxes", "labels", "scores"):
        columns.append(torch.cat([getattr(output, key) for output in outputs]).float())
    table = torch.column_stack(columns).cpu().numpy()
    rows_by_image = np.split(table, np.cumsum([len(output) for output in outputs])[:-1])
    detections = []
    for image, (left, top), rows, has_mask in zip(images, offsets, rows_by_image, is_masked):
        height, width = image.shape[:2]
        boxes = rows[:, :-2]
        if boxes.shape[1] == 4:
            boxes[:] = (boxes - (left, top, left, top)).clip(0, (width, height, width, height))
        else:  # the corners of an oriented label may be outside the image too
            boxes[:, :2] -= (left, top)
        detections.append(unpack_detections(rows[_is_centered_on_data(boxes, image)] if has_mask else rows))
    return detections


def unpack_detections(rows: np.ndarray) -> Instances:
    """`rows` is float32 (N, 6 or 7): the box, the label and the score. The result shares no memory with it."""
    return Instances(*map(torch.from_numpy, (rows[:, :-2].copy(), rows[:, -2].astype(np.int64), rows[:, -1].copy())))


def _is_centered_on_data(boxes: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Mask (N,) of the boxes whose center pixel is not no-data."""
    height, width = image.shape[:2]
    x, y = get_centers(torch.from_numpy(boxes)).numpy().clip(0, (width - 1, height - 1)).astype(int).T
    return image[y, x].any(1)


def merge_tile_predictions(tiles: TileDataset, tile_predictions: Sequence[Instances]) -> list[Instances]:
    """Each sample's detections in image pixels, from the result of `predict_tiles`."""
    origins = torch.from_numpy(tiles.windows[:, :2])
    shifted = [
        replace(output, boxes=transform_boxes(output.boxes, torch.ones(2), origin))
        for output, origin in zip(tile_predictions, origins)
    ]
    tile_ranges = map(tiles.get_tile_range, range(len(tiles.samples)))
    return [merge_tiles(shifted[tile_range], tiles.windows[tile_range]) for tile_range in tile_ranges]


def get_ground_truth(samples: Sequence[Sample]) -> list[Instances]:
    """If any sample has annotated areas, all results have `areas`, with NaN where there is none."""
    has_areas = any(sample.areas is not None for sample in samples)
    ground_truth = []
    for sample in samples:
        boxes, labels, ignore = map(torch.from_numpy, (sample.boxes, sample.labels, sample.ignore))
        areas = np.full(len(boxes), np.nan) if sample.areas is None else sample.areas.astype(np.float64)
        polygons = None if sample.polygons is None else torch.from_numpy(sample.polygons)
        ground_truth.append(
            Instances(boxes, labels, None, ignore, torch.from_numpy(areas) if has_areas else None, polygons)
        )
    return ground_truth


def save_predictions(path: Path, samples: Sequence[Sample], predictions: Sequence[Instances]) -> None:
    """Also stores the ground truth, so that metrics can be recomputed without the dataset."""
    arrays = {f"truth_{key}": column for key, column in build_columns(get_ground_truth(samples)).items()}
    arrays |= build_columns(predictions)
    arrays["names"] = np.array([sample.path.name for sample in samples])
    arrays["sizes"] = np.array([(sample.metadata.width, sample.metadata.height) for sample in samples])
    save_arrays(path, arrays)
