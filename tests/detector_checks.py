"""Checks that apply to every assembled detector."""

import torch
from torch import nn

from nadirlab.models.contract_checks import verify_detector


def randomize_batch_norms(model):
    """A new batch norm is the identity, which would hide an error in its fusion."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.uniform_(module.weight, 0.5, 1)
            nn.init.normal_(module.bias, std=0.2)


def assert_trains_and_fuses(model, class_count=3):
    torch.manual_seed(0)
    randomize_batch_norms(model)
    verify_detector(model, class_count)  # raises unless every parameter gets a finite gradient
    # In float32, a deep random network amplifies rounding until it hides real errors.
    model = model.double().eval()
    images = torch.rand(1, 3, 64, 96).double()
    with torch.no_grad():
        boxes, scores = model(images)
        fused_boxes, fused_scores = model.copy_for_inference()(images)
    torch.testing.assert_close(fused_boxes, boxes, atol=1e-3, rtol=1e-5)
    torch.testing.assert_close(fused_scores, scores, atol=1e-7, rtol=1e-4)
