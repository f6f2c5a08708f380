"""Oriented boxes through tiling, augmentation and training."""

import math
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
import torch
from support import compose_spec, train_run

from nadirlab.boxes.geometry import compute_bounds, compute_corners
from nadirlab.data.annotations.reader import read_dataset
from nadirlab.data.dataset import ImageMetadata, Sample
from nadirlab.data.datasets.batch_dataset import BlockRequest
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.datasets.tiling import Tiling, clip_objects
from nadirlab.data.imagery.image_ops import write_image
from nadirlab.data.synthetic import write_demo
from nadirlab.data.transforms import box_index
from nadirlab.errors import ConfigError
from nadirlab.structures import DIFFICULT, PADDING_VALUE, Instances
from nadirlab.training.data_module import get_training_batches
from nadirlab.training.preflight import Preflight
from nadirlab.training.static_batches import Capacity, StaticBatches
from nadirlab.training.wandb_logger import _build_outline_mask


def compute_mask(box, width, height, margin=0.0):
    """(height, width): the pixels whose centers are in the oriented `box`, grown by `margin` on every side."""
    x, y, long_side, short_side, angle = map(float, box)
    offsets = (np.arange(width) + 0.5 - x) + 1j * (np.arange(height)[:, None] + 0.5 - y)
    local = offsets * np.exp(-1j * angle)
    return (abs(local.real) < long_side / 2 + margin) & (abs(local.imag) < short_side / 2 + margin)


def build_sample(boxes, width, height):
    """White rectangles on black."""
    boxes, pixels = np.array(boxes, np.float32), np.zeros((height, width, 3), np.uint8)
    for box in boxes:
        pixels[compute_mask(box, width, height)] = 255
    objects = boxes, np.zeros(len(boxes), np.int64), np.zeros(len(boxes), np.int8)
    polygons = compute_corners(torch.from_numpy(boxes)).numpy()
    return Sample(Path("image.png"), ImageMetadata("", width, height), *objects, values=pixels, polygons=polygons)


def build_batches(*overrides, tiling=None):
    samples = [
        build_sample([(40, 45, 56, 14, 0.5), (150, 100, 70, 20, -1.0)], 200, 150),
        build_sample([(50, 50, 60, 16, -0.3), (100, 5, 60, 18, 0.6)], 160, 101),
        build_sample([(95, 70, 120, 24, 0.9)], 190, 140),
    ]
    config = compose_spec("task=obb", "batch=3", "epochs=8", "recipe.hsv=[0,0,0]", *overrides).config
    return get_training_batches(config, TileDataset(samples, 128, tiling=tiling))


MOSAIC = "recipe.crop=0 recipe.mosaic=1"


@pytest.mark.parametrize("rotation", [0, 0.8])
@pytest.mark.parametrize(
    ("overrides", "tiling"),
    [
        ("", None),
        ("recipe.collage=0", None),
        ("recipe.crop=0", None),
        (MOSAIC, None),
        (f"{MOSAIC} recipe.mixup=1", None),
        ("+recipe.albumentations.Blur={p:1,blur_limit:[3,3]}", None),
        ("", Tiling(96, 20)),
        (MOSAIC, Tiling(96, 20)),
    ],
)
def test_boxes_fit_the_rendered_objects(overrides, tiling, rotation, monkeypatch):
    monkeypatch.setattr(box_index, "MIN_VISIBLE_FRACTION", 0)  # so that slivers keep their boxes too
    batches = build_batches(*overrides.split(), f"recipe.rotation={rotation}", "recipe.min_side=0", tiling=tiling)
    is_mixed, is_labeled, fill_ratios = "mixup" in overrides, [], []
    for epoch in range(8):
        pixels, targets = batches.load_batch(epoch, 0)
        # Mixup halves the brightness, so an object over black cannot be told from padding.
        is_object, (height, width) = pixels[..., 0].numpy() > (150 if is_mixed else 200), pixels.shape[1:3]
        is_covered = np.zeros_like(is_object)
        for part in filter(None, [targets, targets.ignored]):
            for box, image in zip(part.boxes, part.images):
                is_covered[image] |= compute_mask(box, width, height, margin=1.2)
        for box, image in zip(targets.boxes, targets.images):
            assert box[2] >= box[3] and -math.pi / 2 - 1e-6 <= box[4] < math.pi / 2
            if (interior := compute_mask(box, width, height, margin=-1.5)).sum() > 20:
                fill_ratios.append((pixels[image, ..., 0].numpy()[interior] > (90 if is_mixed else 200)).mean())
        is_labeled.append(is_covered[is_object])
    assert np.concatenate(is_labeled).mean() > 0.999
    # A whole object fills its box. A cut one touches its four sides.
    assert len(fill_ratios) > 20 and min(fill_ratios) > 0.1 and np.quantile(fill_ratios, 0.8) > 0.99


