"""Times the report of large studies, and the bootstrap of large validation sets.

python benchmarks/report.py RUN_DIR     (any finished run; its record is copied with random scores)
"""

import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from nadirlab.evaluation.analysis import match_detections
from nadirlab.evaluation.bootstrap import compute_bootstrap_ap, sample_scene_weights
from nadirlab.runs.layout import ANALYSIS_FILE
from nadirlab.runs.storage import load_finished_run, save_record

NADIRLAB = Path(sys.executable).with_name("nadirlab")
SEED_COUNT = 5
rng = np.random.default_rng(0)


def write_grid_study(study_directory, template_directory, run_count):
    template = load_finished_run(template_directory)
    for run_index in range(run_count):
        row_index, seed = divmod(run_index, SEED_COUNT)
        run_directory = study_directory / "runs" / f"row-seed{seed}-{row_index:08}"
        run_directory.mkdir(parents=True)
        shutil.copy(template_directory / ANALYSIS_FILE, run_directory)
        record = replace(
            template,
            seed=seed,
            choices=template.choices | {"attention": f"a{row_index // 10}", "loss": f"l{row_index % 10}"},
            fingerprints=replace(template.fingerprints, config=str(row_index)),
            metrics=replace(template.metrics, map=rng.normal(0.5, 0.005)),
        )
        save_record(record, run_directory)


def measure_report_time(template_directory, run_count):
    with tempfile.TemporaryDirectory() as study_directory:
        write_grid_study(Path(study_directory), template_directory, run_count)
        for flags in (["--tables"], []):
            start = time.perf_counter()
            subprocess.run([NADIRLAB, "report", study_directory, *flags], stdout=subprocess.DEVNULL, check=True)
            print(f"{run_count} runs, report {' '.join(flags)}: {time.perf_counter() - start:.1f} s")


def generate_boxes(image_count, boxes_per_image, detections_per_image, class_count):
    """Returns ground truth and detections. A detection's position error decreases with its score."""
    corners = rng.uniform(0, 1000, (image_count * boxes_per_image, 2))
    ground_truth = {
        "images": np.arange(image_count).repeat(boxes_per_image),
        "boxes": np.c_[corners, corners + 30],
        "labels": rng.integers(class_count, size=len(corners)),
        "ignore": np.zeros(len(corners), np.int8),
    }
    box_indices = np.arange(len(corners)).repeat(detections_per_image // boxes_per_image)
    scores = rng.random(len(box_indices))
    offsets = rng.normal(0, 1, (len(box_indices), 2)) * (2 + 40 * (1 - scores[:, None]))
    detections = {
        "images": ground_truth["images"][box_indices],
        "boxes": ground_truth["boxes"][box_indices] + np.tile(offsets, 2),
        "labels": ground_truth["labels"][box_indices],
        "scores": scores,
    }
    return ground_truth, detections


def measure_bootstrap_time(image_count, boxes_per_image, detections_per_image, class_count):
    ground_truth, detections = generate_boxes(image_count, boxes_per_image, detections_per_image, class_count)
    start = time.perf_counter()
    outcomes = match_detections(ground_truth, detections, "coco")
    weights = sample_scene_weights(image_count)
    ap = compute_bootstrap_ap(ground_truth, detections, outcomes, np.arange(image_count), weights, "coco")
    print(
        f"1,000 resamples of {image_count} images, with {boxes_per_image} boxes and {detections_per_image} "
        f"detections each: {time.perf_counter() - start:.1f} s (mAP50 {ap[:, 0].mean():.2f})"
    )


if __name__ == "__main__":
    for run_count in (500, 5000):
        measure_report_time(Path(sys.argv[1]), run_count)
    for sizes in ((1000, 10, 300, 4), (1000, 100, 1000, 15), (10000, 10, 300, 4)):
        measure_bootstrap_time(*sizes)
