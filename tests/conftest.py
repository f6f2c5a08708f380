import os
from pathlib import Path

import numpy as np
import pytest
from support import train_run

from nadirlab.data.imagery.image_ops import write_image
from nadirlab.data.synthetic import write_demo


def pytest_configure(config):
    # Many tests compare runs bit for bit, which only a CPU promises.
    if config.option.markexpr != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    for name in ("NADIRLAB_CACHE", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Six synthetic training images and three to score. Copy it before changing it."""
    root = tmp_path_factory.mktemp("data") / "tiny"
    write_demo(root, {"train": 6, "val": 3})
    return root


@pytest.fixture(scope="session")
def quick(tiny):
    """Overrides for a run of a few steps."""
    return ["data=custom", f"data.root={tiny}", "imgsz=96", "epochs=1", "batch=4", "figures=false"]


@pytest.fixture(scope="session")
def learned(tiny, tmp_path_factory):
    """The record and folder of a small run that finds some of its objects. Copy it before changing it."""
    small = [
        "model=yolov8n",
        "model.widths=[16,16,16,16,16]",
        "model.depths=[1,1,1,1]",
        "imgsz=192",
        "epochs=24",
        "batch=4",
    ]
    record, run_directory = train_run(tmp_path_factory.mktemp("learned"), "data=custom", f"data.root={tiny}", *small)
    assert record.metrics.map50 > 0.02
    return record, run_directory


@pytest.fixture(scope="session")
def real_data():
    if "NADIRLAB_TEST_DATA" not in os.environ:
        pytest.skip("NADIRLAB_TEST_DATA is not set")
    return Path(os.environ["NADIRLAB_TEST_DATA"])


@pytest.fixture(scope="session")
def marked(tmp_path_factory):
    """Black images of several shapes, each with one white rectangle that is its label."""
    root, rng = tmp_path_factory.mktemp("marked"), np.random.default_rng(0)
    for split in ("train", "val"):
        (root / split).mkdir()
        for number, (width, height) in enumerate([(400, 300), (200, 330), (400, 300), (128, 128), (500, 170)]):
            (x, y), (w, h) = rng.integers(10, 60, 2), rng.integers(30, 60, 2)
            image = np.zeros((height, width, 3), np.uint8)
            image[y : y + h, x : x + w] = 255
            write_image(root / split / f"{number}.png", image)
            line = f"0 {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}"
            (root / split / f"{number}.txt").write_text(line)
    (root / "classes.txt").write_text("mark")
    return root
