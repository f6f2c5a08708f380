"""Batched non-maximum suppression. There is no time limit, so a slow machine gives the same boxes."""

from itertools import pairwise

import torch
from torch import Tensor
from torchvision.ops import nms

from nadirlab.boxes.geometry import is_oriented, normalize_boxes
from nadirlab.boxes.sweep import find_overlapped, find_overlapping_pairs
from nadirlab.structures import Instances, NmsConfig

# NMS is quadratic, and an untrained model scores every cell above the threshold.
CANDIDATES_PER_DETECTION = 10
PREFIX_MULTIPLES = (2, 4)  # of max_detections, tried first
MIN_ITERATIONS = 4  # before the first convergence check, which synchronizes
FIRST_BLOCK_SIZE = 16  # boxes of each group


def apply_batched_nms(boxes: Tensor, scores: Tensor, config: NmsConfig) -> list[Instances]:
    """Per-class NMS of boxes (B, N, 4 or 5), with scores (B, N, classes) in 0–1. A box may yield several classes.

    Returns each image's detections on the same device, by descending score, and by cell and class among equal scores.
    Oriented boxes are normalized, and dropped if a side is not positive. With `config.iou` ≥ 1, none is suppressed.
    """
    boxes, scores = boxes.float(), scores.float()
    image_count, cell_count, class_count = scores.shape
    if is_oriented(boxes):
        scores = torch.where((boxes[..., 2:4] > 0).all(2, keepdim=True), scores, -torch.inf)
    boxes, scores = boxes.flatten(0, 1), scores.flatten()
    candidates = (scores > config.confidence).nonzero()[:, 0]
    images = candidates // (cell_count * class_count)
    # Positive floats have the order of their bit patterns, so one sort orders by image and descending score.
    candidates = candidates[(images * 2**32 - scores.detach()[candidates].view(torch.int32)).argsort(stable=True)]
    find_kept = find_kept_in_parallel if boxes.is_cuda else find_kept_by_group
    if is_oriented(boxes):
        find_kept = find_kept_by_blocks
    image_offsets = _find_offsets(images, image_count)
    candidate_counts = image_offsets.diff()
    ranks = torch.arange(len(images), device=images.device) - image_offsets[images]
    is_suppressed = torch.zeros_like(candidates, dtype=torch.bool)
    # Lower scores cannot suppress higher ones, so a prefix that fills `max_detections` is enough.
    for multiple in (*PREFIX_MULTIPLES, CANDIDATES_PER_DETECTION):
        limit = multiple * config.max_detections
        positions = ((ranks < limit) & ~is_suppressed).nonzero()[:, 0]
        prefix = candidates[positions]
        prefix_images = prefix // (cell_count * class_count)
        groups = prefix_images * class_count + prefix % class_count
        if config.iou < 1:
            kept = find_kept(boxes.detach()[prefix // class_count], groups, config.iou).nonzero()[:, 0]
        else:
            kept = torch.arange(len(prefix), device=prefix.device)
        offsets = _find_offsets(prefix_images[kept], image_count)
        if ((offsets.diff() >= config.max_detections) | (candidate_counts <= limit)).all():
            break
        is_suppressed.index_fill_(0, positions, True).index_fill_(0, positions[kept], False)
    candidates = prefix[kept]
    columns = normalize_boxes(boxes[candidates // class_count]), candidates % class_count, scores[candidates]
    return [
        Instances(*(column[start : min(end, start + config.max_detections)] for column in columns))
        for start, end in pairwise(offsets.tolist())
    ]


def _find_offsets(images: Tensor, image_count: int) -> Tensor:
    """(image_count + 1,): the start of each image in the sorted indices `images`, then their length."""
    return torch.searchsorted(images, torch.arange(image_count + 1, device=images.device))


def find_kept_by_group(boxes: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """Mask (N,) of the boxes (N, 4) that greedy NMS keeps within each of `groups` (N,). Lower indices take priority."""
    kept = torch.zeros_like(groups, dtype=torch.bool)
    sorted_groups, order = groups.sort(stable=True)
    # One call per group: offsetting the boxes for a single call is slower and costs float precision.
    for members in order.split(sorted_groups.unique_consecutive(return_counts=True)[1].tolist()):
        # The sort in `nms` is stable, so equal scores preserve the priority.
        kept[members[nms(boxes[members], boxes.new_zeros(len(members)), iou_threshold)]] = True
    return kept


def find_kept_in_parallel(boxes: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """Equal to `find_kept_by_group`, with no kernel launch or synchronization for each group. It takes either kind.

    A box is kept if no kept box of higher priority overlaps it. That rule has one fixed point, greedy NMS, and
    iterating it on all boxes at once converges within the length of the longest chain of overlaps.
    """
    kept = torch.ones_like(groups, dtype=torch.bool)
    if not len(boxes):
        return kept
    sources, targets = find_overlapping_pairs(boxes, groups, iou_threshold)
    iteration_count = MIN_ITERATIONS
    while len(sources):
        for _ in range(iteration_count):
            previous = kept
            suppressor_counts = torch.zeros_like(groups, dtype=torch.int32)
            kept = suppressor_counts.index_add_(0, targets, previous.int().index_select(0, sources)) == 0
        if torch.equal(kept, previous):
            break
        iteration_count *= 2
    return kept


def find_kept_by_blocks(boxes: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """Equal to `find_kept_in_parallel`, but without comparing most suppressed boxes with each other.

    The best boxes of each group are decided first, and those that are kept remove their duplicates from the rest.
    """
    kept = torch.zeros_like(groups, dtype=torch.bool)
    remaining = groups.argsort(stable=True)
    block_size = FIRST_BLOCK_SIZE
    while len(remaining):
        sorted_groups = groups[remaining]
        ranks = torch.arange(len(remaining), device=groups.device) - torch.searchsorted(sorted_groups, sorted_groups)
        block, remaining = remaining[ranks < block_size], remaining[ranks >= block_size]
        block = block[find_kept_in_parallel(boxes[block], groups[block], iou_threshold)]
        kept[block] = True
        if len(remaining):
            columns = boxes[remaining], groups[remaining], boxes[block], groups[block]
            remaining = remaining[~find_overlapped(*columns, iou_threshold)]
        block_size *= 2
    return kept
