"""Run time of `compute_metrics` against pycocotools on dense predictions, and of merging a scene's tiles.

With `obb`: the CPU time of oriented NMS, and of `nadirlab evaluate --task obb` on 100,000 and 1,000,000 detections.

python benchmarks/scoring.py [detect | obb]
"""

import argparse
import io
import math
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nadirlab.boxes.geometry import compute_bounds, compute_corners, get_centers, get_sizes
from nadirlab.boxes.nms import apply_batched_nms
from nadirlab.boxes.tile_merge import merge_tiles
from nadirlab.data.datasets.tiling import Tiling
from nadirlab.evaluation.box_table import build_columns, build_ground_truth_columns
from nadirlab.evaluation.coco import build_coco_evaluator
from nadirlab.evaluation.metrics import compute_metrics
from nadirlab.evaluation.prediction_io import get_prediction_writer
from nadirlab.outputs import OutputGuard
from nadirlab.structures import Instances, NmsConfig


def generate_instances(
    image_count: int, box_count: int, detection_count: int, class_count: int, image_side: int
) -> tuple[list[Instances], list[Instances]]:
    """Ground truth and detections. Half of the detections are near a ground-truth box."""
    torch.manual_seed(0)
    ground_truth, predictions = [], []
    for _ in range(image_count):
        corners = torch.rand(box_count + detection_count, 2) * (image_side - 70)
        boxes = torch.cat([corners, corners + 8 + 60 * torch.rand(len(corners), 2)], 1)
        labels = torch.randint(class_count, (len(boxes),))
        half = detection_count // 2
        indices = torch.cat([torch.randint(box_count, (half,)), box_count + torch.arange(half)])
        ground_truth.append(Instances(boxes[:box_count], labels[:box_count]))
        noisy_boxes = boxes[indices] + 4 * torch.rand(len(indices), 4)
        predictions.append(Instances(noisy_boxes, labels[indices], torch.rand(len(indices))))
    return ground_truth, predictions


