"""Reference implementations of the losses, with loops, covariance matrices and dense boxes × cells tensors."""

import itertools
import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torchvision.ops import box_convert, box_iou, complete_box_iou, complete_box_iou_loss

from nadirlab.structures import get_stride


def build_rotations(angles):
    return torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))


def build_covariances(boxes, divisor, added_variance=0):
    rotations = build_rotations(boxes[..., 4].double())
    return rotations @ torch.diag_embed(boxes[..., 2:4].double() ** 2 / divisor + added_variance) @ rotations.mT


def compute_mahalanobis(a, b, covariances):
    offsets = (a - b)[..., :2, None].double()
    return (offsets.mT @ covariances.inverse() @ offsets)[..., 0, 0]


def compute_probiou(a, b, added_variance=0):
    first, second = build_covariances(a, 12, added_variance), build_covariances(b, 12, added_variance)
    mean = (first + second) / 2
    distance = compute_mahalanobis(a, b, mean) / 8 + (mean.det() / (first.det() * second.det()).sqrt()).log() / 2
    return (1 - (1 - (-distance.clamp(1e-7, 100)).exp() + 1e-7).sqrt()).float()


def compute_oriented_losses(predicted, true):
    """Each loss by its name in `nadirlab.losses`."""
    p, g = build_covariances(predicted, 4), build_covariances(true, 4)
    offsets = (predicted - true)[:, :2].double()
    roots = torch.linalg.eigvals(p @ g).real.sqrt().sum(1)
    wasserstein = (offsets.square().sum(1) + torch.einsum("nii->n", p + g) - 2 * roots).sqrt()
    divergence = compute_mahalanobis(predicted, true, p) + torch.einsum("nii->n", p.inverse() @ g)
    divergence = (divergence + (p.det() / g.det()).log()) / 2 - 1
    intersection, *volumes = (4 * matrix.det().sqrt() for matrix in (p @ (p + g).inverse() @ g, p, g))
    errors = offsets.abs() / (true[:, 2:3] * true[:, 3:4]).sqrt()
    return {
        "probiou": 1 - compute_probiou(predicted, true),
        "gwd": (1 + wasserstein / (2 * (p.det() * g.det()) ** (1 / 8))).log(),
        "kld": 1 - 1 / (1 + (1 + divergence).log()),
        "kfiou": 1
        - intersection / (sum(volumes) - intersection)
        + torch.where(errors < 1 / 9, 4.5 * errors**2, errors - 1 / 18).sum(1),
    }


def compute_angle_loss(predicted, true):
    return math.exp(-(math.log(true[2] / true[3]) ** 2) / 9) * (2 * (predicted[4] - true[4])).sin() ** 2


def compute_iou_matrix(boxes, others, complete=False):
    if boxes.shape[1] == 5:
        return compute_probiou(boxes[:, None], others[None]).clamp(min=0)
    return (complete_box_iou if complete else box_iou)(boxes, others)


def to_oriented(boxes):
    return boxes if boxes.shape[1] == 5 else F.pad(box_convert(boxes, "xyxy", "cxcywh"), (0, 1))


def list_cells(maps):
    """The cells' centers (cells, 2) and strides (cells, 1)."""
    rows = [
        [(column + 0.5) * get_stride(level), (row + 0.5) * get_stride(level), get_stride(level)]
        for level, x in maps.items()
        for row, column in itertools.product(range(x.shape[2]), range(x.shape[3]))
    ]
    return torch.tensor(rows).split([2, 1], 1)


def find_cells_inside(boxes, centers, min_side):
    """(boxes, cells)."""
    boxes = to_oriented(boxes)
    offsets = (centers - boxes[:, None, :2]) @ build_rotations(boxes[:, 4])
    return (offsets.abs() < boxes[:, None, 2:4].clamp(min=min_side) / 2).all(-1)


def select_top(values, mask, counts):
    """Each row's `counts` highest values in `mask`."""
    ranks = values.where(mask, -torch.inf).argsort(descending=True, stable=True).argsort()
    return mask & (ranks < counts)


# An assigner takes one image's pairs, and returns (boxes, slots) matrices: selected, priority, overlap and alignment.
# `pairs.pool` is None for an anchor-free head.
def assign_task_aligned(pairs, top_k=10, alpha=0.5, beta=6):
    pool = pairs.inside if pairs.pool is None else pairs.pool
    ious = compute_iou_matrix(pairs.boxes, pairs.predicted, complete=True).clamp(min=pairs.min_iou)
    alignment = pairs.scores.T[pairs.labels] ** alpha * ious**beta
    return select_top(alignment, pool, top_k), ious.where(pool, -1), ious, alignment


