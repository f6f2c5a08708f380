"""The `activation` slot. It applies to a finished detector, since every block has activations."""

import inspect

from torch import nn

from nadirlab.models.slots import Site, Slots
from nadirlab.structures import LEVELS

# The detector's children that are not named after their part.
PART_BY_CHILD = {"attention": "spp", "cross_level": "head", "tower": "head", "auxiliary_head": "auxiliary"}


def replace_activations(detector: nn.Module, slots: Slots) -> None:
    """Replace each SiLU in nadirlab's blocks. Other networks keep the activations that they were pretrained with."""
    if "activation" not in slots.options:
        return
    takes_channels = "channels" in inspect.signature(slots.options["activation"].factory).parameters
    for path, parent in list(detector.named_modules()):
        if not any(base.__module__.startswith("nadirlab.") for base in type(parent).__mro__):
            continue
        names = path.split(".")
        site = Site(PART_BY_CHILD.get(names[0], names[0]), next((name for name in names if name in LEVELS), None))
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.SiLU):
                keywords = {"channels": _count_activated_channels(parent, child)} if takes_channels else {}
                if (activation := slots.build_module("activation", site, **keywords)) is not None:
                    parent.set_submodule(name, activation)


def _count_activated_channels(block: nn.Module, activation: nn.Module) -> int:
    """The width of the last norm that `block` defines before `activation`."""
    modules = list(block.modules())
    norms = [
        module for module in modules[: modules.index(activation)] if isinstance(module, nn.BatchNorm2d | nn.GroupNorm)
    ]
    return len(norms[-1].weight)
