"""Keeps a CPU's convolutions in float32 where the kernel is larger than the map.

There, oneDNN's bfloat16 kernels can give the weights wrong gradients, often finite ones. Crops make such maps common:
P5 of 128 px has 4 × 4 cells.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Float32Fallback(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.has_small_map = False
        self.safe_sizes: set[torch.Size] = set()  # interception costs up to a tenth of a step

    @contextmanager
    def enable_for_size(self, size: torch.Size) -> Iterator[None]:
        """Around a forward pass on images of this height and width."""
        if size in self.safe_sizes or not torch.is_autocast_enabled("cpu"):
            yield
            return
        self.has_small_map = False
        with self:
            yield
        if not self.has_small_map:
            self.safe_sizes.add(size)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._convolve if func is torch.conv2d else func)(*args, **kwargs or {})

    def _convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
        if weight.shape[-2] <= input.shape[-2] and weight.shape[-1] <= input.shape[-1]:
            return torch.conv2d(input, weight, bias, *args, **kwargs)
        self.has_small_map = True
        with torch.autocast("cpu", enabled=False):
            return torch.conv2d(input.float(), weight.float(), bias if bias is None else bias.float(), *args, **kwargs)
