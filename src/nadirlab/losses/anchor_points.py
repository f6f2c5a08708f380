"""The cells of a head's levels, indexed from the finest level to the coarsest, in row-major order."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache

import torch
from torch import Tensor

from nadirlab.boxes.geometry import is_oriented
from nadirlab.structures import Features, Targets, get_stride

LevelShapes = tuple[tuple[int, int, int], ...]
"""Each level's stride, column count and row count. In an export the counts are symbols."""

BORDER_TOLERANCE = 1e-3  # pixels


@dataclass(frozen=True)
class Grid:
    shapes: LevelShapes
    strides: Tensor  # (L,), input pixels
    sizes: Tensor  # (L, 2): columns and rows
    starts: Tensor  # (L,), index of each level's first cell
    centers: Tensor  # (cells, 2), xy, input pixels
    levels: Tensor  # (cells,), index into the L levels

    def __len__(self) -> int:
        return len(self.centers)

    @property
    def image_size(self) -> tuple[int, int]:
        """Width and height, in input pixels."""
        stride, column_count, row_count = self.shapes[0]
        return stride * column_count, stride * row_count

    def get_cell_strides(self, cells: Tensor | slice) -> Tensor:
        return self.strides[self.levels[cells]]

    def get_cell_indices(self, levels: Tensor, xy: Tensor) -> Tensor:
        """Cell indices (N,) from level indices (N,) and columns and rows (N, 2)."""
        return self.starts[levels] + xy[:, 1] * self.sizes[levels, 0] + xy[:, 0]


def flatten_feature_maps(maps: Features) -> tuple[Tensor, Grid]:
    """Maps (B, C, H, W) as one float32 tensor (B, cells, C), and the grid of its cells."""
    flat = torch.cat([x.permute(0, 2, 3, 1).flatten(1, 2) for x in maps.values()], 1).float()
    shapes = tuple((get_stride(level), x.shape[3], x.shape[2]) for level, x in maps.items())
    if torch.compiler.is_exporting():
        return flat, _build_grid(shapes, flat.device)
    return flat, _get_device_grid(shapes, flat.device) if flat.is_cuda else _get_host_grid(shapes)


