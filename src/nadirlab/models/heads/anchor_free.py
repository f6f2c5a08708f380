"""The anchor-free heads of YOLOv8, v9, 11 and 26."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from nadirlab.losses.anchor_points import flatten_feature_maps, get_image_grid
from nadirlab.losses.assigners import TaskAligned
from nadirlab.losses.box_coders import BIN_COUNT, BoxCoder, DirectCoder, DistributionCoder
from nadirlab.losses.task_aligned import (
    AnchorFreeGains,
    CellLogits,
    assign_cells,
    compute_anchor_free_loss,
    count_candidate_cells,
)
from nadirlab.models.heads.layers import (
    LevelBranches,
    SharedOutput,
    SharedTrunk,
    build_conv_branch,
    build_depthwise_branch,
    count_cells_at_640,
)
from nadirlab.structures import BoxLoss, CandidateCounter, Channels, Features, Targets, get_stride

CellMaps = tuple[Features, ...]
"""The sides, the scores, and for oriented boxes the angles."""

FIRST_ONE_TO_MANY_WEIGHT, LAST_ONE_TO_MANY_WEIGHT = 0.8, 0.1


class AnchorFreeHead(nn.Module):
    """At each level, a branch predicts the distances to a box's sides, and another the class scores.

    With `angle_width`, a third predicts the angle. With `shared_width`, one trunk of that width replaces the hidden
    layers of all branches and levels. A `one_to_one` head learns one cell for each box, and so needs no NMS.
    """

    coder: BoxCoder
    sides: LevelBranches | SharedOutput
    scores: LevelBranches | SharedOutput

    def __init__(
        self,
        channels: Channels,
        classes: int,
        box_width: int,
        class_width: int,
        groups: int,
        keep_tiny: bool,
        *,
        depthwise: bool = False,
        angle_width: int | None = None,
        shared_width: int | None = None,
        assigner: nn.Module | None = None,
        gains: AnchorFreeGains | None = None,
        one_to_one: bool = False,
    ) -> None:
        super().__init__()
        self.levels, self.keep_tiny, self.uses_nms = list(channels), keep_tiny, not one_to_one
        self.assigner = TaskAligned() if assigner is None else assigner
        self.gains = gains or AnchorFreeGains()
        self.trunk = SharedTrunk(channels, shared_width) if shared_width else None

        def build_branches(
            build_branch: Callable[..., nn.Module], width: int, out_channels: int, scaled: bool = False
        ) -> LevelBranches | SharedOutput:
            if shared_width:
                return SharedOutput(channels, shared_width, out_channels, scaled)
            return LevelBranches(channels, lambda in_channels: build_branch(in_channels, width, out_channels))

        build_box_branch = partial(build_conv_branch, groups=groups)
        self.sides = build_branches(build_box_branch, box_width, self.coder.channel_count, scaled=True)
        self.scores = build_branches(build_depthwise_branch if depthwise else build_conv_branch, class_width, classes)
        self.angles = build_branches(build_conv_branch, angle_width, 1) if angle_width else None

    def get_initial_side_bias(self) -> Tensor:
        raise NotImplementedError

    def reset_parameters(self) -> None:
        """Set the biases to a prior of 5 objects per 640 px image."""
        for bias in self.sides.get_output_biases().values():
            bias.copy_(self.get_initial_side_bias())
        for level, bias in self.scores.get_output_biases().items():
            bias.fill_(math.log(5 / len(bias) / count_cells_at_640(level)))

    def forward(self, features: Features) -> CellMaps:
        if self.trunk is not None:
            features = self.trunk(features)
        return tuple(branches(features) for branches in (self.sides, self.scores, self.angles) if branches is not None)

    def flatten_logits(self, raw: CellMaps) -> CellLogits:
        (sides, grid), (scores, _), *angles = map(flatten_feature_maps, raw)
        return CellLogits(sides, scores, angles[0][0] if angles else None, grid, self.coder)

    def decode(self, raw: CellMaps) -> tuple[Tensor, Tensor]:
        logits = self.flatten_logits(raw)
        return logits.decode_boxes(), logits.scores.sigmoid()

    def build_candidate_counter(self) -> CandidateCounter:
        def count_candidates(boxes: Tensor, width: int, height: int) -> Tensor:
            return count_candidate_cells(
                boxes, get_image_grid(self.levels, width, height), self.assigner, self.keep_tiny
            )

        return count_candidates

    def loss(self, raw: CellMaps, targets: Targets, box_loss: BoxLoss) -> dict[str, Tensor]:
        logits = self.flatten_logits(raw)
        positives = assign_cells(logits, targets, self.assigner, self.keep_tiny, one_to_one=not self.uses_nms)
        return compute_anchor_free_loss(logits, targets, positives, box_loss, self.gains)


class DflHead(AnchorFreeHead):
    """The head of YOLOv8, v9 and 11, which predicts each distance as a distribution."""

    coder = DistributionCoder()

    @property
    def max_box_side(self) -> int:
        """In input pixels."""
        return 2 * (BIN_COUNT - 1) * get_stride(self.levels[-1])

    def get_initial_side_bias(self) -> Tensor:
        """Initial boxes 3 cells wide with `keep_tiny`, and otherwise 15, as upstream.

        A small object's loss weight is its IoU with them, so under wide ones it may never be learned.
        """
        return 1 + (-0.5 if self.keep_tiny else 0) * torch.arange(BIN_COUNT).repeat(4)


class DistanceHead(AnchorFreeHead):
    """Either head of YOLO26, which predicts each distance directly."""

    coder = DirectCoder()

    def get_initial_side_bias(self) -> Tensor:
        """Initial boxes 2 cells wide with `keep_tiny`, and otherwise 4, as upstream; see `DflHead`."""
        return torch.tensor(1.0 if self.keep_tiny else 2.0)


class DualHead(nn.Module):
    """YOLO26's two heads, of which inference uses the first if `uses_nms`. Only the first trains the neck."""

    one_to_many_weight: Tensor

    def __init__(self, one_to_many: AnchorFreeHead, one_to_one: AnchorFreeHead, uses_nms: bool) -> None:
        super().__init__()
        self.one_to_many, self.one_to_one, self.uses_nms = one_to_many, one_to_one, uses_nms
        # A tensor, so that a captured graph reads its current value.
        self.register_buffer("one_to_many_weight", torch.tensor(FIRST_ONE_TO_MANY_WEIGHT), persistent=False)

    def reset_parameters(self) -> None:
        # Not strict: a user's assigner may have buffers.
        self.one_to_one.load_state_dict(self.one_to_many.state_dict(), strict=False)

    def set_progress(self, progress: float) -> None:
        """Shift the loss to the one-to-one head. `progress` is 0 in the first epoch and 1 in the last."""
        self.one_to_many_weight.fill_(
            FIRST_ONE_TO_MANY_WEIGHT + (LAST_ONE_TO_MANY_WEIGHT - FIRST_ONE_TO_MANY_WEIGHT) * progress
        )

    def forward(self, features: Features) -> tuple[CellMaps, CellMaps]:
        # In evaluation mode, LayerCAM needs the gradient.
        detached = {level: x.detach() for level, x in features.items()} if self.training else features
        return self.one_to_many(features), self.one_to_one(detached)

    def decode(self, raw: tuple[CellMaps, CellMaps]) -> tuple[Tensor, Tensor]:
        return self.one_to_many.decode(raw[0]) if self.uses_nms else self.one_to_one.decode(raw[1])

    def build_candidate_counter(self) -> CandidateCounter:
        count_many, count_one = self.one_to_many.build_candidate_counter(), self.one_to_one.build_candidate_counter()
        return lambda *arguments: torch.maximum(count_many(*arguments), count_one(*arguments))

    def loss(self, raw: tuple[CellMaps, CellMaps], targets: Targets, box_loss: BoxLoss) -> dict[str, Tensor]:
        many_terms = self.one_to_many.loss(raw[0], targets, box_loss)
        one_terms = self.one_to_one.loss(raw[1], targets, box_loss)
        return {name: torch.lerp(one_terms[name], term, self.one_to_many_weight) for name, term in many_terms.items()}

    def get_inference_head(self) -> AnchorFreeHead:
        return self.one_to_many if self.uses_nms else self.one_to_one
