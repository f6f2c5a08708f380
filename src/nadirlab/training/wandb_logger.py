"""Lightning's logger for an open W&B run, and the charts and images that a finished run logs."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from lightning.pytorch.loggers import WandbLogger

from nadirlab.boxes.geometry import compute_corners, is_oriented
from nadirlab.structures import Instances
from nadirlab.training.visualization import AnnotatedImage
from nadirlab.training.wandb_run import report_wandb_errors

RECALL_STRIDE = 4  # over the points of the stored precision–recall curves
MAX_CHART_CLASSES = 100
MAX_MASK_VALUE = 255


class RunLogger(WandbLogger):
    """Plots against `epoch`, and survives W&B's errors."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        with report_wandb_errors():
            self.experiment.log({key: int(value) if key == "epoch" else value for key, value in metrics.items()})


def log_precision_recall(run: Any, classes: Sequence[str], precisions: np.ndarray) -> None:
    """`precisions` is (classes, points), at evenly spaced recalls. It is NaN for a class with no ground truth."""
    import wandb

    labels = np.flatnonzero(~np.isnan(precisions[:, 0]))[:MAX_CHART_CLASSES]
    chart = wandb.plot.line_series(
        xs=np.linspace(0, 1, precisions.shape[1])[::RECALL_STRIDE].tolist(),
        ys=precisions[labels, ::RECALL_STRIDE].tolist(),
        keys=[classes[label] for label in labels],
        title="Precision at IoU 0.5",
        xname="recall",
    )
    run.log({"precision_recall": chart})


def log_detections(run: Any, classes: Sequence[str], images: Sequence[AnnotatedImage]) -> None:
    import wandb

    shape = np.max([image.pixels.shape for image in images], 0)  # W&B shows a list of images at one size
    logged_images = []
    for image in images:
        pixels = np.pad(image.pixels, np.c_[np.zeros(3, int), shape - image.pixels.shape])
        layers = {"truth": image.ground_truth, "detections": image.detections}
        if is_oriented(image.detections.boxes):  # W&B's boxes cannot be rotated
            masks = {name: _build_outline_mask(instances, classes, shape) for name, instances in layers.items()}
            logged_images.append(wandb.Image(pixels, masks=masks, file_type="jpg"))
        else:
            boxes = {name: _build_overlay(instances, classes) for name, instances in layers.items()}
            logged_images.append(wandb.Image(pixels, boxes=boxes, file_type="jpg"))
    run.log({"detections": logged_images})


def _build_outline_mask(instances: Instances, classes: Sequence[str], shape: np.ndarray) -> dict[str, Any]:
    """A segmentation mask of the boxes' outlines. 0 is the background, and classes that exceed a byte share a value."""
    mask = np.zeros(shape[:2], np.uint8)
    for polygon, label in zip(compute_corners(instances.boxes).floor().int().numpy(), instances.labels.tolist()):
        cv2.polylines(mask, [polygon], True, (min(label + 1, MAX_MASK_VALUE),))
    names = ["background", *classes[: MAX_MASK_VALUE - 1], "other classes"][: len(classes) + 1]
    return {"mask_data": mask, "class_labels": dict(enumerate(names))}


def _build_overlay(instances: Instances, classes: Sequence[str]) -> dict[str, Any]:
    scores = [1.0] * len(instances) if instances.scores is None else instances.scores.tolist()
    boxes = [
        {
            "position": dict(zip(("minX", "minY", "maxX", "maxY"), box)),
            "domain": "pixel",
            "class_id": label,
            "scores": {"confidence": score},
        }
        for box, label, score in zip(instances.boxes.tolist(), instances.labels.tolist(), scores)
    ]
    return {"box_data": boxes, "class_labels": dict(enumerate(classes))}