def test_rotation_applies_with_its_probability_and_covers_every_angle():
    tiles = TileDataset([build_sample([(64, 64, 30, 10, 0)], 128, 128)] * 50, 128)
    batches = get_training_batches(compose_spec("task=obb", "recipe.rotation=0.7").config, tiles)
    ((plan, _),), _ = batches.plan_block(0, 0)
    angles = batches.box_index.transform_boxes(plan, 9).boxes[:, 4]
    is_rotated = np.abs(np.sin(2 * angles)) > 1e-5
    assert is_rotated.mean() == pytest.approx(0.7, abs=0.1)
    assert np.histogram(angles[is_rotated], 6, (-math.pi / 2, math.pi / 2))[0].min() > is_rotated.sum() / 10
    assert (batches.load_batch(0, 0)[0] == PADDING_VALUE).all(3).float().mean() < 0.05


@pytest.mark.parametrize("overrides", ["", "recipe.crop=0", MOSAIC])
def test_final_epochs_keep_the_labeled_angle_by_default(overrides):
    tiles = TileDataset([build_sample([(64, 48, 30, 10, 0.4)], 128, 96)] * 50, 128)
    config = compose_spec("task=obb", "epochs=10", "recipe.rotation=0.5", *overrides.split()).config
    batches = get_training_batches(config, tiles)
    for epoch, expected in ((6, False), (7, True), (9, True)):
        boxes = torch.cat([batches.load_batch(epoch, step)[1].boxes for step in range(2)])
        angles = boxes[boxes[:, 2] > 2.9 * boxes[:, 3], 4]  # a cut can exchange the sides
        assert len(angles) > 5 and bool(((angles - 0.4).sin() * (angles - 0.4).cos()).abs().max() < 1e-4) == expected


def test_cut_keeps_the_angle_and_bounds_the_visible_part():
    angle = math.radians(20)
    boxes = [(110, 50, 80, 20, angle), (80, 120, 80, 20, angle), (160, 150, 30, 10, 1), (75, 225, 80, 4, math.pi / 4)]
    scene = build_sample(boxes, 300, 300)
    scene.polygons[2, 0] += 1  # not a rectangle
    tile = clip_objects(scene, np.array([100, 0, 300, 200]))
    assert tile.boxes[0] == pytest.approx([22.084, 54.398, 54.281, 20, angle], abs=1e-3)
    # The last box misses the window, although its bounds overlap it.
    assert tile.ignore.tolist() == [0, DIFFICULT, 0]
    assert tile.polygons[0] == pytest.approx(compute_corners(torch.from_numpy(tile.boxes[0])).numpy(), abs=1e-4)
    assert np.array_equal(tile.polygons[2], scene.polygons[2] - [100, 0])


def test_tiles_hold_the_objects_that_shapely_finds_in_them():
    rng = np.random.default_rng(0)
    boxes = rng.uniform([0, 0, 30, 5, -1.5], [300, 200, 90, 30, 1.5], (40, 5))
    scene = build_sample(boxes, 300, 200)
    tiles, shapes = TileDataset([scene], 64, tiling=Tiling(128, 32)), shapely.polygons(scene.polygons)
    for window, tile in zip(tiles.windows, tiles.to_samples(), strict=True):
        parts = shapely.intersection(shapes, shapely.box(*window))
        fractions = shapely.area(parts) / shapely.area(shapes)
        assert np.array_equal(tile.ignore == DIFFICULT, fractions[fractions > 0] < 0.3)
        outlines = shapely.buffer(shapely.polygons(tile.polygons + window[:2]), 0.01)
        assert shapely.contains(outlines, parts[fractions > 0]).all()


