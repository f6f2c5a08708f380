"""Convolutions with their norm and activation, and their fusion for inference."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval


def build_batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


class Conv(nn.Module):
    """Convolution, batch norm, SiLU. The output is the input's size over `stride`."""

    def __init__(
        self, channels: int, out: int, kernel: int = 1, stride: int = 1, groups: int = 1, activate: bool = True
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, out, kernel, stride, (kernel - 1) // 2, groups=groups, bias=False)
        self.norm: nn.Module = build_batch_norm(out)
        # Not in place until fused: autograd would copy the input to keep it for the backward pass.
        self.act: nn.Module = nn.SiLU() if activate else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.norm(self.conv(x)))

    def fused(self) -> "Conv":
        """Fuse the norm into the convolution, in place."""
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()
            _make_in_place(self.act)
        return self


class RepConv(nn.Module):
    """A 3×3 and a 1×1 branch in training, one 3×3 once fused (Ding et al. 2021, with no identity branch)."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.wide = Conv(channels, out_channels, 3, activate=False)
        self.point = Conv(channels, out_channels, 1, activate=False)
        self.act = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.wide(x) + self.point(x))

    def fused(self) -> Conv:
        wide, point = self.wide.fused(), self.point.fused()
        assert wide.conv.bias is not None and point.conv.bias is not None
        wide.conv.weight.data += F.pad(point.conv.weight.data, [1, 1, 1, 1])
        wide.conv.bias.data += point.conv.bias.data
        wide.act = _make_in_place(self.act)
        return wide


def _make_in_place(activation: nn.Module) -> nn.Module:
    if isinstance(activation, nn.SiLU | nn.ReLU | nn.LeakyReLU | nn.Mish | nn.Hardswish):
        activation.inplace = True
    return activation


def fuse_modules(module: nn.Module) -> nn.Module:
    """Replace, in place and from the leaves up, each module that has a `fused()` method by its result."""
    for name, child in module.named_children():
        setattr(module, name, fuse_modules(child))
    return module.fused() if hasattr(module, "fused") else module  # type: ignore[operator]
