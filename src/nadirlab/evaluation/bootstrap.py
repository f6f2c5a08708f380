"""mAP on bootstrap resamples of a split's scenes, computed from one matching."""

import numpy as np
from scipy.sparse import csr_array

from nadirlab.evaluation import coco, voc, yolo
from nadirlab.evaluation.box_table import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE, BoxColumns
from nadirlab.evaluation.precision_recall import compute_precision_envelope

RESAMPLE_COUNT = 1000
MAX_CHUNK_ELEMENTS = 2**21  # resamples × matched detections
RECALL_POINTS = {"coco": coco.RECALL_POINTS, "yolo": yolo.RECALL_POINTS, "dota": voc.RECALL_POINTS}


def sample_scene_weights(scene_count: int, resample_count: int = RESAMPLE_COUNT) -> np.ndarray:
    """(resamples, scenes): how often each scene is drawn. All runs get the same weights, so their resamples pair."""
    # NumPy guarantees the legacy generator's stream across versions.
    generator = np.random.RandomState(0)
    resamples = (generator.randint(scene_count, size=scene_count) for _ in range(resample_count))
    return np.stack([np.bincount(scenes, minlength=scene_count) for scenes in resamples])


def compute_bootstrap_ap(
    ground_truth: BoxColumns,
    detections: BoxColumns,
    outcomes: np.ndarray,
    image_scenes: np.ndarray,
    weights: np.ndarray,
    protocol: str,
) -> np.ndarray:
    """(resamples, 10 IoU thresholds): the mean AP over the classes in a resample, or NaN if it has no ground truth.

    `outcomes` is (10, detections), `image_scenes` is each image's scene index, and `weights` is (resamples, scenes).
    """
    ap_sums = np.zeros((len(weights), len(outcomes)))
    class_counts = np.zeros((len(weights), 1))
    weights = weights.astype(np.float32)
    is_evaluated = ground_truth["ignore"] == 0
    for label in np.unique(ground_truth["labels"][is_evaluated]):
        indices = np.flatnonzero(detections["labels"] == label)
        indices = indices[np.argsort(-detections["scores"][indices], kind="stable")]
        box_scenes = image_scenes[ground_truth["images"][is_evaluated & (ground_truth["labels"] == label)]]
        box_counts = (weights @ np.bincount(box_scenes, minlength=weights.shape[1])).round()
        detection_scenes = image_scenes[detections["images"][indices]]
        ap = _compute_class_ap(outcomes[:, indices], detection_scenes, weights, box_counts, protocol)
        has_boxes = box_counts[:, None] > 0
        ap_sums += np.where(has_boxes, ap, 0)
        class_counts += has_boxes
    return np.divide(ap_sums, class_counts, out=np.full_like(ap_sums, np.nan), where=class_counts > 0)


def _compute_class_ap(
    outcomes: np.ndarray, detection_scenes: np.ndarray, weights: np.ndarray, box_counts: np.ndarray, protocol: str
) -> np.ndarray:
    """(resamples, 10 IoU thresholds), from one class's detections by descending score."""
    # Most detections are FP at every threshold, and only their count between two matched detections affects AP.
    is_matched = (outcomes != FALSE_POSITIVE).any(0)
    segments = is_matched.cumsum() - is_matched  # each but the last ends with a matched detection
    segment_sizes = csr_array(
        (np.ones(len(detection_scenes), np.float32), (segments, detection_scenes)),
        (is_matched.sum() + 1, weights.shape[1]),
    )
    outcomes = outcomes[:, is_matched]
    matched_scenes = detection_scenes[is_matched]

    ap = np.zeros((len(weights), len(outcomes)))
    chunk_size = max(MAX_CHUNK_ELEMENTS // segment_sizes.shape[0], 1)
    for start in range(0, len(weights), chunk_size):
        chunk = slice(start, start + chunk_size)
        cumulative_counts = np.ascontiguousarray((segment_sizes @ weights[chunk].T).T).cumsum(1)
        matched_weights = weights[chunk].take(matched_scenes, 1)
        for threshold_index, outcome in enumerate(outcomes):
            counts = cumulative_counts
            if (is_ignored := outcome == IGNORED).any():
                counts = counts - np.pad(matched_weights * is_ignored, ((0, 0), (0, 1))).cumsum(1)
            true_indices = np.flatnonzero(outcome == TRUE_POSITIVE)
            true_positives = matched_weights.take(true_indices, 1).cumsum(1)
            ap[chunk, threshold_index] = _integrate_precision(
                true_positives, counts.take(true_indices, 1), counts[:, -1], box_counts[chunk], protocol
            )
    return ap


def _integrate_precision(
    true_positives: np.ndarray,
    detection_counts: np.ndarray,
    total_counts: np.ndarray,
    box_counts: np.ndarray,
    protocol: str,
) -> np.ndarray:
    """AP (resamples,), from the cumulative counts (resamples, K) of TP and of all detections at each TP."""
    if not true_positives.shape[1]:
        return np.zeros(len(true_positives))
    points = RECALL_POINTS[protocol]
    box_counts = np.maximum(box_counts, 1).astype(np.float64)[:, None]
    envelope = compute_precision_envelope(true_positives / np.maximum(detection_counts, 1))
    # The minimum TP count that reaches each recall point (under `yolo`, exceeds it), with the protocol's rounding.
    is_below = np.less_equal if protocol == "yolo" else np.less
    required_counts = np.floor(points * box_counts)
    for _ in range(2):
        required_counts += is_below(required_counts / box_counts, points)
    indices = np.array(list(map(np.searchsorted, true_positives, required_counts.astype(np.float32))))
    is_reached = indices < true_positives.shape[1]
    precision = np.where(is_reached, np.take_along_axis(envelope, np.where(is_reached, indices, 0), 1), 0)
    if protocol != "yolo":
        return precision.mean(1)
    final_recall = true_positives[:, -1:] / box_counts
    final_precision = true_positives[:, -1:] / np.maximum(total_counts, 1)[:, None]
    tail = final_precision * (1 - points) / np.maximum(1 - final_recall, 1e-12)
    return np.trapezoid(np.where(is_reached, precision, tail), points)
