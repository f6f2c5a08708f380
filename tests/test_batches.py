import pickle
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from support import ROOT, build_module, compose_spec, run_command

from nadirlab.data.annotations.reader import read_dataset
from nadirlab.data.datasets.batch_dataset import BlockRequest
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.transforms.color_jitter import scale_hsv
from nadirlab.errors import ConfigError
from nadirlab.training.data_module import get_training_batches
from nadirlab.training.module import DetectionModule
from nadirlab.training.preflight import Preflight
from nadirlab.training.trainer import fit_module

NOISE = "+recipe.albumentations.GaussNoise.p=1"


def build_batches(root, *overrides):
    config = compose_spec("imgsz=256", "batch=4", "epochs=20", *overrides).config
    return get_training_batches(config, TileDataset(read_dataset(root).train, config.imgsz).cache_pixels(1))


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["recipe.collage=0"],
        ["recipe.crop=0"],
        ["recipe=yolov5", "~recipe.albumentations.CLAHE"],
        ["+recipe.albumentations.D4.p=1"],
    ],
)
def test_boxes_stay_on_their_objects(marked, overrides):
    source, seen, labeled = build_batches(marked, "recipe.hsv=[0,0,0]", *overrides), 0, []
    for epoch in range(20):
        pixels, targets = source.load_batch(epoch, 0)
        covered = torch.zeros(pixels.shape[:3], dtype=torch.bool)
        for (x1, y1, x2, y2), image in zip(targets.boxes.round().int().tolist(), targets.images):
            assert pixels[image, y1 + 1 : y2 - 1, x1 + 1 : x2 - 1].float().mean().nan_to_num(255) > 220
            covered[image, max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = True
            seen += 1
        labeled.append(covered[pixels[..., 0] > 200])
    # Only slivers of an object may go unlabeled.
    assert seen > 50 and torch.cat(labeled).float().mean() > 0.98


def test_collage_has_no_padding_and_more_objects(tiny):
    single, collage = (build_batches(tiny, f"recipe.collage={p}", "recipe.hsv=[0,0,0]", "batch=24") for p in (0, 1))
    pixels, _ = collage.load_batch(0, 0)
    assert (pixels == 114).all(3).float().mean() < 0.002
    counts = [sum(len(source.load_batch(epoch, 0)[1].boxes) for epoch in range(8)) for source in (single, collage)]
    assert counts[1] > 1.2 * counts[0]


def test_non_square_images_are_transposed_per_batch(marked):
    config = compose_spec("imgsz=256", "batch=4", "recipe.crop=0").config
    source = get_training_batches(config, TileDataset(read_dataset(marked).train[::2], 256))
    assert {source.load_batch(epoch, 0)[0].shape[1:3] for epoch in range(12)} == {(192, 256), (256, 192)}


def test_mixup_keeps_the_labels_of_both_mosaics(tiny):
    plain, mixed = (build_batches(tiny, "recipe=yolov9", f"recipe.mixup={p}", "recipe.scale=0") for p in (0, 1))
    counts = [sum(len(source.load_batch(epoch, 0)[1].boxes) for epoch in range(10)) for source in (plain, mixed)]
    assert counts[1] / counts[0] == pytest.approx(2, abs=0.3)


def test_an_epoch_has_the_pixels_of_one_pass_and_the_last_ones_are_whole_images(tiny):
    source = build_batches(tiny, "recipe.whole_share=0.1")
    shapes = [
        [source.load_batch(epoch, step)[0].shape for step in range(source.count_steps(epoch))] for epoch in (17, 18)
    ]
    assert shapes == [[(4, 128, 128, 3)] * 6, [(4, 256, 256, 3), (2, 256, 256, 3)]]


def test_mosaic_is_disabled_in_last_epochs(tiny):
    overrides = ["recipe=yolov9", "recipe.scale=0", "recipe.translate=0", "batch=6"]
    source, total = build_batches(tiny, *overrides), read_dataset(tiny).summarize_splits()["train"].boxes
    assert len(source.load_batch(19, 0)[1].boxes) == total != len(source.load_batch(18, 0)[1].boxes)


def test_hsv_gains_match_manual_calculation():
    def scale_color(color, gains):
        return scale_hsv(np.full((1, 1, len(color)), color, np.uint8), np.array(gains))[0, 0].tolist()

    orange, rose = (200, 100, 0), (200, 0, 100)  # 30° and 330°
    assert scale_color(orange, [1, 0, 0.5]) == [100, 100, 100]
    assert scale_color(orange, [4, 1, 1]) == [0, 200, 0]
    assert scale_color(rose, [420 / 330, 1, 1]) == [200, 200, 0]
    assert scale_color(rose, [600.5 / 330, 1, 1]) == [0, 0, 200]
    assert scale_color([200] * 5, [1, 1, 0.5]) == [100] * 5


def test_paper_transforms_are_active_independently(tiny):
    probabilities = [f"recipe.albumentations.{name}.p=0.5" for name in ("Blur", "ToGray")]
    overrides = ["recipe=yolov5", "imgsz=64", "batch=6", "recipe.hsv=[0,0,0]", "recipe.albumentations.CLAHE.p=0"]
    overrides += ["recipe.albumentations.MedianBlur.p=0"]
    transformed = build_batches(tiny, *overrides, *probabilities)
    plain = build_batches(tiny, *overrides, *(probability.replace("0.5", "0") for probability in probabilities))
    pixels, originals = (
        torch.cat([source.load_batch(epoch, 0)[0] for epoch in range(50)]).float() for source in (transformed, plain)
    )
    is_gray = (pixels == pixels[..., :1]).flatten(1).all(1)
    luminance_change = ((pixels - originals) @ torch.tensor([0.299, 0.587, 0.114])).abs().amax((1, 2))
    combinations = torch.bincount(2 * is_gray + (luminance_change > 2)) / len(pixels)
    assert combinations.tolist() == pytest.approx([0.25] * 4, abs=0.08)


class RecordingModule(DetectionModule):
    def training_step(self, block, block_index):
        for group_index, index in block.order:
            group = block.groups[group_index]
            pixels = group.render_pixels(self.device)[index]
            self.seen.append((self.current_epoch, pixels.numpy().tobytes(), group.get_targets(index).boxes.tolist()))


def record_training_batches(tiny, workers, *overrides):
    options = ["imgsz=64", "batch=2", "epochs=2", f"workers={workers}", NOISE, *overrides]
    module = build_module(tiny, *options, module_type=RecordingModule)
    module.seen = []
    fit_module(module)
    return module.seen


def test_batches_depend_on_seed_and_epoch_and_not_on_workers_or_the_row(tiny):
    seen = record_training_batches(tiny, 0)
    assert [epoch for epoch, *_ in seen] == [0] * 3 + [1] * 3
    assert len({pixels for _, pixels, _ in seen}) == 6
    assert record_training_batches(tiny, 2) == seen
    assert record_training_batches(tiny, 0, "model=yolov9t", "neck=se", "head=p2") == seen
    assert not {pixels for _, pixels, _ in record_training_batches(tiny, 0, "seed=1")} & {
        pixels for _, pixels, _ in seen
    }


def test_rows_of_one_seed_share_planned_blocks(tiny):
    tiles, request = TileDataset(read_dataset(tiny).train, 128), BlockRequest(0, 0, renders_on_device=True)
    overrides = "neck=none", "neck=se", "seed=1", "recipe.scale=0"
    sources = [get_training_batches(compose_spec(override).config, tiles) for override in overrides]
    assert [source[request] is sources[0][request] for source in sources] == [True, True, False, False]


def test_a_spawned_worker_gets_the_same_batches_without_a_copy_of_the_pixels(tiny):
    source = build_batches(tiny, NOISE)
    expected, pickled = source.load_batch(3, 1)[0], pickle.dumps(source)
    assert len(pickled) < 6 * 256 * 256  # a third of the six images
    assert torch.equal(pickle.loads(pickled).load_batch(3, 1)[0], expected)


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("GaussNoise.var_limit=5", "var_limit"),
        ("GausNoise.p=1", "no such transform"),
        ("Resize={height:64,width:64}", "must keep each image's size"),
    ],
)
def test_invalid_albumentations_transform_is_refused(tiny, override, reason):
    with pytest.raises(ConfigError, match=reason):
        Preflight().prepare_job(compose_spec("data=custom", f"data.root={tiny}", f"+recipe.albumentations.{override}"))


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
def test_interpreted_triton_renderer_matches_opencv(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    run_command([sys.executable, ROOT / "tests/renderer_comparison.py"], "cpu", cwd=tmp_path)
