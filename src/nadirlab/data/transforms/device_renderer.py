"""Renders planned canvases on a GPU, from tiles that are held in its memory."""

import shutil
import sysconfig
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.transforms.canvas_plan import CanvasPlan
from nadirlab.errors import convert_gpu_errors
from nadirlab.structures import PADDING_VALUE

MAX_MEMORY_SHARE = 0.4  # of the device's free memory
BLOCK_SIZE = 256  # pixels for each program of the kernel


class DeviceRenderer:
    def __init__(self, tiles: TileDataset, device: torch.device) -> None:
        self.band_count = tiles.band_count
        byte_counts = tiles.band_count * tiles.sizes.prod(1)
        self.tile_table = np.c_[byte_counts.cumsum() - byte_counts, tiles.sizes]
        self.pixels = torch.empty(int(byte_counts.sum()), dtype=torch.uint8, device=device)
        for index, destination in enumerate(self.pixels.split(byte_counts.tolist())):
            destination.copy_(torch.from_numpy(tiles.read_pixels(index).ravel()))

    @convert_gpu_errors("rendering a batch on the GPU")
    def render_canvases(self, plan: CanvasPlan) -> Tensor:
        """uint8 (N, height, width, bands), on the current stream."""
        from nadirlab.data.transforms.render_kernel import render_canvases

        (width, height), device = plan.output_size, self.pixels.device
        regions, matrices = plan.compute_warps()
        # One more row, which the kernel reads for canvases without a patch.
        tables = [
            plan.patch_starts,
            np.pad(np.c_[regions, plan.patches.layers, self.tile_table[plan.patches.tiles]], ((0, 1), (0, 0))),
            np.pad(matrices.reshape(-1, 6).astype(np.float32), ((0, 1), (0, 0))),
            np.c_[plan.styles.mixup_weights, plan.styles.hsv_gains].astype(np.float32),
        ]
        output = torch.empty(len(plan), height, width, self.band_count, dtype=torch.uint8, device=device)
        render_canvases[(len(plan) * -(-width * height // BLOCK_SIZE),)](
            output,
            self.pixels,
            *(torch.from_numpy(np.ascontiguousarray(table)).to(device) for table in tables),
            width,
            height,
            PADDING_VALUE,
            BAND_COUNT=self.band_count,
            BAND_LANES=1 << (self.band_count - 1).bit_length(),
            IS_CUBIC=int(plan.is_cubic),
            IS_ROTATED=bool(plan.patches.angles.any()),
            BLOCK_SIZE=BLOCK_SIZE,
            enable_fp_fusion=True,
        )
        return output


def has_triton(device: torch.device) -> bool:
    """Triton needs Volta or later, and a C compiler and Python's headers for its launchers."""
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    has_compiler = has_headers and (shutil.which("gcc") or shutil.which("clang"))
    is_supported = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return bool(is_supported and has_compiler and find_spec("triton"))


_live_renderers: WeakValueDictionary[tuple[TileDataset, torch.device], DeviceRenderer] = WeakValueDictionary()


@lru_cache(1)  # keeps the last one for the sweep's next runs
def load_device_renderer(tiles: TileDataset, device: torch.device) -> DeviceRenderer | None:
    """None if canvases must be rendered on the host and streamed."""
    renderer = _live_renderers.get((tiles, device))
    if renderer is None and has_triton(device):
        torch.cuda.empty_cache()  # of finished runs
        if tiles.band_count * tiles.sizes.prod(1).sum() <= MAX_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]:
            renderer = _live_renderers[tiles, device] = DeviceRenderer(tiles, device)
    return renderer
