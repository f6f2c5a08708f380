"""The losses on candidate lists, against dense references."""

import copy
import math
from dataclasses import replace
from functools import cache, partial

import dense_losses
import pytest
import torch
from support import build_test_detector, make_instances, make_random_targets
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nadirlab import losses
from nadirlab.boxes.geometry import normalize_boxes
from nadirlab.losses import simota
from nadirlab.losses.anchor import compute_anchor_ratio, match_anchors
from nadirlab.losses.anchor_points import (
    compute_cell_spans,
    compute_row_spans,
    flatten_feature_maps,
    mask_ignored_cells,
)
from nadirlab.losses.autoanchor import refit_anchors
from nadirlab.losses.task_aligned import assign_cells
from nadirlab.models.heads import HeadOptions, build_yolo26_head, build_yolov8_head
from nadirlab.structures import Targets, get_stride

CLASS_COUNT = 4
P3, P2 = ("p3", "p4", "p5"), ("p2", "p3", "p4", "p5")
ASSIGNERS = {
    "task_aligned": (
        partial(losses.TaskAligned, 4, 1, 3),
        partial(dense_losses.assign_task_aligned, top_k=4, alpha=1, beta=3),
    ),
    "atss": (losses.Atss, dense_losses.assign_atss),
    "simota": (losses.SimOta, dense_losses.assign_simota),
    "nwd": (losses.NwdRanking, dense_losses.assign_nwd),
}
BOX_LOSSES = {"detect": losses.ciou, "obb": losses.probiou}


@cache
def build_head(*overrides):
    return build_test_detector(*overrides, classes=CLASS_COUNT).head


def make_feature_maps(levels, channels, batch_size=3, height=96, width=128):
    return {
        level: torch.randn(
            batch_size, channels, height // get_stride(level), width // get_stride(level), requires_grad=True
        )
        for level in levels
    }


def build_bare_head(build_function=build_yolov8_head, levels=P3, **options):
    channels = dict.fromkeys(levels, 8)
    return build_function(channels, channels, CLASS_COUNT, HeadOptions(**options))


def make_cell_maps(task, levels=P3, is_direct=False):
    """An anchor-free head's outputs, with boxes of about the targets' size."""
    raw = tuple(make_feature_maps(levels, width) for width in (4 if is_direct else 64, CLASS_COUNT, 1))
    for x in raw[0].values():
        x.data = x.data / 3 + 1.5 if is_direct else x.data - 0.5 * torch.arange(16.0).repeat(4)[:, None, None]
    return raw if task == "obb" else raw[:2]


def make_targets(task, counts=(12, 0, 3), sides=(3, 60)):
    targets = make_random_targets(counts, 128, 96, CLASS_COUNT, sides)
    if task == "detect":
        return targets
    boxes = dense_losses.to_oriented(targets.boxes)
    boxes[:, 4].uniform_(0, math.pi)
    return replace(targets, boxes=normalize_boxes(boxes))


