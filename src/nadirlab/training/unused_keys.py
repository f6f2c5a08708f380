"""Refuses a value that the user set and that has no effect: its row would be a copy of another, under a new label."""

import inspect
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from nadirlab.config.composition import CONFIG_DIRECTORY, RunSpec
from nadirlab.config.schema import Config, DataConfig
from nadirlab.data.dataset import Dataset
from nadirlab.data.datasets.tiling import Tiling
from nadirlab.data.imagery.preprocessing import ImagePreprocessor
from nadirlab.errors import ConfigError
from nadirlab.models import SSD, AnchorHead, YoloV9, YoloV9Compact, c3_backbone, sac_backbone
from nadirlab.models.factory import import_target
from nadirlab.runs.data_summary import NO_TEST_SPLIT
from nadirlab.serialization import flatten_keys, to_builtins

# These values ask for a feature to be off, which it is. They are refused only where a sweep compares them with others.
DISABLING_VALUES = {
    "recipe.mosaic": 0,
    "recipe.mixup": 0,
    "recipe.warmup_momentum": None,
    "recipe.select": "last",
    "compile": False,
}
# The recipe key that reads each key of `model.training`.
MODEL_TRAINING_KEYS = {"muon_lr": "lr", "sgd_lr": "lr", "crop": "crop"}


@dataclass(frozen=True)
class Rule:
    """While `applies`, the space-separated `keys` have no effect."""

    keys: str
    applies: bool
    reason: str
    remedy: str


def refuse_unused_keys(spec: RunSpec) -> None:
    """The checks that need no data."""
    config = spec.config
    rules = [
        *_list_augmentation_rules(config),
        *_list_schedule_rules(config),
        *_list_detector_rules(spec),
        *_list_execution_rules(config),
    ]
    _apply_rules(spec, rules)


def refuse_keys_unused_by_data(
    spec: RunSpec, dataset: Dataset, preprocessor: ImagePreprocessor, tiling: Tiling | None, step_count: int
) -> None:
    """The checks that depend on the dataset. `step_count` is the number of batches in the first epoch."""
    data, recipe = spec.config.data, spec.config.recipe
    band_count = len(preprocessor.bands)
    train_side = max(sample.metadata.long_side for sample in dataset.train)
    val_side = max(sample.metadata.long_side for sample in dataset.val)
    epoch_warmup_steps = round(recipe.warmup_epochs * step_count)
    rules = [
        Rule("data.tile", bool(data.tile) and not tiling, "every image fits in one tile", "lower it"),
        Rule("data.cache_gb", bool(tiling), "tiles are cached whatever their size", "set data.tile=0"),
        Rule(
            "data.split",
            any(NO_TEST_SPLIT in note for note in dataset.notes),
            "the dataset has no test split",
            "add one",
        ),
        Rule("data.score", not tiling, "these images are not tiled", "set data.tile below their size"),
        Rule(
            "data.overlap",
            not tiling and val_side <= train_side,  # a larger validation image is evaluated in overlapping windows
            "these images are not tiled",
            "set data.tile below their size",
        ),
        Rule(
            "data.classes",
            list(dataset.classes[: len(data.classes or ())]) != (data.classes or []),
            "the dataset's files name its classes",
            "edit the names there",
        ),
        Rule(
            "data.crowd",
            dataset.format != "coco",
            f"only COCO files have iscrowd, and this dataset's format is {dataset.format}",
            "use COCO annotations",
        ),
        Rule(
            "data.nodata",
            preprocessor.stretch is None and data.nodata not in range(256),
            "the images are 8-bit, so no pixel has that value",
            "use an integer from 0 to 255",
        ),
        Rule("recipe.rarity", len(dataset.classes) == 1, "the dataset has one class", "label several classes"),
        Rule(
            "recipe.hsv",
            band_count != 3 and any(recipe.hsv[:2]),
            f"hue and saturation need 3 bands, and the images have {band_count}",
            f"write [0,0,{recipe.hsv[2]}]",
        ),
        Rule(
            "recipe.warmup_epochs",
            recipe.warmup_epochs > 0 and epoch_warmup_steps < recipe.warmup_steps,
            f"it amounts to {epoch_warmup_steps} steps, and recipe.warmup_steps={recipe.warmup_steps} is longer",
            "set recipe.warmup_steps=0",
        ),
        Rule(
            "recipe.warmup_steps",
            0 < recipe.warmup_steps < epoch_warmup_steps,
            f"recipe.warmup_epochs={recipe.warmup_epochs} is longer, at {epoch_warmup_steps} steps",
            "set recipe.warmup_epochs=0",
        ),
    ]
    _apply_rules(spec, rules)


