"""Builds a detector from a resolved config. Every key must reach a constructor, so that none is silently ignored."""

import inspect
import pkgutil
import traceback
from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from importlib import import_module
from typing import Any

from nadirlab.config.identity import OMITTED_DEFAULTS
from nadirlab.config.schema import PLACEMENT_KEYS, ConstructorConfig, DetectorConfig
from nadirlab.errors import ConfigError
from nadirlab.losses.box_loss_calls import check_box_loss_task
from nadirlab.models.builder import ComponentFactories, assemble_detector, inject_arguments
from nadirlab.models.detector import Detector
from nadirlab.models.families.family import Family
from nadirlab.models.heads import HeadOptions
from nadirlab.models.pan import Pan
from nadirlab.models.slots import SlotOption
from nadirlab.models.timm_backbone import TimmBackbone
from nadirlab.models.weights.weight_init import use_named_seed
from nadirlab.structures import LEVELS

HYDRA_KEYS = ("_target_", "_partial_", "_convert_")
NECK_SLOTS = ("attention", "fusion")


def build_detector(config: DetectorConfig, class_count: int, bands: int = 3, download: bool = True) -> Detector:
    """Without `download`, a pretrained backbone gets random weights, for counting costs or loading a checkpoint."""
    model = _build_factory("model", {key: value for key, value in config.model.items() if key != "training"})
    if not (inspect.isclass(model.func) and issubclass(model.func, Family | Detector)):
        raise ConfigError(f"model._target_={config.model['_target_']} must subclass nadirlab.models.Detector or Family")
    if issubclass(model.func, Detector):
        if config.task != "detect" and "task" not in inspect.signature(model).parameters:
            name = getattr(model.func, "name", model.func.__name__)
            raise ConfigError(f"task={config.task}: {name} predicts only axis-aligned boxes; use a YOLO model")
        if not download and model.keywords.get("pretrained"):
            model = partial(model, pretrained=None)
        with use_named_seed(config.seed, "model"):
            detector = inject_arguments("model", model, {"task": config.task, "imgsz": config.imgsz})(
                class_count, bands
            )
        detector.task = config.task
        return detector
    family = model()

    backbone = _build_optional_factory("backbone", config.backbone)
    if backbone and backbone.func is TimmBackbone and not download:
        backbone = partial(backbone, pretrained=False)
    head_config = dict(config.head)
    levels = head_config.pop("levels", LEVELS[1:])
    tower = _build_optional_factory("head.tower", head_config.pop("tower", None))
    custom_head = None
    if "_target_" in head_config:
        arguments = {
            key: value for key, value in head_config.items() if (f"head.{key}", value) not in OMITTED_DEFAULTS.items()
        }
        custom_head = _build_factory("head", arguments)
    assigner = _build_optional_factory("assigner", config.assigner)
    head_options = HeadOptions(task=config.task, assigner=assigner)
    if not custom_head:
        head_options = inject_arguments(
            "head", _build_factory("head", head_config, HeadOptions), {"task": config.task, "assigner": assigner}
        )()
    elif assigner:
        raise ConfigError("the assigner option has no effect: head._target_ has its own loss. Use assigner=stock")
    loss = _build_factory("loss", config.loss)
    check_box_loss_task(loss.func, config.task)
    with use_named_seed(config.seed, "loss"):
        box_loss = loss() if inspect.isclass(loss.func) else loss
    factories = ComponentFactories(
        backbone=backbone,
        neck=None if "neck" in family.fixed_groups else _build_factory("neck", config.neck, family.neck_class or Pan),
        tower=tower,
        head=custom_head,
        slot_options={
            group: _build_slot_option(group, node, {"family": family, "classes": class_count})
            for group in PLACEMENT_KEYS
            if (node := getattr(config, group))
        },
        levels=levels,
        head_options=head_options,
        box_loss=box_loss,
    )
    return assemble_detector(family, factories, class_count, bands, config.seed)


