"""The contract between a head and its assigner, on a list of candidate (box, slot) pairs.

A slot is one prediction: a cell, or an anchor of a cell. Every operation here has static shapes.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nadirlab.boxes.geometry import get_centers, get_sizes, is_oriented, rotate_vectors
from nadirlab.boxes.iou import BoxPairs
from nadirlab.errors import ConfigError
from nadirlab.losses.anchor_points import Grid
from nadirlab.losses.oriented import GaussianPairs
from nadirlab.losses.padding import make_sort_key, select_indices
from nadirlab.structures import Targets

TINY_MIN_IOU = 1e-3
MIN_KEY = -(2**63)


def compute_overlaps(a: Tensor, b: Tensor, complete: bool = False) -> Tensor:
    """ProbIoU of oriented boxes. IoU of axis-aligned ones, or with `complete` CIoU, which can be negative."""
    if is_oriented(a):
        return (1 - GaussianPairs(a, b, 12).hellinger_distance).clamp(min=0)
    pairs = BoxPairs(a, b)
    return pairs.ciou if complete else pairs.iou


def compute_min_span(boxes: Tensor, grid: Grid, keep_tiny: bool) -> float:
    """The side, in input pixels, to which `keep_tiny` grows a box so that it holds a cell center wherever it lies.

    It does not shrink when P2 is added.
    """
    if not keep_tiny:
        return 0.0
    return max(grid.shapes[0][0], 8) * (math.sqrt(2) if is_oriented(boxes) else 1) + 0.01


@dataclass(frozen=True)
class Candidates:
    """K pairs, ordered by box and then by level, with any padding last. Lengths are in input pixels."""

    box_indices: Tensor  # (K,), into the targets
    cells: Tensor  # (K,), into the grid
    slots: Tensor  # (K,), into the rows of `slot_logits`
    valid: Tensor  # (K,), false for padding
    predicted_boxes: Tensor  # (K, 4 or 5)
    slot_logits: Tensor  # (slots of the whole batch, classes)
    targets: Targets
    grid: Grid
    keep_tiny: bool
    # Anchor heads only.
    anchor_sizes: Tensor | None = None  # (K, 2)
    objectness: Tensor | None = None  # (K,), probabilities

    @cached_property
    def true_boxes(self) -> Tensor:
        return self.targets.boxes[self.box_indices]

    @cached_property
    def labels(self) -> Tensor:
        return self.targets.labels[self.box_indices]

    @cached_property
    def centers(self) -> Tensor:
        """(K, 2): the cells' centers."""
        return self.grid.centers[self.cells]

    @cached_property
    def strides(self) -> Tensor:
        return self.grid.get_cell_strides(self.cells)

    @cached_property
    def scores(self) -> Tensor:
        """(K,): the predicted probability of the box's class. With objectness, the geometric mean of the two."""
        scores = self.slot_logits[self.slots, self.labels].sigmoid()
        return scores if self.objectness is None else (scores * self.objectness).sqrt()

    @cached_property
    def class_scores(self) -> Tensor:
        """(K, classes): as `scores`, for every class."""
        scores = self.slot_logits[self.slots].sigmoid()
        return scores if self.objectness is None else (scores * self.objectness[:, None]).sqrt()

    @property
    def min_iou(self) -> float:
        return TINY_MIN_IOU if self.keep_tiny else 0.0

    @cached_property
    def ious(self) -> Tensor:
        """(K,): IoU, or ProbIoU, of the predicted and the true box."""
        return compute_overlaps(self.predicted_boxes, self.true_boxes).clamp(min=self.min_iou)

    @cached_property
    def center_offsets(self) -> Tensor:
        """(K, 2): from the box's center to the cell's, along the box's axes."""
        offsets = self.centers - get_centers(self.true_boxes)
        return rotate_vectors(offsets, -self.true_boxes[:, 4]) if is_oriented(self.true_boxes) else offsets

    @cached_property
    def is_inside(self) -> Tensor:
        """(K,): whether the cell's center lies in the box, which `keep_tiny` may have grown."""
        sizes = get_sizes(self.true_boxes).clamp(min=compute_min_span(self.true_boxes, self.grid, self.keep_tiny))
        return (self.center_offsets.abs() <= sizes / 2).all(1)

    def build_priors(self, scale: float) -> Tensor:
        """The anchors as boxes at the true angle. Without anchors, squares of `scale` strides."""
        sizes = scale * self.strides[:, None].expand(-1, 2) if self.anchor_sizes is None else self.anchor_sizes
        if is_oriented(self.true_boxes):
            return torch.cat([self.centers, sizes, self.true_boxes[:, 4:]], 1)
        return torch.cat([self.centers - sizes / 2, self.centers + sizes / 2], 1)

    def compute_ranks(self, values: Tensor, per_level: bool = False) -> Tensor:
        """(K,): each candidate's position among its box's, from 0, by descending `values`. Ties go to the first."""
        groups, group_count = self.box_indices, len(self.targets.boxes)
        if per_level:
            level_count = len(self.grid.shapes)
            groups, group_count = groups * level_count + self.grid.levels[self.cells], group_count * level_count
        groups = torch.where(self.valid, groups, group_count)
        order = (groups * 2**32 - make_sort_key(values.float())).argsort(stable=True)
        positions = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return positions - torch.searchsorted(groups, groups)

    def sum_by_box(self, values: Tensor) -> Tensor:
        """(K,): the sum of `values` (K,) over the candidates of the same box."""
        values = torch.where(self.valid, values.float(), 0)
        return values.new_zeros(len(self.targets.boxes)).scatter_add_(0, self.box_indices, values)[self.box_indices]


