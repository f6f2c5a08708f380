"""YOLOv7's filter on anchor matches (SimOTA): each box keeps the k candidates with the lowest cost."""

import torch

from nadirlab.losses.anchor import AnchorLogits, Matches
from nadirlab.losses.assigners import compute_class_costs
from nadirlab.losses.assignment import compute_overlaps
from nadirlab.losses.padding import make_sort_key, select_indices
from nadirlab.structures import Targets

TOP_K = 10
# Every box is compared with its image's whole pool, so the boxes go in chunks to bound the memory.
PAIRS_PER_CHUNK = 2**21
MAX_KEY = 2**63 - 1


@torch.no_grad()
def assign_simota(logits: AnchorLogits, targets: Targets, pool: Matches) -> Matches:
    """Dynamic-k selection (Ge et al. 2021), in which a box may take any of its image's entries in `pool`."""
    if not len(pool.boxes):
        return pool
    device, image_count = logits.outputs.device, len(logits.outputs)
    _, matched, predicted = logits.decode_matches(targets, pool)
    class_cost = compute_class_costs((matched[:, 5:].sigmoid() * matched[:, 4:5].sigmoid()).sqrt())

    pool_images, order = torch.where(pool.valid, targets.images[pool.boxes], image_count).sort(stable=True)
    starts = torch.searchsorted(pool_images, torch.arange(image_count + 1, device=device))
    pool_capacity = targets.image_candidate_capacity or int(starts.diff().max())
    offsets = torch.arange(pool_capacity, device=device)
    assignment_counts, assigned_boxes = torch.zeros_like(order), torch.zeros_like(order)
    min_cost_keys = torch.full_like(order, MAX_KEY)
    for boxes in torch.arange(len(targets.boxes), device=device)[:, None].split(
        max(PAIRS_PER_CHUNK // pool_capacity, 1)
    ):
        positions = starts[targets.images[boxes]] + offsets
        in_pool = (positions < starts[targets.images[boxes] + 1]) & targets.mask[boxes]
        entries = order[positions % len(order)]
        ious = compute_overlaps(targets.boxes[boxes], predicted[entries]) * in_pool
        cost = class_cost[entries, targets.labels[boxes]] - 3 * (ious + 1e-8).log()
        cost = cost.clamp(min=0).masked_fill(~in_pool, torch.inf)
        top_k = min(TOP_K, pool_capacity)
        dynamic_k = ious.topk(top_k).values.sum(1, keepdim=True).long().clamp(min=1)
        cost_keys = make_sort_key(cost) * 2**32
        best = (cost_keys + offsets).topk(top_k, largest=False).indices  # ties go to the first entry
        is_assigned = ((offsets[:top_k] < dynamic_k) & in_pool.gather(1, best)).long()
        assigned_entries = entries.gather(1, best).flatten()
        assignment_counts.scatter_add_(0, assigned_entries, is_assigned.flatten())
        assigned_boxes.scatter_add_(0, assigned_entries, (is_assigned * boxes).flatten())
        min_cost_keys.scatter_reduce_(0, entries.flatten(), (cost_keys + boxes).flatten(), "amin")
    # An entry assigned to several boxes goes to the one with the lowest cost.
    box_indices = torch.where(assignment_counts > 1, min_cost_keys % 2**32, assigned_boxes)
    selected, valid = select_indices(assignment_counts > 0, targets.candidate_capacity)
    return Matches(box_indices[selected], pool.cells[selected], pool.anchors[selected], valid)
