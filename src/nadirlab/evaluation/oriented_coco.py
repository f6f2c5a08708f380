"""COCO's AP on exact polygon IoU. hotcoco and pycocotools cannot score against quadrilaterals."""

import numpy as np

from nadirlab.boxes.spatial_index import compute_shape_areas
from nadirlab.evaluation.box_table import (
    FALSE_POSITIVE,
    IGNORED,
    IOU_THRESHOLDS,
    BoxColumns,
    find_candidate_pairs,
    get_shapes,
)
from nadirlab.evaluation.coco import RECALL_POINTS, match_candidate_pairs
from nadirlab.evaluation.precision_recall import rank_by_class, sort_by_class
from nadirlab.structures import DIFFICULT

AREA_RANGES = ((0, np.inf), (0, 32**2), (32**2, 96**2), (96**2, np.inf))  # pixels², both ends included


def evaluate_oriented_coco(ground_truth: BoxColumns, detections: BoxColumns, class_count: int) -> np.ndarray:
    """As `evaluate_coco`. An object's size is its annotated area, or else the area of its polygon."""
    pairs = find_candidate_pairs(ground_truth, detections)
    detected_areas, true_areas = (compute_shape_areas(get_shapes(columns)) for columns in (detections, ground_truth))
    if "areas" in ground_truth:
        true_areas = np.where(np.isnan(ground_truth["areas"]), true_areas, ground_truth["areas"])
    indices_by_label = sort_by_class(detections, class_count)
    ap = np.full((len(IOU_THRESHOLDS), class_count, len(AREA_RANGES)), np.nan)
    for range_index, (low, high) in enumerate(AREA_RANGES):
        flags = ground_truth["ignore"]
        flags = np.where((flags == 0) & ((true_areas < low) | (true_areas > high)), DIFFICULT, flags)
        box_counts = np.bincount(ground_truth["labels"][flags == 0], minlength=class_count)
        if not box_counts.any():
            continue
        outcomes, _ = match_candidate_pairs(pairs, flags, detections["scores"], IOU_THRESHOLDS)
        outcomes[(outcomes == FALSE_POSITIVE) & ((detected_areas < low) | (detected_areas > high))] = IGNORED
        ap[:, box_counts > 0, range_index] = [
            [
                ranked.interpolate_precision(RECALL_POINTS).mean()
                for ranked in rank_by_class(detections["scores"], row, indices_by_label, box_counts)
            ]
            for row in outcomes
        ]
    return ap
