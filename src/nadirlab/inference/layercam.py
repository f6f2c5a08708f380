"""LayerCAM heatmaps: the image regions where a layer's activations increase the detection scores."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nadirlab.data.imagery.image_ops import pad_image, round_up_to_stride
from nadirlab.errors import ConfigError
from nadirlab.models.detector import Detector
from nadirlab.structures import NmsConfig

DEFAULT_LAYERS = ("neck", "network.backbone", "network.model.backbone")  # of YOLO, torchvision and D-FINE
# An IoU threshold of 1 suppresses nothing, so every cell that responds to an object contributes.
CANDIDATE_NMS = NmsConfig(confidence=0.0, iou=1.0, max_detections=500)


def compute_layercam(detector: Detector, image: np.ndarray, layer: str | None = None) -> np.ndarray:
    """LayerCAM (Jiang et al. 2021) of the sum of the detection scores: (H, W) for an `image` (H, W, bands).

    Activation times gradient has the unit of a score at any scale of the layer. The result is per pixel and summed
    over the layer's levels, so the heatmaps of different detectors can share a color scale.
    """
    modules = dict(detector.named_modules())
    name = layer or next((name for name in DEFAULT_LAYERS if name in modules), "")
    if not name or name not in modules:
        suggestions = dict.fromkeys([*get_close_matches(name, modules, 3), *dict(detector.named_children())])
        raise ConfigError(f"the detector has no layer {name}; it has {', '.join(suggestions)}")
    height, width = image.shape[:2]
    pixels, (left, top) = pad_image(image, round_up_to_stride(width), round_up_to_stride(height))
    images = detector.prepare_images(torch.from_numpy(pixels)[None])

    activations: list[Tensor] = []
    hook = modules[name].register_forward_hook(lambda module, inputs, output: _record_activations(output, activations))
    with hook, torch.enable_grad():
        (detections,) = detector.eval().predict(images.requires_grad_(), CANDIDATE_NMS)
        if not activations:
            raise ConfigError(f"the layer {name} returns no feature map during inference")
        assert detections.scores is not None
        gradients = torch.autograd.grad(detections.scores.sum(), activations, materialize_grads=True)
    heatmap = images.new_zeros(pixels.shape[:2])
    for activation, gradient in zip(activations, gradients):
        cells = (activation.detach() * gradient.relu()).sum(1, keepdim=True).relu()
        heatmap += F.interpolate(cells, heatmap.shape, mode="bilinear")[0, 0] * cells.numel() / heatmap.numel()
    return heatmap[top : top + height, left : left + width].cpu().numpy()


def _record_activations(output: Any, activations: list[Tensor]) -> Any:
    """Appends each feature map to `activations`, and returns a copy that the next layer can modify in place."""
    if isinstance(output, Tensor) and output.ndim == 4 and len(output) == 1 and output.requires_grad:
        activations.append(output.clone())  # the clone's gradient excludes paths through the layer's other levels
        return activations[-1].clone()
    if isinstance(output, Mapping):
        return {key: _record_activations(value, activations) for key, value in output.items()}
    if type(output) in (list, tuple):
        return type(output)(_record_activations(value, activations) for value in output)
    return output