def assert_same_loss(actual, reference, inputs):
    assert actual.keys() == reference.keys()
    for name in reference:
        torch.testing.assert_close(actual[name], reference[name], rtol=1e-4, atol=1e-6)
    gradients = [torch.autograd.grad(sum(terms.values()), inputs) for terms in (actual, reference)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("task", BOX_LOSSES)
@pytest.mark.parametrize(("keep_tiny", "levels"), [(True, P3), (False, P3), (True, P2), (False, P2), (True, ["p4"])])
def test_task_aligned_loss_matches_dense_reference(task, keep_tiny, levels):
    torch.manual_seed(len(levels))
    targets, raw = make_targets(task, [25, 0, 4]), make_cell_maps(task, levels)
    terms = build_bare_head(levels=levels, task=task, keep_tiny=keep_tiny).loss(raw, targets, BOX_LOSSES[task])
    assert_same_loss(terms, dense_losses.compute_anchor_free_loss(raw, targets, keep_tiny), tree_leaves(raw))


@pytest.mark.parametrize(
    ("name", "task"), [*((name, "detect") for name in ASSIGNERS), ("atss", "obb"), ("simota", "obb")]
)
def test_assigner_matches_dense_reference(name, task):
    torch.manual_seed(0)
    (build_assigner, assign), targets, raw = ASSIGNERS[name], make_targets(task, sides=(6, 80)), make_cell_maps(task)
    terms = build_bare_head(task=task, keep_tiny=False, assigner=build_assigner).loss(raw, targets, BOX_LOSSES[task])
    assert_same_loss(terms, dense_losses.compute_anchor_free_loss(raw, targets, False, assign), tree_leaves(raw))


@pytest.mark.parametrize("name", ASSIGNERS)
def test_assigner_on_anchor_matches_agrees_with_dense_reference(name):
    (build_assigner, assign), head = ASSIGNERS[name], copy.deepcopy(build_head("head.keep_tiny=false"))
    head.assigner = build_assigner()
    torch.manual_seed(0)
    targets, raw = make_targets("detect", [8, 0, 1], sides=(8, 50)), make_feature_maps(P3, 3 * (5 + CLASS_COUNT))
    slots = dense_losses.iterate_filtered_matches(raw, head.anchors, targets, assign)
    reference = dense_losses.compute_anchor_loss(
        raw, head.anchors, targets, slots, [4, 1, 0.4], [0.05, 1, 0.5 * CLASS_COUNT / 80]
    )
    assert_same_loss(head.loss(raw, targets, losses.ciou), reference, list(raw.values()))


@pytest.mark.parametrize(("task", "progress", "weight"), [("detect", 0, 0.8), ("obb", 1, 0.1)])
def test_yolo26_loss_matches_dense_reference(task, progress, weight):
    torch.manual_seed(0)
    targets, raw = make_targets(task), [make_cell_maps(task, is_direct=True) for _ in range(2)]
    head = build_bare_head(partial(build_yolo26_head, nms=True), task=task)
    head.set_progress(progress)
    many = dense_losses.compute_anchor_free_loss(raw[0], targets, True)
    assign = partial(dense_losses.assign_task_aligned, top_k=7)
    one = dense_losses.compute_anchor_free_loss(raw[1], targets, True, assign, one_to_one=True)
    reference = {name: weight * many[name] + (1 - weight) * one[name] for name in many}
    assert_same_loss(head.loss(raw, targets, BOX_LOSSES[task]), reference, tree_leaves(raw))


def test_oriented_anchor_loss_matches_dense_reference():
    torch.manual_seed(0)
    targets, head = make_targets("obb", [5, 0, 2]), build_head("task=obb", "head.keep_tiny=false")
    raw = outputs, angles = make_feature_maps(P3, 3 * (5 + CLASS_COUNT)), make_feature_maps(P3, 3)
    anchors = build_head().anchors.sort(descending=True).values
    slots = dense_losses.iterate_anchor_matches(outputs, anchors, targets)
    gains = [0.05, 1, 0.5 * CLASS_COUNT / 80, 0.007]
    reference = dense_losses.compute_anchor_loss(outputs, anchors, targets, slots, [4, 1, 0.4], gains, angles)
    assert_same_loss(head.loss(raw, targets, losses.probiou), reference, tree_leaves(raw))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("overrides", "levels", "weights", "scale"),
    [
        ([], P3, [4, 1, 0.4], 1),
        (["head=p2"], P2, [16, 4, 1, 0.4], 1),
        (["head=p2", "head.objectness_from=position"], P2, [4, 1, 0.25, 0.06], 3 / 4),
        (["head.levels=[p5]", "head.objectness_from=position"], ["p5"], [4], 3),
    ],
)
def test_anchor_loss_matches_dense_reference(seed, overrides, levels, weights, scale):
    torch.manual_seed(seed)
    targets, raw = (
        make_random_targets([25, 0, 4], 128, 96, CLASS_COUNT),
        make_feature_maps(levels, 3 * (5 + CLASS_COUNT)),
    )
    head = build_head("head.keep_tiny=false", *overrides)
    slots = dense_losses.iterate_anchor_matches(raw, head.anchors, targets)
    gains = [scale * gain for gain in (0.05, 1, 0.5 * CLASS_COUNT / 80)]
    reference = dense_losses.compute_anchor_loss(raw, head.anchors, targets, slots, weights, gains)
    assert_same_loss(head.loss(raw, targets, losses.ciou), reference, list(raw.values()))


