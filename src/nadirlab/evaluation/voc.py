"""Pascal VOC's matching, which the DOTA devkit and YOLO's code both follow, and the devkit's AP."""

import numpy as np

from nadirlab.evaluation.box_table import IGNORED, IOU_THRESHOLDS, TRUE_POSITIVE, BoxColumns, find_candidate_pairs
from nadirlab.evaluation.precision_recall import RankedDetections
from nadirlab.structures import REGION

# The devkit's points have arange's rounding error, so a recall of exactly 0.3 does not reach the fourth.
RECALL_POINTS = np.arange(0, 1.1, 0.1)


def match_voc(ground_truth: BoxColumns, detections: BoxColumns, devkit: bool) -> np.ndarray:
    """Outcomes (10 IoU thresholds, N). A detection selects its highest-IoU box, and a box its highest-score detection.

    With `devkit`, the IoU must be strictly above the threshold, and both end pixels of an axis-aligned box count.
    """
    passes = np.greater if devkit else np.greater_equal
    detection_indices, box_indices, ious = find_candidate_pairs(ground_truth, detections, margin=int(devkit))
    is_region = ground_truth["ignore"][box_indices] == REGION
    region_coverage = np.zeros(len(detections["scores"]))
    np.maximum.at(region_coverage, detection_indices[is_region], ious[is_region])

    order = np.lexsort((box_indices, -ious, detection_indices, -detections["scores"][detection_indices]))
    order = order[~is_region[order]]
    best_pairs = order[np.diff(detection_indices[order], prepend=-1) != 0]
    outcomes = np.zeros((len(IOU_THRESHOLDS), len(region_coverage)), np.int8)
    for outcome, threshold in zip(outcomes, IOU_THRESHOLDS):
        pairs = best_pairs[passes(ious[best_pairs], threshold)]
        first_pairs = pairs[np.unique(box_indices[pairs], return_index=True)[1]]
        difficult_pairs = pairs[ground_truth["ignore"][box_indices[pairs]] != 0]
        outcome[passes(region_coverage, threshold)] = IGNORED
        outcome[detection_indices[first_pairs]] = TRUE_POSITIVE
        outcome[detection_indices[difficult_pairs]] = IGNORED
    return outcomes


def compute_eleven_point_ap(detections: RankedDetections) -> float:
    return float(detections.interpolate_precision(RECALL_POINTS).mean())
