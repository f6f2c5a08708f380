"""Predictions in other tools' formats: COCO results, DOTA Task 1 and Task 2, and YOLO text."""

from nadirlab.evaluation.prediction_io.detection_rows import BOUNDS_WARNING
from nadirlab.evaluation.prediction_io.readers import find_prediction_files, read_predictions
from nadirlab.evaluation.prediction_io.writers import check_prediction_output, get_prediction_writer, list_output_paths

__all__ = [
    "BOUNDS_WARNING",
    "check_prediction_output",
    "find_prediction_files",
    "get_prediction_writer",
    "list_output_paths",
    "read_predictions",
]
