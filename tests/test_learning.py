"""Every model can fit eight real images."""

import shutil

import pytest
from support import train_run

from nadirlab.data.annotations.reader import read_dataset

# No augmentation, and a warmup that suits 60 steps.
RECIPE = ["warmup_steps=8", "crop=0", "scale=0", "translate=0", "flip_x=0", "flip_y=0", "transpose=0", "hsv=[0,0,0]"]
# Two anchor heads need more steps. SSD always works at 300 px, so it gets more steps from fewer passes.
SCHEDULES = {
    "yolov5n": "batch=8 epochs=120",
    "yolov7": "batch=8 epochs=120",
    "ssd": "batch=2 epochs=32",
    **dict.fromkeys(("dfine_n", "dfine_s"), "batch=8 epochs=120"),
}
SED_YOLO = "yolov5s backbone=sac attention=ema neck=adaptive head=p2_dyhead neck.wide=true"
OTHER_MODELS = [
    "yolov5n",
    "yolov9t",
    "yolov5s",
    "yolov5m",
    "yolov5l",
    "yolov8s",
    "yolov8l",
    "yolov9s",
    "yolov9c",
    "yolov7",
    "yolov3_tiny",
    SED_YOLO,
    "yolov8m",
    "yolov8n",
    "yolo11n",
    *(f"yolo{version}{size}" for version in (11, 26) for size in "sml"),
    "yolo26n model.nms=false",
    "dfine_n",
    "dfine_s",
]


@pytest.fixture(scope="module")
def eight_image_root(real_data, tmp_path_factory):
    """The first SIMD images whose objects all stay 8 px wide at the size used here."""
    root = tmp_path_factory.mktemp("eight")
    samples = read_dataset(real_data / "simd").train
    selected = [
        sample
        for sample in samples
        if len(sample.boxes) > 1 and (sample.boxes[:, 2:] - sample.boxes[:, :2]).min() >= 64
    ]
    for split, suffix in (("train", b""), ("val", b"\0")):  # identical files would be excluded from validation
        (root / split).mkdir()
        for sample in selected[:8]:
            (root / split / sample.path.name).write_bytes(sample.path.read_bytes() + suffix)
            shutil.copy(sample.path.with_suffix(".txt"), root / split)
    (root / "data.yaml").write_text("train: train\nval: val\nnc: 15")
    return root


@pytest.mark.parametrize(
    "model",
    [
        "yolo26n",  # it needs `keep_tiny` for the objects of 8 px
        *(pytest.param(model, marks=pytest.mark.slow) for model in [*OTHER_MODELS, "retinanet", "fasterrcnn", "ssd"]),
    ],
)
def test_model_overfits_eight_images(eight_image_root, tmp_path, model):
    schedule = SCHEDULES.get(model, "batch=8 epochs=60").split()
    overrides = [
        "data=custom",
        f"data.root={eight_image_root}",
        "imgsz=128",
        "val_interval=60",
        *schedule,
        *f"model={model}".split(),
    ]
    record, _ = train_run(tmp_path, *overrides, *(f"recipe.{key}" for key in RECIPE))
    print(model, record.metrics, record.training)
    assert record.data.splits["train"].images == 8
    assert record.metrics.map50 > 0.9
