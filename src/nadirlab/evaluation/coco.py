"""COCO's matching and AP, computed by hotcoco or by pycocotools, the slower reference."""

import io
from collections.abc import Iterable
from contextlib import redirect_stdout
from typing import Any

import hotcoco
import numpy as np
from pycocotools import coco, cocoeval
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from nadirlab.evaluation.box_table import (
    FALSE_POSITIVE,
    IGNORED,
    TRUE_POSITIVE,
    BoxColumns,
    CandidatePairs,
    find_candidate_pairs,
)
from nadirlab.structures import REGION

RECALL_POINTS = np.linspace(0, 1, 101)
# COCO has no `difficult` flag, but it ignores a match with a box whose area is outside the evaluated range.
OUT_OF_RANGE_AREA = 1e11
# Both scorers compare each detection with every box of its image and class, so dense images are partitioned.
PARTITION_SIZE = 256
MAX_UNPARTITIONED_BOXES = 1024
# hotcoco's key → the name in analysis.npz.
TIDE_ERROR_NAMES = {
    "Cls": "wrong class",
    "Loc": "badly placed",
    "Both": "both",
    "Dupe": "duplicate",
    "Bkg": "background",
    "Miss": "missed",
}


def evaluate_coco(ground_truth: BoxColumns, detections: BoxColumns, class_count: int, scorer: str) -> np.ndarray:
    """AP (10 IoU thresholds, classes, 4 area ranges: all, small, medium, large); NaN where there is no ground truth."""
    _, box_counts = np.unique(ground_truth["images"] * class_count + ground_truth["labels"], return_counts=True)
    if box_counts.max() > MAX_UNPARTITIONED_BOXES:
        ground_truth, detections = _partition_by_component(ground_truth, detections)
    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        evaluator = build_coco_evaluator(ground_truth, detections, class_count, scorer)
        evaluator.evaluate()
        evaluator.accumulate()
    precision = np.asarray(evaluator.eval["precision"])[..., 0].mean(1)
    return np.where(precision < 0, np.nan, precision)


def build_coco_evaluator(ground_truth: BoxColumns, detections: BoxColumns, class_count: int, scorer: str) -> Any:
    """The `COCOeval` of `scorer`, with no limit on detections. Its `summarize` would limit them to 100."""
    image_count = 1 + max(ground_truth["images"].max(initial=0), detections["images"].max(initial=0))
    datasets = [
        _build_coco_dataset(columns, image_count, class_count, scorer) for columns in (ground_truth, detections)
    ]
    evaluator = (hotcoco if scorer == "hotcoco" else cocoeval).COCOeval(*datasets, "bbox")
    evaluator.params.maxDets = [int(np.bincount(detections["images"], minlength=1).max()) + 1]
    return evaluator


