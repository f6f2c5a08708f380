"""Switchable atrous convolution (Qiao et al. 2021, DetectoRS), as SED-YOLO uses it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nadirlab.blocks.conv import build_batch_norm


class SAC(nn.Module):
    """Blends one 3×3 kernel at rate 1 with the same kernel, plus a learned difference, at `rate`. Keeps the shape.

    It starts as the rate-1 convolution alone. The switch has no sigmoid, as in DetectoRS.
    """

    def __init__(self, channels: int, rate: int) -> None:
        super().__init__()
        self.rate = rate
        self.pre_context = nn.Conv2d(channels, channels, 1)
        self.switch = nn.Conv2d(channels, 1, 1)
        self.conv = nn.Conv2d(channels, channels, 3, bias=False)
        self.weight_diff = nn.Parameter(torch.empty_like(self.conv.weight))
        self.post_context = nn.Conv2d(channels, channels, 1)
        self.norm = build_batch_norm(channels)
        self.act = nn.SiLU()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        contexts = [*self.pre_context.parameters(), *self.post_context.parameters()]
        for parameter in (*contexts, self.switch.weight, self.weight_diff):
            nn.init.zeros_(parameter)
        assert self.switch.bias is not None
        nn.init.ones_(self.switch.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.pre_context(x.mean((2, 3), keepdim=True))
        # The 1×1 and the average commute, and this order pools one channel instead of all.
        switch = F.avg_pool2d(F.pad(self.switch(x), [2, 2, 2, 2], mode="reflect"), 5, 1)
        variance, mean = torch.var_mean(self.conv.weight, (1, 2, 3), keepdim=True)
        weight = (self.conv.weight - mean) / (variance + 1e-5).sqrt()
        dense = F.conv2d(x, weight, padding=1)
        dilated = F.conv2d(x, weight + self.weight_diff, padding=self.rate, dilation=self.rate)
        y = torch.lerp(dilated, dense, switch.to(dense.dtype))
        return self.act(self.norm(y + self.post_context(y.mean((2, 3), keepdim=True))))
