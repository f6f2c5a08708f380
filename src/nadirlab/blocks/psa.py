"""Partial self-attention (Wang et al. 2024, YOLOv10), as YOLO11 and YOLO26 use it. All blocks keep the shape."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nadirlab.blocks.conv import Conv

HEAD_WIDTH = 64


class SelfAttention(nn.Module):
    """Multi-head attention over all cells. Queries and keys are half as wide as values."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.head_count = max(channels // HEAD_WIDTH, 1)
        self.qkv = Conv(channels, 2 * channels, activate=False)
        self.position = Conv(channels, channels, 3, groups=channels, activate=False)
        self.output = Conv(channels, channels, activate=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).flatten(2).mT.unflatten(2, (self.head_count, -1)).transpose(1, 2)  # (B, heads, HW, 2d)
        queries_and_keys, values = heads.chunk(2, 3)
        queries, keys = queries_and_keys.chunk(2, 3)
        attended = F.scaled_dot_product_attention(queries, keys, values)
        return self.output(_merge_heads(attended, x) + self.position(_merge_heads(values, x)))


def _merge_heads(heads: Tensor, template: Tensor) -> Tensor:
    """(B, heads, HW, d) → (B, C, H, W), the shape of `template`, channels-last."""
    batch_size, channels, height, width = template.shape
    return heads.transpose(1, 2).reshape(batch_size, height, width, channels).permute(0, 3, 1, 2)


class PSA(nn.Module):
    """Self-attention, then a feed-forward layer, each with a shortcut."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.self_attention = SelfAttention(channels)
        self.feed_forward = nn.Sequential(Conv(channels, 2 * channels), Conv(2 * channels, channels, activate=False))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attention(x)
        return x + self.feed_forward(x)


class C2PSA(nn.Module):
    """The second half of the channels passes through `depth` PSA units, and the first bypasses them."""

    def __init__(self, channels: int, depth: int) -> None:
        super().__init__()
        half_width = channels // 2
        self.enter = Conv(channels, 2 * half_width)
        self.units = nn.Sequential(*(PSA(half_width) for _ in range(depth)))
        self.merge = Conv(2 * half_width, channels)

    def forward(self, x: Tensor) -> Tensor:
        bypass, y = self.enter(x).chunk(2, 1)
        return self.merge(torch.cat([bypass, self.units(y)], 1))
