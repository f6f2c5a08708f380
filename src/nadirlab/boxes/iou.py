"""Overlap measures between matched pairs of boxes. Inputs broadcast: (..., 4), xyxy → (...)."""

import math
from functools import cached_property

import torch
from torch import Tensor

EPS = 1e-7


class BoxPairs:
    """The quantities that the IoU variants share, each computed once and only when accessed."""

    def __init__(self, a: Tensor, b: Tensor) -> None:
        self.a, self.b = a, b
        self.size_a = a[..., 2:] - a[..., :2]
        self.size_b = b[..., 2:] - b[..., :2]
        intersection = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0)
        self.union = compute_area(self.size_a) + compute_area(self.size_b) - compute_area(intersection) + EPS
        self.iou = compute_area(intersection) / self.union

    @cached_property
    def enclosing_size(self) -> Tensor:
        """(..., 2): width and height of the smallest box around both."""
        return torch.maximum(self.a[..., 2:], self.b[..., 2:]) - torch.minimum(self.a[..., :2], self.b[..., :2])

    @cached_property
    def center_offset(self) -> Tensor:
        """(..., 2): from the center of `a` to that of `b`."""
        return (self.b[..., :2] + self.b[..., 2:] - self.a[..., :2] - self.a[..., 2:]) / 2

    @cached_property
    def diagonal_squared(self) -> Tensor:
        return self.enclosing_size.square().sum(-1) + EPS

    @cached_property
    def giou(self) -> Tensor:
        """Rezatofighi et al. 2019."""
        enclosing_area = compute_area(self.enclosing_size) + EPS
        return self.iou - (enclosing_area - self.union) / enclosing_area

    @cached_property
    def diou(self) -> Tensor:
        """Zheng et al. 2020."""
        return self.iou - self.center_offset.square().sum(-1) / self.diagonal_squared

    @cached_property
    def ciou(self) -> Tensor:
        """Zheng et al. 2020. The weight of the aspect term carries no gradient."""
        aspect = (4 / math.pi**2) * (_compute_aspect_angle(self.size_a) - _compute_aspect_angle(self.size_b)).square()
        weight = (aspect / (1 - self.iou + aspect + EPS)).detach()
        return self.diou - weight * aspect


def compute_area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def _compute_aspect_angle(size: Tensor) -> Tensor:
    return torch.atan(size[..., 0] / (size[..., 1] + EPS))