def refuse_keys_unused_by_detector(spec: RunSpec, uses_nms: bool) -> None:
    """The checks that depend on the built detector."""
    _apply_rules(spec, [Rule("recipe.nms_iou", not uses_nms, "this detector has no NMS", "use another model")])


def _list_augmentation_rules(config: Config) -> list[Rule]:
    recipe = config.recipe
    whole_epoch_count = round(config.epochs * recipe.whole_share)
    no_flip_epoch_count = round(config.epochs * recipe.no_flip_share)
    has_crops = recipe.crop != 0
    rules = [
        Rule(
            "recipe.crop_on_object recipe.collage recipe.rarity",
            not has_crops,
            "it applies to crops, and recipe.crop=0",
            "set recipe.crop=null",
        ),
        Rule("recipe.rarity", not recipe.crop_on_object, "recipe.crop_on_object=0 samples no objects", "raise that"),
        Rule("recipe.mosaic", has_crops, "this recipe trains on crops, not on mosaics", "add recipe.crop=0"),
        Rule(
            "recipe.mixup",
            has_crops or not recipe.mosaic,
            "it blends two mosaics, and this recipe has none",
            "add recipe.mosaic=1 recipe.crop=0",
        ),
        Rule(
            "recipe.crop recipe.crop_on_object recipe.collage recipe.rarity recipe.mosaic recipe.mixup",
            whole_epoch_count == config.epochs,
            f"with recipe.whole_share={recipe.whole_share}, every epoch trains on single whole images",
            "lower recipe.whole_share",
        ),
        Rule(
            "recipe.translate",
            has_crops and not whole_epoch_count,
            "it shifts whole images and mosaics, and every epoch trains on crops",
            "add recipe.crop=0",
        ),
        Rule(
            "recipe.whole_share",
            recipe.whole_share > 0 and not whole_epoch_count,
            f"that share of epochs={config.epochs} rounds to 0 epochs",
            "raise it",
        ),
        Rule(
            "recipe.no_flip_share",
            recipe.no_flip_share > 0 and not no_flip_epoch_count,
            f"that share of epochs={config.epochs} rounds to 0 epochs",
            "raise it",
        ),
        Rule(
            "recipe.no_flip_share",
            not any((recipe.flip_x, recipe.flip_y, recipe.transpose, recipe.rotation)),
            "this recipe has no flips or rotation",
            "set recipe.flip_x=0.5",
        ),
        Rule(
            "recipe.flip_x recipe.flip_y recipe.transpose recipe.rotation",
            no_flip_epoch_count == config.epochs,
            f"with recipe.no_flip_share={recipe.no_flip_share}, no epoch has flips or rotation",
            "lower recipe.no_flip_share",
        ),
        Rule(
            "recipe.whole_share",
            not has_crops and not recipe.mosaic,
            "without crops or mosaics, every epoch trains on single whole images",
            "set recipe.mosaic=1",
        ),
    ]
    for name, arguments in recipe.albumentations.items():
        if isinstance(arguments, dict):
            argument_keys = flatten_keys(arguments, f"recipe.albumentations.{name}.")
            keys = " ".join(key for key in argument_keys if not key.endswith(".p"))
            rules.append(Rule(keys, arguments.get("p") == 0, f"{name} has p=0", "raise p"))
    return rules


