"""Tiling of scenes, ignored objects, and the merging of tile detections."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from dataset_builders import write_dataset
from support import build_test_detector, compose_spec, make_instances, make_random_targets

from nadirlab.boxes.tile_merge import merge_tiles
from nadirlab.data.annotations.reader import read_dataset
from nadirlab.data.dataset import ImageMetadata, Sample
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.datasets.tiling import Tiling
from nadirlab.evaluation.metrics import compute_metrics
from nadirlab.evaluation.predictions import get_ground_truth, merge_tile_predictions
from nadirlab.losses import ciou
from nadirlab.structures import ANY_CLASS, DIFFICULT, PADDING_VALUE, Targets
from nadirlab.training.data_module import get_training_batches

DOTA_TILING = Tiling(1024, 200)
TWO_WINDOWS = np.array([[0, 0, 1024, 1024], [824, 0, 1848, 1024]])


def make_sample(width, height, boxes, labels=None):
    boxes = np.array(boxes, np.float32)
    labels = np.zeros(len(boxes), np.int64) if labels is None else np.array(labels)
    return Sample(Path("scene.png"), ImageMetadata("", width, height), boxes, labels, np.zeros(len(boxes), np.int8))


def merge_tile_ground_truth(samples, tiling, includes_ignored=True):
    """Uses each tile's ground truth as its detections."""
    tiles = TileDataset(samples, 640, tiling=tiling)
    instances = [tile if includes_ignored else tile[tile.ignore == 0] for tile in get_ground_truth(tiles.to_samples())]
    return merge_tile_predictions(
        tiles, [replace(tile, scores=torch.ones(len(tile)), ignore=None) for tile in instances]
    )


def test_object_on_a_tile_border_is_clipped_or_ignored():
    tiles = TileDataset(
        [make_sample(1848, 1024, [[700, 10, 1100, 50], [1020, 100, 1100, 150]])], 640, tiling=DOTA_TILING
    )
    assert tiles.windows.tolist() == TWO_WINDOWS.tolist()
    assert tiles.boxes.tolist() == [[700, 10, 1024, 50], [1020, 100, 1024, 150], [0, 10, 276, 50], [196, 100, 276, 150]]
    assert tiles.ignore.tolist() == [0, DIFFICULT, 0, 0]


@pytest.mark.parametrize("size", [(1, 1), (500, 3000), (1024, 1025), (1848, 2673)])
def test_tiles_cover_the_scene_at_one_ground_scale(size):
    tiles = TileDataset([make_sample(*size, [[0, 0, 1, 1]])], 512, tiling=DOTA_TILING)
    covered = np.zeros(size[::-1], bool)
    for left, top, right, bottom in tiles.windows:
        covered[top:bottom, left:right] = True
    assert covered.all() and tiles.windows.max(0)[2:].tolist() == list(size)
    np.testing.assert_allclose(tiles.sizes, (tiles.windows[:, 2:] - tiles.windows[:, :2]) / 2, atol=0.5)


@pytest.mark.parametrize("tiling", [DOTA_TILING, Tiling(512, 64), Tiling(1024, 200, [0.5, 1, 1.5])])
@pytest.mark.parametrize("seed", range(3))
def test_merge_recovers_each_object_once(tiling, seed):
    torch.manual_seed(seed)
    small = make_random_targets([600], 3000, 2200, 3, (8, 120))
    large = make_random_targets([8], 3000, 2200, 3, (0.3 * tiling.tile, 1.5 * tiling.tile))
    sample = make_sample(
        3000, 2200, torch.cat([small.boxes, large.boxes]).numpy(), [*small.labels.tolist(), *large.labels.tolist()]
    )
    (merged,) = merge_tile_ground_truth([sample], tiling)
    assert len(merged) == 608
    assert compute_metrics(get_ground_truth([sample]), [merged], "abc").map == pytest.approx(1)


@pytest.mark.parametrize("includes_ignored", [True, False])
def test_merge_recovers_the_objects_of_real_scenes(real_data, includes_ignored):
    dataset = read_dataset(real_data / "dota")
    samples = [replace(sample, ignore=0 * sample.ignore) for sample in (*dataset.train, *dataset.val)]
    merged = merge_tile_ground_truth(samples, DOTA_TILING, includes_ignored)
    assert sum(map(len, merged)) == 828 + 664
    assert compute_metrics(get_ground_truth(samples), merged, dataset.classes, "dota").map50 == pytest.approx(1)