def assign_atss(pairs, top_k=9, prior_scale=8):
    boxes, sizes = to_oriented(pairs.boxes), prior_scale * pairs.strides.expand(-1, 2)
    pool = torch.ones_like(pairs.inside) if pairs.pool is None else pairs.pool
    priors = torch.cat([pairs.centers, sizes if pairs.pool is None else pairs.anchors], 1)
    if pairs.boxes.shape[1] == 5:
        prior_ious = torch.stack([compute_probiou(box, F.pad(priors, (0, 1), value=box[4])) for box in boxes]).clamp(
            min=0
        )
    else:
        prior_ious = box_iou(pairs.boxes, box_convert(priors, "cxcywh", "xyxy"))
    distances = (boxes[:, None, :2] - pairs.centers).norm(dim=2)
    near = (
        sum(select_top(-distances, pool & (stride == pairs.strides.T), top_k) for stride in pairs.strides.unique()) > 0
    )
    thresholds = torch.stack([ious[mask].mean() + ious[mask].std() for ious, mask in zip(prior_ious, near)])
    selected = near & pairs.inside & (prior_ious >= thresholds[:, None])
    ious = compute_iou_matrix(pairs.boxes, pairs.predicted).clamp(min=pairs.min_iou)
    return selected, prior_ious.where(selected, -1), ious, ious


def assign_simota(pairs, top_k=10, radius=2.5):
    near = ((to_oriented(pairs.boxes)[:, None, :2] - pairs.centers).abs() < radius * pairs.strides).all(-1)
    pool = near if pairs.pool is None else pairs.pool
    ious = compute_iou_matrix(pairs.boxes, pairs.predicted).clamp(min=pairs.min_iou)
    one_hot = F.one_hot(pairs.labels, pairs.scores.shape[1]).float()[:, None]
    costs = F.binary_cross_entropy(*torch.broadcast_tensors(pairs.scores, one_hot), reduction="none").sum(-1)
    costs = costs - 3 * (ious + 1e-8).log() + 1000 * ~pairs.inside
    counts = (ious * pool).topk(top_k).values.sum(1, keepdim=True).long().clamp(min=1)
    return select_top(-costs, pool, counts), (-costs).where(pool, -torch.inf), ious, ious


def assign_nwd(pairs, top_k=2, prior_scale=4, scale=12.8):
    """For axis-aligned boxes."""
    halves = torch.tensor([1, 1, 0.5, 0.5])
    boxes, predicted = (to_oriented(x)[:, :4] * halves for x in (pairs.boxes, pairs.predicted))
    sizes = prior_scale * pairs.strides.expand(-1, 2) if pairs.pool is None else pairs.anchors
    distances = (boxes[:, None] - torch.cat([pairs.centers, sizes], 1) * halves).norm(dim=2)
    selected = select_top(-distances, torch.ones_like(pairs.inside) if pairs.pool is None else pairs.pool, top_k)
    overlaps = torch.maximum(
        (-(boxes[:, None] - predicted).norm(dim=2) / scale).exp(), box_iou(pairs.boxes, pairs.predicted)
    )
    overlaps = overlaps.clamp(min=pairs.min_iou)
    return selected, (-distances).where(selected, -torch.inf), overlaps, overlaps


def resolve_conflicts(selected, priorities):
    positive = selected.clone()
    for slot in (selected.sum(0) > 1).nonzero()[:, 0]:
        positive[:, slot] = torch.arange(len(selected)) == priorities[:, slot].argmax()
    return positive


