"""The scaling rule of validation, evaluation and prediction: objects appear at a scale that training covered."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nadirlab.data.dataset import Sample
from nadirlab.data.imagery.georeference import read_georeference
from nadirlab.runs.data_summary import ScaleStatistics

MAX_MEASURED_GEOREFERENCES = 64
RESOLUTION_TOLERANCE = 1.02  # resampling by a smaller factor would only blur
MAX_ENLARGEMENT = 8
MIN_GSD = 1e-3  # a smaller `gsd` is not in meters per pixel


@dataclass(frozen=True)
class TrainingScale(ScaleStatistics):
    def compute_span(self, long_side: int, resolution: np.ndarray | None) -> np.ndarray:
        """The number of image pixels (x, y) that are resized to `imgsz`. `resolution` is in meters per pixel (x, y).

        The result is continuous in both arguments. Within the training ranges it is the span that training uses.
        """
        span = _map_into_range(np.full(2, float(long_side)), *self.spans)
        if resolution is None or self.metres is None:
            return span
        low, median, high = np.array(self.metres)
        distance = span * resolution
        target = _map_into_range(distance, low / RESOLUTION_TOLERANCE, median, high * RESOLUTION_TOLERANCE)
        return span * np.maximum(target / distance, 1 / MAX_ENLARGEMENT)

    def compute_sample_span(self, sample: Sample) -> np.ndarray:
        return self.compute_span(sample.metadata.long_side, read_resolution(sample) if self.metres else None)


def read_resolution(sample: Sample) -> np.ndarray | None:
    """Meters per pixel (x, y), from the georeference or else from DOTA's `gsd`."""
    if georeference := read_georeference(sample):
        return georeference.compute_resolution(sample.metadata.width, sample.metadata.height)
    return convert_gsd_to_resolution(sample.gsd)


def convert_gsd_to_resolution(gsd: float | None) -> np.ndarray | None:
    return np.full(2, gsd) if gsd and MIN_GSD <= gsd < math.inf else None


def measure_training_scale(samples: Sequence[Sample], tile_side: int | None) -> TrainingScale:
    """The ground distance is recorded if more than half of the inspected samples have a resolution."""
    spans = np.array([tile_side or sample.metadata.long_side for sample in samples])
    # A `gsd` is already in memory, whereas a georeference requires opening the file.
    has_gsd = any(sample.gsd for sample in samples)
    step = 1 if has_gsd else math.ceil(len(samples) / MAX_MEASURED_GEOREFERENCES)
    resolutions = [read_resolution(sample) for sample in samples[::step]]
    distances = [span * resolution for span, resolution in zip(spans[::step], resolutions) if resolution is not None]
    distance_range = _compute_range(np.array(distances)) if 2 * len(distances) > len(resolutions) else None
    return TrainingScale(_compute_range(spans), distance_range)


def _compute_range(values: np.ndarray) -> list:
    """The min, median and max along the first axis."""
    return np.quantile(values, [0, 0.5, 1], 0, method="nearest").tolist()


def _map_into_range(
    values: np.ndarray, low: np.ndarray | float, median: np.ndarray | float, high: np.ndarray | float
) -> np.ndarray:
    """The identity on [low, high]. A value outside is reflected at the bound in log space, up to the median.

    Clipping would be continuous too, but would let one outlier in the training set decide the scale of every scene.
    """
    values = np.where(values > high, np.maximum(high**2 / values, median), values)
    return np.where(values < low, np.minimum(low**2 / values, median), values)
