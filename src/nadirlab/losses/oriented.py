"""Oriented box losses: matched predicted and ground-truth boxes, each (N, 5), input pixels → (N,), unreduced.

Each compares the boxes as Gaussians, so it is continuous where the angle wraps, and blind to the angle of a square.
"""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from nadirlab.boxes.geometry import rotate_vectors
from nadirlab.boxes.iou import EPS, compute_area

MIN_VARIANCE = 1e-6  # pixels²


class GaussianPairs:
    """Boxes (..., 5) as Gaussians with Σ = R · diag(w², h²) · Rᵀ / `divisor` + `added_variance` · I.

    The matrices are never formed: in float32, the determinant of a thin rotated box's Σ cancels to noise.
    Each quantity is instead a sum of positive terms in the boxes' own axes.
    """

    def __init__(self, a: Tensor, b: Tensor, divisor: float, added_variance: Tensor | float = 0.0) -> None:
        self.a, self.b = a, b
        self.variances_a = a[..., 2:4].square() / divisor + (added_variance + MIN_VARIANCE)
        self.variances_b = b[..., 2:4].square() / divisor + (added_variance + MIN_VARIANCE)
        self.determinant_a, self.determinant_b = compute_area(self.variances_a), compute_area(self.variances_b)
        self.center_offset = b[..., :2] - a[..., :2]
        self.sin_squared = (a[..., 4] - b[..., 4]).sin().square()
        self.parallel_product = (self.variances_a * self.variances_b).sum(-1)
        self.crossed_product = (self.variances_a * self.variances_b.flip(-1)).sum(-1)

    @cached_property
    def adjugate_trace(self) -> Tensor:
        """tr(adj(Σa) Σb)."""
        return torch.lerp(self.crossed_product, self.parallel_product, self.sin_squared)

    @cached_property
    def sum_determinant(self) -> Tensor:
        """det(Σa + Σb)."""
        return self.determinant_a + self.determinant_b + self.adjugate_trace

    @cached_property
    def mean_determinant(self) -> Tensor:
        """√(det Σa · det Σb)."""
        return self.determinant_a.sqrt() * self.determinant_b.sqrt()

    @cached_property
    def bhattacharyya_distance(self) -> Tensor:
        offset = self._weigh_offset(self.a, self.variances_a) + self._weigh_offset(self.b, self.variances_b)
        return offset / self.sum_determinant / 4 + (self.sum_determinant / self.mean_determinant / 4).log() / 2

    @cached_property
    def hellinger_distance(self) -> Tensor:
        return (EPS - (-self.bhattacharyya_distance.clamp(EPS, 100)).expm1()).sqrt()

    @cached_property
    def wasserstein_distance(self) -> Tensor:
        product_trace = torch.lerp(self.parallel_product, self.crossed_product, self.sin_squared)
        traces = (self.variances_a + self.variances_b).sum(-1)
        shape_term = traces - 2 * (product_trace + 2 * self.mean_determinant).sqrt()
        return (self.center_offset.square().sum(-1) + shape_term).clamp(min=EPS).sqrt()

    @cached_property
    def kl_divergence(self) -> Tensor:
        """KL(b ‖ a)."""
        quotient = (self._weigh_offset(self.a, self.variances_a) + self.adjugate_trace) / self.determinant_a
        return ((quotient + self.determinant_a.log() - self.determinant_b.log()) / 2 - 1).clamp(min=0)

    def _weigh_offset(self, boxes: Tensor, variances: Tensor) -> Tensor:
        """δᵀ adj(Σ) δ, for the offset δ between the centers."""
        return (rotate_vectors(self.center_offset, -boxes[..., 4]).square() * variances.flip(-1)).sum(-1)


def probiou(predicted: Tensor, true: Tensor, strides: Tensor | None = None, added_variance: float = 0.01) -> Tensor:
    """1 − ProbIoU, the Hellinger distance (Murrugarra-Llerena et al. 2021).

    `added_variance`, in cells², bounds the gradient of thin boxes. It applies if the cells' `strides` (N,) are given.
    """
    variance = 0.0 if strides is None else added_variance * strides[:, None].square()
    return GaussianPairs(predicted, true, 12, variance).hellinger_distance


def gwd(predicted: Tensor, true: Tensor) -> Tensor:
    """Gaussian Wasserstein distance (Yang et al. 2021a), relative to the boxes' size."""
    pairs = GaussianPairs(predicted, true, 4)
    return (pairs.wasserstein_distance / (2 * pairs.mean_determinant**0.25)).log1p()


def kld(predicted: Tensor, true: Tensor) -> Tensor:
    """Kullback–Leibler divergence (Yang et al. 2021b), with τ = 1 and f = ln(1 + ·)."""
    return 1 - 1 / (1 + GaussianPairs(predicted, true, 4).kl_divergence.log1p())


def kfiou(predicted: Tensor, true: Tensor) -> Tensor:
    """1 − KFIoU (Yang et al. 2023), which is at least ⅔, plus a smooth L1 loss on the centers.

    The paper encodes the centers by the anchor's size. The true box's size replaces it, since a head may have none.
    """
    pairs = GaussianPairs(predicted, true, 4)
    intersection = pairs.mean_determinant / pairs.sum_determinant.sqrt()
    overlap = intersection / (pairs.determinant_a.sqrt() + pairs.determinant_b.sqrt() - intersection)
    offsets = pairs.center_offset / (2 * pairs.determinant_b[..., None] ** 0.25)
    return 1 - overlap + F.smooth_l1_loss(offsets, torch.zeros_like(offsets), reduction="none", beta=1 / 9).sum(-1)


def compute_angle_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """sin²(2Δθ), weighted most for squares, whose angle no Gaussian has."""
    log_aspect = ((true[:, 2] + EPS) / (true[:, 3] + EPS)).log()
    return (-log_aspect.square() / 9).exp() * (2 * (predicted[:, 4] - true[:, 4])).sin().square()
