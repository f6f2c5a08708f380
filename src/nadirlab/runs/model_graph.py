"""The traced graph of a detector, as a run stores it for the architecture diagram."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class GraphNode:
    name: str  # as in `named_modules()`
    kinds: Sequence[str]  # the class names of its blocks
    inputs: Sequence[str]  # the names of earlier nodes
    outputs: Sequence[tuple[int, int]]  # (stride, channels) of each feature map
    fusion: str | None = None  # the class name of what combines its inputs
    downsampler: str | None = None  # the class name of what reduces its input's resolution
    upsampler: str | None = None  # likewise; None for nearest-neighbor interpolation