def test_padded_targets_equal_the_exact_ones():
    (group, *_) = build_batches(tiling=Tiling(96, 20))[BlockRequest(0, 0)].groups
    pixels = group.render_pixels(torch.device("cpu"))
    batches = StaticBatches(len(group), pixels.shape[1:], Capacity(64, 64), pixels.device, box_columns=5)
    batches.load_group(group, pixels)
    for index in range(len(group)):
        padded, exact = batches.pop_batch()[1], group.get_targets(index)
        assert torch.equal(padded.boxes[padded.valid], exact.boxes)
        assert torch.equal(padded.images[padded.valid], exact.images)
        assert (padded.boxes[:, 2:4] > 0).all()


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("task=detect recipe.rotation=0.5", "needs task=obb"),
        ("recipe.rotation=45", "between 0 and 1"),
        ("+recipe.albumentations.D4.p=1", "D4 transforms boxes"),
    ],
)
def test_augmentation_that_would_misplace_boxes_is_refused(overrides, reason):
    with pytest.raises(ConfigError, match=reason):
        build_batches(*overrides.split())


def test_demo_labels_of_both_tasks_describe_the_same_objects(tmp_path, tiny):
    write_demo(tmp_path, {"train": 2, "val": 1}, task="obb")
    for oriented, aligned in zip(read_dataset(tmp_path, task="obb").train, read_dataset(tiny).train):
        assert oriented.metadata.digest == aligned.metadata.digest
        assert np.array_equal(oriented.labels, aligned.labels)
        is_car = oriented.labels == 0  # a rectangle, unlike the ships and planes
        bounds = compute_bounds(torch.from_numpy(oriented.boxes)).numpy()
        assert is_car.any() and bounds[is_car] == pytest.approx(aligned.boxes[is_car], abs=0.02)


def test_boxes_beyond_the_dfl_range_are_reported(tmp_path, capsys):
    for split in ("train", "val"):
        (tmp_path / split).mkdir()
        write_image(tmp_path / split / "0.png", np.full((64, 1280, 3), len(split), np.uint8))
        (tmp_path / split / "0.txt").write_text("0 0.03125 0.1 0.96875 0.15 0.96875 0.775 0.03125 0.725")
    (tmp_path / "classes.txt").write_text("bridge")
    preflight = Preflight()
    preflight.is_verbose = True
    for imgsz, warning_count in [(1280, 1), (1280, 0), (640, 0)]:
        options = "task=obb", "model=yolov8n", "data=custom", f"data.root={tmp_path}", "batch=1", f"imgsz={imgsz}"
        preflight.prepare_job(compose_spec(*options))
        assert capsys.readouterr().out.count("DFL ends at 960 px") == warning_count


def test_wandb_mask_outlines_each_box_in_its_class():
    instances = Instances(torch.tensor([[50, 40, 60, 20, 0.5]]), torch.tensor([1]))
    overlay = _build_outline_mask(instances, ["car", "ship"], (80, 100))
    assert overlay["class_labels"][overlay["mask_data"].max()] == "ship"
    outline = cv2.findNonZero(overlay["mask_data"])
    assert sorted(cv2.minAreaRect(outline)[1]) == pytest.approx([20, 60], abs=2)


def test_tiled_run_saves_oriented_truth_and_detections(tmp_path):
    write_demo(tmp_path / "data", {"train": 2, "val": 1}, task="obb")
    data = "data=custom", f"data.root={tmp_path / 'data'}", "data.tile=160", "data.overlap=32"
    record, run_directory = train_run(tmp_path, "task=obb", *data, "imgsz=96", "epochs=1", "batch=4")
    saved, (scene,) = np.load(run_directory / "predictions.npz"), read_dataset(tmp_path / "data", task="obb").val
    assert record.data.tiling.val == 4 and saved["boxes"].shape[1] == 5
    assert np.array_equal(saved["truth_boxes"], scene.boxes)


@pytest.mark.slow
def test_oriented_demo_is_learned(tmp_path):
    record, run_directory = train_run(tmp_path, "task=obb")
    assert record.metrics.map50 > 0.7
    assert (run_directory / "batch.jpg").exists() and (run_directory / "predictions.jpg").exists()