def compute_anchor_free_loss(raw, targets, keep_tiny, assign=assign_task_aligned, one_to_one=False):
    """Four side channels are YOLO26's distances, and a third entry of `raw` has the angles."""
    centers, strides = list_cells(raw[0])
    finest_map, finest_stride = next(iter(raw[0].values())), strides.min()
    image_size = torch.tensor([finest_map.shape[3], finest_map.shape[2]] * 2) * finest_stride
    sides, scores, *angles = (torch.cat([x.flatten(2) for x in maps.values()], 2).mT for maps in raw)
    is_direct = sides.shape[2] == 4
    distances = (sides if is_direct else sides.unflatten(2, (4, 16)).softmax(-1) @ torch.arange(16.0)) * strides
    predicted = torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], -1)
    if angles:
        theta = angles[0] if is_direct else (angles[0].sigmoid() - 0.25) * math.pi
        offsets = build_rotations(theta[..., 0]) @ (distances[..., 2:] - distances[..., :2])[..., None] / 2
        predicted = torch.cat([centers + offsets[..., 0], distances[..., :2] + distances[..., 2:], theta], -1)
    min_side = keep_tiny * (max(finest_stride, 8) * (math.sqrt(2) if angles else 1) + 0.01)

    expected, box_term, distance_term, angle_term = torch.zeros_like(scores), 0, 0, 0
    for image in targets.images.unique():
        boxes, labels = targets.boxes[targets.images == image], targets.labels[targets.images == image]
        pairs = SimpleNamespace(boxes=boxes, labels=labels, centers=centers, strides=strides, pool=None)
        pairs.predicted, pairs.scores = predicted[image].detach(), scores[image].detach().sigmoid()
        pairs.inside, pairs.min_iou = find_cells_inside(boxes, centers, min_side), 1e-3 * keep_tiny
        selected, priorities, overlaps, alignment = assign(pairs)
        positive = resolve_conflicts(selected, priorities)
        if one_to_one:
            positive = select_top(alignment, positive, 1)
        for index, cell in positive.nonzero():
            box, prediction, stride, cells = boxes[index], predicted[image, cell], strides[cell], positive[index]
            weight = alignment[index, cell] / (alignment[index, cells].max() + (0 if keep_tiny else 1e-9))
            weight = expected[image, cell, labels[index]] = weight * overlaps[index, cells].max()
            if angles:
                box_term += weight * (1 - compute_probiou(prediction, box, 0.01 * stride**2))
                angle_term += weight * compute_angle_loss(prediction, box)
            else:
                box_term += weight * complete_box_iou_loss(prediction, box)
            true_distances = _compute_true_distances(box, centers[cell])
            if is_direct:
                distance_term += weight * ((distances[image, cell] - true_distances).abs() / image_size).mean()
            else:
                distance_term += weight * _compute_dfl(sides[image, cell].view(4, 16), true_distances / stride)
    class_term = F.binary_cross_entropy_with_logits(scores, expected, reduction="sum")
    terms = {"box": 7.5 * box_term, "class": 0.5 * class_term, "l1" if is_direct else "dfl": 1.5 * distance_term}
    terms |= {"angle": angle_term} if angles else {}
    return {name: term / max(expected.sum(), 1) for name, term in terms.items()}


def _compute_true_distances(box, center):
    """An oriented box must be normalized."""
    if len(box) == 4:
        return torch.cat([center - box[:2], box[2:] - center])
    offset = (center - box[:2]) @ build_rotations(box[4] + math.pi * (box[4] < -math.pi / 4))
    return torch.cat([box[2:4] / 2 + offset, box[2:4] / 2 - offset])


def _compute_dfl(logits, distances):
    distances = distances.clamp(0, 14.99)
    left_loss, right_loss = (F.cross_entropy(logits, distances.long() + k, reduction="none") for k in (0, 1))
    return (left_loss * (1 - distances.frac()) + right_loss * distances.frac()).mean()


def iterate_anchor_matches(raw, anchors, targets):
    """(box, level, anchor, row, column) for each positive."""
    boxes = to_oriented(targets.boxes)
    for (level_index, (level, x)), (index, box) in itertools.product(enumerate(raw.items()), enumerate(boxes)):
        cx, cy = (box[:2] / get_stride(level)).tolist()
        column, y = int(cx), int(cy)
        cells = [(y, column), (y, column + (1 if cx % 1 > 0.5 else -1)), (y + (1 if cy % 1 > 0.5 else -1), column)]
        for anchor_index, anchor in enumerate(anchors[level_index]):
            if all(1 / 4 < ratio < 4 for ratio in box[2:4] / anchor):
                yield from (
                    (index, level_index, anchor_index, r, c)
                    for r, c in cells
                    if 0 <= r < x.shape[2] and 0 <= c < x.shape[3]
                )


def _decode_slot(raw, anchors, targets, slot, angles=None):
    index, level_index, anchor_index, y, column = slot
    level, x = list(raw.items())[level_index]
    logits = x[targets.images[index], :, y, column].view(3, -1)[anchor_index]
    center = (2 * logits[:2].sigmoid() - 0.5 + torch.tensor([column, y])) * get_stride(level)
    size = (2 * logits[2:4].sigmoid()) ** 2 * anchors[level_index, anchor_index]
    if angles:
        angle = (angles[level][targets.images[index], anchor_index, y, column].sigmoid() - 0.25) * math.pi
        return logits, torch.cat([center, size, angle[None]])
    return logits, torch.cat([center - size / 2, center + size / 2])