class Assignment(NamedTuple):
    """An assigner's result. Each field is (K,).

    A positive's class target is its box's best overlap, times its alignment relative to its box's best.
    """

    selected: Tensor  # bool
    priorities: Tensor  # a slot that several boxes select goes to its candidate with the highest
    overlaps: Tensor | None = None  # in 0–1; by default `Candidates.ious`
    alignments: Tensor | None = None  # at least 0; by default the overlaps


@dataclass(frozen=True)
class Positives:
    """The slots assigned to ground-truth boxes. Each field is (P,)."""

    candidates: Tensor  # index into the candidates
    boxes: Tensor  # index into the targets
    cells: Tensor
    target_scores: Tensor  # the class target, and the weight of the box terms; 0 for padding
    valid: Tensor


def select_positives(assigner: nn.Module, candidates: Candidates, one_to_one: bool = False) -> Positives:
    """Run `assigner`, and leave each slot one box. With `one_to_one`, each box keeps only its best-aligned slot."""
    selected, priorities, overlaps, alignments = _run_assigner(assigner, candidates)
    overlaps = candidates.ious if overlaps is None else overlaps
    alignments = overlaps if alignments is None else alignments
    slots, valid, targets = candidates.slots, candidates.valid, candidates.targets
    slot_count, box_count = len(candidates.slot_logits), len(targets.boxes)
    selected = selected & valid
    is_contested = slots.new_zeros(slot_count).scatter_add_(0, slots, selected.long())[slots] > 1
    kept = torch.where(is_contested, _find_group_best(slots, priorities, valid, slot_count), selected)
    if one_to_one:
        kept = _find_group_best(candidates.box_indices, alignments, kept, box_count)

    capacity = targets.candidate_capacity
    if capacity and (max_positives := 1 if one_to_one else getattr(assigner, "max_positives", None)):
        capacity = min(capacity, max_positives * box_count)
    indices, valid = select_indices(kept, capacity)
    boxes, overlaps, alignments = (
        candidates.box_indices[indices],
        overlaps[indices] * valid,
        alignments[indices] * valid,
    )
    best_overlaps = _compute_group_max(boxes, overlaps, box_count)
    best_alignments = _compute_group_max(boxes, alignments, box_count)
    target_scores = alignments / (best_alignments + (1e-36 if candidates.keep_tiny else 1e-9)) * best_overlaps
    return Positives(indices, boxes, candidates.cells[indices], target_scores, valid)


def _run_assigner(assigner: nn.Module, candidates: Candidates) -> Assignment:
    result = assigner(candidates)
    if not (
        isinstance(result, Assignment)
        and all(field is None or field.shape == candidates.valid.shape for field in result)
        and result.selected.dtype == torch.bool
    ):
        raise ConfigError(
            f"the assigner {type(assigner).__name__} must return nadirlab.losses.Assignment(selected, priorities), "
            "with one value for each candidate in every field, and with `selected` boolean"
        )
    return result


def _compute_group_max(groups: Tensor, values: Tensor, group_count: int) -> Tensor:
    """For each value, the maximum of its group."""
    return values.new_zeros(group_count).scatter_reduce_(0, groups, values, "amax", include_self=False)[groups]


def _find_group_best(groups: Tensor, values: Tensor, mask: Tensor, group_count: int) -> Tensor:
    """Whether each entry has the highest value among its group's entries in `mask`. Ties go to the first."""
    keys = make_sort_key(values.float()) * 2**32 + torch.arange(len(values), 0, -1, device=values.device)
    keys = torch.where(mask, keys, MIN_KEY)
    return mask & (_compute_group_max(groups, keys, group_count) == keys)
