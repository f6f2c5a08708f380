"""Downsamplers, which halve a map's size, and upsamplers, which double it and keep its channels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nadirlab.blocks.conv import Conv
from nadirlab.errors import ConfigError


class SPDConv(nn.Module):
    """Moves each 2×2 patch into channels, then convolves at stride 1 (Sunkara and Luo 2022)."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.merge = Conv(4 * channels, out_channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(F.pixel_unshuffle(x, 2))


class BilinearUpsample(nn.Module):
    """Bilinear interpolation between cell centers."""

    def __init__(self, channels: int) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(x, scale_factor=2.0, mode="bilinear")


def _initialize_near_zero(conv: nn.Conv2d) -> None:
    assert conv.bias is not None
    nn.init.normal_(conv.weight, std=0.001)
    nn.init.zeros_(conv.bias)


class DySample(nn.Module):
    """Bilinear sampling at learned offsets, one pair per output pixel and channel group (Liu et al. 2023).

    This is the paper's default: linear projection, then pixel shuffle, with a static scope factor of 0.25.
    """

    def __init__(self, channels: int, groups: int = 4) -> None:
        super().__init__()
        if groups < 1 or channels % groups:
            raise ConfigError(f"upsample.groups={groups} does not divide {channels} channels; choose one that does")
        self.groups = groups
        self.offsets = nn.Conv2d(channels, 2 * groups * 4, 1)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _initialize_near_zero(self.offsets)

    def forward(self, x: Tensor) -> Tensor:
        batch_size, channels, height, width = x.shape
        # Half precision cannot address single cells of a large map.
        offsets = 0.25 * F.pixel_shuffle(self.offsets(x).float(), 2)  # in cells of x: all groups' x, then their y
        offset_x, offset_y = offsets.chunk(2, 1)
        center_x = torch.arange(2 * width, device=x.device) / 2 + 0.25
        center_y = torch.arange(2 * height, device=x.device)[:, None] / 2 + 0.25
        grid = torch.stack([(center_x + offset_x) * 2 / width - 1, (center_y + offset_y) * 2 / height - 1], -1)
        grouped = x.float().contiguous().reshape(batch_size * self.groups, channels // self.groups, height, width)
        samples = F.grid_sample(grouped, grid.flatten(0, 1), padding_mode="border", align_corners=False)
        return samples.reshape(batch_size, channels, 2 * height, 2 * width).to(
            x.dtype, memory_format=torch.channels_last
        )


class CARAFE(nn.Module):
    """Each output pixel is a predicted weighted mean of the `kernel`² cells around its source (Wang et al. 2019)."""

    def __init__(self, channels: int, kernel: int = 5, encoder_kernel: int = 3, hidden: int = 64) -> None:
        super().__init__()
        for key, size in {"kernel": kernel, "encoder_kernel": encoder_kernel}.items():
            if size < 1 or size % 2 == 0:
                raise ConfigError(f"upsample.{key}={size}: it must be positive and odd, to have a center")
        if hidden < 1:
            raise ConfigError(f"upsample.hidden={hidden}: it is a channel count, so it must be at least 1")
        self.kernel = kernel
        self.compress = nn.Conv2d(channels, hidden, 1)
        self.encoder = nn.Conv2d(hidden, 4 * kernel**2, encoder_kernel, padding=encoder_kernel // 2)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _initialize_near_zero(self.encoder)

    def forward(self, x: Tensor) -> Tensor:
        batch_size, channels, height, width = x.shape
        tap_count = self.kernel**2
        weights = self.encoder(self.compress(x)).permute(0, 2, 3, 1).reshape(-1, 4, tap_count).softmax(2)
        padded = F.pad(x, [self.kernel // 2] * 4).permute(0, 2, 3, 1)
        # One axis at a time, so that the backward pass has 2·kernel slices rather than kernel².
        rows = torch.stack([padded[:, :, shift : shift + width] for shift in range(self.kernel)], 3)
        patches = torch.stack([rows[:, shift : shift + height] for shift in range(self.kernel)], 3)
        # The four output pixels of a cell share its patch: (4, taps) @ (taps, C).
        output = (weights @ patches.reshape(-1, tap_count, channels)).reshape(batch_size, height, width, 2, 2, channels)
        return output.transpose(2, 3).reshape(batch_size, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)
