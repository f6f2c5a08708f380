"""Reads COCO results, DOTA Task 1 and Task 2 files, and YOLO text."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import cycle
from operator import mul
from pathlib import Path
from typing import Any

from nadirlab.data.annotations.annotation_repair import UNKNOWN_LABEL, describe_unknown_class, map_class_names
from nadirlab.data.annotations.formats import yolo
from nadirlab.data.annotations.formats.coco import load_json
from nadirlab.data.annotations.formats.common import parse_numbers, read_lines
from nadirlab.data.annotations.label_files import NOT_LABELS
from nadirlab.data.dataset import Dataset, Sample
from nadirlab.errors import ConfigError, DataError
from nadirlab.evaluation.prediction_io.detection_rows import DetectionRow, build_predictions
from nadirlab.evaluation.prediction_io.image_index import ImageIndex
from nadirlab.structures import ANY_CLASS, Instances

DOTA_FILE_PATTERN = re.compile(r"task(?P<task>[12])_(?P<class_name>.+)\.txt", re.IGNORECASE)
DOTA_FIELDS = {"1": "score x1 y1 x2 y2 x3 y3 x4 y4", "2": "score xmin ymin xmax ymax"}
DETECTRON2_XYWH_MODE = 1


def find_prediction_files(path: Path) -> list[Path]:
    """`path` is a prediction file, or a directory of text files in one format."""
    if not path.exists():
        raise DataError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    files = [file for file in sorted(path.glob("[!.]*.[tT][xX][tT]")) if file.name.lower() not in NOT_LABELS]
    if not files:
        raise DataError(f"{path} has no Task1_CLASS.txt, Task2_CLASS.txt or YOLO files; for COCO, give the .json file")
    file_by_format = {get_format_name(file): file for file in files}
    if len(file_by_format) > 1:
        examples = " and ".join(f"{name} ({file.name})" for name, file in file_by_format.items())
        raise DataError(f"{path} mixes the formats {examples}; put each format in a separate directory")
    return files


def get_format_name(path: Path) -> str:
    if path.suffix.lower() == ".json":
        return "COCO"
    match = DOTA_FILE_PATTERN.fullmatch(path.name)
    return f"DOTA Task {match['task']}" if match else "YOLO"


def read_predictions(
    path: Path, dataset: Dataset, samples: Sequence[Sample], first_id: int | None = None
) -> tuple[list[Instances], list[str]]:
    """Each sample's detections, in image pixels and of the kind that `dataset.task` requires, and any warnings.

    `first_id` is the category id of the first class in COCO results.
    """
    images = ImageIndex(samples)
    rows: list[DetectionRow] = []
    for file in find_prediction_files(path):
        format_name = get_format_name(file)
        if format_name == "COCO":
            rows += _read_coco(file, dataset, images, first_id)
        elif first_id is not None:
            raise ConfigError(f"--first-id applies only to COCO results, and {file} is a {format_name} file")
        elif match := DOTA_FILE_PATTERN.fullmatch(file.name):
            rows += _read_dota(file, match["task"], match["class_name"], dataset.classes, images)
        else:
            rows += _read_yolo(file, dataset.classes, images)
    return build_predictions([row for row in rows if row.label != ANY_CLASS], len(samples), dataset.task, path)


def _find_label(name: str, classes: Sequence[str], location: str) -> int:
    label = int(map_class_names([name], classes)[0])
    if label == UNKNOWN_LABEL:
        raise DataError(f"{location}: {describe_unknown_class(name, classes)}")
    return label


def _read_dota(
    path: Path, task: str, class_name: str, classes: Sequence[str], images: ImageIndex
) -> Iterator[DetectionRow]:
    lines = read_lines(path)
    if not lines:  # submissions have a file for every class of the challenge
        return
    label = _find_label(class_name, classes, str(path))
    field_count = len(DOTA_FIELDS[task].split())
    index_by_name: dict[str, int] = {}
    rows = []
    for line_number, line in lines:
        location = f"{path}:{line_number}"
        image_name, *fields = line.rsplit(maxsplit=field_count)  # an image name can contain spaces
        try:
            if len(fields) != field_count:
                raise ValueError
            score, *coordinates = parse_numbers(fields)
        except ValueError:
            raise DataError(f"{location}: expected `image {DOTA_FIELDS[task]}`, not {line[:80]!r}") from None
        if image_name not in index_by_name:
            index_by_name[image_name] = images.find_by_name(image_name, location)
        rows.append(DetectionRow(location, index_by_name[image_name], label, score, tuple(coordinates)))
    # The devkit takes scores of any scale, so only the last column's values reveal this order.
    if all(0 <= row.coordinates[-1] <= 1 for row in rows) and any(row.score > 1 for row in rows):
        raise DataError(f"{path}: the last column seems to be the score; expected `image {DOTA_FIELDS[task]}`")
    yield from rows


def _read_yolo(path: Path, classes: Sequence[str], images: ImageIndex) -> Iterator[DetectionRow]:
    image_index = images.find_by_name(path.stem, str(path))
    metadata = images.samples[image_index].metadata
    if not metadata.width:
        raise DataError(f"{path} has normalized coordinates, but its image is missing, so its size is unknown")
    for line_number, line in read_lines(path):
        location = f"{path}:{line_number}"
        label, values = yolo.parse_line(line, f"{path}:", line_number)
        if len(values) % 2 == 0 or not 0 <= values[-1] <= 1:
            raise DataError(f"{location}: the line does not end with a confidence from 0 to 1; save it with save_conf")
        if not 0 <= label < len(classes):
            raise DataError(f"{location}: {describe_unknown_class(label, classes)}")
        fractions: Sequence[float] = values[:-1]
        if len(fractions) <= yolo.BOX_LENGTH:
            fractions = yolo.parse_predicted_box(fractions, f"{path}:", line_number)
        # Oriented detections are not clipped, so a corner can be far outside the image. Only the nearest is checked.
        elif not math.isfinite(sum(fractions)) or max(min(fractions[::2]), min(fractions[1::2])) > yolo.MAX_FRACTION:
            raise DataError(f"{location}: coordinates must be fractions of the image, 0 to 1, not {fractions[:4]}")
        coordinates = map(mul, fractions, cycle((metadata.width, metadata.height)))
        yield DetectionRow(location, image_index, label, values[-1], tuple(coordinates))


def _read_coco(path: Path, dataset: Dataset, images: ImageIndex, first_id: int | None) -> Iterator[DetectionRow]:
    entries = load_json(path)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise DataError(f"{path} is not a COCO results file, a list of {{image_id, category_id, bbox, score}}")
    if first_id is not None and entries and all("category_name" in entry for entry in entries):
        raise DataError(f"--first-id has no effect on {path}, because its detections have a category_name")
    label_by_id = _map_category_ids(path, entries, dataset, first_id)

    @cache
    def find_named_label(name: str) -> int:
        return _find_label(name, dataset.classes, str(path))

    for number, entry in enumerate(entries, 1):
        location = f"{path}, detection {number}"
        try:
            coordinates = _parse_coco_coordinates(entry, dataset.task, location)
            (score,) = parse_numbers([entry["score"]])
            if file_name := entry.get("file_name") or entry.get("filename"):
                image_index = images.find_by_file_name(str(file_name), entry.get("image_id"), location)
            else:
                image_index = images.find_by_id(entry["image_id"], location)
            if "category_name" in entry:
                label: int | None = find_named_label(str(entry["category_name"]))
            else:
                label = label_by_id.get(_normalize_id(entry["category_id"]))
        except (KeyError, TypeError, ValueError):
            shape = "segmentation [[x1, y1, …, x4, y4]]" if dataset.task == "obb" else "bbox [x, y, width, height]"
            raise DataError(f"{location}: expected image_id, category_id, {shape} and score") from None
        if label is None:
            raise DataError(f"{location}: category_id {entry['category_id']!r} is not one of {list(label_by_id)[:20]}")
        yield DetectionRow(location, image_index, label, score, coordinates)


def _parse_coco_coordinates(entry: dict[str, Any], task: str, location: str) -> tuple[float, ...]:
    """The corners in `poly` or `segmentation`, or `bbox` as xyxy. `task` decides if the entry has both."""
    if task == "obb" or "bbox" not in entry:
        match entry:
            case {"poly": [_, _, _, _, _, _, _, _] as corners} | {
                "segmentation": [[_, _, _, _, _, _, _, _] as corners]
            }:
                return tuple(parse_numbers(corners))
    _validate_box_mode(entry, location)
    x, y, width, height = parse_numbers(entry["bbox"])
    return x, y, x + width, y + height


def _validate_box_mode(entry: dict[str, Any], location: str) -> None:
    """Rejects the fields by which other tools give `bbox` another meaning."""
    keys = [key for key in ("angle", "rotation") if entry.get(key)]
    if entry.get("bbox_mode", DETECTRON2_XYWH_MODE) != DETECTRON2_XYWH_MODE:
        keys.append("bbox_mode")
    if keys:
        raise DataError(
            f"{location}: {keys[0]}={entry[keys[0]]!r} is not supported; bbox must be an axis-aligned "
            "[x, y, width, height]. Give a rotated box as its four corners, in `segmentation` or DOTA Task 1 files"
        )


def _map_category_ids(
    path: Path, entries: Sequence[dict[str, Any]], dataset: Dataset, first_id: int | None
) -> dict[Any, int]:
    """Category id → label. For a dataset without category ids, tools count from 0 or from 1."""
    if first_id is None and dataset.category_ids:
        return {_normalize_id(category_id): label for category_id, label in dataset.category_ids.items()}
    if first_id is None:
        used_ids = [_normalize_id(entry.get("category_id")) for entry in entries if "category_name" not in entry]
        if used_ids and 0 not in used_ids and len(dataset.classes) not in used_ids:
            raise DataError(f"the category ids in {path} could count from 0 or from 1; add --first-id 0 or 1")
        first_id = 0 if 0 in used_ids else 1
    return {label + first_id: label for label in range(len(dataset.classes))}


def _normalize_id(category_id: Any) -> Any:
    """Some tools write numbers as JSON strings."""
    return int(category_id) if isinstance(category_id, str) and category_id.isdecimal() else category_id
