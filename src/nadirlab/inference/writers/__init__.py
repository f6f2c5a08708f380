"""Writes detections to files, in the format that the extension selects."""

from nadirlab.inference.writers.detection_writer import DetectionWriter

__all__ = ["DetectionWriter"]
