"""Inputs for NMS, and a plain per-class loop over torchvision's as the reference."""

import torch
from torchvision.ops import nms

from nadirlab.structures import NmsConfig

NMS_CONFIGS = [
    NmsConfig(0.001, 0.6, 3000),
    NmsConfig(0.5, 0.5, 20),  # reaches both the candidate cap and max_detections
    NmsConfig(0.3, 0.0, 3000),
    NmsConfig(0.0, 1.0, 100),
    NmsConfig(1.0, 0.6, 3000),  # no candidates
]


def make_dense_outputs(offset=0.0):
    """Boxes (4, 600, 4) and scores (4, 600, 3), with tied scores, IoUs equal to a threshold and an empty image."""
    generator = torch.Generator().manual_seed(0)
    corners = torch.rand(4, 600, 2, generator=generator) * 120 - 20 + offset
    boxes = torch.cat([corners, corners + torch.rand(4, 600, 2, generator=generator) * 40], 2)
    scores = torch.rand(4, 600, 3, generator=generator)
    boxes[0], scores[0], scores[1] = (boxes[0] / 4).round() * 4, scores[0].round(decimals=1), 0
    return boxes, scores


def apply_per_class_nms(boxes, scores, config):
    """The (boxes, labels, scores) of one image."""
    candidates = (scores > config.confidence).nonzero().tolist()
    values = scores.tolist()
    candidates = sorted(candidates, key=lambda pair: -values[pair[0]][pair[1]])[: 10 * config.max_detections]
    cells, labels = torch.tensor(candidates, dtype=torch.long).reshape(-1, 2).T
    kept = []
    for label in range(scores.shape[1]):
        members = (labels == label).nonzero()[:, 0]
        kept += members[nms(boxes[cells[members]], -members.float(), config.iou)].tolist()
    kept = sorted(kept)[: config.max_detections]
    return boxes[cells[kept]], labels[kept], scores[cells[kept], labels[kept]]


def assert_equal_to_reference(detections, boxes, scores, config):
    for actual, image_boxes, image_scores in zip(detections, boxes, scores, strict=True):
        expected = apply_per_class_nms(image_boxes, image_scores, config)
        columns = tuple(column.cpu() for column in (actual.boxes, actual.labels, actual.scores))
        torch.testing.assert_close(columns, expected, atol=0, rtol=0)
