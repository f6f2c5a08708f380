"""The anchor loss of YOLOv5, on a list of (box, cell, anchor) matches."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nadirlab.boxes.geometry import get_centers, get_sizes, is_oriented, normalize_boxes
from nadirlab.losses.anchor_points import Grid, mask_ignored_cells
from nadirlab.losses.assignment import Candidates, compute_overlaps, select_positives
from nadirlab.losses.box_coders import decode_bounded_angles
from nadirlab.losses.box_loss_calls import apply_box_loss
from nadirlab.losses.oriented import compute_angle_loss
from nadirlab.losses.padding import select_indices
from nadirlab.structures import BoxLoss, Targets

MAX_RATIO = 4
CELLS_PER_ANCHOR = 3


@dataclass(frozen=True)
class Matches:
    """Positive (cell, anchor) assignments for each ground-truth box. Each field is (P,); a slot may repeat."""

    boxes: Tensor  # index into the targets
    cells: Tensor
    anchors: Tensor  # index within the cell's level
    valid: Tensor  # false for padding


@dataclass(frozen=True)
class AnchorGains:
    box: float
    classification: float
    objectness: tuple[float, ...]  # one per level, finest first
    angle: float = 0.007  # relative to the box gain, about as in YOLOv8


@dataclass(frozen=True)
class AnchorLogits:
    """An anchor head's outputs."""

    outputs: Tensor  # (B, cells, A, 5 + classes): box, objectness and classes
    angles: Tensor | None  # (B, cells, A, 1); None for axis-aligned boxes
    grid: Grid
    anchors: Tensor  # (L, A, 2), input pixels

    def decode_boxes(self) -> Tensor:
        """(B, cells, A, 4 or 5)."""
        grid = self.grid
        strides = grid.strides[grid.levels, None, None]
        return _decode_anchors(self.outputs, self.angles, grid.centers[:, None], strides, self.anchors[grid.levels])

    def decode_matches(self, targets: Targets, matches: Matches) -> tuple[Tensor, Tensor, Tensor]:
        """The matched slots' flat indices (P,), their outputs (P, 5 + classes) and their boxes (P, 4 or 5)."""
        grid, cells = self.grid, matches.cells
        slots = (targets.images[matches.boxes] * len(grid) + cells) * self.anchors.shape[1] + matches.anchors
        outputs = self.outputs.flatten(0, 2).index_select(0, slots)
        angles = None if self.angles is None else self.angles.flatten(0, 2).index_select(0, slots)
        strides = grid.get_cell_strides(cells)[:, None]
        return slots, outputs, _decode_anchors(outputs, angles, grid.centers[cells], strides, self.get_sizes(matches))

    def get_sizes(self, matches: Matches) -> Tensor:
        """The matched anchors' sizes (P, 2)."""
        return self.anchors[self.grid.levels[matches.cells], matches.anchors]


def _decode_anchors(outputs: Tensor, angles: Tensor | None, centers: Tensor, strides: Tensor, sizes: Tensor) -> Tensor:
    """Cell centers, strides and anchor sizes broadcast; all are in input pixels."""
    doubled = 2 * outputs[..., :4].sigmoid()
    box_centers = centers + (doubled[..., :2] - 1) * strides
    box_sizes = doubled[..., 2:].square() * sizes
    if angles is not None:
        return torch.cat([box_centers, box_sizes, decode_bounded_angles(angles)], -1)
    half_sizes = box_sizes / 2
    return torch.cat([box_centers - half_sizes, box_centers + half_sizes], -1)


def compute_anchor_ratio(sizes: Tensor, anchors: Tensor) -> Tensor:
    """The larger of the width and height ratios, at least 1: (M, 2) and (A, 2) → (M, A)."""
    ratio = sizes[:, None] / anchors
    return torch.maximum(ratio, 1 / ratio).amax(-1)


def _find_fitting_anchors(boxes: Tensor, anchors: Tensor, keep_tiny: bool) -> Tensor:
    """(M, L, A), for anchors (L, A, 2). With `keep_tiny`, a box that no anchor fits takes the one that fits best."""
    ratios = compute_anchor_ratio(get_sizes(normalize_boxes(boxes)), anchors.flatten(0, 1))
    fits = ratios < MAX_RATIO
    if keep_tiny:
        fits.scatter_(1, ratios.argmin(1, keepdim=True), True)
    return fits.unflatten(1, anchors.shape[:2])


def count_anchor_matches(boxes: Tensor, anchors: Tensor, keep_tiny: bool) -> Tensor:
    """An upper bound (M,) on each box's matches. It depends on the labels alone."""
    return CELLS_PER_ANCHOR * _find_fitting_anchors(boxes, anchors, keep_tiny).sum((1, 2))


