"""Consecutive training batches, grouped by shape. A block is what the loader delivers and a GPU is given at once."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nadirlab.data.transforms.canvas_plan import BoxTable, CanvasPlan
from nadirlab.data.transforms.device_renderer import DeviceRenderer
from nadirlab.structures import ANY_CLASS, Targets


@dataclass(frozen=True)
class BatchGroup:
    """Batches of one shape. Their canvases are consecutive in `plan`."""

    plan: CanvasPlan
    batch_size: int  # in this process
    global_batch_size: int  # over all DDP processes
    boxes: BoxTable
    host_canvases: np.ndarray  # the indices of those that are already rendered
    host_pixels: Tensor  # uint8 (len(host_canvases), H, W, bands)

    def __len__(self) -> int:
        return len(self.plan) // self.batch_size

    def render_pixels(self, device: torch.device, renderer: DeviceRenderer | None = None) -> Tensor:
        """uint8 (batches, batch_size, H, W, bands)."""
        pixels = self.host_pixels.to(device, non_blocking=True)
        if len(pixels) < len(self.plan):
            assert renderer is not None
            indices = torch.from_numpy(self.host_canvases).to(device)
            pixels = renderer.render_canvases(self.plan).index_copy_(0, indices, pixels)
        return pixels.unflatten(0, (-1, self.batch_size))

    def get_targets(self, index: int) -> Targets:
        """Batch `index`'s boxes, without padding."""
        first = index * self.batch_size
        table = self.boxes[slice(*np.searchsorted(self.boxes.canvases, [first, first + self.batch_size]))]
        is_ignored = table.labels == ANY_CLASS
        objects, regions = (
            [torch.from_numpy(column[rows]) for column in (table.boxes, table.labels, table.canvases - first)]
            for rows in (~is_ignored, is_ignored)
        )
        return Targets(*objects, ignored=Targets(*regions) if is_ignored.any() else None)  # type: ignore[arg-type,misc]


@dataclass(frozen=True)
class BatchBlock:
    first_step: int  # within its epoch
    groups: list[BatchGroup]
    order: list[tuple[int, int]]  # for each step, its group and its batch in that group

    def pin_memory(self) -> Self:
        """Called by the DataLoader."""
        groups = [replace(group, host_pixels=group.host_pixels.pin_memory()) for group in self.groups]
        return replace(self, groups=groups)