def iterate_simota_matches(raw, anchors, targets):
    pool = list(iterate_anchor_matches(raw, anchors, targets))
    for image in targets.images.unique():
        entries = [slot for slot in pool if targets.images[slot[0]] == image]
        indices = (targets.images == image).nonzero()[:, 0]
        logits, predicted = map(torch.stack, zip(*(_decode_slot(raw, anchors, targets, slot) for slot in entries)))
        ious = box_iou(targets.boxes[indices], predicted)
        probabilities = (logits[:, 5:].sigmoid() * logits[:, 4:5].sigmoid()).sqrt()
        expected = (
            F.one_hot(targets.labels[indices], probabilities.shape[1]).float()[:, None].expand(-1, *probabilities.shape)
        )
        cost = F.binary_cross_entropy(probabilities.expand_as(expected), expected, reduction="none").sum(-1)
        cost = cost - 3 * (ious + 1e-8).log()
        is_assigned = torch.zeros_like(cost, dtype=torch.bool)
        for box in range(len(indices)):
            is_assigned[box, cost[box].argsort()[: max(int(ious[box].sort().values[-10:].sum()), 1)]] = True
        for entry in is_assigned.any(0).nonzero()[:, 0]:
            assigned_box = (
                cost[:, entry].argmin() if is_assigned[:, entry].sum() > 1 else is_assigned[:, entry].nonzero()[0, 0]
            )
            yield int(indices[assigned_box]), *entries[entry][1:]


def iterate_filtered_matches(raw, anchors, targets, assign):
    """The anchor matches that `assign` selects."""
    matches = list(iterate_anchor_matches(raw, anchors, targets))
    for image in targets.images.unique():
        indices = (targets.images == image).nonzero()[:, 0].tolist()
        slots = sorted({match[1:] for match in matches if match[0] in indices})
        logits, predicted = map(
            torch.stack, zip(*(_decode_slot(raw, anchors, targets, (indices[0], *slot)) for slot in slots))
        )
        levels, anchor_indices, rows, columns = torch.tensor(slots).T
        strides = torch.tensor([get_stride(level) for level in raw])[levels, None]
        pairs = SimpleNamespace(
            boxes=targets.boxes[indices], labels=targets.labels[indices], strides=strides, min_iou=0
        )
        pairs.centers, pairs.anchors = (
            (torch.stack([columns, rows], 1) + 0.5) * strides,
            anchors[levels, anchor_indices],
        )
        pairs.predicted, pairs.scores = predicted, (logits[:, 5:].sigmoid() * logits[:, 4:5].sigmoid()).sqrt()
        pairs.pool = torch.tensor([[(index, *slot) in matches for slot in slots] for index in indices])
        pairs.inside = find_cells_inside(pairs.boxes, pairs.centers, 0)
        yield from ((indices[row], *slots[column]) for row, column in resolve_conflicts(*assign(pairs)[:2]).nonzero())


def compute_anchor_loss(raw, anchors, targets, slots, level_weights, gains, angles=None):
    """`gains` are those of box, objectness, class and angle, the second still without its (size / 640)²."""
    slots, terms = list(slots), {"box": 0, "objectness": 0, "class": 0}
    for level_index, (level, x) in enumerate(raw.items()):
        objectness = x.unflatten(1, (3, -1))[:, :, 4]
        expected = torch.zeros_like(objectness)
        positives = [slot for slot in slots if slot[1] == level_index]
        for slot in positives:
            (logits, predicted), box = _decode_slot(raw, anchors, targets, slot, angles), targets.boxes[slot[0]]
            if angles:
                overlap = compute_probiou(predicted, box)
                loss = 1 - compute_probiou(predicted, box, 0.01 * get_stride(level) ** 2)
                terms["angle"] = terms.get("angle", 0) + gains[3] * compute_angle_loss(predicted, box) / len(positives)
            else:
                loss = complete_box_iou_loss(predicted, box)
                overlap = 1 - loss
            position = (targets.images[slot[0]], *slot[2:])
            expected[position] = max(expected[position], overlap.detach())
            one_hot = F.one_hot(targets.labels[slot[0]], len(logits) - 5).float()
            terms["box"] += gains[0] * loss / len(positives)
            terms["class"] += gains[2] * F.binary_cross_entropy_with_logits(logits[5:], one_hot) / len(positives)
        area = x.shape[2] * x.shape[3] * get_stride(level) ** 2 / 640**2
        mean = F.binary_cross_entropy_with_logits(objectness, expected)
        terms["objectness"] += gains[1] * area * level_weights[level_index] * mean
    return terms
