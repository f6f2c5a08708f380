"""Detections as table columns, and as CSV."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nadirlab.boxes.geometry import get_centers, is_oriented
from nadirlab.file_io import escape_csv_cell
from nadirlab.inference.measurements import HEADING_PERIOD, get_pixel_corners, measure_in_image, measure_on_ground
from nadirlab.inference.sources import Scene
from nadirlab.structures import Instances

Columns = dict[str, np.ndarray]

BOX_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
CORNER_COLUMNS = tuple(f"{axis}{number}" for number in range(1, 5) for axis in "xy")
IMAGE_COLUMNS = ("length_px", "width_px", "image_heading_deg")
GROUND_COLUMNS = ("length_m", "width_m", "heading_deg")
DEGREE_DECIMALS = 8  # about a millimeter
DEFAULT_DECIMALS = 2
DECIMALS = {"confidence": 6, "longitude": DEGREE_DECIMALS, "latitude": DEGREE_DECIMALS}


def build_map_columns(classes: Sequence[str], scene: Scene, instances: Instances) -> Columns:
    """The attributes of each polygon on a map."""
    return _build_label_columns(classes, scene, instances) | _build_ground_columns(scene, instances)


def build_table_columns(classes: Sequence[str], scene: Scene, instances: Instances) -> Columns:
    """Columns that need a georeference are NaN without one."""
    columns = _build_label_columns(classes, scene, instances)
    if is_oriented(instances.boxes):
        columns.update(zip(CORNER_COLUMNS, get_pixel_corners(instances).reshape(-1, 8).T))
        columns.update(zip(IMAGE_COLUMNS, measure_in_image(instances).T))
    else:
        columns.update(zip(BOX_COLUMNS, instances.boxes.numpy().T))
    centers = np.full((len(instances), 2), np.nan)
    if scene.georeference:
        centers = scene.georeference.to_degrees(get_centers(instances.boxes.double()).numpy())
    columns.update(zip(("longitude", "latitude"), centers.T))
    return columns | _build_ground_columns(scene, instances)


def concatenate_columns(tables: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def round_columns(columns: Columns) -> Columns:
    """To the precision of the output files."""
    rounded = dict(columns)
    for name, column in columns.items():
        if column.dtype != object:
            rounded[name] = column.astype(np.float64).round(DECIMALS.get(name, DEFAULT_DECIMALS))
        if name.endswith("heading_deg"):
            rounded[name] %= HEADING_PERIOD
    return rounded


def write_csv(path: Path, classes: Sequence[str], scenes: Sequence[Scene], detections: Sequence[Instances]) -> None:
    # Excel reads UTF-8 only after a byte order mark.
    is_ascii = all(text.isascii() for text in (*classes, *(scene.name for scene in scenes)))
    with path.open("w", encoding="utf-8" if is_ascii else "utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        for index, (scene, instances) in enumerate(zip(scenes, detections)):
            columns = round_columns(build_table_columns(classes, scene, instances))
            if index == 0:
                writer.writerow(columns)
            writer.writerows(zip(*map(_format_cells, columns.values())))


def _format_cells(column: np.ndarray) -> list[object]:
    if column.dtype == object:
        return list(map(escape_csv_cell, column))
    return ["" if math.isnan(value) else value for value in column.tolist()]


def _build_label_columns(classes: Sequence[str], scene: Scene, instances: Instances) -> Columns:
    assert instances.scores is not None
    return {
        "image": np.full(len(instances), scene.name, object),
        "class": np.array(classes, object)[instances.labels.numpy()],
        "confidence": instances.scores.numpy(),
    }


def _build_ground_columns(scene: Scene, instances: Instances) -> Columns:
    """Empty for axis-aligned boxes, whose sides are not the object's."""
    if not is_oriented(instances.boxes):
        return {}
    return dict(zip(GROUND_COLUMNS, measure_on_ground(instances, scene.georeference).T))
