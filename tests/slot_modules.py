"""Modules as a user would write them for the slots."""

import torch
from torch import nn

from nadirlab.blocks import Conv


class Block(nn.Sequential):
    def __init__(self, in_channels, out_channels, depth):
        super().__init__(Conv(in_channels, out_channels), *(Conv(out_channels, out_channels, 3) for _ in range(depth)))


class Upsampler(nn.ConvTranspose2d):
    def __init__(self, channels):
        super().__init__(channels, channels, 2, 2)


class FirstInputs(nn.Module):
    """A fusion whose width is not the sum of its inputs'."""

    def __init__(self, in_channels):
        super().__init__()

    def forward(self, maps):
        return torch.cat([x[:, :7] for x in maps], 1)


class ChannelPReLU(nn.PReLU):
    def __init__(self, channels):
        super().__init__(channels)


class SplitGate(nn.Module):
    def __init__(self, channels, parts):
        super().__init__()
        self.gate = nn.Conv2d(channels, channels, 1, groups=parts)

    def forward(self, x):
        return x * self.gate(x).sigmoid()


class Unchanged(nn.Identity):
    """Takes any arguments, and so breaks every contract that changes the shape."""


class KernelThird(nn.Conv2d):
    def __init__(self, c1, c2, k=3):
        super().__init__(c1, c2, k, padding=k // 2)


class TwoInputs(nn.Identity):
    def forward(self, first, second):
        return first + second
