"""The typed config. A key that is not here is refused, wherever it was set.

The defaults are in conf/. A default here is the value that runs had before the key existed, for their stored configs.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nadirlab.serialization import flatten_keys, to_builtins

SLOT_GROUPS = ("block", "downsample", "upsample", "fusion", "spp", "activation", "assigner")
DEFAULT_OPTIONS = {
    "backbone": "stock",
    "neck": "none",
    "head": "p3",
    "loss": "ciou",
    "attention": "none",
    **dict.fromkeys(SLOT_GROUPS, "stock"),
}
GROUPS = ("model", *DEFAULT_OPTIONS, "recipe")
# These keys select the sites at which a group's option applies. They are not its constructor's arguments.
PLACEMENT_KEYS = {
    **dict.fromkeys(("attention", "block", "downsample", "upsample", "activation"), ("parts", "levels")),
    "fusion": ("parts", "levels", "skip"),
    "spp": (),
}
TASKS = ("detect", "obb")
PROTOCOLS = ("coco", "yolo", "dota")
DEVICE_PATTERN = re.compile(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?")

ConstructorConfig = dict[str, Any]
"""A `_target_` import path and keyword arguments. They are checked against the signature of that constructor."""


def get_default_options(task: str) -> dict[str, str]:
    """Ablation group → the option of an unmodified detector."""
    return DEFAULT_OPTIONS | ({"loss": "probiou"} if task == "obb" else {})


def select_changed_options(choices: Mapping[str, str], task: str) -> dict[str, str]:
    """The ablation groups of `choices` that do not have their default option."""
    return {group: choices[group] for group, default in get_default_options(task).items() if choices[group] != default}


@dataclass(frozen=True, kw_only=True)
class AugmentationConfig:
    """The recipe's keys that define the training images. docs/configuration.md describes each."""

    crop: int | None
    crop_on_object: float
    collage: float = 0
    rarity: float = 0
    mosaic: float
    mixup: float
    whole_share: float
    scale: float
    translate: float
    min_side: float
    hsv: list[float]
    flip_x: float
    flip_y: float
    transpose: float = 0
    rotation: float = 0
    no_flip_share: float = 0
    albumentations: ConstructorConfig


@dataclass(frozen=True, kw_only=True)
class RecipeConfig(AugmentationConfig):
    optimizer: str
    lr: float
    final_lr: float
    hold: float = 0
    momentum: float
    weight_decay: float
    nominal_batch: int
    warmup_epochs: float
    warmup_steps: int
    warmup_momentum: float | None
    warmup_bias_lr: float
    clip: float
    average_decay: float
    average_ramp: int
    norm_batches: int
    refit_anchors: bool
    select: str
    patience: int
    nms_iou: float


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    name: str
    root: str | None = None
    classes: list[str] | None = None
    format: str | None = None
    crowd: str = "ignore"
    split: str = "val"
    bands: list[int] | None = None
    nodata: float | None = None
    tile: int | None = None
    overlap: int = 200
    scales: list[float] = field(default_factory=lambda: [1.0])
    score: str = "scenes"
    cache_gb: float = 16


@dataclass(frozen=True, kw_only=True)
class WandbConfig:
    mode: str
    project: str
    entity: str | None


@dataclass(frozen=True, kw_only=True)
class PaperConfig:
    """The `paper` section of an experiment file, for one row."""

    title: str | None = None
    images: list[int] | None = None  # training and validation counts
    pretrained: bool | None = None
    reported: dict[str, Any] = field(default_factory=dict)  # metric → the paper's figure, as it is printed
    settings: list[list[Any]] = field(default_factory=list)  # the row's (key, value) pairs


@dataclass(frozen=True, kw_only=True)
class TuningSummary:
    """How a row was tuned. The chosen values are in the config's other keys."""

    space: dict[str, str]  # dotted key → its expression, such as interval(0.1,0.5)
    trial_count: int
    metric: str
    trials_file: str  # relative to results_dir


@dataclass(frozen=True, kw_only=True)
class DetectorConfig:
    """The keys that determine a detector and its initial weights. A checkpoint stores these."""

    model: ConstructorConfig = field(default_factory=dict)
    backbone: ConstructorConfig = field(default_factory=dict)
    neck: ConstructorConfig = field(default_factory=dict)
    head: ConstructorConfig = field(default_factory=dict)
    loss: ConstructorConfig = field(default_factory=dict)
    attention: ConstructorConfig = field(default_factory=dict)
    block: ConstructorConfig = field(default_factory=dict)
    downsample: ConstructorConfig = field(default_factory=dict)
    upsample: ConstructorConfig = field(default_factory=dict)
    fusion: ConstructorConfig = field(default_factory=dict)
    spp: ConstructorConfig = field(default_factory=dict)
    activation: ConstructorConfig = field(default_factory=dict)
    assigner: ConstructorConfig = field(default_factory=dict)
    task: str = "detect"
    seed: int
    imgsz: int


@dataclass(frozen=True, kw_only=True)
class Config(DetectorConfig):
    recipe: RecipeConfig
    data: DataConfig
    wandb: WandbConfig
    epochs: int
    batch: int
    weights: str | None
    protocol: str
    scorer: str
    study: str | None
    baseline: Any  # an experiment's row name, or a mapping of groups and keys to values
    results_dir: str
    device: str
    precision: str
    workers: int | None
    sequential: bool = False
    max_seeds: int | None = None
    max_hours: float | None = None
    margin: float | None = None
    val_interval: int | None = None
    logger: ConstructorConfig = field(default_factory=dict)
    callbacks: ConstructorConfig = field(default_factory=dict)
    devices: int = 1
    concurrent_runs: int | None = None
    compile: bool | None = None
    accept_stale: bool = False
    figures: bool = True
    extendable: bool = True
    tuning: TuningSummary | None = None  # hydra/sweeper=optuna sets it
    # An experiment file sets these.
    row: str | None = None
    row_number: int | None = None
    row_label: str | None = None  # the display name
    paper: PaperConfig | None = None

    @property
    def uses_wandb(self) -> bool:
        return "wandb" in self.logger and self.wandb.mode != "disabled"

    def flatten_keys(self) -> dict[str, Any]:
        """Dotted key → value, as on the command line."""
        return flatten_keys(to_builtins(self))