def import_target(key: str, target: str) -> Any:
    """The object at the import path `target`, which is the value of `key._target_`."""
    prefix = f"{key}._target_={target} cannot be imported"
    module_name = str(target).rpartition(".")[0]
    try:
        # `resolve_name` discards an ImportError inside a package's submodule, and reports a missing attribute instead.
        _import_longest_module(module_name)
    except SyntaxError as error:
        raise ConfigError(f"{prefix}: {error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}") from error
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        module_frames = [frame for frame in frames if frame.name == "<module>"] or frames
        frame = next((f for f in reversed(module_frames) if "site-packages" not in f.filename), module_frames[0])
        raise ConfigError(f"{prefix}: {frame.filename}:{frame.lineno}: {type(error).__name__}: {error}") from error
    try:
        return pkgutil.resolve_name(str(target))
    except (ImportError, ValueError, AttributeError) as error:
        raise ConfigError(
            f"{prefix} ({type(error).__name__}: {error}); "
            "its file must be in the working directory, in --config-dir, or installed"
        ) from error


def _import_longest_module(name: str) -> None:
    """Import as much of the dotted `name` as is a module. Errors raised by the module's code propagate."""
    if not all(part.isidentifier() for part in name.split(".")):
        return
    try:
        import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise


def iterate_targets(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each (dotted key, import path) in a config tree."""
    if isinstance(node, dict):
        if "_target_" in node:
            yield key, node["_target_"]
        for name, child in node.items():
            yield from iterate_targets(child, f"{key}.{name}".lstrip("."))


def _build_slot_option(group: str, node: ConstructorConfig, injected: dict[str, Any]) -> SlotOption:
    """A placement key that is also a parameter of the option's constructor is passed to that."""
    if "_target_" not in node:
        raise ConfigError(f"{group}.{next(iter(node))} is set, but no option is chosen; add {group}=OPTION")
    parameters = inspect.signature(import_target(group, node["_target_"])).parameters
    placement = {key: node[key] for key in PLACEMENT_KEYS[group] if key in node and key not in parameters}
    factory = _build_factory(group, {key: value for key, value in node.items() if key not in placement})
    for key, value in placement.items():
        if key == "skip":
            if not isinstance(value, bool | None):
                raise ConfigError(f"{group}.skip={value}: it must be true or false")
        elif isinstance(value, str):
            placement[key] = [value]
        elif value is not None and not (isinstance(value, list) and value):
            raise ConfigError(f"{group}.{key}={value}: it must be null or a list that is not empty")
    return SlotOption(inject_arguments(group, factory, injected), **placement)


def _build_optional_factory(key: str, node: ConstructorConfig | None) -> partial | None:
    return _build_factory(key, node) if node else None


def _build_factory(key: str, node: Any, default: Any = None) -> partial:
    """The constructor that `node` names, with the node's other keys bound. Nested nodes become factories too."""
    if not isinstance(node, dict):
        raise ConfigError(f"{key}={node} is not a module; choose one with an option, as in +attention@{key}=se")
    arguments = {name: value for name, value in node.items() if name not in HYDRA_KEYS}
    if "_target_" not in node and default is None:
        prefix = f"{key}.{next(iter(arguments))} is set, but " if arguments else ""
        raise ConfigError(f"{prefix}{key} names no module (it has no _target_); choose an option that has one")
    target = import_target(key, node["_target_"]) if "_target_" in node else default
    _check_argument_names(key, target, list(arguments))

    keywords = {}
    for name, value in arguments.items():
        is_slot = key == "neck" and name in NECK_SLOTS and target is default
        if is_slot or (isinstance(value, dict) and "_target_" in value):
            value = _build_optional_factory(f"{key}.{name}", value)
        if value is not None or name not in NECK_SLOTS:
            keywords[name] = value
    return partial(target, **keywords)


def _check_argument_names(key: str, target: Any, names: list[str]) -> None:
    parameters = inspect.signature(target).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    if unknown := [name for name in names if name not in parameters]:
        accepted = [field.name for field in fields(target)] if target is HeadOptions else list(parameters)[1:]
        raise ConfigError(
            f"{key}.{unknown[0]}: {target.__name__} has no such argument; it takes {', '.join(accepted) or 'none'}"
        )
