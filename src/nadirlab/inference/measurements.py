"""The length, width and heading of oriented detections, in the image and on the ground."""

import numpy as np

from nadirlab.boxes.geometry import compute_corners
from nadirlab.data.imagery.georeference import Georeference
from nadirlab.structures import Instances

HEADING_PERIOD = 180  # degrees; a box does not distinguish its front from its back


def get_pixel_corners(instances: Instances) -> np.ndarray:
    """(N, 4, 2), float64, clockwise on screen."""
    corners = compute_corners(instances.boxes.double()) if instances.polygons is None else instances.polygons
    return corners.double().numpy()


def measure_in_image(instances: Instances) -> np.ndarray:
    """(N, 3): length and width in pixels, and the heading in degrees clockwise from the image's top."""
    return _measure_parallelograms(get_pixel_corners(instances) * [1, -1])


def measure_on_ground(instances: Instances, georeference: Georeference | None) -> np.ndarray:
    """(N, 3): length and width in meters, and the heading in degrees clockwise from true north; or else NaN."""
    if georeference is None:
        return np.full((len(instances), 3), np.nan)
    return _measure_parallelograms(georeference.to_local_meters(get_pixel_corners(instances)))


def _measure_parallelograms(corners: np.ndarray) -> np.ndarray:
    """`corners` is (N, 4, 2), with y up. Pixels that are not square shear a rectangle."""
    a, b, c, d = corners.transpose(1, 0, 2)
    axes = np.stack([b - a + c - d, d - a + c - b], 1) / 2
    axis_lengths = np.linalg.norm(axes, axis=2)
    east, north = axes[np.arange(len(axes)), axis_lengths.argmax(1)].T
    lengths = axis_lengths.max(1)
    widths = np.abs(np.linalg.det(axes)) / lengths
    # The remainder of a tiny negative angle rounds to the period.
    headings = np.degrees(np.arctan2(east, north)) % HEADING_PERIOD % HEADING_PERIOD
    return np.c_[lengths, widths, headings]
