"""Builds the report artifacts that require a run's detector, predictions or images."""

import json
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from nadirlab.boxes.geometry import get_sizes
from nadirlab.boxes.spatial_index import convert_to_shapes
from nadirlab.data.array_geometry import call_with_arrays
from nadirlab.data.audit import count_angles
from nadirlab.data.dataset import concatenate_field
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.imagery.image_ops import to_rgb
from nadirlab.errors import DataError, NadirlabError
from nadirlab.evaluation.analysis import analyze_run, filter_by_confidence, load_predictions
from nadirlab.evaluation.box_table import FALSE_POSITIVE, TRUE_POSITIVE, BoxColumns, select_rows
from nadirlab.evaluation.coco import match_coco
from nadirlab.file_io import save_arrays, write_text
from nadirlab.inference.graph_tracer import trace_graph
from nadirlab.inference.layercam import compute_layercam
from nadirlab.report.artifacts import HEATMAP_COUNT, ReportArtifact, encode_jpeg
from nadirlab.runs.storage import load_finished_run
from nadirlab.serialization import to_builtins
from nadirlab.structures import REGION
from nadirlab.workflows.integrity import load_run_dataset, load_unchanged_run, load_validation_tiles

SAMPLE_COUNT = 6
COMPARISON_COUNT = 3
MAX_IMAGE_SIDE = 800  # pixels
HEATMAP_SIDE = 256
MIN_BOX_SIZE = 1  # pixels
BINS_PER_OCTAVE = 4
ANGLE_STEP = 10  # degrees
# The labels of the boxes in a comparison artifact.
TP_LABEL = 0
FP_LABEL = 1
FN_LABEL = 2


def build_artifacts(artifacts: Sequence[ReportArtifact]) -> list[str]:
    """Returns an error message for each artifact that could not be built. The report omits those."""
    errors = []
    for artifact in artifacts:
        try:
            artifact.path.parent.mkdir(exist_ok=True)
            ARTIFACT_WRITERS[artifact.kind](artifact)
        except (NadirlabError, OSError) as error:
            errors.append(f"no {artifact.kind} for {artifact.run_directory.name}: {error}")
    return errors


def _load_display_tiles(run_directory: Path) -> TileDataset:
    record = load_finished_run(run_directory)
    tiling = record.data.tiling
    return load_validation_tiles(record, min(tiling.tile if tiling else record.data.image_side, MAX_IMAGE_SIDE))


def _select_sample_tiles(tiles: TileDataset) -> list[int]:
    """By ground truth alone: first tiles that cover every class, then a range of object densities."""
    object_ranges = map(tiles.get_object_range, range(len(tiles)))
    labels = [tiles.labels[objects][tiles.ignore[objects] == 0].tolist() for objects in object_ranges]
    by_density = sorted((index for index in range(len(tiles)) if labels[index]), key=lambda index: -len(labels[index]))
    densest_count = len(by_density) // 20  # these are hard to read, so they go last
    candidates = by_density[densest_count:] + by_density[:densest_count]
    selected: list[int] = []
    missing_labels = set().union(*labels)
    while missing_labels and len(selected) < SAMPLE_COUNT:
        selected.append(max(candidates, key=lambda index: len(missing_labels.intersection(labels[index]))))
        missing_labels.difference_update(labels[selected[-1]])
    step = len(candidates) // 8
    return list(dict.fromkeys([*selected, *candidates[step :: max(step, 1)], *candidates]))[:SAMPLE_COUNT]


def _convert_to_coordinates(boxes: np.ndarray) -> np.ndarray:
    """x, y, x, y, …: (N, 4) for axis-aligned boxes, and the corners (N, 8) of oriented ones."""
    return convert_to_shapes(boxes).reshape(-1, 8) if boxes.shape[1] == 5 else boxes


def _write_analysis(artifact: ReportArtifact) -> None:
    analyze_run(artifact.run_directory, load_finished_run(artifact.run_directory))


def _write_samples(artifact: ReportArtifact) -> None:
    tiles = _load_display_tiles(artifact.run_directory)
    indices = _select_sample_tiles(tiles)
    arrays = {"views": np.c_[tiles.image_indices, tiles.windows][indices]}
    for number, index in enumerate(indices):
        objects = tiles.get_object_range(index)
        boxes = np.c_[_convert_to_coordinates(tiles.resized_boxes[objects]), tiles.labels[objects]]
        arrays[f"image{number}"] = encode_jpeg(to_rgb(tiles.read_pixels(index)))
        arrays[f"boxes{number}"] = boxes[tiles.ignore[objects] == 0]
    save_arrays(artifact.path, arrays)


def _write_distribution(artifact: ReportArtifact) -> None:
    """Counts the boxes that the audit counts, by class, size and angle, in the training and the evaluated split."""
    record = load_finished_run(artifact.run_directory)
    dataset = load_run_dataset(record)
    class_counts = []
    box_sizes = []
    angle_counts = []
    for samples in (dataset.train, dataset.val):
        is_object = concatenate_field(samples, "ignore") != REGION
        boxes = concatenate_field(samples, "boxes")[is_object]
        class_counts.append(
            np.bincount(concatenate_field(samples, "labels")[is_object], minlength=len(dataset.classes))
        )
        box_sizes.append(np.sqrt(call_with_arrays(get_sizes, boxes).prod(1)).clip(MIN_BOX_SIZE))
        if dataset.task == "obb":
            angle_counts.append(list(count_angles(boxes, ANGLE_STEP).values()))
    if len(box_sizes[0]) != record.data.splits["train"].boxes:
        raise DataError(f"the training labels in {record.data.root} have changed since training")
    octaves = np.log2(np.concatenate(box_sizes))
    first_octave, last_octave = int(np.floor(octaves.min())), int(np.floor(octaves.max())) + 1
    edges = np.logspace(first_octave, last_octave, BINS_PER_OCTAVE * (last_octave - first_octave) + 1, base=2)
    size_counts = np.array([np.histogram(sizes, edges)[0] for sizes in box_sizes])
    arrays = {"class_counts": np.array(class_counts), "size_counts": size_counts, "size_edges": edges}
    save_arrays(artifact.path, arrays | ({"angle_counts": np.array(angle_counts)} if angle_counts else {}))


