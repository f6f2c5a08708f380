"""A key that the user sets either changes the run or is refused."""

import hashlib
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from support import compose_spec, get_composer, run_cli

from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.loading import load_data
from nadirlab.errors import ConfigError
from nadirlab.training.data_module import get_training_batches
from nadirlab.training.preflight import Preflight
from nadirlab.training.schedule import Schedule
from nadirlab.training.unused_keys import refuse_keys_unused_by_data, refuse_unused_keys

AUGMENTATION_VALUES = {
    "crop": 96,
    "crop_on_object": 0.3,
    "collage": 0.4,
    "rarity": 1.0,
    "mosaic": 0.4,
    "mixup": 0.9,
    "whole_share": 0.5,
    "scale": 0.1,
    "translate": 0.3,
    "flip_y": 0.9,
    "no_flip_share": 0.5,
}
SCHEDULE_VALUES = {"hold": 0.3, "final_lr": 0.5, "warmup_momentum": 0.5, "warmup_bias_lr": 3.0, "average_ramp": 7}
compose_cached_spec = cache(compose_spec)


def change_recipe(spec, key, value):
    """The spec with `recipe.key=value` added, without the cost of composing it again."""
    config = replace(spec.config, recipe=replace(spec.config.recipe, **{key: value}))
    return replace(spec, config=config, changes={f"recipe.{key}": value})


def is_refused(spec):
    try:
        refuse_unused_keys(spec)
    except ConfigError:
        return True
    return False


@pytest.fixture(scope="module")
def loaded_data(tiny):
    return load_data(compose_spec("data=custom", f"data.root={tiny}").config.data)


@pytest.fixture(scope="module")
def tiles(loaded_data):
    return TileDataset(loaded_data[0].train, 128).cache_pixels(1)


def hash_batches(config, tiles):
    batches = get_training_batches(config, tiles)
    digest = hashlib.sha256()
    for epoch in range(config.epochs):
        digest.update(batches.load_batch(epoch, 0)[0].numpy().tobytes())
    return digest.digest()


def list_hyperparameters(config):
    schedule = Schedule(config.recipe, config.batch, [20] * config.epochs)
    updates = [schedule.advance_step(epoch, step) for epoch in range(config.epochs) for step in range(20)]
    updates = [update for update in updates if update]
    if config.recipe.optimizer == "muon":  # Muon.step reads no bias_lr
        updates = [update._replace(bias_lr=0) for update in updates]
    return np.round(updates, 12).tolist()


@pytest.mark.parametrize(
    "overrides",
    [
        "recipe=default",
        "recipe.crop=0",
        "recipe.crop_on_object=0",
        "recipe.whole_share=1",
        "recipe.no_flip_share=1",
        "recipe=yolov9",
    ],
)
def test_augmentation_key_is_refused_exactly_when_batches_are_unchanged(tiles, overrides):
    spec = compose_cached_spec("epochs=2", "batch=6", *overrides.split())
    baseline = hash_batches(spec.config, tiles)
    for key, value in AUGMENTATION_VALUES.items():
        changed = change_recipe(spec, key, value)
        assert is_refused(changed) == (hash_batches(changed.config, tiles) == baseline), key


