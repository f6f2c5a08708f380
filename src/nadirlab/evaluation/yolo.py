"""AP, precision and recall as YOLOv5 and YOLOv9 compute them. Both papers report these."""

from collections.abc import Sequence

import numpy as np

from nadirlab.evaluation.precision_recall import RankedDetections, compute_precision_envelope

RECALL_POINTS = np.linspace(0, 1, 101)
CONFIDENCE_POINTS = np.linspace(0, 1, 1000)
SMOOTHING_WINDOW = 101


def compute_trapezoid_ap(detections: RankedDetections) -> float:
    """The curve ends with a line to recall 1 and precision 0."""
    if not len(detections.scores):
        return 0.0
    precision, recall = detections.compute_curve()
    # The closing point removes half of the last step from the area, so a perfect class has an AP of 0.995.
    recall = np.concatenate([[0], recall, [1]])
    envelope = compute_precision_envelope(np.concatenate([[1], precision, [0]]))
    return float(np.trapezoid(np.interp(RECALL_POINTS, recall, envelope), RECALL_POINTS))


def find_smoothed_best_f1(by_class: Sequence[RankedDetections]) -> tuple[np.ndarray, np.ndarray, float]:
    """Each class's precision and recall at the confidence with the best smoothed mean F1, and that confidence."""
    precision = np.zeros((len(by_class), len(CONFIDENCE_POINTS)))
    recall = np.zeros_like(precision)
    for index, detections in enumerate(by_class):
        if len(detections.scores):
            class_precision, class_recall = detections.compute_curve()
            recall[index] = np.interp(-CONFIDENCE_POINTS, -detections.scores, class_recall, left=0)
            precision[index] = np.interp(-CONFIDENCE_POINTS, -detections.scores, class_precision, left=1)
    f1 = (2 * precision * recall / (precision + recall + 1e-16)).mean(0)
    best = np.convolve(np.pad(f1, SMOOTHING_WINDOW // 2, "edge"), np.ones(SMOOTHING_WINDOW), "valid").argmax()
    return precision[:, best], recall[:, best], float(CONFIDENCE_POINTS[best])
