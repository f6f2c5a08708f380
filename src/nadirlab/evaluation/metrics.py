"""The `metrics` of a run record. A class or size without ground truth is None, and is omitted from every mean."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nadirlab.evaluation.box_table import build_columns, build_ground_truth_columns, is_oriented, select_rows
from nadirlab.evaluation.coco import evaluate_coco, match_coco
from nadirlab.evaluation.oriented_coco import evaluate_oriented_coco
from nadirlab.evaluation.precision_recall import RankedDetections, rank_by_class, sort_by_class
from nadirlab.evaluation.voc import compute_eleven_point_ap, match_voc
from nadirlab.evaluation.yolo import compute_trapezoid_ap, find_smoothed_best_f1
from nadirlab.runs.measurements import ClassMetrics, Metrics
from nadirlab.structures import Instances

IOU_75_INDEX = 5


def compute_metrics(
    ground_truth: Sequence[Instances],
    predictions: Sequence[Instances],
    classes: Sequence[str],
    protocol: str = "coco",
    scorer: str = "hotcoco",
) -> Metrics:
    """Takes one `Instances` per image, in image pixels. AP by size follows COCO's definition under every protocol.

    `scorer` computes COCO's AP of axis-aligned boxes only.
    """
    true_columns = build_ground_truth_columns(ground_truth)
    detections = build_columns(predictions)
    if is_oriented(true_columns) != is_oriented(detections):
        raise ValueError("ground_truth and predictions must both be axis-aligned (N, 4) or both be oriented (N, 5)")
    if protocol == "dota" and "file_indices" in detections:  # equal scores rank in file order, across images too
        detections = select_rows(detections, detections["file_indices"].argsort())
    box_counts = np.bincount(true_columns["labels"][true_columns["ignore"] == 0], minlength=len(classes))
    evaluated_labels = np.flatnonzero(box_counts).tolist()
    indices_by_label = sort_by_class(detections, len(classes))
    rank = partial(rank_by_class, detections["scores"], indices_by_label=indices_by_label, box_counts=box_counts)

    if is_oriented(true_columns):
        ap_by_size = evaluate_oriented_coco(true_columns, detections, len(classes))
    else:
        ap_by_size = evaluate_coco(true_columns, detections, len(classes), scorer)
    if protocol == "coco":
        ap = ap_by_size[:, evaluated_labels, 0]
        outcomes, _ = match_coco(true_columns, detections, [0.5])
    else:
        outcomes = match_voc(true_columns, detections, devkit=protocol == "dota")
        compute_ap = compute_eleven_point_ap if protocol == "dota" else compute_trapezoid_ap
        ap = np.array([list(map(compute_ap, rank(row))) for row in outcomes])
    find_operating_point = find_smoothed_best_f1 if protocol == "yolo" else find_best_f1
    precision, recall, confidence = find_operating_point(rank(outcomes[0]))

    mean_ap = ap.mean(0)
    per_class = dict.fromkeys(classes, ClassMetrics(boxes=0, map50=None, map=None, precision=None, recall=None))
    for index, label in enumerate(evaluated_labels):
        per_class[classes[label]] = ClassMetrics(
            boxes=int(box_counts[label]),
            map50=float(ap[0, index]),
            map=float(mean_ap[index]),
            precision=float(precision[index]),
            recall=float(recall[index]),
        )
    return Metrics(
        protocol=protocol,
        map50=float(ap[0].mean()),
        map=float(mean_ap.mean()),
        precision=float(precision.mean()),
        recall=float(recall.mean()),
        map75=float(ap[IOU_75_INDEX].mean()),
        map_small=_compute_nanmean(ap_by_size[..., 1]),
        map_medium=_compute_nanmean(ap_by_size[..., 2]),
        map_large=_compute_nanmean(ap_by_size[..., 3]),
        confidence=confidence,
        per_class=per_class,
    )


def find_best_f1(by_class: Sequence[RankedDetections]) -> tuple[np.ndarray, np.ndarray, float]:
    """Each class's precision and recall at the confidence with the best mean F1, and that confidence."""
    # F1 increases only at a true positive, so the best threshold is the score of one.
    true_scores = [detections.scores[detections.is_true_positive] for detections in by_class]
    thresholds = np.unique(np.concatenate([[1.0], *true_scores]))
    detection_counts = np.array([np.searchsorted(-detections.scores, -thresholds, "right") for detections in by_class])
    true_positives = np.empty_like(detection_counts)
    for index, detections in enumerate(by_class):
        true_positives[index] = np.append(0, detections.is_true_positive.cumsum())[detection_counts[index]]
    box_counts = np.array([detections.ground_truth_count for detections in by_class])
    best = (2 * true_positives / (detection_counts + box_counts[:, None])).mean(0).argmax()
    precision = true_positives[:, best] / np.maximum(detection_counts[:, best], 1)
    return precision, true_positives[:, best] / box_counts, float(thresholds[best])


def _compute_nanmean(values: np.ndarray) -> float | None:
    """None if all values are NaN."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else None