def match_anchors(targets: Targets, grid: Grid, anchors: Tensor, keep_tiny: bool) -> Matches:
    """Each box takes the anchors (L, A, 2) of similar size, in its center's cell and the two nearest neighbors.

    Oriented boxes are matched by their (long, short) sides.
    """
    level_count, anchor_count, _ = anchors.shape
    fits = _find_fitting_anchors(targets.boxes, anchors, keep_tiny) & targets.mask[:, None, None]
    centers = get_centers(targets.boxes)[:, None] / grid.strides[:, None]
    center_cells = centers.long().clamp(min=0).minimum(grid.sizes - 1)
    directions = (centers - center_cells - 0.5).sign().long()
    xy = center_cells[:, :, None] + F.pad(torch.diag_embed(directions), (0, 0, 1, 0))  # (M, L, 3, 2)
    exists = ((xy >= 0) & (xy < grid.sizes[:, None])).all(-1) & F.pad(directions != 0, (1, 0), value=True)
    selected, valid = select_indices((fits[..., None] & exists[:, :, None]).flatten(), targets.candidate_capacity)
    box_levels = selected // (anchor_count * CELLS_PER_ANCHOR)
    cells = grid.get_cell_indices(box_levels % level_count, xy.flatten(0, 1)[box_levels, selected % CELLS_PER_ANCHOR])
    return Matches(box_levels // level_count, cells * valid, selected // CELLS_PER_ANCHOR % anchor_count, valid)


@torch.no_grad()
def filter_matches(
    logits: AnchorLogits, targets: Targets, pool: Matches, assigner: nn.Module, keep_tiny: bool
) -> Matches:
    """The matches that `assigner` selects. No slot outside `pool` can reach the box's center and size."""
    slots, outputs, predicted = logits.decode_matches(targets, pool)
    slot_logits = logits.outputs.flatten(0, 2)[:, 5:]
    pairs = pool.boxes, pool.cells, slots, pool.valid, predicted
    anchor_fields = logits.get_sizes(pool), outputs[:, 4].sigmoid()
    positives = select_positives(
        assigner, Candidates(*pairs, slot_logits, targets, logits.grid, keep_tiny, *anchor_fields)
    )
    return Matches(positives.boxes, positives.cells, pool.anchors[positives.candidates], positives.valid)


def compute_anchor_loss(
    anchor_logits: AnchorLogits, targets: Targets, matches: Matches, box_loss: BoxLoss, gains: AnchorGains
) -> dict[str, Tensor]:
    """The terms with their gains, per image."""
    logits, grid = anchor_logits.outputs, anchor_logits.grid
    batch_size, _, anchor_count, output_count = logits.shape
    slots, matched, predicted = anchor_logits.decode_matches(targets, matches)
    target_boxes = targets.boxes[matches.boxes]
    levels = grid.levels[matches.cells]
    valid = matches.valid
    level_counts = logits.new_zeros(len(grid.shapes)).scatter_add_(0, levels, valid.to(logits.dtype))
    weights = valid / level_counts[levels].clamp(min=1)  # each level's positives are averaged

    # A slot assigned to two boxes keeps the higher IoU; upstream keeps whichever is written last.
    ious = compute_overlaps(predicted.detach(), target_boxes, complete=True) * valid
    objectness_targets = logits.new_zeros(logits.shape[:3])
    objectness_targets.view(-1).scatter_reduce_(0, slots, ious, "amax")
    objectness = F.binary_cross_entropy_with_logits(logits[..., 4], objectness_targets, reduction="none")
    objectness = mask_ignored_cells(objectness, grid, targets.ignored, slots // anchor_count, valid)
    # Upstream's mean over slots, times (size / 640)², is this sum over the slots of a 640 px image.
    cell_gains = [
        logits.new_full((columns * rows,), gain * (stride / 640) ** 2 / anchor_count)
        for gain, (stride, columns, rows) in zip(gains.objectness, grid.shapes)
    ]

    one_hot = targets.labels[matches.boxes, None] == torch.arange(output_count - 5, device=logits.device)
    class_losses = F.binary_cross_entropy_with_logits(matched[:, 5:], one_hot.float(), reduction="none").mean(1)
    box_losses = apply_box_loss(box_loss, predicted, target_boxes, valid, grid.strides[levels], grid.image_size)
    terms = {
        "box": gains.box * (weights * box_losses).sum(),
        "objectness": (objectness.sum((0, 2)) * torch.cat(cell_gains)).sum() / batch_size,
        "class": gains.classification * (weights * class_losses).sum(),
    }
    if is_oriented(target_boxes):
        terms["angle"] = gains.angle * (weights * compute_angle_loss(predicted, target_boxes)).sum()
    return terms
