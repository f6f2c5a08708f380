"""Converts the numbered tensor names of upstream YOLO checkpoints to nadirlab's names."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from nadirlab.blocks.c3k2 import C3k2, ResidualSPP
from nadirlab.blocks.conv import Conv, RepConv
from nadirlab.blocks.csp import C3, SPP, SPPCSPC, Bottleneck, C2f
from nadirlab.blocks.elan import AConv, ADown, Elan, Gelan, MPDown
from nadirlab.blocks.psa import C2PSA, PSA, SelfAttention
from nadirlab.blocks.sac import SAC
from nadirlab.errors import DataError
from nadirlab.models.detector import Detector
from nadirlab.models.weights.upstream_layouts import V7, V11, V26, Layout, find_layout
from nadirlab.structures import get_stride

CONSTANT_PATTERN = r"\.dfl2?\.|anchor_grid|num_batches_tracked"

# Block type → child name → upstream's name. An integer is an offset from the block's first layer index.
UPSTREAM_CHILD_NAMES: dict[type, dict[str, str | int]] = {
    Conv: {"norm": "bn"},
    SAC: {"norm": "bn"},
    Bottleneck: {"first": "cv1", "second": "cv2"},
    C3: {"enter": "cv1", "bypass": "cv2", "units": "m", "merge": "cv3"},
    C2f: {"enter": "cv1", "units": "m", "merge": "cv2"},
    C3k2: {"enter": "cv1", "units": "m", "merge": "cv2"},
    C2PSA: {"enter": "cv1", "units": "m", "merge": "cv2"},
    PSA: {"self_attention": "attn", "feed_forward": "ffn"},
    SelfAttention: {"position": "pe", "output": "proj"},
    SPP: {"enter": "cv1", "merge": "cv2"},
    ResidualSPP: {"enter": "cv1", "merge": "cv2"},
    Gelan: {"enter": "cv1", "first": "cv2", "second": "cv3", "merge": "cv4"},
    ADown: {"strided": "cv1", "pooled": "cv2"},
    AConv: {"strided": "cv1"},
    RepConv: {"wide": "conv1", "point": "conv2"},
    SPPCSPC: {"before.0": "cv1", "before.1": "cv3", "before.2": "cv4", "after.0": "cv5", "after.1": "cv6",
              "bypass": "cv2", "merge": "cv7"},
    Elan: {"bypass": 0, "enter": 1, "chain.0": 2, "chain.1": 3, "chain.2": 4, "chain.3": 5, "merge": 7},
    MPDown: {"pooled": 1, "strided.0": 2, "strided.1": 3},
}  # fmt: skip
# Upstream's other names for the same layers: SPPELAN's output, and YOLOv7's RepConv.
NAME_ALIASES = {
    r"^(model\.(9|10|22)\.)cv5\.": r"\1cv2.",
    r"rbr_dense\.0": "conv1.conv", r"rbr_dense\.1": "conv1.bn", r"rbr_1x1\.0": "conv2.conv", r"rbr_1x1\.1": "conv2.bn",
}  # fmt: skip


def convert_state_dict(stored: dict[str, Tensor], detector: Detector, path: Path) -> dict[str, Tensor]:
    """The file's tensors under the detector's names. Tensors without a counterpart keep upstream's names."""
    layout = find_layout(stored)
    if layout is None:
        raise DataError(
            f"{path} is not the P3–P5 detector of YOLOv5 (6.0 or later), v7, v8 or v9, nor YOLO11 or YOLO26"
        )
    if {layout.name, getattr(detector, "name", "")} == {V11.name, V26.name}:
        # Nearly every tensor would fit, and the detector would compute something else.
        raise DataError(
            f"{path} holds a {layout.name}, whose pooling, neck and head differ from {detector.name}'s; "
            f"choose a {layout.name} model, such as model={layout.name.lower()}n"
        )
    remaining = {
        _resolve_aliases(name): tensor for name, tensor in stored.items() if not re.search(CONSTANT_PATTERN, name)
    }
    modules = dict(detector.named_modules())
    converted: dict[str, Tensor] = {}
    for role, index in layout.indices.items():
        if type(modules.get(role)) not in layout.block_types:
            continue
        prefix = f"model.{index}.conv" if role.startswith("auxiliary.taps") else f"model.{index}"
        upstream_names = dict(_iterate_name_pairs(modules[role], role, prefix))
        if _is_same_block(set(upstream_names.values()), remaining, prefix):
            for name, upstream_name in upstream_names.items():
                if upstream_name in remaining:
                    converted[name] = remaining.pop(upstream_name)
    return converted | _pop_head_tensors(remaining, layout) | remaining


