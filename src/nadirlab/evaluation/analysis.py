"""The statistics of a run's predictions that a report needs. They are computed once and stored with the run."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from nadirlab.data.annotations.scene_splits import parse_scene_name
from nadirlab.evaluation.bootstrap import compute_bootstrap_ap, sample_scene_weights
from nadirlab.evaluation.box_table import (
    FALSE_POSITIVE,
    IGNORED,
    IOU_THRESHOLDS,
    TRUE_POSITIVE,
    BoxColumns,
    expand_ignored_regions,
    is_oriented,
    select_rows,
)
from nadirlab.evaluation.coco import compute_tide_errors, match_coco
from nadirlab.evaluation.oriented_errors import compute_oriented_errors
from nadirlab.evaluation.precision_recall import RankedDetections
from nadirlab.evaluation.voc import match_voc
from nadirlab.file_io import load_arrays, save_arrays
from nadirlab.runs.layout import ANALYSIS_FILE, PREDICTIONS_FILE
from nadirlab.runs.records import FinishedRun

RECALL_POINTS = np.linspace(0, 1, 201)


class StoredPredictions(NamedTuple):
    ground_truth: BoxColumns
    detections: BoxColumns
    scene_names: list[str]  # one per image


def load_predictions(run_directory: Path) -> StoredPredictions:
    arrays = load_arrays(run_directory / PREDICTIONS_FILE)
    keys = ("images", "boxes", "labels", "ignore", "polygons")
    ground_truth = {key: arrays[f"truth_{key}"] for key in keys if f"truth_{key}" in arrays}
    detections = {key: arrays[key] for key in ("images", "boxes", "labels", "scores")}
    scene_names = []
    for index, (file_name, size) in enumerate(zip(arrays["names"], arrays["sizes"].tolist())):
        stem = Path(file_name).stem
        scene_name = parse_scene_name(stem, tuple(size))
        # Images that are not tiles are separate scenes, even if they have the same name in different directories.
        scene_names.append(f"{scene_name}/{index}" if scene_name == stem.lower() else scene_name)
    return StoredPredictions(expand_ignored_regions(ground_truth), detections, scene_names)


def match_detections(ground_truth: BoxColumns, detections: BoxColumns, protocol: str) -> np.ndarray:
    """Outcomes (10 IoU thresholds, detections)."""
    if protocol == "coco":
        return match_coco(ground_truth, detections, IOU_THRESHOLDS)[0]
    return match_voc(ground_truth, detections, devkit=protocol == "dota")


def analyze_run(run_directory: Path, record: FinishedRun) -> dict[str, np.ndarray]:
    """Writes and returns the arrays of analysis.npz, which docs/results.md describes."""
    ground_truth, detections, scene_names = load_predictions(run_directory)
    protocol = record.metrics.protocol
    class_count = len(record.data.classes)
    outcomes = match_detections(ground_truth, detections, protocol)
    unique_names, image_scenes = np.unique(scene_names, return_inverse=True)
    weights = sample_scene_weights(len(unique_names))
    bootstrap_ap = compute_bootstrap_ap(ground_truth, detections, outcomes, image_scenes, weights, protocol)
    confident_detections = filter_by_confidence(detections, record.metrics.confidence)
    compute_errors = compute_oriented_errors if is_oriented(ground_truth) else compute_tide_errors
    errors = compute_errors(ground_truth, detections, class_count)
    arrays: dict[str, np.ndarray] = {
        "scenes": np.array(len(unique_names)),
        "map50": bootstrap_ap[:, 0].astype(np.float32),
        "map": bootstrap_ap.mean(1).astype(np.float32),
        "precision": compute_precision_curves(ground_truth, detections, outcomes[0], class_count),
        "confusion": compute_confusion_matrix(ground_truth, confident_detections, class_count),
        "error_names": np.array(list(errors)),
        "errors": np.array(list(errors.values())),
    }
    save_arrays(run_directory / ANALYSIS_FILE, arrays)
    return arrays


def filter_by_confidence(detections: BoxColumns, confidence: float) -> BoxColumns:
    return select_rows(detections, detections["scores"] >= confidence)


def compute_precision_curves(
    ground_truth: BoxColumns, detections: BoxColumns, outcomes: np.ndarray, class_count: int
) -> np.ndarray:
    """Interpolated precision (classes, RECALL_POINTS); NaN for a class without ground truth. `outcomes` is (N,)."""
    curves = np.full((class_count, len(RECALL_POINTS)), np.nan, np.float32)
    labels, box_counts = np.unique(ground_truth["labels"][ground_truth["ignore"] == 0], return_counts=True)
    for label, box_count in zip(labels, box_counts):
        indices = np.flatnonzero((detections["labels"] == label) & (outcomes != IGNORED))
        indices = indices[np.argsort(-detections["scores"][indices], kind="stable")]
        ranked = RankedDetections(detections["scores"][indices], outcomes[indices] == TRUE_POSITIVE, box_count)
        curves[label] = ranked.interpolate_precision(RECALL_POINTS)
    return curves


def compute_confusion_matrix(ground_truth: BoxColumns, detections: BoxColumns, class_count: int) -> np.ndarray:
    """Counts at IoU 0.5 by true class (rows) and predicted class. The last row and column are the background.

    Boxes of the same class are matched first, so the diagonal is consistent with the recall.
    """
    (outcomes,), (matches,) = match_coco(ground_truth, detections, [0.5])
    missed_indices = np.setdiff1d(np.flatnonzero(ground_truth["ignore"] == 0), matches[outcomes == TRUE_POSITIVE])
    false_negatives = select_rows(ground_truth, missed_indices)
    false_positives = select_rows(detections, outcomes == FALSE_POSITIVE)
    _, (cross_class_matches,) = match_coco(_clear_labels(false_negatives), _clear_labels(false_positives), [0.5])

    background = class_count
    matrix = np.zeros((class_count + 1, class_count + 1), np.int64)
    correct_labels = detections["labels"][outcomes == TRUE_POSITIVE]
    np.add.at(matrix, (correct_labels, correct_labels), 1)
    true_labels = np.append(false_negatives["labels"], background)[cross_class_matches]
    np.add.at(matrix, (true_labels, false_positives["labels"]), 1)
    undetected_labels = np.delete(false_negatives["labels"], cross_class_matches[cross_class_matches >= 0])
    np.add.at(matrix[:, background], undetected_labels, 1)
    return matrix


def _clear_labels(columns: BoxColumns) -> BoxColumns:
    return columns | {"labels": np.zeros_like(columns["labels"])}
