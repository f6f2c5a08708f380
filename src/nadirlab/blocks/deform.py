"""Modulated deformable 3×3 convolution (Zhu et al. 2019): an exportable form, and one for inference on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor


def deform_conv(x: Tensor, offsets: Tensor, masks: Tensor, weight: Tensor, stride: int = 1) -> Tensor:
    """Equal to `torchvision.ops.deform_conv2d` with padding 1.

    x is (B, C, H, W) and weight (out, C, 3, 3). offsets (B, 18, h, w) hold a row and a column shift for each tap, in
    cells of x; masks are (B, 9, h, w). Returns (B, out, h, w).
    """
    batch_size, channels, height, width = x.shape
    out_height, out_width = masks.shape[2:]
    # Half precision cannot address single cells of a large map.
    shifts = offsets.float().reshape(batch_size, 9, 2, out_height, out_width)
    taps = torch.arange(9, device=x.device)[:, None, None]
    sample_y = shifts[:, :, 0] + (torch.arange(out_height, device=x.device)[:, None] * stride + taps // 3 - 1)
    sample_x = shifts[:, :, 1] + (torch.arange(out_width, device=x.device) * stride + taps % 3 - 1)
    grid = torch.stack([(2 * sample_x + 1) / width - 1, (2 * sample_y + 1) / height - 1], -1)
    samples = F.grid_sample(
        x.float().contiguous(), grid.reshape(batch_size, 9, out_height * out_width, 2), align_corners=False
    )
    samples = samples * masks.reshape(batch_size, 1, 9, out_height * out_width)
    output = weight.flatten(1).expand(batch_size, -1, -1) @ samples.reshape(
        batch_size, channels * 9, out_height * out_width
    )
    return output.reshape(batch_size, -1, out_height, out_width)


def deform_conv_channels_last(x: Tensor, offsets: Tensor, masks: Tensor, weight: Tensor, stride: int = 1) -> Tensor:
    """`deform_conv` up to rounding, with a channels-last result.

    On a CPU, `grid_sample` gathers one channel at a time. Here a masked bilinear sample is a weighted sum of four
    cells' contiguous channels, which `embedding_bag` computes in one pass.
    """
    batch_size, channels, height, width = x.shape
    out_height, out_width = masks.shape[2:]
    # Positions outside the map are clamped into this border of zeros.
    padded = F.pad(x.float(), [1, 2, 1, 2]).permute(0, 2, 3, 1)
    padded_height, padded_width = padded.shape[1:3]
    shifts = offsets.float().permute(0, 2, 3, 1)
    taps = torch.arange(9, device=x.device)
    rows = torch.arange(out_height, device=x.device)[:, None, None] * stride + taps // 3
    columns = torch.arange(out_width, device=x.device)[:, None] * stride + taps % 3
    sample_y = (shifts[..., 0::2] + rows.float()).clamp(0, height + 1)
    sample_x = (shifts[..., 1::2] + columns.float()).clamp(0, width + 1)

    # A diverged model's NaN must reach the output through the weights, not become an index.
    top, left = sample_y.nan_to_num().int(), sample_x.nan_to_num().int()
    image_rows = torch.arange(batch_size, dtype=torch.int32, device=x.device)[:, None, None, None] * padded_height
    top_left = (image_rows + top) * padded_width + left
    indices = torch.stack([top_left + step for step in (0, 1, padded_width, padded_width + 1)], -1)
    masks = masks.float().permute(0, 2, 3, 1)
    lower, right = sample_y.frac() * masks, sample_x.frac()
    upper = masks - lower
    upper_right, lower_right = upper * right, lower * right
    weights = torch.stack([upper - upper_right, upper_right, lower - lower_right, lower_right], -1)

    samples = F.embedding_bag(
        indices.reshape(-1, 4), padded.reshape(-1, channels), per_sample_weights=weights.reshape(-1, 4), mode="sum"
    )
    samples = samples.reshape(batch_size, out_height, out_width, 9 * channels)
    return F.linear(samples.to(weight.dtype), weight.permute(0, 2, 3, 1).flatten(1)).permute(0, 3, 1, 2)