@pytest.mark.parametrize(("seed", "pairs_per_chunk"), [(0, 2**21), (1, 300)])
def test_simota_loss_matches_dense_reference(seed, pairs_per_chunk, monkeypatch):
    monkeypatch.setattr(simota, "PAIRS_PER_CHUNK", pairs_per_chunk)
    torch.manual_seed(seed)
    targets, raw = (
        make_random_targets([8, 0, 3], 128, 96, CLASS_COUNT, sides=(8, 50)),
        make_feature_maps(P3, 3 * (5 + CLASS_COUNT)),
    )
    head = build_head("model=yolov7", "head.keep_tiny=false")
    slots = dense_losses.iterate_simota_matches(raw, head.anchors, targets)
    reference = dense_losses.compute_anchor_loss(
        raw, head.anchors, targets, slots, [4, 1, 0.4], [0.05, 0.7, 0.3 * CLASS_COUNT / 80]
    )
    assert_same_loss(head.loss(raw, targets, losses.ciou), reference, list(raw.values()))


@pytest.mark.parametrize("model", ["yolov5n", "yolov9t"])
def test_box_loss_changes_only_the_box_term(model):
    torch.manual_seed(0)
    images, targets = torch.rand(2, 3, 64, 96), make_random_targets([5, 3], 96, 64, 15)
    ciou, giou = (
        build_test_detector(f"model={model}", f"loss={loss}").loss(images, targets) for loss in ("ciou", "giou")
    )
    assert ciou.pop("box") != giou.pop("box")
    assert ciou == giou


class TensorSizeRecorder(TorchDispatchMode):
    max_element_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.max_element_count = max(self.max_element_count, out.numel() if isinstance(out, torch.Tensor) else 0)
        return out


@pytest.mark.parametrize("model", ["yolov5n", "yolov9t"])
def test_loss_assigns_5000_boxes_without_a_dense_tensor(model):
    torch.manual_seed(0)
    corners = torch.cartesian_prod(torch.arange(71.0), torch.arange(71.0))[:5000] * 9
    dense_image = make_instances(torch.cat([corners, corners + 7], 1))
    targets = Targets.from_instances([dense_image] + [make_instances([20, 20, 60, 50])] * 15)
    size = {"batch_size": 16, "height": 640, "width": 640}
    raw = (
        make_feature_maps(P2, 27, **size)
        if model == "yolov5n"
        else (make_feature_maps(P2, 64, **size), make_feature_maps(P2, CLASS_COUNT, **size))
    )
    recorded_targets = []

    def record_targets(predicted, target):
        recorded_targets.append(target)
        return losses.ciou(predicted, target)

    with TensorSizeRecorder() as recorder:
        terms = build_head(f"model={model}", "head=p2").loss(raw, targets, record_targets)
    assert sum(terms.values()).isfinite()
    assert len(recorded_targets[0].unique(dim=0)) == 5001
    # No tensor is larger than the head's output; one image's boxes × cells would be five times that.
    assert recorder.max_element_count <= 16 * 34_000 * 64


def test_box_between_cell_centers_gets_a_weighted_positive():
    torch.manual_seed(0)
    model = build_test_detector("model=yolov9t")
    logits = model.head.flatten_logits(model.compute_raw_outputs(torch.rand(2, 3, 64, 64))[0])
    targets = Targets.from_instances([make_instances([5, 5, 11, 11])])
    assert assign_cells(logits, targets, losses.TaskAligned(), keep_tiny=True).target_scores.max() >= 1e-3
    assert assign_cells(logits, targets, losses.TaskAligned(), keep_tiny=False).target_scores.sum() < 1e-5


