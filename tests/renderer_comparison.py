"""Compares the Triton renderer with OpenCV's. It is a script too, because Triton reads TRITON_INTERPRET on import."""

import sys
from pathlib import Path

import cv2
import numpy as np
import torch

from nadirlab.config.composition import Composer
from nadirlab.data.dataset import ImageMetadata, Sample
from nadirlab.data.datasets.batch_dataset import BlockRequest
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.imagery.preprocessing import ImagePreprocessor
from nadirlab.data.transforms.device_renderer import DeviceRenderer
from nadirlab.training.data_module import get_training_batches

CASES = [
    (3, ["recipe.hsv=[0.05,0.7,0.4]", "batch=4"]),
    (3, ["recipe=yolov9", "recipe.mixup=0.5", "recipe.flip_y=0.5", "recipe.albumentations.ToGray.p=0.3", "batch=3"]),
    (1, ["recipe.crop=0", "recipe.transpose=1"]),
    (5, ["batch=2"]),
    (1, ["task=obb", "recipe.rotation=0.7", "batch=2"]),
    (5, ["task=obb", "recipe=yolov9", "recipe.rotation=1", "recipe.mixup=0.5", "recipe.transpose=0.5"]),
]


def build_tiles(band_count, task):
    rng, samples = np.random.default_rng(0), []
    for width, height in [(96, 64), (96, 50), (90, 58), (96, 33)]:
        bands = [
            cv2.resize(rng.integers(256, size=(12, 12), dtype=np.uint8), (width, height)) for _ in range(band_count)
        ]
        box = [27, 16, 14, 12, 0.3] if task == "obb" else [20, 10, 34, 22]
        objects = np.array([box], np.float32), np.zeros(1, np.int64), np.zeros(1, np.int8)
        samples.append(
            Sample(Path("image"), ImageMetadata("", width, height, band_count), *objects, values=np.dstack(bands))
        )
    return TileDataset(samples, 96, ImagePreprocessor(band_count, range(1, band_count + 1)))


def assert_renderers_agree(device):
    composer = Composer()
    for band_count, overrides in CASES:
        config = composer.compose_runs(overrides)[0].config
        tiles = build_tiles(band_count, config.task)
        batches = get_training_batches(config, tiles)
        renderer = DeviceRenderer(tiles, device)
        on_host, on_device = (batches[BlockRequest(0, 0, renders_on_device=flag)] for flag in (False, True))
        assert sum(len(group.host_pixels) for group in on_device.groups) < sum(len(g.plan) for g in on_device.groups)
        for expected, group in zip(on_host.groups, on_device.groups, strict=True):
            errors = (group.render_pixels(device, renderer).cpu().flatten(0, 1).float() - expected.host_pixels).abs()
            # OpenCV rounds the hue to 2°, and the hue's gain is discontinuous where 360° wraps to 0°.
            assert errors.mean() < 1 and (errors.quantile(0.99) <= 6 if band_count == 3 else errors.max() <= 3)
            assert np.array_equal(group.boxes.boxes, expected.boxes.boxes)


if __name__ == "__main__":
    assert_renderers_agree(torch.device(sys.argv[1]))
