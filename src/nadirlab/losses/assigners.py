"""Assigners: each selects every box's positives among its candidates. `losses.assignment` defines the contract.

Two attributes are optional. With `radius`, an anchor-free head lists as candidates the cells within that many strides
of a box's center, instead of those inside the box. `max_positives` bounds the number that one box selects.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nadirlab.boxes.geometry import get_centers, get_sizes, is_oriented
from nadirlab.errors import ConfigError
from nadirlab.losses.assignment import Assignment, Candidates, compute_overlaps
from nadirlab.losses.oriented import GaussianPairs
from nadirlab.structures import LEVELS

OUTSIDE_COST = 1e3  # SimOTA's; above any other cost, and low enough for float32 to keep their order


class TaskAligned(nn.Module):
    """TOOD (Feng et al. 2021, eq. 9): the `top_k` candidates by score^alpha · CIoU^beta, as in YOLOv8."""

    def __init__(self, top_k: int = 10, alpha: float = 0.5, beta: float = 6) -> None:
        super().__init__()
        _check_arguments(top_k, allows_zero=True, alpha=alpha, beta=beta)
        self.top_k = self.max_positives = top_k
        self.alpha, self.beta = alpha, beta

    def forward(self, candidates: Candidates) -> Assignment:
        ious = compute_overlaps(candidates.predicted_boxes, candidates.true_boxes, complete=True)
        ious = ious.clamp(min=candidates.min_iou)
        alignments = candidates.scores**self.alpha * ious**self.beta
        return Assignment(candidates.compute_ranks(alignments) < self.top_k, ious, ious, alignments)


class Atss(nn.Module):
    """ATSS (Zhang et al. 2020, algorithm 1).

    Of the `top_k` priors nearest to a box at each level, those inside it whose IoU reaches their mean plus their
    standard deviation. With `keep_tiny`, a box always selects the best of them.
    """

    anchor_free_arguments = ("prior_scale",)

    def __init__(self, top_k: int = 9, prior_scale: float = 8) -> None:
        super().__init__()
        _check_arguments(top_k, prior_scale=prior_scale)
        self.top_k, self.prior_scale = top_k, prior_scale
        self.radius, self.max_positives = _compute_search_radius(top_k), top_k * len(LEVELS)

    def forward(self, candidates: Candidates) -> Assignment:
        distances = candidates.center_offsets.square().sum(1)
        is_near = candidates.compute_ranks(-distances, per_level=True) < self.top_k
        ious = compute_overlaps(candidates.build_priors(self.prior_scale), candidates.true_boxes) * is_near
        counts = candidates.sum_by_box(is_near)
        means = candidates.sum_by_box(ious) / counts.clamp(min=1)
        variances = candidates.sum_by_box((ious - means).square() * is_near) / (counts - 1).clamp(min=1)
        # Priors that all contain the box have one IoU, up to rounding.
        selected = is_near & candidates.is_inside & (ious >= (means + variances.sqrt()) * (1 - 1e-4))
        if candidates.keep_tiny:
            selected |= candidates.compute_ranks(ious + candidates.is_inside + 2 * is_near) == 0
        return Assignment(selected, torch.where(selected, ious, -1))


class SimOta(nn.Module):
    """SimOTA (Ge et al. 2021): the k candidates of lowest cost, where k is the sum of a box's `top_k` IoUs."""

    anchor_free_arguments = ("radius",)

    def __init__(self, top_k: int = 10, radius: float = 2.5, iou_weight: float = 3) -> None:
        super().__init__()
        _check_arguments(top_k, radius=radius, iou_weight=iou_weight)
        self.top_k = self.max_positives = top_k
        self.radius, self.iou_weight = radius, iou_weight

    def forward(self, candidates: Candidates) -> Assignment:
        ious = candidates.ious
        class_costs = compute_class_costs(candidates.class_scores).gather(1, candidates.labels[:, None])[:, 0]
        costs = class_costs - self.iou_weight * (ious + 1e-8).log() + OUTSIDE_COST * ~candidates.is_inside
        dynamic_k = candidates.sum_by_box(ious * (candidates.compute_ranks(ious) < self.top_k)).floor().clamp(min=1)
        return Assignment(candidates.compute_ranks(-costs) < dynamic_k, -costs)


class NwdRanking(nn.Module):
    """NWD-RKA (Xu et al. 2022): the `top_k` priors by normalized Wasserstein distance, which needs no overlap.

    The paper's class target is 1. Here it is the NWD of the prediction, with `scale` in input pixels, since the heads'
    scores estimate the box's quality.
    """

    anchor_free_arguments = ("prior_scale", "scale")

    def __init__(self, top_k: int = 2, prior_scale: float = 4, scale: float = 12.8) -> None:
        super().__init__()
        _check_arguments(top_k, prior_scale=prior_scale, scale=scale)
        self.top_k = self.max_positives = top_k
        self.prior_scale, self.scale, self.radius = prior_scale, scale, _compute_search_radius(top_k)

    def forward(self, candidates: Candidates) -> Assignment:
        distances = _compute_wasserstein_distances(candidates.build_priors(self.prior_scale), candidates.true_boxes)
        selected = candidates.compute_ranks(-distances) < self.top_k
        errors = _compute_wasserstein_distances(candidates.predicted_boxes, candidates.true_boxes)
        # NWD vanishes for a large box, whose errors are many times `scale`.
        overlaps = torch.maximum((-errors / self.scale).exp(), candidates.ious)
        return Assignment(selected, torch.where(selected, -distances, -torch.inf), overlaps)


def compute_class_costs(probabilities: Tensor) -> Tensor:
    """(N, classes): the binary cross-entropy of each row against each one-hot class."""
    probabilities = probabilities.clamp(1e-7, 1 - 1e-7)
    # That against all zeros, with one term swapped.
    return -(-probabilities).log1p().sum(1, keepdim=True) - probabilities.logit()


def _compute_wasserstein_distances(a: Tensor, b: Tensor) -> Tensor:
    if not is_oriented(a):
        a, b = (F.pad(torch.cat([get_centers(boxes), get_sizes(boxes)], 1), (0, 1)) for boxes in (a, b))
    return GaussianPairs(a, b, 4).wasserstein_distance


def _compute_search_radius(cell_count: int) -> float:
    """The radius, in strides, that holds the `cell_count` cells nearest to a point, even in a corner of the image."""
    return math.sqrt(cell_count) + 1


def _check_arguments(top_k: int, allows_zero: bool = False, **numbers: float) -> None:
    if type(top_k) is not int or top_k < 1:
        raise ConfigError(f"assigner.top_k={top_k}: expected an integer of at least 1")
    for name, value in numbers.items():
        if type(value) not in (int, float) or not 0 <= value < math.inf or not (value or allows_zero):
            raise ConfigError(
                f"assigner.{name}={value}: expected a number {'of at least' if allows_zero else 'above'} 0"
            )
