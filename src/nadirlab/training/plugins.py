"""Builds the Lightning callbacks and loggers that the `callbacks` and `logger` groups name."""

import inspect
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from nadirlab.config.schema import Config
from nadirlab.errors import ConfigError
from nadirlab.models.factory import import_target

NEEDS_OPTIMIZER = "it needs a torch optimizer, and nadirlab's optimizers are part of its training step"
UNSUPPORTED_CALLBACKS = {
    callbacks.Checkpoint: "nadirlab writes model.ckpt and resume.ckpt itself; recipe.select=best keeps the best epoch",
    callbacks.ProgressBar: "nadirlab shows the progress itself",
    callbacks.LearningRateMonitor: "the learning rate is always logged, as lr",
    callbacks.GradientAccumulationScheduler: "set recipe.nominal_batch",
    callbacks.StochasticWeightAveraging: "the weights are always averaged; set recipe.average_decay",
    callbacks.WeightAveraging: "the weights are always averaged; set recipe.average_decay",
    callbacks.BaseFinetuning: NEEDS_OPTIMIZER,
    callbacks.ModelPruning: NEEDS_OPTIMIZER,
    callbacks.LearningRateFinder: "sweep recipe.lr",
    callbacks.BatchSizeFinder: "sweep batch",
}


def build_callbacks(config: Config) -> list[lightning.Callback]:
    instances = []
    for name, options in config.callbacks.items():
        key = f"callbacks.{name}"
        target = _import_subclass(key, options, lightning.Callback)
        for unsupported, reason in UNSUPPORTED_CALLBACKS.items():
            if issubclass(target, unsupported):
                raise ConfigError(f"{key}: {target.__name__} is not supported: {reason}")
        instances.append(_instantiate_plugin(key, options))
    return instances


def build_loggers(config: Config, run_directory: Path) -> list[Logger]:
    """All but W&B's. A logger that takes a `save_dir` gets `run_directory`, unless its config sets one."""
    instances = []
    for name, options in config.logger.items():
        if name != "wandb":
            key = f"logger.{name}"
            parameters = inspect.signature(_import_subclass(key, options, Logger)).parameters
            defaults = {"save_dir": str(run_directory)} if "save_dir" in parameters else {}
            instances.append(_instantiate_plugin(key, defaults | options))
    return instances


def _import_subclass(key: str, options: Any, base_class: type) -> type:
    if not isinstance(options, dict) or "_target_" not in options:
        raise ConfigError(f"{key} needs a _target_; an option file holds `NAME: {{_target_: module.Class, …}}`")
    target = import_target(key, options["_target_"])
    if not (isinstance(target, type) and issubclass(target, base_class)):
        raise ConfigError(
            f"{key}._target_={options['_target_']} is not a subclass of Lightning's {base_class.__name__}"
        )
    return target


def _instantiate_plugin(key: str, options: dict[str, Any]) -> Any:
    arguments = {name: value for name, value in options.items() if name != "_target_"}
    try:
        return import_target(key, options["_target_"])(**arguments)
    except (TypeError, ValueError, MisconfigurationException) as error:
        raise ConfigError(f"{key}: {error}") from error
