"""Builds a YOLO from backbone to head, passing each component's declared channels to the next."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from nadirlab.errors import ConfigError
from nadirlab.losses import ciou
from nadirlab.models.activations import replace_activations
from nadirlab.models.backbones import StagedBackbone
from nadirlab.models.cross_level import build_cross_level_fusion
from nadirlab.models.detector import Yolo
from nadirlab.models.families.family import Family
from nadirlab.models.heads import HeadOptions
from nadirlab.models.pan import Pan
from nadirlab.models.slots import Site, SlotOption, Slots
from nadirlab.models.weights.weight_init import initialize_weights, use_named_seed
from nadirlab.structures import LEVELS, BoxLoss, Channels

Factory = Callable[..., Any]


@dataclass(frozen=True)
class ComponentFactories:
    """The choices of the ablation groups; None selects the family's component.

    A factory takes its input channels first. `inject_arguments` passes the others.
    """

    backbone: Factory | None = None
    neck: Factory | None = None
    tower: Factory | None = None
    head: Factory | None = None
    slot_options: Mapping[str, SlotOption] = field(default_factory=dict)
    levels: Sequence[str] = LEVELS[1:]
    head_options: HeadOptions = field(default_factory=HeadOptions)
    box_loss: BoxLoss = ciou


def inject_arguments(key: str, factory: Factory, values: Mapping[str, Any]) -> partial:
    """Bind each of `values` that `factory` has a parameter for. `key` is the factory's config key."""
    parameters = inspect.signature(factory).parameters
    injected = {name: value for name, value in values.items() if name in parameters}
    if conflicts := sorted(injected.keys() & getattr(factory, "keywords", {})):
        raise ConfigError(f"{key}.{conflicts[0]} has no effect: the builder passes that argument. Remove it")
    return partial(factory, **injected)


def assemble_detector(
    family: Family, factories: ComponentFactories, class_count: int, bands: int = 3, seed: int = 0
) -> Yolo:
    _check_levels(factories.levels)
    levels = family.resolve_levels(factories.levels)
    last_level = levels[-1]
    slots = Slots(factories.slot_options, seed)
    injected = {
        "family": family,
        "classes": class_count,
        "slots": slots,
        "last_level": last_level,
        "task": factories.head_options.task,
    }

    def build_component(role: str, factory: Factory, channels: int | Channels) -> Any:
        with use_named_seed(seed, role):
            return inject_arguments(role, factory, injected)(channels)

    def build_head(role: str, channels: Channels, neck_channels: Channels) -> nn.Module:
        if factories.head:
            return build_component(role, factories.head, channels)
        with use_named_seed(seed, role):
            return family.build_head(channels, neck_channels, class_count, factories.head_options)

    backbone = build_component("backbone", factories.backbone or StagedBackbone, bands)
    backbone_channels = _get_declared_channels("backbone", backbone, levels)
    spp_site = Site("spp", last_level)
    spp_width = family.get_spp_width(last_level)
    spp = slots.build_spp(spp_site, backbone_channels[last_level], spp_width, family.build_spp)
    build_context = partial(family.build_context, spp_width)
    context = slots.build_block(Site("context", last_level), spp_width, spp_width, family.neck_depth, build_context)
    attention = slots.build_attention(spp_site, spp_width)

    neck_factory = factories.neck or family.neck_class or Pan
    neck = build_component("neck", neck_factory, backbone_channels | {last_level: spp_width})
    neck_channels = _get_declared_channels("neck", neck, levels)
    cross_level, head_channels = build_cross_level_fusion(neck_channels, slots)
    tower: nn.Module = nn.Identity()
    if factories.tower:
        tower = build_component("tower", factories.tower, head_channels)
        head_channels = _get_declared_channels("tower", tower, levels)
    head = build_head("head", head_channels, neck_channels)

    auxiliary = family.build_auxiliary_branch(bands, backbone_channels, levels)
    auxiliary_head = None
    if auxiliary is not None:
        auxiliary_channels = _get_declared_channels("auxiliary branch", auxiliary, levels)
        auxiliary_head = build_head("auxiliary_head", auxiliary_channels, auxiliary_channels)

    detector = Yolo(
        backbone=backbone,
        spp=spp,
        context=context,
        attention=attention,
        neck=neck,
        cross_level=cross_level,
        tower=tower,
        head=head,
        auxiliary=auxiliary,
        auxiliary_head=auxiliary_head,
        box_loss=factories.box_loss,
        last_level=last_level,
        task=factories.head_options.task,
    )
    detector.name = family.name
    replace_activations(detector, slots)
    slots.check_options_used()
    initialize_weights(detector, seed)
    return detector


def _check_levels(levels: Any) -> None:
    spans = [list(LEVELS[start:end]) for end in range(len(LEVELS) + 1) for start in range(end)]
    if not isinstance(levels, Sequence) or list(levels) not in spans:
        raise ConfigError(f"head.levels={levels}: choose consecutive levels from p2 to p5, such as [p2,p3,p4]")


def _get_declared_channels(role: str, module: nn.Module, levels: Sequence[str]) -> Channels:
    channels = getattr(module, "channels", None)
    if not isinstance(channels, dict):
        raise ConfigError(f"the {role} must declare its channel counts, as in self.channels = {{'p3': 128, ...}}")
    if missing := [level for level in levels if level not in channels]:
        available = ", ".join(channels).upper() or "no level"
        raise ConfigError(f"the head needs {', '.join(missing).upper()}; this {role} gives {available}")
    return {level: channels[level] for level in levels}
