"""Each assigner, head and oriented loss learns to find rotated rectangles in images that it has not seen."""

import cv2
import numpy as np
import pytest
from support import train_run

from nadirlab.data.imagery.image_ops import write_image

IMAGE_SIZE = 96
OPTIONS = [
    "model=yolov8n",
    *(f"model=yolov8n assigner={name}" for name in ("atss", "simota", "nwd")),
    *(f"model=yolov5n assigner={name}" for name in ("task_aligned", "simota")),
    # These select few slots, so objectness needs more steps.
    *(f"model=yolov5n assigner={name} epochs=75" for name in ("atss", "nwd")),
    "model=yolov8n head=shared",
    *(f"model=yolov8n task=obb loss={name}" for name in ("riou", "probiou", "gwd", "kld", "kfiou")),
    "model=yolov5n task=obb",
    "model=yolo26n task=obb model.nms=false",
]


@pytest.fixture(scope="module")
def rectangle_root(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("rectangles"), np.random.default_rng(0)
    for split, image_count in (("train", 64), ("val", 16)):
        (root / split).mkdir()
        for index in range(image_count):
            image, lines = rng.integers(0, 60, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8), []
            for center in np.array([[26, 26], [70, 70]]) + rng.uniform(-6, 6, (2, 2)):
                corners = cv2.boxPoints((center, (rng.uniform(20, 36), rng.uniform(8, 14)), rng.uniform(0, 180)))
                cv2.fillConvexPoly(image, np.round(16 * (corners - 0.5)).astype(np.int32), (255, 255, 255), shift=4)
                lines.append(" ".join(map(str, [0, *(corners / IMAGE_SIZE).flatten()])))
            write_image(root / split / f"{index}.png", image)
            (root / split / f"{index}.txt").write_text("\n".join(lines))
    (root / "classes.txt").write_text("rectangle")
    return root


@pytest.mark.slow
@pytest.mark.parametrize("choices", OPTIONS)
def test_option_learns_rectangles(rectangle_root, tmp_path, choices):
    overrides = ["data=custom", f"data.root={rectangle_root}", f"imgsz={IMAGE_SIZE}", "batch=8", "epochs=25"]
    overrides += ["model.widths=[8,16,32,32,32]", "head.levels=[p3,p4]", "recipe.crop=0", "val_interval=75"]
    record, _ = train_run(tmp_path, *overrides, *choices.split())
    print(choices, record.metrics)
    assert record.metrics.map50 > 0.9