def match_coco(
    ground_truth: BoxColumns, detections: BoxColumns, thresholds: Iterable[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Each detection's outcome and matched box index, or -1: both (thresholds, N). `thresholds` must ascend from 0.5.

    By descending score, each detection takes the unmatched box with the highest IoU, preferring one that is not
    ignored. Reading the matches from a scorer takes longer than computing all of AP.
    """
    pairs = find_candidate_pairs(ground_truth, detections)
    return match_candidate_pairs(pairs, ground_truth["ignore"], detections["scores"], thresholds)


def match_candidate_pairs(
    pairs: CandidatePairs, flags: np.ndarray, scores: np.ndarray, thresholds: Iterable[float]
) -> tuple[np.ndarray, np.ndarray]:
    """`match_coco`, given each box's ignore flag and each detection's score."""
    detection_indices, box_indices, ious = pairs
    order = np.lexsort((-box_indices, -ious, flags[box_indices] != 0, detection_indices, -scores[detection_indices]))
    rows = []
    for threshold in thresholds:
        order = order[ious[order] >= threshold]
        rows.append(_match_greedily(detection_indices[order], box_indices[order], len(scores), flags == REGION))
    matches = np.array(rows)
    outcome_by_box = np.append(np.where(flags, IGNORED, TRUE_POSITIVE), FALSE_POSITIVE)
    return outcome_by_box.astype(np.int8)[matches], matches


def _match_greedily(
    detection_indices: np.ndarray, box_indices: np.ndarray, detection_count: int, is_region: np.ndarray
) -> np.ndarray:
    """Each detection's box index, or -1, from pairs by descending priority, each detection's in one run.

    A pair is certain once it is the first of both its detection and its box, so each round accepts all such pairs.
    """
    matches = np.full(detection_count, -1)
    is_taken = np.zeros_like(is_region)
    while pair_count := len(box_indices):
        positions = np.arange(pair_count)
        first_positions = np.full(len(is_region), pair_count)
        np.minimum.at(first_positions, box_indices, positions)
        is_first_of_box = is_region[box_indices] | (first_positions[box_indices] == positions)
        accepted = is_first_of_box & (np.diff(detection_indices, prepend=-1) != 0)
        matches[detection_indices[accepted]] = box_indices[accepted]
        is_taken[box_indices[accepted]] = ~is_region[box_indices[accepted]]
        remaining = (matches[detection_indices] < 0) & ~is_taken[box_indices]
        detection_indices, box_indices = detection_indices[remaining], box_indices[remaining]
    return matches


def compute_tide_errors(ground_truth: BoxColumns, detections: BoxColumns, class_count: int) -> dict[str, float]:
    """The gain in mAP50 from correcting each error type (TIDE: Bolya et al. 2020), computed by hotcoco."""
    if np.bincount(ground_truth["images"]).max() > MAX_UNPARTITIONED_BOXES:
        ground_truth, detections = _partition_into_strips(ground_truth, detections)
    evaluator = build_coco_evaluator(ground_truth, detections, class_count, "hotcoco")
    evaluator.params.iouThrs = [0.5]
    evaluator.evaluate()
    gains = evaluator.tide_errors()["delta_ap"]
    return {name: gains[key] for key, name in TIDE_ERROR_NAMES.items()}


def _partition_by_component(ground_truth: BoxColumns, detections: BoxColumns) -> tuple[BoxColumns, BoxColumns]:
    """Splits each dense image into several. Boxes that can match each other stay in one, so matching is exact."""
    detection_indices, box_indices, _ = find_candidate_pairs(ground_truth, detections)
    box_count = len(ground_truth["images"])
    images = np.concatenate([ground_truth["images"], detections["images"]])
    edges = coo_array((np.ones(len(box_indices)), (box_indices, box_count + detection_indices)), (len(images),) * 2)
    _, components = connected_components(edges, directed=False)
    partition_counts = np.bincount(ground_truth["images"], minlength=images.max() + 1) // PARTITION_SIZE + 1
    first_partitions = partition_counts.cumsum() - partition_counts
    partitions = first_partitions[images] + components % partition_counts[images]
    return ground_truth | {"images": partitions[:box_count]}, detections | {"images": partitions[box_count:]}


def _partition_into_strips(ground_truth: BoxColumns, detections: BoxColumns) -> tuple[BoxColumns, BoxColumns]:
    """Splits dense images into vertical strips. A detection goes to the strip of the box with the nearest center.

    This is approximate, because TIDE also counts errors at low IoU.
    """
    image_spacing = 4 * max(ground_truth["boxes"].max(initial=1), detections["boxes"].max(initial=1))

    def compute_points(columns: BoxColumns) -> np.ndarray:
        return np.c_[columns["images"] * image_spacing, (columns["boxes"][:, :2] + columns["boxes"][:, 2:]) / 2]

    true_points = compute_points(ground_truth)
    order = np.lexsort((true_points[:, 1], ground_truth["images"]))
    sorted_images = ground_truth["images"][order]
    rank_in_image = np.arange(len(order)) - np.searchsorted(sorted_images, sorted_images)
    strips = np.empty(len(order), np.int64)
    strips[order] = (rank_in_image % MAX_UNPARTITIONED_BOXES == 0).cumsum()
    distances, nearest = KDTree(true_points).query(compute_points(detections))
    empty_strips = strips.max() + 1 + detections["images"]  # for images without ground truth
    detection_strips = np.where(distances < image_spacing, strips[nearest], empty_strips)
    return ground_truth | {"images": strips}, detections | {"images": detection_strips}


def _build_coco_dataset(columns: BoxColumns, image_count: int, class_count: int, scorer: str) -> Any:
    """All ids start at 1, because pycocotools reads a match with id 0 as no match."""
    corners = columns["boxes"].astype(np.float64)
    boxes = np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], 1)
    images = [{"id": index + 1, "width": 0, "height": 0} for index in range(image_count)]
    categories = [{"id": index + 1, "name": str(index)} for index in range(class_count)]
    content: dict[str, Any] = {"images": images, "categories": categories, "annotations": []}
    image_ids = columns["images"] + 1
    category_ids = columns["labels"] + 1
    if scorer == "hotcoco" and "scores" in columns:
        return hotcoco.COCO(content).load_res(np.c_[image_ids, boxes, columns["scores"], category_ids])

    ignore = columns.get("ignore", np.zeros(len(boxes)))
    areas = boxes[:, 2] * boxes[:, 3]
    if "areas" in columns:
        areas = np.where(np.isnan(columns["areas"]), areas, columns["areas"])
    areas = np.where(ignore, OUT_OF_RANGE_AREA, areas)
    is_crowd = (ignore == REGION).astype(np.int64)
    if scorer == "hotcoco":
        return hotcoco.COCO.from_arrays(
            content["images"], content["categories"], image_ids, category_ids, boxes, area=areas, iscrowd=is_crowd
        )
    fields = {
        "id": np.arange(len(boxes)) + 1,
        "image_id": image_ids,
        "category_id": category_ids,
        "bbox": boxes,
        "area": areas,
        "iscrowd": is_crowd,
        "score": columns.get("scores", np.ones(len(boxes))),
    }
    rows = zip(*(column.tolist() for column in fields.values()))
    content["annotations"] = [dict(zip(fields, row)) for row in rows]
    dataset = coco.COCO()
    dataset.dataset = content  # type: ignore[assignment]
    dataset.createIndex()
    return dataset