def _write_heatmaps(artifact: ReportArtifact) -> None:
    record, checkpoint = load_unchanged_run(artifact.run_directory)
    tiles = load_validation_tiles(record, checkpoint.imgsz)
    indices = _select_sample_tiles(tiles)[:HEATMAP_COUNT]
    arrays = {"views": np.c_[tiles.image_indices, tiles.windows][indices]}
    for number, index in enumerate(indices):
        heatmap = compute_layercam(checkpoint.detector, tiles.read_pixels(index), artifact.layer)
        size = np.maximum(tiles.sizes[index] * HEATMAP_SIDE // tiles.sizes[index].max(), 1).tolist()
        # In score per image, so that runs with different `imgsz` share a color scale.
        arrays[f"heat{number}"] = cv2.resize(heatmap * heatmap.size, size, interpolation=cv2.INTER_AREA)
    save_arrays(artifact.path, arrays)


def _write_graph(artifact: ReportArtifact) -> None:
    _, checkpoint = load_unchanged_run(artifact.run_directory)
    nodes = trace_graph(checkpoint.detector, len(checkpoint.preprocessor.bands))
    write_text(artifact.path, json.dumps(to_builtins(nodes)))


def _load_outcomes(run_directory: Path) -> tuple[BoxColumns, BoxColumns]:
    """The evaluated ground truth, and the TP, FP and FN boxes at the run's confidence. Both are sorted by image."""
    ground_truth, detections, _ = load_predictions(run_directory)
    detections = filter_by_confidence(detections, load_finished_run(run_directory).metrics.confidence)
    (outcomes,), (matches,) = match_coco(ground_truth, detections, [0.5])
    is_evaluated = ground_truth["ignore"] == 0
    groups = {
        TP_LABEL: select_rows(detections, outcomes == TRUE_POSITIVE),
        FP_LABEL: select_rows(detections, outcomes == FALSE_POSITIVE),
        FN_LABEL: select_rows(ground_truth, np.setdiff1d(np.flatnonzero(is_evaluated), matches)),
    }
    columns = {
        "images": np.concatenate([group["images"] for group in groups.values()]),
        "boxes": np.concatenate([group["boxes"] for group in groups.values()]),
        "labels": np.repeat(list(groups), [len(group["images"]) for group in groups.values()]),
    }
    return select_rows(ground_truth, is_evaluated), select_rows(columns, np.argsort(columns["images"], kind="stable"))


def _write_comparison(artifact: ReportArtifact) -> None:
    assert artifact.baseline is not None
    tiles = _load_display_tiles(artifact.baseline)
    is_evaluated_per_tile = bool(load_finished_run(artifact.baseline).evaluation_key.tiling)
    ground_truth, baseline_outcomes = _load_outcomes(artifact.baseline)
    _, run_outcomes = _load_outcomes(artifact.run_directory)

    def crop_boxes(columns: BoxColumns, tile_index: int) -> np.ndarray:
        """The coordinates of the boxes centered in the tile, in its resized pixels, and then their labels."""
        window = tiles.windows[tile_index]
        image_index = tiles.image_indices[tile_index]
        if is_evaluated_per_tile:
            window = window - window[[0, 1, 0, 1]]
            image_index = tile_index
        rows = slice(*np.searchsorted(columns["images"], [image_index, image_index + 1]))
        coordinates = _convert_to_coordinates(columns["boxes"][rows])
        point_count = coordinates.shape[1] // 2
        centers = coordinates.reshape(-1, point_count, 2).mean(1)
        is_inside = ((centers >= window[:2]) & (centers <= window[2:])).all(1)
        origin, scales = (np.tile(values[:2], point_count) for values in (window, tiles.scales[tile_index]))
        return np.c_[(coordinates - origin) * scales, columns["labels"][rows]][is_inside]

    def count_errors(outcomes: BoxColumns) -> np.ndarray:
        return np.array([(crop_boxes(outcomes, index)[:, -1] != TP_LABEL).sum() for index in range(len(tiles))])

    order = np.argsort(count_errors(run_outcomes) - count_errors(baseline_outcomes), kind="stable").tolist()
    arrays = {}
    # The last tile is the one that favors the baseline most, to balance the selection.
    for number, index in enumerate(dict.fromkeys([*order[: COMPARISON_COUNT - 1], order[-1]])):
        arrays[f"image{number}"] = encode_jpeg(to_rgb(tiles.read_pixels(index)))
        arrays[f"truth{number}"] = crop_boxes(ground_truth, index)
        arrays[f"base{number}"] = crop_boxes(baseline_outcomes, index)
        arrays[f"ours{number}"] = crop_boxes(run_outcomes, index)
    save_arrays(artifact.path, arrays)


ARTIFACT_WRITERS = {
    "analysis": _write_analysis,
    "samples": _write_samples,
    "distribution": _write_distribution,
    "heat": _write_heatmaps,
    "graph": _write_graph,
    "versus": _write_comparison,
}
