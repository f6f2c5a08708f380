"""Box losses: matched predicted and ground-truth boxes, each (N, 4), xyxy, input pixels → (N,), unreduced."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nadirlab.boxes.iou import EPS, BoxPairs, compute_area
from nadirlab.errors import ConfigError


def iou(predicted: Tensor, true: Tensor) -> Tensor:
    return 1 - BoxPairs(predicted, true).iou


def giou(predicted: Tensor, true: Tensor) -> Tensor:
    return 1 - BoxPairs(predicted, true).giou


def diou(predicted: Tensor, true: Tensor) -> Tensor:
    return 1 - BoxPairs(predicted, true).diou


def ciou(predicted: Tensor, true: Tensor) -> Tensor:
    return 1 - BoxPairs(predicted, true).ciou


def eiou(predicted: Tensor, true: Tensor) -> Tensor:
    """DIoU plus the errors of width and height, relative to the enclosing box (Zhang et al. 2022); no focal weight."""
    pairs = BoxPairs(predicted, true)
    return 1 - pairs.diou + ((pairs.size_a - pairs.size_b).square() / (pairs.enclosing_size.square() + EPS)).sum(-1)


def siou(predicted: Tensor, true: Tensor, theta: float = 4) -> Tensor:
    """IoU with costs for angle, distance and shape (Gevorgyan 2022)."""
    pairs = BoxPairs(predicted, true)
    # The paper's 1 − 2·sin²(α − π/4) is sin 2α, which needs no arcsine and so has a gradient everywhere.
    angle = 2 * compute_area(pairs.center_offset.abs()) / (pairs.center_offset.square().sum(-1) + EPS)
    distance = 1 - torch.exp((angle[..., None] - 2) * (pairs.center_offset / (pairs.enclosing_size + EPS)).square())
    shape = (1 - torch.exp(-_compute_size_mismatch(pairs))) ** theta
    return 1 - pairs.iou + (distance + shape).sum(-1) / 2


def _compute_size_mismatch(pairs: BoxPairs) -> Tensor:
    """(N, 2): the differences of width and of height, each relative to the larger of the two."""
    return (pairs.size_a - pairs.size_b).abs() / (torch.maximum(pairs.size_a, pairs.size_b) + EPS)


INNER_IOU_BASES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    loss.__name__: loss for loss in (iou, giou, diou, ciou, eiou, siou)
}


def inner_iou(predicted: Tensor, true: Tensor, ratio: float = 0.7, base: str = "ciou") -> Tensor:
    """The loss `base`, with its IoU taken between boxes scaled by `ratio` about their centers (Zhang et al. 2023)."""
    if base not in INNER_IOU_BASES:
        raise ConfigError(f"loss.base={base}: choose from {', '.join(INNER_IOU_BASES)}")
    if ratio <= 0:
        raise ConfigError(f"loss.ratio={ratio}: it scales the boxes, so it must be positive")
    # Each corner moves toward the opposite one.
    scaled = (boxes.lerp(boxes.roll(2, -1), (1 - ratio) / 2) for boxes in (predicted, true))
    return INNER_IOU_BASES[base](predicted, true) + BoxPairs(predicted, true).iou - BoxPairs(*scaled).iou


def shape_iou(predicted: Tensor, true: Tensor, scale: float = 1, theta: float = 4) -> Tensor:
    """DIoU and SIoU's shape cost, with errors along the true box's short side weighted more (Zhang and Zhang 2023).

    The weights follow the side lengths to the power `scale`; 0 makes them equal.
    """
    pairs = BoxPairs(predicted, true)
    powers = (pairs.size_b + EPS).flip(-1) ** scale
    weights = 2 * powers / powers.sum(-1, keepdim=True)
    distance = (weights * pairs.center_offset.square()).sum(-1) / pairs.diagonal_squared
    shape = (1 - torch.exp(-weights * _compute_size_mismatch(pairs))) ** theta
    return 1 - pairs.iou + distance + shape.sum(-1) / 2


def mpdiou(predicted: Tensor, true: Tensor, image_size: tuple[int, int]) -> Tensor:
    """IoU with the squared distances of two opposite corners, over the input's squared diagonal (Ma and Xu 2023)."""
    width, height = image_size
    return iou(predicted, true) + (predicted - true).square().sum(-1) / (width**2 + height**2)


def nwd(predicted: Tensor, true: Tensor, scale: float = 12.8) -> Tensor:
    """Normalized Wasserstein distance (Wang et al. 2021). `scale` is in input pixels: AI-TOD's mean object size."""
    pairs = BoxPairs(predicted, true)
    squared = pairs.center_offset.square().sum(-1) + ((pairs.size_a - pairs.size_b) / 2).square().sum(-1)
    return 1 - torch.exp(-(squared + EPS).sqrt() / scale)


class WiseIoU(nn.Module):
    """Wise-IoU v3 (Tong et al. 2023): weights boxes of medium quality most, relative to a running mean of the loss."""

    mean: Tensor

    def __init__(self, alpha: float = 1.9, delta: float = 3, momentum: float = 0.01) -> None:
        super().__init__()
        self.alpha, self.delta, self.momentum = alpha, delta, momentum
        self.register_buffer("mean", torch.tensor(1.0))

    def forward(self, predicted: Tensor, true: Tensor, valid: Tensor | None = None) -> Tensor:
        """Only the `valid` pairs (N,) update the running mean."""
        pairs = BoxPairs(predicted, true)
        iou_loss = 1 - pairs.iou
        if self.training:
            weights = torch.ones_like(iou_loss) if valid is None else valid.to(iou_loss.dtype)
            batch_mean = (iou_loss.detach() * weights).sum() / weights.sum().clamp(min=1)
            self.mean.lerp_(batch_mean, self.momentum * weights.sum().clamp(max=1))
        outlier_degree = iou_loss.detach() / self.mean
        focusing_gain = outlier_degree / (self.delta * self.alpha ** (outlier_degree - self.delta))
        return (
            focusing_gain * torch.exp(pairs.center_offset.square().sum(-1) / pairs.diagonal_squared.detach()) * iou_loss
        )
