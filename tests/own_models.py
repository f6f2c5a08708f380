"""Models as a user would write them: the two examples of docs/models.md, then some that violate the contract."""

import torch
import torch.nn.functional as F
from torch import nn

from nadirlab.blocks import C3k2, Conv
from nadirlab.models import Detector, Family, YoloV8


class C3k2Yolo(YoloV8):
    name = "C3k2-YOLO"

    def build_stage(self, level):
        return C3k2(self.widths[level], self.widths[level], self.depths[level])


class CenterCell(Detector):
    """The cell that holds an object's center predicts its class and size."""

    def __init__(self, classes, bands, width):
        super().__init__()
        self.backbone = nn.Sequential(Conv(bands, width, 3, 2), Conv(width, width, 3, 2), Conv(width, width, 3, 2))
        self.output = nn.Conv2d(width, 2 + classes, 1)

    def forward(self, images):
        raw = self.output(self.backbone(images)).permute(0, 2, 3, 1)
        y, x = torch.meshgrid(*(torch.arange(side, device=raw.device) for side in raw.shape[1:3]), indexing="ij")
        centers, sizes = 8 * torch.stack([x, y], 2) + 4, 8 * raw[..., :2].exp()
        boxes = torch.cat([centers - sizes / 2, centers + sizes / 2], 3)
        return boxes.flatten(1, 2), raw[..., 2:].sigmoid().flatten(1, 2)

    def loss(self, images, targets):
        raw = self.output(self.backbone(images)).permute(0, 2, 3, 1).float()
        x, y = ((targets.boxes[:, :2] + targets.boxes[:, 2:]) / 16).long().unbind(1)
        true_scores = torch.zeros_like(raw[..., 2:])
        true_scores[targets.images, y, x, targets.labels] = 1
        true_sizes = ((targets.boxes[:, 2:] - targets.boxes[:, :2]) / 8).log()
        return {
            "box": F.l1_loss(raw[targets.images, y, x, :2], true_sizes, reduction="sum") / len(images),
            "class": F.binary_cross_entropy_with_logits(raw[..., 2:], true_scores, reduction="sum") / len(images),
        }


class ReturnsLogits(CenterCell):
    def forward(self, images):
        boxes, scores = super().forward(images)
        return boxes, scores.logit()


class ReturnsOneTensor(CenterCell):
    def forward(self, images):
        return torch.cat(super().forward(images), 2)


class SumsItsTerms(CenterCell):
    def loss(self, images, targets):
        return sum(super().loss(images, targets).values())


class DividesByBoxCount(CenterCell):
    def loss(self, images, targets):
        return {name: term / len(targets.boxes) for name, term in super().loss(images, targets).items()}


class HasUnusedLayer(CenterCell):
    def __init__(self, classes, bands, width):
        super().__init__(classes, bands, width)
        self.size_output = nn.Conv2d(width, 2, 1, bias=False)


class PlainModule(nn.Module):
    def __init__(self, classes, bands, width):
        super().__init__()


class IncompleteFamily(Family):
    pass
