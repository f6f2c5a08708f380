"""The class of each module in a checkpoint. Different blocks can have tensors of the same names and shapes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from torch import nn

# These only hold blocks, so their own class does not matter.
CONTAINER_NAMES = ("", "backbone", "neck", "head", "auxiliary", "auxiliary_head")
# SAC is designed to start from the weights of the convolution that it replaces.
EQUIVALENT_TYPES = {"SAC": "Conv"}

BLOCK_PATTERN = re.compile(r"(spp|neck\.down\.p\d|(?:backbone|neck)\.\w+\.p\d\.(?:block|down))\.(\w+)\.")
TYPE_BY_CHILDREN = {
    ("conv", "norm"): "Conv",
    ("strided",): "AConv",
    ("enter", "merge"): "SPP",
    ("enter", "merge", "units"): "C2f",
    ("bypass", "enter", "merge", "units"): "C3",
    ("enter", "first", "merge", "second"): "Gelan",
}


def list_module_types(detector: nn.Module) -> dict[str, str]:
    """Module name → class name."""
    return {name: type(module).__name__ for name, module in detector.named_modules() if name not in CONTAINER_NAMES}


def infer_module_types(tensor_names: Iterable[str]) -> dict[str, str]:
    """The block types in a checkpoint of version 0.5.0 or earlier, which does not store them."""
    children_by_block = defaultdict(set)
    for match in filter(None, map(BLOCK_PATTERN.match, tensor_names)):
        children_by_block[match[1]].add(match[2])
    types = {block: TYPE_BY_CHILDREN.get(tuple(sorted(children))) for block, children in children_by_block.items()}
    return {block: type_name for block, type_name in types.items() if type_name}


def find_replaced_modules(detector: nn.Module, stored_types: Mapping[str, str]) -> list[str]:
    """The names of the modules whose class differs from the one in `stored_types`."""
    return [
        name
        for name, type_name in list_module_types(detector).items()
        if name in stored_types and len({EQUIVALENT_TYPES.get(key, key) for key in (type_name, stored_types[name])}) > 1
    ]