def measure_seconds[T](function: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def run_pycocotools(
    ground_truth: list[Instances], predictions: list[Instances], class_count: int
) -> tuple[float, float]:
    """The seconds of `evaluate` and `accumulate` alone, and the mAP."""
    with redirect_stdout(io.StringIO()):
        evaluator = build_coco_evaluator(
            build_ground_truth_columns(ground_truth), build_columns(predictions), class_count, "pycocotools"
        )
        seconds, _ = measure_seconds(lambda: (evaluator.evaluate(), evaluator.accumulate()))
    return seconds, np.ma.masked_less(evaluator.eval["precision"][..., 0, 0], 0).mean()


def benchmark_metrics(image_count: int, box_count: int, detection_count: int, class_count: int) -> None:
    ground_truth, predictions = generate_instances(image_count, box_count, detection_count, class_count, 1024)
    classes = list(map(str, range(class_count)))
    repeats = [measure_seconds(compute_metrics, ground_truth, predictions, classes) for _ in range(3)]
    seconds, metrics = min(repeats, key=lambda repeat: repeat[0])
    reference_seconds, expected_map = run_pycocotools(ground_truth, predictions, class_count)
    assert abs(metrics.map - expected_map) < 1e-6
    print(
        f"{image_count} images, {box_count} boxes and {detection_count} detections each, {class_count} classes: "
        f"{seconds:.2f} s, pycocotools {reference_seconds:.1f} s, {reference_seconds / seconds:.0f}×"
    )


def benchmark_scene(box_count: int, side: int) -> None:
    ground_truth, (detections,) = generate_instances(1, box_count, 10 * box_count, 1, side)
    windows = Tiling(1024, 200).generate_windows(side, side)[0]
    tile_detections = []
    for window in torch.from_numpy(windows):
        clipped = detections.boxes.clamp(window[:2].repeat(2), window[2:].repeat(2))
        is_visible = (clipped[:, 2:] > clipped[:, :2]).all(1)
        tile_detections.append(Instances(clipped, detections.labels, detections.scores)[is_visible])
    merge_seconds, merged = measure_seconds(merge_tiles, tile_detections, windows)
    metric_seconds, _ = measure_seconds(compute_metrics, ground_truth, [merged], ["a"], "dota")
    print(
        f"a {side} px scene, {box_count} boxes, {len(merged)} detections: "
        f"merging {merge_seconds:.1f} s, metrics {metric_seconds:.1f} s"
    )


def orient_instances(instances: Instances) -> Instances:
    """Elongates and turns the boxes. The angle is a smooth function of position, so a detection stays on its object."""
    centers = get_centers(instances.boxes)
    sizes = get_sizes(instances.boxes) * torch.tensor([1.3, 0.5])
    return replace(instances, boxes=torch.column_stack([centers, sizes, centers.sum(1) / 50]))


def benchmark_oriented_command(image_count: int, detection_count: int, class_count: int, side: int) -> None:
    """The whole command in a new process, from text files. An image has a tenth as many boxes as detections."""
    scenes = generate_instances(image_count, detection_count // 10, detection_count, class_count, side)
    ground_truth, predictions = (list(map(orient_instances, per_image)) for per_image in scenes)
    classes = [f"class{label}" for label in range(class_count)]
    names = [f"P{index:05}" for index in range(image_count)]
    with tempfile.TemporaryDirectory() as directory:
        labels_directory, results_directory = Path(directory, "data/labelTxt"), Path(directory, "results")
        labels_directory.mkdir(parents=True)
        for name, objects in zip(names, ground_truth):
            rows = zip(compute_corners(objects.boxes).flatten(1).round().int().tolist(), objects.labels.tolist())
            lines = (f"{' '.join(map(str, corners))} {classes[label]} 0\n" for corners, label in rows)
            (labels_directory / f"{name}.txt").write_text("".join(lines))
        write_predictions = get_prediction_writer(results_directory, OutputGuard(), "obb")
        write_predictions(results_directory, classes, {}, names, predictions)
        command = [Path(sys.executable).with_name("nadirlab"), "evaluate", labels_directory.parent, "--task", "obb"]
        command += ["--protocol", "dota", "--predictions", results_directory]
        start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(command, check=True, capture_output=True)
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds
    print(
        f"{image_count} images of {side} px, {detection_count} detections each, {class_count} classes: {seconds:.1f} s"
    )


def benchmark_oriented_nms(object_count: int, candidate_count: int, iou: float) -> None:
    """A batch of 16 images of 1024 px and one class, against axis-aligned NMS of the same boxes' bounds."""
    torch.manual_seed(0)
    objects = torch.rand(16, object_count, 5) * torch.tensor([1024, 1024, 60, 16, math.pi]) + torch.tensor(
        [0, 0, 20, 8, 0]
    )
    noise = torch.randn(16, candidate_count, 5) * torch.tensor([2, 2, 4, 1.5, 0.1])
    boxes = objects.repeat(1, candidate_count // object_count, 1) + noise
    object_scores = torch.rand(16, object_count, 1).repeat(1, candidate_count // object_count, 1)
    scores = (object_scores * torch.rand(16, candidate_count, 1)) ** 3 + 0.002
    milliseconds = []
    for candidates in (boxes, compute_bounds(boxes)):
        start = time.process_time()
        apply_batched_nms(candidates, scores, NmsConfig(iou=iou, max_detections=1000))
        milliseconds.append(round((time.process_time() - start) * 1000 / 16, 1))
    print(
        f"NMS at {iou} of {candidate_count} candidates on {object_count} objects: "
        f"{milliseconds[0]} ms an image, axis-aligned {milliseconds[1]} ms"
    )


def benchmark_oriented_boxes() -> None:
    for object_count, candidate_count in ((3, 300), (100, 5000), (8000, 8000)):
        for iou in (0.3, 0.6):
            benchmark_oriented_nms(object_count, candidate_count, iou)
    for image_count in (100, 1000):
        benchmark_oriented_command(image_count, 1000, 15, 1024)
    for detection_count, side in ((100_000, 6000), (1_000_000, 19_000)):
        benchmark_oriented_command(1, detection_count, 1, side)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", choices=("detect", "obb"), default="detect")
    print(f"{torch.get_num_threads()} threads")
    if parser.parse_args().task == "obb":
        benchmark_oriented_boxes()
        return
    for counts in [(100, 100, 1000, 15), (100, 100, 1000, 3), (20, 500, 1500, 2)]:
        benchmark_metrics(*counts)
    for box_count, side in ((5000, 6000), (50_000, 20_000)):
        benchmark_scene(box_count, side)


if __name__ == "__main__":
    main()
