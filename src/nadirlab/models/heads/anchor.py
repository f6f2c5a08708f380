"""The anchor heads of YOLOv3-tiny, v5 and v7."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nadirlab.losses.anchor import (
    AnchorGains,
    AnchorLogits,
    Matches,
    compute_anchor_loss,
    count_anchor_matches,
    filter_matches,
    match_anchors,
)
from nadirlab.losses.anchor_points import flatten_feature_maps
from nadirlab.losses.simota import assign_simota
from nadirlab.models.heads.layers import LevelBranches, count_cells_at_640
from nadirlab.structures import BoxLoss, CandidateCounter, Channels, Features, Targets

Anchors = dict[str, Sequence[tuple[int, int]]]
AnchorMaps = Features | tuple[Features, Features]
"""The outputs, or for oriented boxes the outputs and the angles."""


class AnchorHead(nn.Module):
    """YOLOv5's head: one 1×1 convolution per level, which predicts box, objectness and classes for each anchor.

    If it is `oriented`, a second one predicts an angle for each anchor, and the anchors are (long, short) sides.
    """

    anchors: Tensor  # (L, A, 2), input pixels

    def __init__(
        self,
        channels: Channels,
        classes: int,
        anchors: Anchors,
        gains: AnchorGains,
        keep_tiny: bool,
        *,
        oriented: bool = False,
        assigner: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.class_count, self.gains, self.keep_tiny, self.assigner = classes, gains, keep_tiny, assigner
        self.register_buffer("anchors", torch.tensor([anchors[level] for level in channels], dtype=torch.float32))
        anchor_count = self.anchors.shape[1]
        self.outputs = LevelBranches(
            channels, lambda width: self._build_output_layer(width, anchor_count * (5 + classes))
        )
        self.angles = LevelBranches(channels, lambda width: nn.Conv2d(width, anchor_count, 1)) if oriented else None
        if oriented:
            _sort_anchor_sides(self)
            # Axis-aligned weights bring tall anchors.
            self.register_load_state_dict_post_hook(_sort_anchor_sides)

    def _build_output_layer(self, channels: int, out_channels: int) -> nn.Module:
        return nn.Conv2d(channels, out_channels, 1)

    def reset_parameters(self) -> None:
        """Set the biases to a prior of 8 objects per 640 px image, with uniform class probabilities."""
        for level, output in self.outputs.items():
            bias = output.get_parameter("bias").data.view(-1, 5 + self.class_count)
            bias[:, 4] += math.log(8 / count_cells_at_640(level))
            bias[:, 5:] += math.log(0.6 / (self.class_count - 0.99999))

    def forward(self, features: Features) -> AnchorMaps:
        outputs = self.outputs(features)
        return outputs if self.angles is None else (outputs, self.angles(features))

    def flatten_logits(self, raw: AnchorMaps) -> AnchorLogits:
        output_maps, angle_maps = raw if isinstance(raw, tuple) else (raw, None)
        outputs, grid = flatten_feature_maps(output_maps)
        angles = None if angle_maps is None else flatten_feature_maps(angle_maps)[0][..., None]
        return AnchorLogits(outputs.unflatten(2, (-1, 5 + self.class_count)), angles, grid, self.anchors)

    def decode(self, raw: AnchorMaps) -> tuple[Tensor, Tensor]:
        logits = self.flatten_logits(raw)
        scores = logits.outputs[..., 4:5].sigmoid() * logits.outputs[..., 5:].sigmoid()
        return logits.decode_boxes().flatten(1, 2), scores.flatten(1, 2)

    def assign_targets(self, logits: AnchorLogits, targets: Targets) -> Matches:
        pool = match_anchors(targets, logits.grid, self.anchors, self.keep_tiny)
        return pool if self.assigner is None else filter_matches(logits, targets, pool, self.assigner, self.keep_tiny)

    def build_candidate_counter(self) -> CandidateCounter:
        anchors = self.anchors.cpu()
        return lambda boxes, width, height: count_anchor_matches(boxes, anchors, self.keep_tiny)

    def loss(self, raw: AnchorMaps, targets: Targets, box_loss: BoxLoss) -> dict[str, Tensor]:
        logits = self.flatten_logits(raw)
        return compute_anchor_loss(logits, targets, self.assign_targets(logits, targets), box_loss, self.gains)


def _sort_anchor_sides(head: AnchorHead, *_: Any) -> None:
    head.anchors.copy_(head.anchors.sort(descending=True).values)


class ImplicitConv(nn.Conv2d):
    """YOLOv7's output layer, scale · (W(x + shift) + bias), which fuses into a plain 1×1 convolution."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__(channels, out_channels, 1)
        self.shift = nn.Parameter(torch.zeros(1, channels, 1, 1))
        self.scale = nn.Parameter(torch.ones(1, out_channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * super().forward(x + self.shift)

    @torch.no_grad()
    def fused(self) -> nn.Conv2d:
        conv = nn.Conv2d(self.in_channels, self.out_channels, 1, device=self.weight.device)
        conv.weight = nn.Parameter(self.weight * self.scale.transpose(0, 1))
        conv.bias = nn.Parameter(self(torch.zeros_like(self.shift)).flatten())
        return conv


class ImplicitHead(AnchorHead):
    """YOLOv7's head: implicit output layers, and anchor matches filtered by SimOTA."""

    def _build_output_layer(self, channels: int, out_channels: int) -> nn.Module:
        return ImplicitConv(channels, out_channels)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for output in self.outputs.values():
            nn.init.normal_(output.get_parameter("shift"), 0, 0.02)
            nn.init.normal_(output.get_parameter("scale"), 1, 0.02)

    def assign_targets(self, logits: AnchorLogits, targets: Targets) -> Matches:
        matches = super().assign_targets(logits, targets)
        return assign_simota(logits, targets, matches) if self.assigner is None else matches
