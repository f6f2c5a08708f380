"""Loads checkpoints written by the upstream packages, and compares outputs and losses on real batches."""

import argparse
import copy
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torchvision.ops import box_convert

from nadirlab.boxes.geometry import normalize_boxes
from nadirlab.config.composition import Composer
from nadirlab.data.annotations.reader import read_dataset
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.models.detector import to_network_input
from nadirlab.models.weights.weight_import import load_weights
from nadirlab.structures import Targets
from nadirlab.training.data_module import get_training_batches
from nadirlab.training.spec_checks import build_checked_detector

IMGSZ = 256
TOLERANCE = 1e-4
# Ultralytics enlarges small boxes to 16 px before assignment, and nadirlab to 8 px, so smaller ones are left out.
MIN_BOX_SIDE = 16
# Upstream's name → the overrides that build the same model.
MODELS = {
    **{name: f"model={name}" for name in ("yolov5s", "yolov8n", "yolo11n", "yolo26n")},
    **{f"yolov9{size}": f"model=yolov9{size} head.grouped=false" for size in "tsc"},
    "yolo26n-p2": "model=yolo26n head=p2 head.width_from=finest",
    **{f"{name}-obb": f"model={name} task=obb" for name in ("yolov8n", "yolo11n", "yolo26n")},
}


def load_real_batches(simd):
    (spec,) = Composer().compose_runs([f"imgsz={IMGSZ}", "batch=4", "recipe.crop=0", f"recipe.min_side={MIN_BOX_SIDE}"])
    source = get_training_batches(spec.config, TileDataset(read_dataset(simd).train, IMGSZ))
    return [
        {
            "images": to_network_input(pixels).contiguous(),
            "boxes": targets.boxes,
            "labels": targets.labels,
            "image_indices": targets.images,
        }
        for pixels, targets in (source.load_batch(0, step) for step in range(4))
    ]


def rotate_labels(batch):
    """The boxes at random angles, in upstream's range."""
    boxes = box_convert(batch["boxes"], "xyxy", "cxcywh")
    angles = math.pi * torch.rand(len(boxes), 1, generator=torch.Generator().manual_seed(0))
    return batch | {"boxes": normalize_boxes(torch.cat([boxes, angles], 1), min_angle=-math.pi / 4)}


def compare_outputs(detector, batch, expected):
    """The largest error in boxes (as a fraction of the image), in angles (radians) and in scores."""
    boxes, scores = detector(batch["images"].double())
    if detector.task == "detect":
        boxes = box_convert(boxes, "xyxy", "cxcywh")
    box_errors = (boxes - expected[0]).abs()
    angle_error = box_errors[..., 4].max() if detector.task == "obb" else 0
    return [box_errors[..., :4].max() / IMGSZ, angle_error, (scores - expected[1]).abs().max()]


def compare_losses(detector, batch, progress, expected):
    """The largest relative error in a loss term."""
    if hasattr(detector.head, "set_progress"):
        detector.head.set_progress(progress)
    terms = detector.loss(
        batch["images"], Targets(normalize_boxes(batch["boxes"]), batch["labels"], batch["image_indices"])
    )
    assert terms.keys() == expected.keys()
    return max(abs(terms[name] / value - 1) for name, value in expected.items())


def measure_sensitivity(detector, batch, expected):
    """The smallest output error that a 10 % change of one kernel causes, over the first kernel of each component."""
    errors = []
    for component in detector.children():
        if (kernel := next((p for p in component.parameters() if p.ndim == 4), None)) is not None:
            original = kernel.clone()
            kernel *= 1.1
            errors.append(max(compare_outputs(detector, batch, expected)))
            kernel.copy_(original)
    return min(errors)


@torch.no_grad()
def check_model(label, overrides, head_index, directory, batches):
    (spec,) = Composer().compose_runs([*overrides, "head.keep_tiny=false"])
    detector = build_checked_detector(spec, class_count=15)
    detector.auxiliary = detector.auxiliary_head = None  # Ultralytics' YOLOv9 has none
    loaded = load_weights(detector, directory / "checkpoint.pt")
    reference = torch.load(directory / "reference.pt")
    fused_detector = copy.deepcopy(detector).double().copy_for_inference()
    errors = [
        [
            *compare_outputs(fused_detector, batch, outputs[head_index]),
            compare_losses(detector, batch, index / (len(batches) - 1), terms),
        ]
        for index, (batch, outputs, terms) in enumerate(zip(batches, reference["outputs"], reference["losses"]))
    ]
    max_errors = torch.tensor(errors).amax(0)
    sensitivity = measure_sensitivity(fused_detector, batches[0], reference["outputs"][0][head_index])
    print(f"{label}: {loaded.describe()}")
    print("  largest error: boxes {:.1e}, angles {:.1e}, scores {:.1e}, losses {:.1e}".format(*max_errors))
    print(f"  with one kernel changed by 10 %: at least {sensitivity:.1e}", flush=True)
    return not (loaded.new or loaded.skipped) and bool(max_errors.max() < TOLERANCE < sensitivity)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("simd", type=Path, help="the SIMD directory")
    parser.add_argument("python", help="the interpreter of an environment with ultralytics, and yolov5 for yolov5s")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    aligned_batches = load_real_batches(arguments.simd)
    is_within_tolerance = True
    for name in arguments.models:
        overrides = MODELS[name].split()
        batches = list(map(rotate_labels, aligned_batches)) if "task=obb" in overrides else aligned_batches
        with tempfile.TemporaryDirectory() as directory:
            torch.save(batches, Path(directory, "batches.pt"))
            script = Path(__file__).with_name("upstream_reference.py")
            subprocess.run([arguments.python, script, directory, name], check=True, stdout=subprocess.DEVNULL)
            is_within_tolerance &= check_model(name, overrides, 0, Path(directory), batches)
            if name.startswith("yolo26"):
                overrides.append("model.nms=false")
                is_within_tolerance &= check_model(f"{name} without NMS", overrides, 1, Path(directory), batches)
    sys.exit(not is_within_tolerance)


if __name__ == "__main__":
    main()