def _resolve_aliases(name: str) -> str:
    for pattern, replacement in NAME_ALIASES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _iterate_name_pairs(module: nn.Module, prefix: str, upstream_prefix: str) -> Iterator[tuple[str, str]]:
    """(nadirlab's name, upstream's name) for each tensor of `module`."""
    for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        yield f"{prefix}.{name}", f"{upstream_prefix}.{name}"
    renamed = UPSTREAM_CHILD_NAMES.get(type(module), {})
    renamed_children = {name.partition(".")[0] for name in renamed}
    unchanged = {name: name for name, _ in module.named_children() if name not in renamed_children}
    for name, upstream_name in (unchanged | renamed).items():
        if isinstance(upstream_name, str):
            child_prefix = f"{upstream_prefix}.{upstream_name}"
        else:
            child_prefix = f"model.{int(upstream_prefix.removeprefix('model.')) + upstream_name}"
        yield from _iterate_name_pairs(module.get_submodule(name), f"{prefix}.{name}", child_prefix)


def _is_same_block(expected_names: set[str], stored: dict[str, Tensor], prefix: str) -> bool:
    """Whether the layer at `prefix` has the block's convolutions and no others, except in further units.

    Different blocks share names such as cv1, and sometimes shapes.
    """
    expected = {name for name in expected_names if name.endswith("conv.weight")}
    actual = {name for name in stored if name.startswith(f"{prefix}.") and name.endswith("conv.weight")}
    return expected <= stored.keys() and {re.sub(r"\.m\.\d+\.", ".m.0.", name) for name in actual} <= expected_names


def _pop_head_tensors(remaining: dict[str, Tensor], layout: Layout) -> dict[str, Tensor]:
    """Remove the head's tensors from `remaining`, and return them under the detector's names."""
    prefix = f"model.{layout.head_index}."
    # In the heads for masks and keypoints, the angle branch's name belongs to a branch with more outputs.
    branches = {
        child: branch
        for child, branch in layout.branches.items()
        if not branch.endswith(".angles") or len(remaining.get(f"{prefix}{child}.0.2.bias", ())) == 1
    }
    converted = {}
    for name in list(remaining):
        match = re.fullmatch(rf"{re.escape(prefix)}(\w+)\.(\d)\.(.+)", name)
        if match and match[1] in branches and int(match[2]) < len(layout.levels):
            child, level_index, suffix = match.groups()
            suffix = {"ia": "shift", "im": "scale"}.get(child, suffix.replace("bn.", "norm."))
            converted[f"{branches[child]}.{layout.levels[int(level_index)]}.{suffix}"] = remaining.pop(name)
    if f"{prefix}anchors" in remaining:
        strides = torch.tensor(list(map(get_stride, layout.levels)))[:, None, None]
        converted["head.anchors"] = remaining.pop(f"{prefix}anchors").float() * strides
    if layout is V7:
        # The deployment form of YOLOv7 has its implicit vectors fused already.
        for level in layout.levels:
            out_channels, in_channels = converted[f"head.outputs.{level}.weight"].shape[:2]
            converted.setdefault(f"head.outputs.{level}.shift", torch.zeros(1, in_channels, 1, 1))
            converted.setdefault(f"head.outputs.{level}.scale", torch.ones(1, out_channels, 1, 1))
    return converted
