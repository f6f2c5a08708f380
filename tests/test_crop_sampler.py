"""The default recipe's canvases, for objects of every size."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from support import compose_spec

from nadirlab.data.dataset import ImageMetadata, Sample
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.imagery.preprocessing import ImagePreprocessor
from nadirlab.training.data_module import get_training_batches


def build_sample(box_sizes, labels, width=320, height=320, value=0, seed=0):
    sizes = np.array(box_sizes, np.float32).reshape(-1, 2)
    corners = np.random.default_rng(seed).random(sizes.shape, np.float32) * ([width, height] - sizes)
    boxes, ignore = np.c_[corners, corners + sizes].astype(np.float32), np.zeros(len(sizes), np.int8)
    pixels = np.full((height, width, 3), value, np.uint8)
    return Sample(
        Path("image"), ImageMetadata("", width, height), boxes, np.array(labels, np.int64), ignore, values=pixels
    )


def build_batches(samples, imgsz, *overrides, imagery=None):
    return get_training_batches(
        compose_spec(f"imgsz={imgsz}", "epochs=400", *overrides).config, TileDataset(samples, imgsz, imagery)
    )


def collect_boxes(batches, min_count):
    """Sizes (N, 2) and labels of the planned boxes, over as many epochs as it takes."""
    tables, epoch = [], 0
    while sum(map(len, tables)) < min_count:
        for index in range(batches.count_blocks(epoch)):
            plans, _ = batches.plan_block(epoch, index)
            tables += [batches.box_index.transform_boxes(plan, batches.augmentation.min_side) for plan, _ in plans]
        epoch += 1
    boxes = np.concatenate([table.boxes for table in tables])
    return boxes[:, 2:] - boxes[:, :2], np.concatenate([table.labels for table in tables])


@pytest.mark.parametrize("rarity", [0, 0.5, 1])
@pytest.mark.parametrize("collage", [0, 1])
def test_objects_of_every_size_appear_complete_at_their_class_sampling_rate(rarity, collage):
    sides, counts = np.array([10, 45, 80, 130, 300]), np.array([400, 40, 8, 8, 4])
    labels = np.repeat(np.arange(5), counts)
    # One object in each image, so that none appears merely as another's neighbor.
    samples = [build_sample([sides[label]] * 2, [label], seed=index) for index, label in enumerate(labels)]
    batches = build_batches(samples, 320, f"recipe.rarity={rarity}", f"recipe.collage={collage}", "recipe.scale=0")
    sizes, labels = collect_boxes(batches, 20_000)
    complete = np.bincount(labels[(np.abs(sizes - sides[labels, None]) < 0.01).all(1)])
    expected = counts ** (1.0 - rarity)
    assert len(batches.crops.sides) == 3
    # Leftover windows are filled with objects that fit them, so small ones may exceed their share.
    assert (complete / complete.sum() > 0.6 * expected / expected.sum()).all()


def test_batches_of_a_block_are_not_sorted_by_object_size():
    sides = np.random.default_rng(0).choice([10, 60], 400, p=[0.95, 0.05])
    batches = build_batches([build_sample([side, side], [0], seed=seed) for seed, side in enumerate(sides)], 320)
    ((plan, _),), _ = batches.plan_block(0, 0)
    table = batches.box_index.transform_boxes(plan, 0.5)
    positions = table.canvases[table.boxes[:, 2] - table.boxes[:, 0] > 30] / len(plan)
    assert len(positions) > 100 and positions.mean() == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("recipe", ["default", "yolov9"])
def test_box_index_matches_clipping_every_box_to_every_patch(recipe):
    rng = np.random.default_rng(0)
    samples = [build_sample(rng.uniform(2, 14, (30, 2)) ** 2, range(30), seed=seed) for seed in range(6)]
    batches = build_batches(
        samples, 320, f"recipe={recipe}", "recipe.flip_x=0", "recipe.flip_y=0", "recipe.transpose=0"
    )
    for plan, _ in batches.plan_block(0, 0)[0]:
        expected = []
        for canvas, _, tile, scale, origin, region, _ in zip(*vars(plan.patches).values()):
            for box, label in zip(samples[tile].boxes.reshape(-1, 2, 2) * scale + origin, samples[tile].labels):
                visible = box.clip(*region)
                size = visible[1] - visible[0]
                if size.min() > 1 and size.prod() > 0.1 * (box[1] - box[0]).prod():
                    expected.append((canvas, label, *visible.ravel()))
        table = batches.box_index.transform_boxes(plan, 1)
        assert len(expected) > 20
        np.testing.assert_allclose(
            sorted(np.c_[table.canvases, table.labels, table.boxes].tolist()), sorted(expected), atol=1e-3
        )


def test_every_step_has_about_the_same_pixel_count():
    samples = [build_sample([[10, 10]] * 60 + [[100, 100], [250, 200]], [0] * 60 + [1, 2], seed=n) for n in range(200)]
    batches = build_batches(samples, 320)
    plans = [plan for index in range(batches.count_blocks(0)) for plan in batches.plan_block(0, index)[0]]
    assert {(plan.size[0], batch_size) for plan, batch_size in plans} == {(128, 16), (224, 5), (320, 3)}
    assert sum(len(plan) * plan.size[0] ** 2 for plan, _ in plans) == pytest.approx(200 * 320**2, rel=0.03)


@pytest.mark.parametrize("recipe", ["default", "yolov5"])
def test_thin_box_stays_a_target(recipe):
    samples = [build_sample([576, 3], [0], 640, 640, seed=seed) for seed in range(8)]
    sizes, _ = collect_boxes(build_batches(samples, 640, f"recipe={recipe}", "recipe.scale=0"), 100)
    assert sizes.max() == pytest.approx(576) and sizes.min() == pytest.approx(3, abs=2.5)


@pytest.mark.parametrize("collage", [0, 1])
def test_crops_of_non_square_images_have_no_padding(collage):
    samples = [build_sample([[200, 40], [12, 12]], [0, 1], 640, 70, value=200, seed=seed) for seed in range(20)]
    batches = build_batches(samples, 640, f"recipe.collage={collage}", "recipe.hsv=[0,0,0]")
    for epoch in range(4):
        assert (batches.load_batch(epoch, 0)[0] == 200).all()


@pytest.mark.parametrize("recipe", ["default", "yolov8"])
def test_tiles_without_data_are_never_sampled(recipe):
    samples = [build_sample([20, 20], [0], 128, 128, value=200), build_sample([], [], 128, 128, value=60)]
    samples += [build_sample([], [], 128, 128, value=7)] * 10
    cv2.rectangle(samples[1].values, (0, 30), (128, 128), (7, 7, 7), -1)  # data in its first rows only
    batches = build_batches(samples, 128, f"recipe={recipe}", "recipe.hsv=[0,0,0]", imagery=ImagePreprocessor(nodata=7))
    tiles = np.concatenate([plan.patches.tiles for epoch in range(30) for plan, _ in batches.plan_block(epoch, 0)[0]])
    assert set(tiles) == {0, 1} and batches.count_steps(0) == 1
