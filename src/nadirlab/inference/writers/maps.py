"""Detections as polygons in GeoJSON and GeoPackage."""

import json
import math
import struct
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from nadirlab.data.imagery.georeference import WGS84, Georeference
from nadirlab.errors import DataError
from nadirlab.inference.measurements import get_pixel_corners
from nadirlab.inference.sources import Scene
from nadirlab.inference.writers.tables import (
    DEGREE_DECIMALS,
    Columns,
    build_map_columns,
    concatenate_columns,
    round_columns,
)
from nadirlab.structures import Instances

WKB_POLYGON_HEADER = struct.pack("<BIII", 1, 3, 1, 5)  # little-endian, polygon, one ring, five points
LAYER_NAME = "detections"

Ring = list[list[float]]
"""Longitude and latitude pairs. The last equals the first."""


def write_geojson(path: Path, classes: Sequence[str], scenes: Sequence[Scene], detections: Sequence[Instances]) -> None:
    """Follows RFC 7946. That covers only the Earth, so another body is declared in the `crs` member that GDAL reads."""
    crs = _get_georeference(scenes[0]).geographic_crs
    features = []
    for scene, instances in zip(scenes, detections):
        georeference = _get_georeference(scene)
        if georeference.geographic_crs != crs:
            raise DataError(
                f"{scene.sample.path} and {scenes[0].sample.path} are not on the same ellipsoid, and GeoJSON has "
                "only one CRS; use .gpkg, which has a layer for each"
            )
        rings = georeference.to_degrees(_build_pixel_rings(instances, georeference))
        rings[..., 0] = np.unwrap(rings[..., 0], period=360)
        rings = rings.round(DEGREE_DECIMALS)
        columns = round_columns(build_map_columns(classes, scene, instances))
        for ring, *attributes in zip(rings.tolist(), *(column.tolist() for column in columns.values())):
            polygons = [[part] for part in split_at_antimeridian(ring)]
            geometry: dict[str, object] = {"type": "MultiPolygon", "coordinates": polygons}
            if len(polygons) == 1:
                geometry = {"type": "Polygon", "coordinates": polygons[0]}
            feature = {"type": "Feature", "properties": dict(zip(columns, attributes)), "geometry": geometry}
            features.append(json.dumps(feature, ensure_ascii=False))

    header = '{"type": "FeatureCollection", "generator": "nadirlab", '
    if crs != WGS84:
        header += f'"crs": {json.dumps({"type": "name", "properties": {"name": crs}})}, '
    path.write_text(header + '"features": [\n' + ",\n".join(features) + "\n]}\n", encoding="utf-8", newline="\n")


def write_geopackage(
    path: Path, classes: Sequence[str], scenes: Sequence[Scene], detections: Sequence[Instances]
) -> None:
    """One layer for each CRS."""
    from pyogrio.raw import write

    tables_by_crs: dict[str, list[Columns]] = {}
    for scene, instances in zip(scenes, detections):
        georeference = _get_georeference(scene)
        rings = georeference.to_map(_build_pixel_rings(instances, georeference))
        columns = round_columns(build_map_columns(classes, scene, instances))
        columns["geometry"] = np.array([WKB_POLYGON_HEADER + ring.astype("<f8").tobytes() for ring in rings], object)
        tables_by_crs.setdefault(georeference.crs, []).append(columns)
    for number, (crs, tables) in enumerate(tables_by_crs.items(), 1):
        columns = concatenate_columns(tables)
        geometries = columns.pop("geometry")
        layer = LAYER_NAME if number == 1 else f"{LAYER_NAME}_{number}"
        values, names = list(columns.values()), list(columns)
        write(path, geometries, values, names, layer=layer, driver="GPKG", geometry_type="Polygon", crs=crs)


def split_at_antimeridian(ring: Ring) -> list[Ring]:
    """The parts of a convex `ring`, each within [-180, 180]. Its longitudes must be unwrapped."""
    if abs(ring[-1][0] - ring[0][0]) > 180:
        # The ring encloses a pole, so its unwrapped longitudes span a full turn.
        pole = math.copysign(90, ring[0][1])
        ring = [*ring, [ring[-1][0], pole], [ring[0][0], pole], ring[0]]
    longitudes = [longitude for longitude, _ in ring]
    if min(longitudes) >= -180 and max(longitudes) <= 180:
        return [ring]
    meridian = 180 if max(longitudes) > 180 else -180
    parts = []
    for side in (-1, 1):
        if any(side * (longitude - meridian) > 0 for longitude in longitudes):
            shift = -2 * meridian if side * meridian > 0 else 0
            part = np.add(_clip_ring(ring, meridian, side), [shift, 0])
            parts.append(part.round(DEGREE_DECIMALS).tolist())
    return parts


def _clip_ring(ring: Ring, meridian: float, side: int) -> Ring:
    """Sutherland–Hodgman clipping to the west (`side` -1) or the east (1) of `meridian`."""
    points = []
    for (x0, y0), (x1, y1) in pairwise(ring):
        if side * (x0 - meridian) >= 0:
            points.append([x0, y0])
        if (x0 - meridian) * (x1 - meridian) < 0:
            points.append([meridian, y0 + (y1 - y0) * (meridian - x0) / (x1 - x0)])
    return [*points, points[0]]


def _get_georeference(scene: Scene) -> Georeference:
    assert scene.georeference is not None
    return scene.georeference


def _build_pixel_rings(instances: Instances, georeference: Georeference) -> np.ndarray:
    """Each box as a closed ring (N, 5, 2) in pixels, ordered to run counterclockwise on the map."""
    a, b, _, d, e, _ = georeference.transform
    rings = get_pixel_corners(instances)[:, [0, 1, 2, 3, 0]]
    return rings if a * e > b * d else rings[:, ::-1]
