"""torchvision's SSD, Faster R-CNN and RetinaNet as comparison detectors. They start from random weights."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torchvision.models import detection

from nadirlab.errors import ConfigError
from nadirlab.models.conv_bn_fusion import fuse_batch_norms
from nadirlab.models.detector import Detector
from nadirlab.structures import PADDING_VALUE, Instances, NmsConfig, Targets


class TorchvisionDetector(Detector):
    """Adapts a torchvision model, whose class 0 is the background."""

    name: str

    def __init__(self, classes: int, bands: int = 3) -> None:
        super().__init__()
        if bands != 3:
            raise ConfigError(f"{self.name} takes 3 bands, and the data has {bands}")
        self.network = self._build_network(classes + 1)

    def _build_network(self, class_count: int) -> Any:
        raise NotImplementedError

    def _configure_nms(self, nms_config: NmsConfig) -> None:
        self.network.score_thresh = nms_config.confidence
        self.network.nms_thresh = nms_config.iou
        self.network.detections_per_img = self.network.topk_candidates = nms_config.max_detections

    def _run_network(self, images: Tensor, targets: list[dict[str, Tensor]] | None = None) -> Any:
        # Disables torchvision's resizing: the images already have their final size.
        self.network.transform.min_size = (min(images.shape[2:]),)
        self.network.transform.max_size = max(images.shape[2:])
        return self.network(list(images), targets)

    def forward(self, images: Tensor) -> Any:
        """The whole network, with a confidence threshold that no box passes, so that the final NMS is skipped."""
        return self.predict(images, NmsConfig(confidence=1.0))

    def loss(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        if targets.ignored is not None:
            images = mask_ignored_regions(images, targets.ignored, targets)
        masks = [targets.images == index for index in range(len(images))]
        return self._run_network(
            images, [{"boxes": targets.boxes[mask], "labels": targets.labels[mask] + 1} for mask in masks]
        )

    def predict(self, images: Tensor, nms_config: NmsConfig) -> list[Instances]:
        self._configure_nms(nms_config)
        detections = []
        for output in self._run_network(images):
            is_object = output["labels"] > 0  # RetinaNet scores the background like any other class
            detections.append(
                Instances(
                    output["boxes"][is_object].float(),
                    output["labels"][is_object] - 1,
                    output["scores"][is_object].float(),
                )
            )
        return detections

    def fused(self) -> Self:
        if any(isinstance(module, nn.BatchNorm2d) for module in self.modules()):
            fuse_batch_norms(self.network.backbone, torch.zeros(1, 3, 64, 64, device=next(self.parameters()).device))
        return self


def mask_ignored_regions(images: Tensor, ignored: Targets, objects: Targets) -> Tensor:
    """For losses that cannot ignore a region: fills `ignored` with the padding value, except under `objects`."""
    is_masked = torch.zeros_like(images[:, :1], dtype=torch.bool)
    for targets, value in ((ignored, True), (objects, False)):
        for image, (left, top, right, bottom) in zip(targets.images.tolist(), targets.boxes.round().int().tolist()):
            is_masked[image, :, top:bottom, left:right] = value
    return images.masked_fill(is_masked, PADDING_VALUE / 255)


class SSD(TorchvisionDetector):
    """SSD300 on VGG-16. It stretches every input to 300 × 300 px, whatever `imgsz` is."""

    name = "SSD"

    def _build_network(self, class_count: int) -> Any:
        return detection.ssd300_vgg16(num_classes=class_count, weights_backbone=None)


class FasterRCNN(TorchvisionDetector):
    """Faster R-CNN on ResNet-50 with a feature pyramid."""

    name = "Faster R-CNN"

    def _build_network(self, class_count: int) -> Any:
        return detection.fasterrcnn_resnet50_fpn(num_classes=class_count, weights_backbone=None)

    def _configure_nms(self, nms_config: NmsConfig) -> None:
        heads = self.network.roi_heads
        heads.score_thresh = nms_config.confidence
        heads.nms_thresh = nms_config.iou
        heads.detections_per_img = nms_config.max_detections


class RetinaNet(TorchvisionDetector):
    """RetinaNet on ResNet-50 with a feature pyramid."""

    name = "RetinaNet"

    def _build_network(self, class_count: int) -> Any:
        return detection.retinanet_resnet50_fpn(num_classes=class_count, weights_backbone=None)