def _list_schedule_rules(config: Config) -> list[Rule]:
    recipe = config.recipe
    is_muon = recipe.optimizer == "muon"
    last_epoch_start = (config.epochs - 1) / config.epochs
    accumulates = round(recipe.nominal_batch / config.batch) > 1
    interval = config.val_interval or 1
    earliest_stop_epoch = interval * (1 + math.ceil(recipe.patience / interval))
    scales_weight_decay = not is_muon and recipe.weight_decay > 0
    return [
        Rule(
            "recipe.warmup_bias_lr",
            is_muon,
            "recipe.optimizer=muon has no separate learning rate for biases",
            "use recipe.optimizer=sgd or adamw",
        ),
        Rule(
            "recipe.warmup_momentum recipe.warmup_bias_lr",
            not recipe.warmup_epochs and not recipe.warmup_steps,
            "there is no warmup",
            "raise recipe.warmup_steps",
        ),
        Rule("recipe.hold", recipe.final_lr == 1, "with recipe.final_lr=1 the learning rate is constant", "lower that"),
        Rule(
            "recipe.hold recipe.final_lr",
            not is_muon and config.epochs == 1,
            f"with recipe.optimizer={recipe.optimizer} the learning rate decays between epochs, and epochs=1",
            "raise epochs",
        ),
        Rule(
            "recipe.final_lr",
            not is_muon and last_epoch_start <= recipe.hold,
            f"recipe.hold={recipe.hold} keeps the learning rate constant into the last of epochs={config.epochs}",
            "lower recipe.hold",
        ),
        Rule(
            "recipe.nominal_batch",
            recipe.nominal_batch not in (0, config.batch) and not accumulates and not scales_weight_decay,
            f"it rounds to one batch of batch={config.batch}, so no gradients are accumulated",
            f"use at least {2 * config.batch}",
        ),
        Rule("recipe.average_ramp", not recipe.average_decay, "recipe.average_decay=0 disables the EMA", "raise that"),
        Rule("val_interval", config.epochs == 1, "with epochs=1 there is one validation", "raise epochs"),
        Rule("recipe.select", interval >= config.epochs, "only the last epoch is validated", "raise epochs"),
        Rule(
            "recipe.patience",
            recipe.patience > 0 and earliest_stop_epoch >= config.epochs,
            f"epochs={config.epochs} ends the run before early stopping can",
            "raise epochs",
        ),
    ]


def _list_detector_rules(spec: RunSpec) -> list[Rule]:
    config = spec.config
    model, backbone, neck, head = (_import_component(config, group) for group in ("model", "backbone", "neck", "head"))
    has_anchors = _is_subclass(head, AnchorHead) if head else getattr(model, "has_anchors", False)
    # YOLOv9's auxiliary branch has a second built-in backbone in size c, and a second top-down path in the others.
    is_yolov9, is_compact = _is_subclass(model, YoloV9), _is_subclass(model, YoloV9Compact)
    has_fixed_depths = is_yolov9 and backbone in (c3_backbone, sac_backbone)
    # The setting is valid for a row without P2 that serves as the control of rows with P2.
    swept_keys = _get_swept_keys(spec)
    may_be_control = config.row is not None or bool(swept_keys & {"head", "head.levels"})
    rules = [
        Rule(
            "recipe.refit_anchors",
            not has_anchors,
            "this detector has no anchors to refit",
            "use the built-in head of YOLOv3-tiny, v5 or v7",
        ),
        Rule("recipe.norm_batches", model is SSD, "SSD has no batch norm", "use another model"),
        Rule(
            "model.depths",
            (has_fixed_depths or _ignores_family(backbone)) and not is_compact,
            f"backbone={spec.choices['backbone']} does not use the depths of this model",
            "use backbone=stock",
        ),
        Rule(
            "model.neck_depth",
            _ignores_family(neck) and (is_compact or not is_yolov9),
            "neck._target_ replaces the model's neck",
            "use a built-in neck",
        ),
    ]
    levels = list(config.head.get("levels") or ())
    for key, has_effect, reason in (
        ("head.width_from", {"p2", "p3"} <= set(levels), "it applies only when P2 is added"),
        ("head.objectness_from", levels != ["p3", "p4", "p5"], "it applies only to other levels than P3 to P5"),
    ):
        applies = not head and not has_effect and (key in swept_keys or not may_be_control)
        rules.append(Rule(key, applies, reason, "use head=p2"))
    recipe_values = vars(config.recipe)
    for name, value in flatten_keys({"training": config.model.get("training") or {}}).items():
        recipe_key = MODEL_TRAINING_KEYS.get(name.removeprefix("training."))
        is_read = value == recipe_values[recipe_key] if recipe_key else value in recipe_values.values()
        rules.append(Rule(f"model.{name}", not is_read, "the recipe does not read it", "set the recipe's key"))
    return rules


