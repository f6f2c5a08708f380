"""Slots: the sites of a detector at which a group's option replaces the family's module."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nadirlab.blocks.fusion import Concat
from nadirlab.errors import ConfigError
from nadirlab.models.weights.weight_init import use_named_seed
from nadirlab.structures import get_stride

NECK_PARTS = ("top_down", "bottom_up")
# Group → the parts in which its option applies unless `parts` is set.
DEFAULT_PARTS = {
    "block": ("backbone", "neck"),
    "downsample": ("backbone", "neck"),
    "upsample": ("neck",),
    "fusion": ("neck",),
    "spp": ("spp",),
    "attention": ("spp",),
    "activation": ("backbone", "spp", "context", "neck", "head", "auxiliary"),
}
# Group → the positional arguments of its option's constructor.
SIGNATURES = {
    "block": "in_channels, out_channels, depth",
    "downsample": "in_channels, out_channels",
    "upsample": "channels",
    "fusion": "in_channels",
    "spp": "in_channels, out_channels",
    "attention": "channels",
}
DEPTH_NAME_PATTERN = re.compile(r"n|.*(depth|repeat|count|num|blocks|units|layers).*")
# The size of the trial image. It is not square, to detect swapped axes.
TRIAL_HEIGHT, TRIAL_WIDTH = 96, 128

ModuleFactory = Callable[..., nn.Module]


@dataclass(frozen=True)
class Site:
    part: str
    level: str | None = None  # of the module's output; None for a stem, or a module that all levels share

    def is_in_part(self, part: str) -> bool:
        return part == self.part or (part == "neck" and self.part in NECK_PARTS)


@dataclass(frozen=True)
class SlotOption:
    factory: ModuleFactory
    parts: Sequence[str] | None = None
    levels: Sequence[str] | None = None  # None: all
    skip: bool = False  # a fusion's inner bottom-up nodes also read the backbone's map


class Slots:
    """Builds the chosen option at each site where it applies, and elsewhere the result of `build_stock`."""

    def __init__(self, options: Mapping[str, SlotOption] | None = None, seed: int = 0) -> None:
        self.options = options or {}
        self._seed = seed
        self._sites: dict[str, list[Site]] = defaultdict(list)

    def applies_at(self, group: str, site: Site) -> bool:
        if not (option := self.options.get(group)):
            return False
        is_in_parts = any(map(site.is_in_part, option.parts or DEFAULT_PARTS[group]))
        return is_in_parts and (option.levels is None or site.level in option.levels)

    def build_module(self, group: str, site: Site, *arguments: object, **keywords: object) -> nn.Module | None:
        """The option's module, or None if it does not apply at `site`."""
        self._sites[group].append(site)
        if not self.applies_at(group, site):
            return None
        if group in SIGNATURES:
            _check_signature(group, self.options[group].factory, arguments)
        with use_named_seed(self._seed, group if site.part == "spp" else f"{group}.{site.part}.{site.level}"):
            module = self.options[group].factory(*arguments, **keywords)
        if not isinstance(module, nn.Module):
            raise ConfigError(f"{group}._target_ must build a torch.nn.Module, but gives {type(module).__name__}")
        return module

    def build_block(
        self, site: Site, in_channels: int, out_channels: int, depth: int, build_stock: ModuleFactory
    ) -> nn.Module:
        module = self._build_checked("block", site, (in_channels, out_channels, max(depth, 1)), out_channels)
        return build_stock() if module is None else module

    def build_downsampler(self, site: Site, in_channels: int, out_channels: int, stock: nn.Module) -> nn.Module:
        module = self._build_checked("downsample", site, (in_channels, out_channels), out_channels, input_scale=2)
        return stock if module is None else module

    def build_upsampler(self, site: Site, channels: int) -> nn.Module:
        module = self._build_checked("upsample", site, (channels,), channels, input_scale=0.5)
        return nn.Upsample(scale_factor=2.0) if module is None else module

    def build_spp(self, site: Site, in_channels: int, out_channels: int, build_stock: ModuleFactory) -> nn.Module:
        module = self._build_checked("spp", site, (in_channels, out_channels), out_channels)
        return build_stock(in_channels, out_channels) if module is None else module

    def build_attention(self, site: Site, channels: int) -> nn.Module:
        module = self._build_checked("attention", site, (channels,), channels)
        return nn.Identity() if module is None else module

    def build_fusion(
        self, site: Site, in_channels: list[int], build_stock: ModuleFactory = Concat
    ) -> tuple[nn.Module, int]:
        """The module and its output channel count. `build_stock` must concatenate."""
        module = self.build_module("fusion", site, list(in_channels))
        if module is None:
            return build_stock(in_channels), sum(in_channels)
        inputs = [_build_trial_map(site, count) for count in in_channels]
        return module, _run_trial("fusion", site, module, inputs, None)

    def has_skip_connection(self, site: Site) -> bool:
        return self.applies_at("fusion", site) and self.options["fusion"].skip

    def check_options_used(self) -> None:
        """Refuse an option, a part or a level that selects no site of the finished detector."""
        for group, option in self.options.items():
            sites = self._sites[group]
            used_sites = [site for site in sites if self.applies_at(group, site)]
            unused = [
                f"{group}.parts={part}"
                for part in option.parts or ()
                if not any(site.is_in_part(part) for site in used_sites)
            ]
            unused += [
                f"{group}.levels={level}"
                for level in option.levels or ()
                if not any(site.level == level for site in used_sites)
            ]
            if unused or not used_sites:
                scope = "" if option.parts else f" in the default {group}.parts=[{','.join(DEFAULT_PARTS[group])}]"
                raise ConfigError(
                    f"{unused[0] if unused else f'the {group} option'} selects nothing{scope}. "
                    f"The parts and levels of {group} in this detector: {_format_sites(sites) or 'none'}"
                )

    def _build_checked(
        self, group: str, site: Site, arguments: tuple[int, ...], out_channels: int, input_scale: float = 1
    ) -> nn.Module | None:
        """`arguments` starts with the input's channel count. `input_scale` is the input's side over the output's."""
        module = self.build_module(group, site, *arguments)
        if module is not None:
            _run_trial(group, site, module, _build_trial_map(site, arguments[0], input_scale), out_channels)
        return module


