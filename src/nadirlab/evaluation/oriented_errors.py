"""TIDE's error analysis (Bolya et al. 2020) on exact polygon IoU."""

import numpy as np

from nadirlab.boxes.spatial_index import compute_paired_iou, compute_shape_bounds, find_overlapping_boxes
from nadirlab.evaluation.box_table import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE, BoxColumns, get_shapes
from nadirlab.evaluation.coco import RECALL_POINTS, TIDE_ERROR_NAMES, match_coco
from nadirlab.evaluation.precision_recall import rank_by_class, sort_by_class

MATCH_IOU, BACKGROUND_IOU = 0.5, 0.1


def compute_oriented_errors(ground_truth: BoxColumns, detections: BoxColumns, class_count: int) -> dict[str, float]:
    """As `compute_tide_errors`: the gain in mAP50 from correcting each error type."""
    (outcomes,), (matches,) = match_coco(ground_truth, detections, [MATCH_IOU])
    error_types, targets = _classify_errors(ground_truth, detections, np.flatnonzero(outcomes == FALSE_POSITIVE))
    is_evaluated = ground_truth["ignore"] == 0
    is_unmatched = is_evaluated & ~np.isin(np.arange(len(is_evaluated)), matches)

    # Of the errors that target one unmatched box, only the best can become a true positive.
    candidates = np.flatnonzero(np.append(is_unmatched, False)[targets])
    candidates = candidates[np.argsort(-detections["scores"][candidates], kind="stable")]
    correctable = candidates[np.unique(targets[candidates], return_index=True)[1]]

    def compute_map(new_outcomes: np.ndarray, labels: np.ndarray, is_counted: np.ndarray) -> float:
        box_counts = np.bincount(ground_truth["labels"][is_counted], minlength=class_count)
        indices_by_label = sort_by_class(detections | {"labels": labels}, class_count)
        by_class = rank_by_class(detections["scores"], new_outcomes, indices_by_label, box_counts)
        return float(np.mean([ranked.interpolate_precision(RECALL_POINTS).mean() for ranked in by_class] or 0))

    baseline = compute_map(outcomes, detections["labels"], is_evaluated)
    gains = {}
    for error_type, name in TIDE_ERROR_NAMES.items():
        new_outcomes = np.where(error_types == error_type, IGNORED, outcomes)
        labels, is_counted = detections["labels"].copy(), is_evaluated
        corrected = correctable[error_types[correctable] == error_type]
        new_outcomes[corrected] = TRUE_POSITIVE
        labels[corrected] = ground_truth["labels"][targets[corrected]]
        if error_type == "Miss":
            is_counted = is_evaluated & (~is_unmatched | np.isin(np.arange(len(is_evaluated)), targets))
        gains[name] = max(compute_map(new_outcomes, labels, is_counted) - baseline, 0)
    return gains


def _classify_errors(
    ground_truth: BoxColumns, detections: BoxColumns, false_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each detection's key in TIDE_ERROR_NAMES, or "", and the box that a Loc or Cls error targets, or -1."""
    true_indices = np.flatnonzero(ground_truth["ignore"] == 0)
    false_shapes, true_shapes = get_shapes(detections)[false_indices], get_shapes(ground_truth)[true_indices]
    rows, columns = find_overlapping_boxes(
        compute_shape_bounds(false_shapes),
        compute_shape_bounds(true_shapes),
        detections["images"][false_indices],
        ground_truth["images"][true_indices],
    )
    ious = compute_paired_iou(false_shapes[rows], true_shapes[columns])
    order = np.argsort(-ious, kind="stable")
    rows, columns, ious = false_indices[rows[order]], true_indices[columns[order]], ious[order]

    def find_best_boxes(is_eligible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each detection's highest IoU among the eligible pairs, and that pair's box."""
        pairs = np.flatnonzero(is_eligible)[np.unique(rows[is_eligible], return_index=True)[1]]
        best_ious, best_boxes = np.zeros(len(detections["scores"])), np.full(len(detections["scores"]), -1)
        best_ious[rows[pairs]], best_boxes[rows[pairs]] = ious[pairs], columns[pairs]
        return best_ious, best_boxes

    is_same_class = detections["labels"][rows] == ground_truth["labels"][columns]
    own_ious, own_boxes = find_best_boxes(is_same_class)
    other_ious, other_boxes = find_best_boxes(~is_same_class)
    conditions = {  # the first that holds applies
        "": ~np.isin(np.arange(len(own_ious)), false_indices),
        "Loc": (own_ious >= BACKGROUND_IOU) & (own_ious <= MATCH_IOU),
        "Cls": other_ious >= MATCH_IOU,
        "Dupe": own_ious >= MATCH_IOU,
        "Bkg": other_ious <= BACKGROUND_IOU,
    }
    error_types = np.select(list(conditions.values()), list(conditions), "Both")
    return error_types, np.select([error_types == "Loc", error_types == "Cls"], [own_boxes, other_boxes], -1)
