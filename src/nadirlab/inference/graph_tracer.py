"""Traces a detector's modules and their connections in a forward pass, for the architecture diagram."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nadirlab.models.cross_level import CrossLevelFusion
from nadirlab.models.detector import Detector
from nadirlab.models.pan import FusionNode
from nadirlab.runs.model_graph import GraphNode
from nadirlab.structures import NmsConfig

INPUT_SIZE = 256
CONTAINER_NAMES = ("backbone", "neck", "network", "network.model", "network.backbone", "network.backbone.body")
EXCLUDED_NAMES = ("network.transform", "network.anchor_generator")
GENERIC_CLASS_NAMES = ("Conv", "Sequential")
MAX_CLASS_NAMES = 3


def trace_graph(detector: Detector, band_count: int) -> list[GraphNode]:
    """The nodes in execution order."""
    nodes: dict[str, GraphNode] = {}
    producers: dict[Any, str] = {}  # an output tensor, or its autograd node → the name of its module

    def record_node(name: str, module: nn.Module, inputs: Any, outputs: Any) -> None:
        if name in nodes:
            return
        input_keys = [tensor.grad_fn or tensor for tensor in _iterate_tensors(inputs)]
        input_names = sorted(set(_find_producers(list(input_keys), producers)))
        shapes = []
        for tensor in _iterate_tensors(outputs):
            producers[tensor.grad_fn or tensor] = name
            if tensor.ndim == 4:
                stride = 2 ** math.ceil(math.log2(INPUT_SIZE / tensor.shape[2]))
                shapes.append((stride, tensor.shape[1]))
        nodes[name] = GraphNode(
            name,
            _list_class_names(module),
            input_names,
            shapes,
            fusion=_find_fusion(module, input_keys) if len(input_names) > 1 else None,
            downsampler=type(module.down).__name__ if _is_stage(module) else None,
        )

    with ExitStack() as hooks, torch.enable_grad():
        for name, module in _iterate_node_modules(detector, ""):
            hooks.enter_context(module.register_forward_hook(partial(record_node, name)))
        images = torch.zeros(1, band_count, INPUT_SIZE, INPUT_SIZE, device=detector.get_device(), requires_grad=True)
        detector.eval().predict(images, NmsConfig())
    return list(nodes.values())


def _iterate_node_modules(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for key, module in parent.named_children():
        name = prefix + key
        if name in EXCLUDED_NAMES or isinstance(module, nn.Identity):
            continue
        if isinstance(module, nn.ModuleDict | nn.ModuleList) or (name in CONTAINER_NAMES and any(module.children())):
            yield from _iterate_node_modules(module, f"{name}.")
        elif _has_parameters(module) or not name.startswith(("backbone.", "network.")):
            yield name, module


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_stage(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and [name for name, _ in module.named_children()][:2] == ["down", "block"]


def _find_fusion(module: nn.Module, input_keys: list[Any]) -> str | None:
    """A module other than a `FusionNode` has a fusion if its input comes straight from `torch.cat`."""
    if isinstance(module, FusionNode):
        return type(module.fusion).__name__
    return "Concat" if [type(key).__name__ for key in input_keys] == ["CatBackward0"] else None


def _list_class_names(module: nn.Module) -> list[str]:
    """The class names that distinguish this module between variants: its class or, for a container, its children's."""
    if isinstance(module, nn.Upsample):
        return [module.mode]
    members = list(module.fusion.values()) if isinstance(module, CrossLevelFusion) else [module]
    if type(module) in (FusionNode, nn.Sequential):
        members = [child for child in module.children() if not isinstance(child, nn.Identity)]
    if type(module) is FusionNode or _is_stage(module):
        members = members[1:]  # the fusion and the downsampler have their own fields
    if isinstance(module, nn.Sequential):
        members = list(filter(_has_parameters, members)) or members
    members += [descendant for descendant in module.modules() if type(descendant).__module__.endswith(".sac")]
    names = list(dict.fromkeys(type(member).__name__ for member in members))
    return [name for name in names if name not in GENERIC_CLASS_NAMES][:MAX_CLASS_NAMES] or names[:1]


def _iterate_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_tensors(item)


def _find_producers(stack: list[Any], producers: Mapping[Any, str]) -> Iterator[str]:
    """Walks the autograd graph backward from `stack` to the nearest keys of `producers`."""
    visited = set()
    while stack:
        node = stack.pop()
        if node in producers:
            yield producers[node]
        elif node is not None and node not in visited:
            visited.add(node)
            stack += [predecessor for predecessor, _ in getattr(node, "next_functions", ())]