def test_merge_keeps_overlapping_and_distant_objects():
    neighbors = [[900, 900, 960, 960], [903, 903, 963, 963], [1000, 500, 1060, 560], [1004, 502, 1064, 562]]
    boxes = [*neighbors, [10, 10, 20, 20], [39_000, 39_000, 39_010, 39_010]]
    (merged,) = merge_tile_ground_truth([make_sample(40_000, 40_000, boxes)], DOTA_TILING)
    assert sorted(merged.boxes.tolist()) == sorted(boxes)


def test_merge_removes_duplicates_and_unconfirmed_fragments():
    left = make_instances(
        [[900, 100, 951, 149], [1000, 300, 1023, 320], [1015, 500, 1024, 540]], scores=[0.8, 0.9, 0.7]
    )
    right = make_instances([[901, 101, 950, 150], [999, 300, 1060, 322]], scores=[0.7, 0.6])
    merged = merge_tiles([left, right], TWO_WINDOWS)
    # The unclipped box is kept. A fragment that the other tile does not confirm is dropped.
    assert merged.boxes.tolist() == [[999, 300, 1060, 322], [900, 100, 951, 149]]
    assert merged.scores.tolist() == pytest.approx([0.9, 0.8])
    assert len(merge_tiles([make_instances([], scores=[])] * 2, TWO_WINDOWS)) == 0


@pytest.mark.parametrize("recipe", ["default", "yolov9"])
def test_difficult_objects_reach_the_batch_as_ignored(tmp_path, recipe):
    tiles = TileDataset(read_dataset(write_dataset(tmp_path, "dota")).train, 192)
    config = compose_spec(f"recipe={recipe}", "epochs=1").config
    config = replace(config, recipe=replace(config.recipe, whole_share=1, scale=0, transpose=0, translate=0))
    _, targets = get_training_batches(config, tiles).load_batch(0, 0)
    assert (len(targets.boxes), len(targets.ignored.boxes)) == (4, 2)
    np.testing.assert_allclose(
        targets.ignored.boxes[:, 2:] - targets.ignored.boxes[:, :2], [[19.2, 9.6]] * 2, atol=0.01
    )


@pytest.mark.parametrize("model", ["yolov5n", "yolov8n", "yolov7"])
def test_cells_in_an_ignored_box_get_no_gradient(model):
    detector = build_test_detector(f"model={model}", classes=2).train()
    raw = detector.compute_raw_outputs(torch.rand(2, 3, 128, 128))[0]
    p3 = (raw[1] if model == "yolov8n" else raw)["p3"]

    def compute_gradient(*ignored):
        batch = [make_instances([[70, 70, 100, 100], *ignored], [0] + [ANY_CLASS] * len(ignored)), make_instances([])]
        loss = sum(detector.head.loss(raw, Targets.from_instances(batch), ciou).values())
        return torch.autograd.grad(loss, p3, retain_graph=True)[0]

    unmasked, masked = compute_gradient(), compute_gradient([8, 8, 40, 24], [49, 9, 51, 11])
    is_ignored = torch.zeros(2, 16, 16, dtype=torch.bool)
    is_ignored[0, 1:3, 1:5] = is_ignored[0, 1, 6] = True
    assert torch.equal(masked.abs().sum(1) == 0, is_ignored)
    torch.testing.assert_close(masked * ~is_ignored[:, None], unmasked * ~is_ignored[:, None])
    # An object inside an ignored region is still a target.
    assert (compute_gradient([0, 0, 128, 128])[0].abs().sum(0) > 0).any()


def test_ignored_regions_are_grayed_out_for_torchvision_detectors(monkeypatch):
    detector, inputs = build_test_detector("model=retinanet", classes=2), []
    monkeypatch.setattr(detector, "_run_network", lambda images, targets: inputs.append(images))
    detector.loss(
        torch.ones(1, 3, 64, 64),
        Targets.from_instances([make_instances([[0, 0, 10, 10], [0, 0, 20, 10]], [0, ANY_CLASS])]),
    )
    assert (inputs[0] != 1).sum() == 300 and inputs[0][0, 0, 5, 15] == pytest.approx(PADDING_VALUE / 255)
