"""The boxes of a split as columns, one row per box. The AP protocols operate on these."""

from collections.abc import Sequence

import numpy as np
import torch

from nadirlab.boxes.spatial_index import compute_paired_iou, convert_to_shapes, find_centers_inside
from nadirlab.structures import ANY_CLASS, REGION, Instances

BoxColumns = dict[str, np.ndarray]
"""`images` (index) and the fields of `Instances`. Ground truth always has `ignore`."""

CandidatePairs = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The detection index, the ground-truth index and the IoU of each pair."""

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
MIN_CANDIDATE_IOU = 0.49
# The outcome of a detection.
TRUE_POSITIVE = 1
FALSE_POSITIVE = 0
IGNORED = -1


def build_columns(per_image: Sequence[Instances]) -> BoxColumns:
    columns = {"images": np.repeat(np.arange(len(per_image)), [len(instances) for instances in per_image])}
    for key, value in vars(per_image[0]).items():
        if value is not None:
            columns[key] = torch.cat([getattr(instances, key) for instances in per_image]).numpy()
    return columns


def get_shapes(columns: BoxColumns) -> np.ndarray:
    """What is scored: axis-aligned boxes (N, 4), or polygons (N, 4, 2), the original ones if there are any."""
    return columns["polygons"].astype(np.float64) if "polygons" in columns else convert_to_shapes(columns["boxes"])


def is_oriented(columns: BoxColumns) -> bool:
    return columns["boxes"].shape[1] == 5


def select_rows(columns: BoxColumns, rows: np.ndarray) -> BoxColumns:
    """`rows` is a mask or an array of indices."""
    return {key: column[rows] for key, column in columns.items()}


def build_ground_truth_columns(ground_truth: Sequence[Instances]) -> BoxColumns:
    columns = build_columns(ground_truth)
    return expand_ignored_regions({"ignore": np.zeros(len(columns["labels"]), np.int8)} | columns)


def expand_ignored_regions(columns: BoxColumns) -> BoxColumns:
    """Repeats each region with the label ANY_CLASS once for each class that has ground truth."""
    is_any_class = columns["labels"] == ANY_CLASS
    evaluated_labels = np.unique(columns["labels"][columns["ignore"] == 0])
    rows = np.repeat(np.arange(len(is_any_class)), np.where(is_any_class, len(evaluated_labels), 1))
    columns = select_rows(columns, rows)
    columns["labels"][is_any_class[rows]] = np.tile(evaluated_labels, is_any_class.sum())
    return columns


def find_candidate_pairs(ground_truth: BoxColumns, detections: BoxColumns, margin: int = 0) -> CandidatePairs:
    """The pairs, of one image and class, whose IoU can reach 0.5.

    `margin` pixels are added to the width and height of axis-aligned boxes. For a region, the IoU is the covered
    fraction of the detection.
    """
    class_count = 1 + max(ground_truth["labels"].max(initial=0), detections["labels"].max(initial=0))
    padding = 0 if is_oriented(ground_truth) else np.array([0, 0, margin, margin])
    detected_boxes = get_shapes(detections) + padding
    true_boxes = get_shapes(ground_truth) + padding
    detection_indices, box_indices = find_centers_inside(
        detected_boxes,
        true_boxes,
        detections["images"] * class_count + detections["labels"],
        ground_truth["images"] * class_count + ground_truth["labels"],
    )
    is_region = ground_truth["ignore"][box_indices] == REGION
    ious = compute_paired_iou(detected_boxes[detection_indices], true_boxes[box_indices], is_region)
    keep = ious > MIN_CANDIDATE_IOU
    return detection_indices[keep], box_indices[keep], ious[keep]
