"""Checks that an export gives the same outputs as the PyTorch detector."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nadirlab.boxes.geometry import get_sizes
from nadirlab.errors import DataError
from nadirlab.inference.export import ExportWrapper
from nadirlab.inference.runtimes import ExportedDetector
from nadirlab.models.detector import Detector

TOLERANCE = 1e-3
# An ill-conditioned detector amplifies float32 rounding errors, which differ between runtimes. That amplification is
# measured by perturbing the weights by a few units in the last place.
WEIGHT_PERTURBATION = 4 * torch.finfo(torch.float32).eps
PERTURBATION_COUNT = 4
ROUNDING_MARGIN = 4

Outputs = tuple[Tensor, Tensor]  # boxes (B, N, 4 or 5) and scores (B, N, classes)


def build_test_images(band_count: int) -> list[np.ndarray]:
    """Two uint8 batches (B, H, W, bands) of multi-scale noise, with other sizes than the traced example."""
    generator = torch.Generator().manual_seed(0)
    batches = []
    for batch_size, height, width in ((1, 256, 320), (3, 171, 90)):
        octaves = [torch.rand(batch_size, band_count, side, side, generator=generator) for side in (3, 12, 48, 200)]
        noise = torch.stack([F.interpolate(octave, (height, width)) for octave in octaves]).mean(0)
        batches.append((255 * noise).byte().permute(0, 2, 3, 1).contiguous().numpy())
    return batches


@torch.no_grad()
def check_export(exported: ExportedDetector, detector: Detector, batches: Sequence[np.ndarray]) -> float:
    """Returns the maximum error, or raises `DataError` if float32 rounding does not explain the errors.

    Errors are compared by quantile, so a few ill-conditioned outputs do not raise the tolerance of the others.
    """
    max_error = 0.0
    for pixels in map(torch.from_numpy, batches):
        try:
            actual = exported(pixels)
        except Exception as error:  # the runtimes' errors have no other common base class
            raise DataError(f"the export fails on input shape {tuple(pixels.shape)}: {error}") from error
        expected = ExportWrapper(detector)(pixels)
        if [output.shape for output in actual] != [output.shape for output in expected]:
            raise DataError(f"the export has the wrong output shape for input shape {tuple(pixels.shape)}")
        errors = _compute_sorted_errors(actual, expected)
        if not (errors <= TOLERANCE).all():
            limits = TOLERANCE + ROUNDING_MARGIN * _estimate_rounding_errors(detector, pixels, expected)
            if (failed := ~(errors <= limits)).any():  # NaN fails too
                index = torch.where(failed, errors / limits, 0).argmax()
                raise DataError(
                    f"the export differs from PyTorch by {errors[index]:.2g} where the tolerance, including this "
                    f"detector's float32 rounding error, is {limits[index]:.2g}; no file was written"
                )
        max_error = max(max_error, errors.max().item())
    return max_error


def _compute_sorted_errors(actual: Outputs, expected: Outputs) -> Tensor:
    """The sorted box errors, then the sorted score errors.

    A coordinate's error is relative to the box's longer side (at least 1 px). An angle's is in radians.
    """
    boxes, scores = expected
    box_errors = actual[0] - boxes
    box_errors[..., :4] /= get_sizes(boxes).amax(-1, keepdim=True).clamp(min=1)
    differences = box_errors, actual[1] - scores
    return torch.cat([difference.abs().flatten().sort().values for difference in differences])


def _estimate_rounding_errors(detector: Detector, pixels: Tensor, expected: Outputs) -> Tensor:
    """The maximum of `_compute_sorted_errors` over copies of `detector` with perturbed weights."""
    generator = torch.Generator().manual_seed(0)
    errors = []
    for _ in range(PERTURBATION_COUNT):
        perturbed = copy.deepcopy(detector)
        for parameter in perturbed.parameters():
            parameter.add_(WEIGHT_PERTURBATION * parameter * torch.randn(parameter.shape, generator=generator))
        errors.append(_compute_sorted_errors(ExportWrapper(perturbed)(pixels), expected))
    return torch.stack(errors).amax(0)