def get_image_grid(levels: Iterable[str], width: int, height: int) -> Grid:
    """The grid of an image of this size, on the CPU."""
    return _get_host_grid(
        tuple((get_stride(level), width // get_stride(level), height // get_stride(level)) for level in levels)
    )


def compute_cell_spans(boxes: Tensor, grid: Grid, min_span: float | Tensor) -> tuple[Tensor, Tensor]:
    """The cells whose centers lie strictly inside each box, once that is grown to `min_span` pixels.

    `min_span` is one number, or (L, 1). Returns the first cell and the cell count along x and y, each (M, L, 2).
    """
    growth = (min_span - (boxes[:, None, 2:] - boxes[:, None, :2])).clamp(min=0) / 2
    strides = grid.strides[:, None]
    first = (((boxes[:, None, :2] - growth) / strides - 0.5).floor().long() + 1).clamp(min=0).minimum(grid.sizes)
    end = ((boxes[:, None, 2:] + growth) / strides - 0.5).ceil().long().minimum(grid.sizes)
    return first, (end - first).clamp(min=0)


def compute_row_spans(boxes: Tensor, grid: Grid, min_span: float | Tensor) -> tuple[Tensor, Tensor]:
    """The cells whose centers lie in each oriented box, border included, once its sides are grown to `min_span` pixels.

    `min_span` is one number, or (L,). They are consecutive within a row of cells. Returns the index of the first and
    their count, each (M, R), for the R rows of all levels.
    """
    row_starts = torch.cat(
        [
            grid.starts[level] + columns * torch.arange(rows, device=boxes.device)
            for level, (_, columns, rows) in enumerate(grid.shapes)
        ]
    )
    levels = grid.levels[row_starts]
    min_spans = min_span[levels] if isinstance(min_span, Tensor) else min_span
    # Along a row, each of the box's axes bounds |slope · dx + intercept| by half a side. All are (M, 2, 1 or R).
    half_sides = boxes[:, 2:4, None].clamp(min=min_spans) / 2 + BORDER_TOLERANCE
    cos, sin = boxes[:, 4:].cos(), boxes[:, 4:].sin()
    slopes = torch.stack([cos, -sin], 1)
    intercepts = torch.stack([sin, cos], 1) * (grid.centers[row_starts, 1] - boxes[:, 1:2])[:, None]
    intercepts = torch.where(slopes < 0, -intercepts, intercepts)
    slopes = slopes.abs().clamp(min=1e-9)
    x_ranges = torch.stack(
        [((-half_sides - intercepts) / slopes).amax(1), ((half_sides - intercepts) / slopes).amin(1)]
    )
    low, high = (x_ranges + boxes[:, :1]) / grid.strides[levels] - 0.5
    first, end = torch.stack([low.ceil(), high.floor() + 1]).clamp(min=0).minimum(grid.sizes[levels, 0]).long()
    return row_starts + first, (end - first).clamp(min=0)


def mask_ignored_cells(loss: Tensor, grid: Grid, ignored: Targets | None, positives: Tensor, valid: Tensor) -> Tensor:
    """`loss` (B, cells, C), zeroed under `ignored` boxes, except at the `valid` flat cell indices `positives`."""
    if ignored is None:
        return loss
    count_boxes = _count_oriented_boxes if is_oriented(ignored.boxes) else _count_axis_aligned_boxes
    weights = (count_boxes(ignored, grid, len(loss)) == 0).to(loss.dtype)
    weights.view(-1).scatter_reduce_(0, positives, valid.to(loss.dtype), "amax")
    return loss * weights[..., None]


def _count_axis_aligned_boxes(regions: Targets, grid: Grid, image_count: int) -> Tensor:
    """The number of boxes over each cell, (B, cells). However small a box is, it covers one cell at each level."""
    first, spans = compute_cell_spans(regions.boxes, grid, 1.001 * grid.strides[:, None])
    # A summed-area table for each image and level: +1 and -1 at the corners of each box, then two cumulative sums.
    level_count, device = len(grid.shapes), first.device
    _, column_count, row_count = grid.shapes[0]
    table = torch.zeros(image_count, level_count, row_count + 1, column_count + 1, device=device)
    planes = regions.images[:, None] * level_count + torch.arange(level_count, device=device)
    xs, ys = torch.stack([first, first + spans]).unbind(-1)
    corners = (planes * (row_count + 1) + ys[:, None]) * (column_count + 1) + xs  # (2, 2, M, L)
    signs = 1 - 2 * torch.arange(2, dtype=table.dtype, device=device)[:, None, None]
    increments = (signs[:, None] * signs * regions.mask[:, None]).expand_as(corners)
    table.view(-1).index_add_(0, corners.flatten(), increments.flatten())
    coverage = table.cumsum(2).cumsum(3)
    by_level = [coverage[:, level, :rows, :columns].flatten(1) for level, (_, columns, rows) in enumerate(grid.shapes)]
    return torch.cat(by_level, 1)


def _count_oriented_boxes(regions: Targets, grid: Grid, image_count: int) -> Tensor:
    # At any angle, a square of √2 strides holds a cell center.
    first, counts = compute_row_spans(regions.boxes, grid, math.sqrt(2) * grid.strides)
    table = torch.zeros(image_count, len(grid) + 1, device=first.device)
    starts = (regions.images[:, None] * table.shape[1] + first).flatten()
    increments = regions.mask[:, None].expand_as(first).flatten().to(table.dtype)
    table.view(-1).index_add_(0, starts, increments).index_add_(0, starts + counts.flatten(), -increments)
    return table.cumsum(1)[:, :-1]


def _build_grid(shapes: LevelShapes, device: torch.device) -> Grid:
    centers, levels = [], []
    for level, (stride, columns, rows) in enumerate(shapes):
        x, y = ((torch.arange(count, device=device) + 0.5) * stride for count in (columns, rows))
        centers.append(torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).flatten(0, 1))
        levels.append(torch.full((rows * columns,), level, dtype=torch.long, device=device))
    strides = torch.tensor([stride for stride, _, _ in shapes], dtype=torch.float32, device=device)
    sizes = torch.tensor([shape[1:] for shape in shapes], device=device)
    starts = sizes.prod(1).cumsum(0) - sizes.prod(1)
    return Grid(shapes, strides, sizes, starts, torch.cat(centers), torch.cat(levels))


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # a grid first built during validation must be usable in training
def _get_host_grid(shapes: LevelShapes) -> Grid:
    return _build_grid(shapes, torch.device("cpu"))


@cache  # never evicted, because CUDA graphs hold pointers to these tensors
@torch.inference_mode(False)
def _get_device_grid(shapes: LevelShapes, device: torch.device) -> Grid:
    # Blocking copies, so that every stream sees complete tensors.
    _, *tensors = vars(_get_host_grid(shapes)).values()
    return Grid(shapes, *(tensor.to(device) for tensor in tensors))