@pytest.mark.parametrize("task", BOX_LOSSES)
@pytest.mark.parametrize("levels", [P3, ["p4", "p5"], ["p2"]])
@pytest.mark.parametrize("name", ASSIGNERS)
def test_every_assigner_gives_each_tiny_box_a_weighted_positive(name, levels, task):
    torch.manual_seed(0)
    head = build_bare_head(levels=levels, task=task, assigner=ASSIGNERS[name][0])
    targets = make_targets(task, [1] * 24, sides=(0.5, 4))
    logits = head.flatten_logits(head(make_feature_maps(levels, 8, batch_size=24)))
    positives = assign_cells(logits, targets, head.assigner, keep_tiny=True)
    assert positives.boxes[positives.target_scores > 9e-4].unique().tolist() == list(range(24))


@pytest.mark.parametrize("degrees", [-90, 0, 90, 180])
def test_oriented_box_holds_the_cells_on_its_border(degrees):
    grid = flatten_feature_maps(make_feature_maps(["p3"], 1))[1]
    first, counts = compute_row_spans(torch.tensor([[20, 28, 16, 16, math.radians(degrees)]]), grid, 0.0)
    assert counts[0].tolist() == [0, 0, 3, 3, 3, 0, 0, 0, 0, 0, 0, 0]
    assert grid.centers[first[0, 2:5]].tolist() == [[12, 20], [12, 28], [12, 36]]


def test_oriented_region_masks_its_own_cells_and_not_its_bounds():
    torch.manual_seed(0)
    maps, regions = make_feature_maps(P3, 1), make_targets("obb", [3, 0, 2], sides=(2, 90))
    regions.boxes[0, :2] = torch.tensor([-5, 99])
    regions = replace(regions, valid=torch.tensor([True, True, False, True, True]))
    (centers, strides), grid = dense_losses.list_cells(maps), flatten_feature_maps(maps)[1]
    inside = dense_losses.find_cells_inside(regions.boxes, centers, math.sqrt(2) * strides)
    expected = torch.stack([~inside[regions.valid & (regions.images == image)].any(0) for image in range(3)])
    no_positives = torch.zeros(0, dtype=torch.long)
    weights = mask_ignored_cells(torch.ones(3, len(grid), 1), grid, regions, no_positives, no_positives.bool())
    assert torch.equal(weights[..., 0].bool(), expected) and not expected.all()


@pytest.mark.parametrize("levels", [P3, P2])
def test_candidate_count_is_monotonic_in_box_size(levels):
    torch.manual_seed(0)
    grid, centers = flatten_feature_maps(make_feature_maps(levels, 1))[1], torch.rand(500, 2) * 80 + 8
    counts = [
        compute_cell_spans(torch.cat([centers - side / 2, centers + side / 2], 1), grid, 8.01)[1].prod(2).sum(1)
        for side in (0.5, 4, 7.9, 8.1, 12, 16)
    ]
    assert counts[0].min() >= 1
    assert torch.stack(counts).diff(dim=0).min() >= 0


def test_unmatched_box_is_assigned_the_nearest_anchor():
    grid, targets = (
        flatten_feature_maps(make_feature_maps(P3, 1))[1],
        Targets.from_instances([make_instances([21, 21, 22.5, 22.5])]),
    )
    assert match_anchors(targets, grid, build_head().anchors, keep_tiny=True).anchors.tolist() == [0, 0, 0]
    assert len(match_anchors(targets, grid, build_head().anchors, keep_tiny=False).anchors) == 0


def test_anchors_are_refitted_only_when_recall_is_low():
    torch.manual_seed(0)
    anchors, tiny = build_head().anchors, torch.rand(300, 2) * 3 + 1
    assert refit_anchors(anchors, tiny + 20) is anchors
    refitted = refit_anchors(anchors, tiny).flatten(0, 1)
    assert compute_anchor_ratio(tiny, refitted).amin(1).max() < 2
    assert refitted.prod(1).diff().min() >= 0
