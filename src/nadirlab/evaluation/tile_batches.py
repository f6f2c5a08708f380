"""Runs a detector on a dataset's tiles, one batch at a time."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import batched

import torch
from torch import Tensor

from nadirlab.boxes.geometry import is_oriented, transform_boxes
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.imagery.image_ops import round_up_to_stride
from nadirlab.evaluation.predictions import YOLO_MARGIN, choose_batch_size, detect_objects
from nadirlab.models.detector import Detector
from nadirlab.structures import Instances, NmsConfig


@dataclass(frozen=True)
class TileBatch:
    indices: tuple[int, ...] = ()
    padded_size: tuple[int, ...] = ()  # width and height


def group_tile_batches(tiles: TileDataset, min_batch_size: int, protocol: str, device: torch.device) -> list[TileBatch]:
    """Only tiles of one padded size share a batch, because more padding would change the result of global pooling."""
    margin = YOLO_MARGIN if protocol == "yolo" else 0
    indices_by_size = defaultdict(list)
    for index, size in enumerate(tiles.sizes):
        indices_by_size[tuple(map(round_up_to_stride, size + margin))].append(index)
    return [
        TileBatch(batch_indices, size)
        for size, indices in indices_by_size.items()
        for batch_indices in batched(indices, choose_batch_size(device, size, min_batch_size))
    ]


def predict_tile_batch(
    detector: Detector, tiles: TileDataset, batch: TileBatch, nms_config: NmsConfig
) -> dict[int, Instances]:
    """Tile index → its detections, in the pixels of its window before resizing."""
    if not batch.indices:
        return {}
    is_masked = [tiles.preprocessor.is_masked(tiles.samples[tiles.image_indices[index]]) for index in batch.indices]
    images = list(map(tiles.read_pixels, batch.indices))
    outputs = detect_objects(detector, images, batch.padded_size, nms_config, is_masked)
    return {
        index: replace(output, boxes=_undo_resize(output.boxes, torch.from_numpy(tiles.scales[index])))
        for index, output in zip(batch.indices, outputs)
    }


def _undo_resize(boxes: Tensor, scales: Tensor) -> Tensor:
    """`scales` is (4,), xyxy."""
    return transform_boxes(boxes, 1 / scales[:2], torch.zeros(2)) if is_oriented(boxes) else boxes / scales


def predict_tiles(
    detector: Detector, tiles: TileDataset, min_batch_size: int, protocol: str, nms_config: NmsConfig
) -> list[Instances]:
    detections: dict[int, Instances] = {}
    for batch in group_tile_batches(tiles, min_batch_size, protocol, detector.get_device()):
        detections |= predict_tile_batch(detector, tiles, batch, nms_config)
    return [detections[index] for index in range(len(tiles))]