def _list_execution_rules(config: Config) -> list[Rule]:
    return [
        Rule("compile", config.device == "cpu", "only CUDA training is compiled", "use device=cuda"),
        Rule("compile", config.devices > 1, "DDP training is not compiled", "use devices=1"),
        Rule(
            "wandb.project wandb.entity",
            config.wandb.mode == "disabled",
            "wandb.mode=disabled",
            "use wandb.mode=offline or online",
        ),
        Rule("wandb.project wandb.entity", "wandb" not in config.logger, "W&B is not a logger", "use logger=wandb"),
        Rule(
            "wandb.mode",
            "wandb" not in config.logger and config.wandb.mode != "disabled",
            "W&B is not a logger",
            "use logger=wandb",
        ),
        Rule("data.score", config.data.tile == 0, "data.tile=0 disables tiling", "set a tile size"),
    ]


def _import_component(config: Config, group: str) -> Any:
    target = getattr(config, group).get("_target_")
    return import_target(group, target) if target else None


def _is_subclass(component: Any, base: type) -> bool:
    return isinstance(component, type) and issubclass(component, base)


def _ignores_family(component: Any) -> bool:
    return component is not None and "family" not in inspect.signature(component).parameters


def _apply_rules(spec: RunSpec, rules: Iterable[Rule]) -> None:
    user_values = _get_user_values(spec)
    messages: dict[str, str] = {}
    for rule in rules:
        for key in rule.keys.split():
            if rule.applies and key in user_values:
                message = f"{key}={user_values[key]} has no effect: {rule.reason}. Remove it, or {rule.remedy}"
                messages.setdefault(key, message)
    if messages:
        raise ConfigError("\n".join(messages.values()))


def _get_user_values(spec: RunSpec) -> dict[str, Any]:
    """Dotted key → value, for the values that come from neither a default, an option nor a built-in experiment."""
    values = spec.config.flatten_keys()
    defaults = _read_config_file(CONFIG_DIRECTORY / "train.yaml") | _get_data_defaults(spec.config.data.name)
    changes = {key: values[key] for key in defaults.keys() & values.keys() if values[key] != defaults[key]}
    changes |= spec.changes
    accepted = [*_get_experiment_values(spec).items(), *DISABLING_VALUES.items()]
    swept_keys = _get_swept_keys(spec)
    return {key: value for key, value in changes.items() if key in swept_keys or (key, value) not in accepted}


def _get_swept_keys(spec: RunSpec) -> set[str]:
    return {override.partition("=")[0].lstrip("+") for override in spec.label.split()}


def _get_data_defaults(name: str) -> dict[str, Any]:
    defaults = flatten_keys(to_builtins(DataConfig(name=name)), "data.")
    for path in (CONFIG_DIRECTORY / "data").glob("*.yaml"):
        if path.stem == name:
            defaults |= {f"data.{key.removeprefix('data.')}": value for key, value in _read_config_file(path).items()}
    return defaults


def _get_experiment_values(spec: RunSpec) -> dict[str, Any]:
    """The settings of the spec's built-in experiment row, if it has one."""
    values: dict[str, Any] = {}
    for path in (CONFIG_DIRECTORY.parent / "experiments").glob("*.yaml"):
        if f"experiment={path.stem}-{spec.config.row}" in (override.lstrip("+") for override in spec.overrides):
            for prefix in ("base.", f"rows.{spec.config.row}."):
                settings = _read_config_file(path).items()
                values |= {key.removeprefix(prefix): value for key, value in settings if key.startswith(prefix)}
    return values


@cache
def _read_config_file(path: Path) -> dict[str, Any]:
    return flatten_keys(yaml.safe_load(path.read_text(encoding="utf-8")))
