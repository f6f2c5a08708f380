"""The map coordinates of an image's pixels and their size on the ground, on any celestial body."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nadirlab.data.dataset import Sample
from nadirlab.errors import DataError

WGS84 = "EPSG:4326"
WGS84_ELLIPSOID = (6_378_137.0, 298.257223563)
EARTH_RADIUS_TOLERANCE = 0.007  # relative; PROJ identifies the Earth in the same way
ELLIPSOID_PATTERN = re.compile(r'(?:SPHEROID|ELLIPSOID)\["(?:[^"]|"")*",([^,]+),([^,\]]+)')


@dataclass(frozen=True)
class Georeference:
    path: Path  # of the image
    crs: str  # WKT
    transform: Sequence[float]  # x = a·column + b·row + c, y = d·column + e·row + f; from the first pixel's corner

    @property
    def ellipsoid(self) -> tuple[float, float]:
        """The semi-major axis in meters and the inverse flattening (0 for a sphere) of `geographic_crs`."""
        radius, inverse_flattening = map(float, ELLIPSOID_PATTERN.findall(self.crs)[0])
        is_earth = math.isclose(radius, WGS84_ELLIPSOID[0], rel_tol=EARTH_RADIUS_TOLERANCE)
        return WGS84_ELLIPSOID if is_earth else (radius, inverse_flattening)

    @property
    def geographic_crs(self) -> str:
        """WGS 84 on the Earth. On another body, east longitude and latitude on the ellipsoid of `crs`."""
        if self.ellipsoid == WGS84_ELLIPSOID:
            return WGS84
        radius, inverse_flattening = self.ellipsoid
        shape = f"+a={radius} +rf={inverse_flattening}" if inverse_flattening else f"+R={radius}"
        return f"+proj=longlat {shape} +no_defs"

    def to_map(self, points: np.ndarray) -> np.ndarray:
        """Pixel coordinates (..., 2) → coordinates in `crs`."""
        matrix = np.reshape(self.transform, (2, 3))
        return points.astype(np.float64) @ matrix[:, :2].T + matrix[:, 2]

    def to_degrees(self, points: np.ndarray) -> np.ndarray:
        """Pixel coordinates (..., 2) → longitude in [-180, 180] and latitude, in `geographic_crs`."""
        from nadirlab.data.imagery.rasters import reproject_points

        try:
            degrees = reproject_points(self.to_map(points).reshape(-1, 2), self.crs, self.geographic_crs)
            if not np.isfinite(degrees).all():
                raise ValueError("the longitude or latitude is not finite")
        except ValueError as error:
            raise DataError(f"{self.path} lies outside its CRS ({error}); correct its georeference") from error
        degrees[:, 0] -= 360 * np.round(degrees[:, 0] / 360)  # some grids count from 0 to 360
        return degrees.reshape(points.shape)

    def to_local_meters(self, polygons: np.ndarray) -> np.ndarray:
        """Pixel coordinates (N, K, 2) → meters east and north of each polygon's center, on its tangent plane."""
        degrees = self.to_degrees(np.concatenate([polygons.mean(1, keepdims=True), polygons], 1))
        points = _to_geocentric(degrees.reshape(-1, 2), *self.ellipsoid).reshape(*degrees.shape[:2], 3)
        longitude, latitude = np.radians(degrees[:, 0]).T
        east = np.c_[-np.sin(longitude), np.cos(longitude), np.zeros_like(longitude)]
        north = np.c_[-np.sin(latitude) * np.cos(longitude), -np.sin(latitude) * np.sin(longitude), np.cos(latitude)]
        return (points[:, 1:] - points[:, :1]) @ np.stack([east, north], 2)

    def compute_resolution(self, width: int, height: int) -> np.ndarray:
        """The ground width and height of the central pixel in meters, which can differ greatly from map units."""
        degrees = self.to_degrees(np.array([width, height]) / 2 + [[0, 0], [1, 0], [0, 1]])
        points = _to_geocentric(degrees, *self.ellipsoid)
        return np.linalg.norm(points[1:] - points[0], axis=1)


def read_georeference(sample: Sample) -> Georeference | None:
    """From the file, or from the .aux.xml sidecar that GIS programs write for formats such as PNG."""
    if sample.values is not None or sample.metadata.orientation != 1:
        return None
    if not (sample.metadata.raster or Path(f"{sample.path}.aux.xml").exists()):
        return None
    from nadirlab.data.imagery.rasters import open_raster

    with open_raster(sample.path) as raster:
        crs_and_transform = raster.get_crs_and_transform()
    return Georeference(sample.path, *crs_and_transform) if crs_and_transform else None


def _to_geocentric(degrees: np.ndarray, radius: float, inverse_flattening: float) -> np.ndarray:
    """Longitude and latitude (N, 2) on an ellipsoid → Cartesian coordinates (N, 3) in meters."""
    longitude, latitude = np.radians(degrees).T
    axis_ratio_squared = (1 - 1 / inverse_flattening) ** 2 if inverse_flattening else 1
    normal_radius = radius / np.sqrt(1 - (1 - axis_ratio_squared) * np.sin(latitude) ** 2)
    axis_distance = normal_radius * np.cos(latitude)
    z = normal_radius * axis_ratio_squared * np.sin(latitude)
    return np.c_[axis_distance * np.cos(longitude), axis_distance * np.sin(longitude), z]