@pytest.mark.parametrize(
    "overrides",
    [
        "recipe=default",
        "recipe=yolov5",
        "recipe=yolov5 epochs=1",
        "recipe.optimizer=sgd epochs=2",
        "recipe=yolov5 recipe.warmup_steps=0 recipe.warmup_epochs=0 recipe.final_lr=1 recipe.average_decay=0",
    ],
)
def test_schedule_key_is_refused_exactly_when_hyperparameters_are_unchanged(overrides):
    spec = compose_cached_spec(*overrides.split())
    baseline = list_hyperparameters(spec.config)
    for key, value in SCHEDULE_VALUES.items():
        changed = change_recipe(spec, key, value)
        assert is_refused(changed) == (list_hyperparameters(changed.config) == baseline), key


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("recipe.mosaic=1", "recipe.mosaic=1.0 has no effect: .* add recipe.crop=0"),
        ("model=yolov8n recipe.refit_anchors=true", "no anchors"),
        ("model=ssd recipe.norm_batches=2", "no batch norm"),
        ("model=ssd model.training.sgd_lr=0.1", "recipe does not read it"),
        ("model=yolov9t backbone=c3 model.depths=[1,1,1,1]", "backbone=c3 does not use the depths"),
        ("model=yolov8n head.width_from=finest", "only when P2 is added"),
        ("model=yolov8n head=no_p5 head.width_from=finest", "only when P2 is added"),
        ("head.objectness_from=position", "other levels than P3 to P5"),
        ("recipe.nominal_batch=8", "no gradients are accumulated"),
        ("recipe.patience=5 epochs=6", "before early stopping"),
        ("recipe=yolov5 recipe.albumentations.Blur.p=0 +recipe.albumentations.Blur.blur_limit=5", "Blur has p=0"),
        ("recipe.patience=1 val_interval=3 epochs=6", "before early stopping"),
        ("recipe.select=best val_interval=6 epochs=6", "only the last epoch"),
        ("logger=csv wandb.mode=online", "use logger=wandb"),
        ("device=cpu compile=true", "only CUDA"),
        ("wandb.mode=disabled wandb.project=other", "wandb.project=other has no effect"),
        ("data.tile=0 data.score=tiles", "disables tiling"),
        ("recipe=yolov9 recipe.mosaic=0 recipe.mixup=0.15,0", "recipe.mixup=0.0 has no effect"),
    ],
)
def test_key_without_effect_is_refused_with_the_reason(overrides, message):
    with pytest.raises(ConfigError, match=message):
        refuse_unused_keys(get_composer().compose_runs(overrides.split())[-1])


@pytest.mark.parametrize(
    "overrides",
    [
        "experiment=improved_yolov9-baseline,improved_yolov9_control-p2_narrow,sed_yolo-dyhead",
        pytest.param("experiment=glob([improved*,sed*])", marks=pytest.mark.slow),
        "experiment=improved_yolov9-baseline model=yolov9t recipe=default epochs=10",
        "model=yolov8n recipe=yolov5 recipe.crop=128 recipe.optimizer=muon epochs=1",
        "recipe=yolov9 recipe.mosaic=0 recipe.mixup=0",
        "model=yolov8n head=p3,p2 head.width_from=finest",
        "head=no_p5 head.objectness_from=position",
        "model=yolov7 recipe.refit_anchors=true recipe.translate=0.1",
    ],
)
def test_builtin_and_effective_values_are_accepted(overrides):
    assert not any(map(is_refused, get_composer().compose_runs(overrides.split())))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.overlap=64", "data.overlap=64 has no effect"),
        ("data.score=tiles", "not tiled"),
        ("data.tile=4096", "fits in one tile"),
        ("data.classes=[a,b]", "name its classes"),
        ("data.crowd=object", "only COCO"),
        ("data.nodata=-9999", "8-bit"),
        ("recipe=yolov5 recipe.warmup_epochs=5", "amounts to 50 steps"),
        ("recipe=yolov5 recipe.warmup_steps=20", "longer, at 30 steps"),
    ],
)
def test_key_without_effect_on_the_dataset_is_refused(loaded_data, overrides, message):
    with pytest.raises(ConfigError, match=message):
        refuse_keys_unused_by_data(compose_spec("data=custom", *overrides.split()), *loaded_data, 10)


def test_test_split_is_refused_if_the_dataset_has_none(tiny):
    spec = compose_spec("data=custom", f"data.root={tiny}", "data.split=test")
    with pytest.raises(ConfigError, match="has no test split"):
        refuse_keys_unused_by_data(spec, *load_data(spec.config.data), 10)


def test_builtin_tiling_values_are_accepted_on_untiled_data(loaded_data):
    refuse_keys_unused_by_data(compose_spec("experiment=sed_yolo-baseline", "data=custom"), *loaded_data, 10)


def test_plan_refuses_keys_without_effect(capsys):
    with pytest.raises(SystemExit, match=r"recipe\.translate=0\.5 has no effect"):
        run_cli(capsys, "plan", "--costs", "recipe.translate=0,0.5")


def test_nms_threshold_is_refused_for_a_detector_without_nms(quick):
    with pytest.raises(ConfigError, match="has no effect: this detector has no NMS"):
        Preflight().prepare_job(compose_spec(*quick, "model=yolo26n", "model.nms=false", "recipe.nms_iou=0.5"))
