"""Writes COCO results, and DOTA's files: Task 1 for oriented boxes, and Task 2 for axis-aligned ones."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path

from nadirlab.boxes.spatial_index import compute_shape_bounds
from nadirlab.errors import ConfigError, DataError, OutputExistsError
from nadirlab.evaluation.box_table import build_columns, get_shapes
from nadirlab.outputs import OutputGuard
from nadirlab.structures import Instances

INVALID_FILE_NAME_CHARACTERS = re.compile(r'[\s/\\:*?"<>|]')
DOTA_TASK_NUMBERS = {"obb": 1, "detect": 2}

PredictionWriter = Callable[[Path, Sequence[str], dict[int, int], Sequence[int | str], Sequence[Instances]], None]
"""Takes the path, the classes, category id → label, each image's name or id, and each image's detections."""


def get_prediction_writer(path: Path, guard: OutputGuard, task: str = "detect") -> PredictionWriter:
    """`path` is a .json file for COCO results, or a directory for DOTA's files."""
    number = DOTA_TASK_NUMBERS[task]
    if _is_coco_path(path):
        return partial(_write_coco, guard)
    if path.is_file() or (path.suffix and not path.is_dir()):
        raise ConfigError(f"-o {path}: give NAME.json for COCO results, or a directory for Task {number} files")
    # In a directory of annotations or predictions, these files would be read together with the others.
    other_files = [file for file in path.glob("[!.]*") if not file.name.lower().startswith(f"task{number}_")]
    if other_files and not guard.overwrite:
        raise OutputExistsError(
            f"-o {path} contains other files, such as {other_files[0].name}; give a new directory or add --overwrite"
        )
    return partial(_write_dota, guard, task)


def list_output_paths(path: Path, classes: Sequence[str], task: str = "detect") -> list[Path]:
    """The files that the writer for `path` creates."""
    if _is_coco_path(path):
        return [path]
    return [
        path / f"Task{DOTA_TASK_NUMBERS[task]}_{INVALID_FILE_NAME_CHARACTERS.sub('-', name)}.txt" for name in classes
    ]


def check_prediction_output(path: Path, classes: Sequence[str], guard: OutputGuard, task: str = "detect") -> None:
    """Raises unless all of the writer's files can be written."""
    output_paths = list_output_paths(path, classes, task)
    if len({output_path.name.casefold() for output_path in output_paths}) < len(output_paths):
        raise DataError(f"-o {path}: two of the classes {list(classes)} have the same file name; write NAME.json")
    for output_path in output_paths:
        guard.check_path(output_path)


def _is_coco_path(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _write_coco(
    guard: OutputGuard,
    path: Path,
    classes: Sequence[str],
    category_ids: dict[int, int],
    image_ids: Sequence[int | str],
    predictions: Sequence[Instances],
) -> None:
    """Classes that are not in `category_ids` get the next unused ids, from 1 if it is empty.

    An oriented detection has its corners in `segmentation`, and their bounds in `bbox`.
    """
    id_by_label = {label: category_id for category_id, label in category_ids.items()}
    unused_ids = count(max(category_ids, default=0) + 1)
    id_by_label |= {label: next(unused_ids) for label in range(len(classes)) if label not in id_by_label}
    entries = [
        {
            "image_id": image_ids[image_index],
            "category_id": id_by_label[label],
            "category_name": classes[label],
            "bbox": [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)],
            "score": score,
        }
        | ({"segmentation": [[round(value, 3) for value in coordinates]]} if len(coordinates) > 4 else {})
        for image_index, label, score, (x1, y1, x2, y2), coordinates in _iterate_detections(predictions)
    ]
    guard.write_text(path, json.dumps(entries, ensure_ascii=False))


def _write_dota(
    guard: OutputGuard,
    task: str,
    directory: Path,
    classes: Sequence[str],
    category_ids: dict[int, int],
    image_names: Sequence[int | str],
    predictions: Sequence[Instances],
) -> None:
    """DOTA's evaluation server requires a file for every class, even an empty one."""
    check_prediction_output(directory, classes, guard, task)
    lines_by_label: list[list[str]] = [[] for _ in classes]
    for image_index, label, score, _, values in _iterate_detections(predictions):
        coordinates = " ".join(f"{value:.3f}" for value in values)
        lines_by_label[label].append(f"{image_names[image_index]} {score:.9g} {coordinates}\n")
    for path, lines in zip(list_output_paths(directory, classes, task), lines_by_label):
        guard.write_text(path, "".join(lines))


def _iterate_detections(predictions: Sequence[Instances]) -> Iterator[tuple[int, int, float, list[float], list[float]]]:
    """Image index, label, score, bounds (xyxy), and coordinates: the bounds again, or x, y of four corners."""
    columns = build_columns(predictions)
    shapes = get_shapes(columns)
    coordinates = shapes.reshape(-1, 8) if shapes.ndim == 3 else shapes
    arrays = columns["images"], columns["labels"], columns["scores"], compute_shape_bounds(shapes), coordinates
    return zip(*(array.tolist() for array in arrays))