def _check_signature(group: str, factory: ModuleFactory, arguments: Sequence[object]) -> None:
    name = getattr(getattr(factory, "func", factory), "__name__", "the option")
    expected = f"{group} constructors take ({SIGNATURES[group]}), then the keys of the YAML file"
    signature = inspect.signature(factory)
    try:
        bound_names = list(signature.bind(*arguments).arguments)
    except TypeError as error:
        raise ConfigError(f"{name}: {error}; {expected}") from None
    # In a signature such as (c1, c2, kernel=3), the depth would silently replace that default.
    last = signature.parameters[bound_names[-1]]
    if group == "block" and last.default is not last.empty and not DEPTH_NAME_PATTERN.fullmatch(last.name):
        raise ConfigError(f"{name}: its parameter {last.name} would receive the depth; {expected}")


def _get_trial_size(site: Site) -> tuple[int, int]:
    assert site.level is not None
    return TRIAL_HEIGHT // get_stride(site.level), TRIAL_WIDTH // get_stride(site.level)


def _build_trial_map(site: Site, channels: int, scale: float = 1) -> Tensor:
    height, width = (round(side * scale) for side in _get_trial_size(site))
    return torch.ones(2, height, width, channels).permute(0, 3, 1, 2)


@torch.no_grad()
def _run_trial(group: str, site: Site, module: nn.Module, inputs: Tensor | list[Tensor], channels: int | None) -> int:
    """Check the output's size, and its channel count unless `channels` is None. Returns that count."""
    try:
        inspect.signature(module.forward).bind(inputs)
    except TypeError as error:
        expected_input = "a list of maps" if group == "fusion" else "a map"
        raise ConfigError(
            f"{type(module).__name__}.forward: {error}; it takes one argument, {expected_input}"
        ) from None
    with torch.random.fork_rng(devices=[]):
        output = module.eval()(inputs)
    module.train()
    actual = tuple(output.shape) if isinstance(output, Tensor) else ()
    expected = (2, channels or (actual[1] if len(actual) == 4 else "C"), *_get_trial_size(site))
    if actual != expected:
        received = [tuple(x.shape) for x in inputs] if isinstance(inputs, list) else tuple(inputs.shape)
        raise ConfigError(
            f"{group} ({type(module).__name__}) at {site.part}.{site.level} must return the shape {expected} "
            f"for the input {received}, but returns {actual or type(output).__name__}"
        )
    return actual[1]


def _format_sites(sites: Sequence[Site]) -> str:
    levels_by_part: dict[str, set[str]] = defaultdict(set)
    for site in sites:
        levels_by_part[site.part].update(filter(None, [site.level]))
    return "; ".join(" ".join([part, *sorted(levels)]) for part, levels in levels_by_part.items())
