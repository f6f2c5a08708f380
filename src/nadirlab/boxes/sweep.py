"""Finds the pairs of boxes in one group whose IoU exceeds a threshold, by a sweep along x. It runs on any device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nadirlab.boxes.geometry import compute_bounds, compute_corners, is_oriented
from nadirlab.boxes.iou import compute_area
from nadirlab.boxes.polygons import compute_polygon_iou

PAIRS_PER_CHUNK = 2**23  # about 1 GB of temporary tensors
ORIENTED_PAIRS_PER_CHUNK = 2**20
SWEEP_BINS_PER_PIXEL = 16
ROUNDING_MARGIN = 1e-3  # loosens the bounds on an IoU


def find_overlapping_pairs(boxes: Tensor, groups: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor]:
    """The lower and the higher index of each pair, from boxes (N, 4 or 5) and their `groups` (N,)."""
    start_keys, end_keys = _compute_sweep_keys(boxes, groups, iou_threshold)
    start_keys, order = start_keys.sort()
    boxes = boxes[order]
    starts = torch.arange(1, len(boxes) + 1, device=boxes.device)
    ends = torch.searchsorted(start_keys, end_keys[order], right=True)
    first, second = order[_compare_ranges(boxes, boxes, starts, ends, iou_threshold)]
    return torch.minimum(first, second), torch.maximum(first, second)


def find_overlapped(
    boxes: Tensor, groups: Tensor, others: Tensor, other_groups: Tensor, iou_threshold: float
) -> Tensor:
    """Mask (N,) of the `boxes` that form a pair with one of `others`."""
    keys = _compute_sweep_keys(boxes, groups, iou_threshold)
    other_keys = _compute_sweep_keys(others, other_groups, iou_threshold)

    def find_pairs(first: Tensor, first_keys: Tensor, second: Tensor, second_keys: Tensor) -> tuple[Tensor, Tensor]:
        """Those in which the box of `second` does not start before that of `first`."""
        start_keys, order = second_keys[0].sort()
        starts = torch.searchsorted(start_keys, first_keys[0])
        ends = torch.searchsorted(start_keys, first_keys[1], right=True)
        rows, positions = _compare_ranges(first, second[order], starts, ends, iou_threshold)
        return rows, order[positions]

    is_overlapped = torch.zeros_like(groups, dtype=torch.bool)
    is_overlapped[find_pairs(boxes, keys, others, other_keys)[0]] = True
    is_overlapped[find_pairs(others, other_keys, boxes, keys)[1]] = True
    return is_overlapped


def _compute_sweep_keys(boxes: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """(2, N): the start and the end of intervals along x, which intersect if the IoU can exceed `iou_threshold`."""
    if is_oriented(boxes):
        edges = _compute_cores(boxes, iou_threshold)[:, ::2].T.contiguous()
    else:  # the second box must start within the first `1 - iou_threshold` of the first's width
        edges = torch.stack([boxes[:, 0], boxes[:, 2] - iou_threshold * (boxes[:, 2] - boxes[:, 0])])
    keys = groups * 2**32 + (edges * SWEEP_BINS_PER_PIXEL).nan_to_num().clamp(-(2**30), 2**30).floor().long()
    keys[1] += 1  # one more bin covers rounding errors
    return keys


def _compute_cores(boxes: Tensor, iou_threshold: float) -> Tensor:
    """The bounds (N, 4) of oriented boxes, scaled by (1 − t) / (1 + t) for the threshold t.

    If a line separates two cores, at most t / (1 + t) of each box is on the other's side, so their IoU is at most t.
    """
    sizes = boxes[:, 2:4] * ((1 - iou_threshold) / (1 + iou_threshold) + ROUNDING_MARGIN)
    return compute_bounds(torch.cat([boxes[:, :2], sizes, boxes[:, 4:]], 1))


def _compare_ranges(first: Tensor, second: Tensor, starts: Tensor, ends: Tensor, iou_threshold: float) -> Tensor:
    """Index pairs (2, P) of each `first[i]` and those of `second[starts[i]:ends[i]]` that it overlaps."""
    if is_oriented(first):
        return _compare_oriented_ranges(first, second, starts, ends, iou_threshold)
    chunks = [starts.new_zeros(2, 0)]
    for rows, columns in _expand_ranges(starts, ends, PAIRS_PER_CHUNK):
        overlapping = (_compute_iou(first[rows], second[columns]).double() > iou_threshold).nonzero()[:, 0]
        chunks.append(torch.stack([rows[overlapping], columns[overlapping]]))
    return torch.cat(chunks, 1)


def _compare_oriented_ranges(first: Tensor, second: Tensor, starts: Tensor, ends: Tensor, threshold: float) -> Tensor:
    """The exact IoU is costly, so it is computed only if the cores intersect and the areas are similar enough."""
    (first_tops, first_bottoms), (second_tops, second_bottoms) = (
        _compute_cores(boxes, threshold)[:, 1::2].T.contiguous() for boxes in (first, second)
    )
    first_areas, second_areas = compute_area(first[:, 2:4]), compute_area(second[:, 2:4])
    chunks = [starts.new_zeros(2, 0)]
    for rows, columns in _expand_ranges(starts, ends, ORIENTED_PAIRS_PER_CHUNK):
        is_near = first_tops.take(rows) <= second_bottoms.take(columns)
        is_near &= second_tops.take(columns) <= first_bottoms.take(rows)
        near = is_near.nonzero()[:, 0]
        pairs = torch.stack([rows.take(near), columns.take(near)])
        ratios = first_areas.take(pairs[0]) / second_areas.take(pairs[1])
        pairs = pairs[:, torch.minimum(ratios, 1 / ratios) >= threshold - ROUNDING_MARGIN]
        corners = [
            compute_corners(boxes.index_select(0, indices).double()) for boxes, indices in zip((first, second), pairs)
        ]
        chunks.append(pairs[:, compute_polygon_iou(*corners) > threshold])
    return torch.cat(chunks, 1)


def _expand_ranges(starts: Tensor, ends: Tensor, chunk_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Chunks of all (i, j) with `starts[i]` ≤ j < `ends[i]`."""
    pair_counts = (ends - starts).clamp(min=0)
    pair_ends = pair_counts.cumsum(0)
    shifts = starts - (pair_ends - pair_counts)  # from a pair's index to its j
    pair_count = int(pair_counts.sum())
    for start in range(0, pair_count, chunk_size):
        end = min(start + chunk_size, pair_count)
        chunk_counts = pair_ends.clamp(start, end) - (pair_ends - pair_counts).clamp(start, end)
        rows = torch.repeat_interleave(chunk_counts, output_size=end - start)
        yield rows, torch.arange(start, end, device=starts.device) + shifts.take(rows)


def _compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """(N,) from two (N, 4), rounded as in torchvision's NMS: `BoxPairs.iou` adds an epsilon."""
    extents = torch.minimum(first[:, 2:], second[:, 2:]) - torch.maximum(first[:, :2], second[:, :2])
    intersection = compute_area(extents.clamp_(min=0))
    return intersection / (
        compute_area(first[:, 2:] - first[:, :2]) + compute_area(second[:, 2:] - second[:, :2]) - intersection
    )
