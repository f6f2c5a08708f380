"""Precision-recall curves, shared by all AP protocols."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nadirlab.evaluation.box_table import IGNORED, TRUE_POSITIVE, BoxColumns


class RankedDetections(NamedTuple):
    """One class's detections by descending score, without the ignored ones."""

    scores: np.ndarray  # (N,)
    is_true_positive: np.ndarray  # (N,)
    ground_truth_count: int

    def compute_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """The precision (N,) and the recall (N,) after each detection."""
        true_positives = self.is_true_positive.cumsum()
        return true_positives / np.arange(1, len(true_positives) + 1), true_positives / self.ground_truth_count

    def interpolate_precision(self, recall_points: np.ndarray) -> np.ndarray:
        """The maximum precision at each recall or above; 0 where that recall is not reached."""
        precision, recall = self.compute_curve()
        return np.append(compute_precision_envelope(precision), 0)[np.searchsorted(recall, recall_points)]


def sort_by_class(detections: BoxColumns, class_count: int) -> list[np.ndarray]:
    """The indices of each class's detections, by descending score and then by index."""
    order = np.lexsort((-detections["scores"], detections["labels"]))
    return np.split(order, np.searchsorted(detections["labels"][order], np.arange(1, class_count)))


def rank_by_class(
    scores: np.ndarray, outcomes: np.ndarray, indices_by_label: Sequence[np.ndarray], box_counts: np.ndarray
) -> list[RankedDetections]:
    """One result for each class whose entry in `box_counts` is not zero. `indices_by_label` is from `sort_by_class`."""
    by_class = []
    for label in np.flatnonzero(box_counts).tolist():
        indices = indices_by_label[label]
        indices = indices[outcomes[indices] != IGNORED]
        by_class.append(RankedDetections(scores[indices], outcomes[indices] == TRUE_POSITIVE, int(box_counts[label])))
    return by_class


def compute_precision_envelope(precision: np.ndarray) -> np.ndarray:
    """Replaces each value by the maximum of itself and the later values, along the last axis."""
    return np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]
