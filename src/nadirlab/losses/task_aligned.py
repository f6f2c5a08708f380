"""The loss of the anchor-free heads: YOLOv8's task-aligned loss (Feng et al. 2021), with any assigner.

It works on a list of candidate (box, cell) pairs, so time and memory follow the area that the boxes cover.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nadirlab.boxes.geometry import get_centers, is_oriented
from nadirlab.losses.anchor_points import Grid, compute_cell_spans, compute_row_spans, mask_ignored_cells
from nadirlab.losses.assignment import Candidates, Positives, compute_min_span, select_positives
from nadirlab.losses.box_coders import BoxCoder
from nadirlab.losses.box_loss_calls import apply_box_loss
from nadirlab.losses.oriented import compute_angle_loss
from nadirlab.losses.padding import expand_counts
from nadirlab.structures import BoxLoss, Targets


@dataclass(frozen=True)
class AnchorFreeGains:
    box: float = 7.5
    classification: float = 0.5
    distance: float = 1.5
    angle: float = 1


@dataclass(frozen=True)
class CellLogits:
    """An anchor-free head's outputs, each (B, cells, channels)."""

    sides: Tensor
    scores: Tensor
    angles: Tensor | None  # None for axis-aligned boxes
    grid: Grid
    coder: BoxCoder

    def decode_boxes(self) -> Tensor:
        """(B, cells, 4 or 5)."""
        return self.coder.decode_boxes(self.sides, self.angles, slice(None), self.grid)

    def decode_slots(self, slots: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """The side logits and the boxes at `slots` (N,), the flat indices of `cells` in the batch."""
        sides = self.sides.flatten(0, 1).index_select(0, slots)
        angles = None if self.angles is None else self.angles.flatten(0, 1).index_select(0, slots)
        return sides, self.coder.decode_boxes(sides, angles, cells, self.grid)


def count_candidate_cells(boxes: Tensor, grid: Grid, assigner: nn.Module, keep_tiny: bool) -> Tensor:
    """The number of candidate cells (M,) of each box. It depends on the labels alone."""
    return _find_candidate_blocks(boxes, grid, assigner, keep_tiny)[1].sum(1)


def _find_candidate_blocks(boxes: Tensor, grid: Grid, assigner: nn.Module, keep_tiny: bool) -> tuple[Tensor, ...]:
    """Each box's candidates as rectangles: their first cells, cell counts and column counts, each (M, blocks)."""
    min_span: float | Tensor = compute_min_span(boxes, grid, keep_tiny)
    if radius := getattr(assigner, "radius", None):
        boxes, min_span = get_centers(boxes).repeat(1, 2), 2 * radius * grid.strides[:, None]
    if is_oriented(boxes):
        first_cells, counts = compute_row_spans(boxes, grid, min_span)
        return first_cells, counts, counts
    first, spans = compute_cell_spans(boxes, grid, min_span)
    return grid.starts + first[..., 1] * grid.sizes[:, 0] + first[..., 0], spans[..., 0] * spans[..., 1], spans[..., 0]


def _list_candidates(logits: CellLogits, targets: Targets, assigner: nn.Module, keep_tiny: bool) -> Candidates:
    grid = logits.grid
    first_cells, counts, column_counts = _find_candidate_blocks(targets.boxes, grid, assigner, keep_tiny)
    blocks, offsets, valid = expand_counts((counts * targets.mask[:, None]).flatten(), targets.candidate_capacity)
    first_cells, column_counts = first_cells.flatten()[blocks] * valid, column_counts.flatten()[blocks].clamp(min=1)
    cells = first_cells + offsets // column_counts * grid.sizes[grid.levels[first_cells], 0] + offsets % column_counts
    # Padding is spread over the cells, so that its atomic updates do not contend.
    cells = torch.where(valid, cells, offsets % len(grid))
    boxes = blocks // counts.shape[1]
    slots, slot_logits = targets.images[boxes] * len(grid) + cells, logits.scores.flatten(0, 1)
    if len(slots) < len(slot_logits):
        predicted = logits.decode_slots(slots, cells)[1]
    else:
        predicted = logits.decode_boxes().flatten(0, 1)[slots]
    return Candidates(boxes, cells, slots, valid, predicted, slot_logits, targets, grid, keep_tiny)


@torch.no_grad()
def assign_cells(
    logits: CellLogits, targets: Targets, assigner: nn.Module, keep_tiny: bool, one_to_one: bool = False
) -> Positives:
    """The cells that `assigner` selects for each box.

    Upstream, a box smaller than a cell may have no candidate, and one with a low IoU to every prediction has a weight
    that rounds to zero. `keep_tiny` gives every box a candidate and a weight.
    """
    return select_positives(assigner, _list_candidates(logits, targets, assigner, keep_tiny), one_to_one)


def compute_anchor_free_loss(
    logits: CellLogits, targets: Targets, positives: Positives, box_loss: BoxLoss, gains: AnchorFreeGains
) -> dict[str, Tensor]:
    """The terms with their gains, per image."""
    grid, coder, scores = logits.grid, logits.coder, logits.scores
    cells, weights, valid = positives.cells, positives.target_scores, positives.valid
    true = targets.boxes[positives.boxes]
    slots = targets.images[positives.boxes] * len(grid) + cells
    side_logits, predicted = logits.decode_slots(slots, cells)
    class_logits = scores.flatten().index_select(0, slots * scores.shape[2] + targets.labels[positives.boxes])
    background = mask_ignored_cells(F.softplus(scores), grid, targets.ignored, slots, valid)
    box_losses = apply_box_loss(box_loss, predicted, true, valid, grid.get_cell_strides(cells), grid.image_size)
    terms = {
        "box": gains.box * (weights * box_losses).sum(),
        # Binary cross-entropy is softplus(x) − target·x, so the zeros need no target tensor.
        "class": gains.classification * (background.sum() - (weights * class_logits).sum()),
        coder.term_name: gains.distance * (weights * coder.compute_loss(side_logits, true, cells, grid)).sum(),
    }
    if is_oriented(true):
        terms["angle"] = gains.angle * (weights * compute_angle_loss(predicted, true)).sum()
    normalizer = weights.sum().clamp(min=1)
    return {name: term / normalizer for name, term in terms.items()}
