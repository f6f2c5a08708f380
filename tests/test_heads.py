"""The options of the `head` and `assigner` groups, as a user sets them."""

from dataclasses import replace

import pytest
import torch
from detector_checks import assert_trains_and_fuses
from support import build_test_detector, compose_spec, make_random_targets, train_run
from torch import nn

from nadirlab.boxes.geometry import compute_corners, fit_rectangles
from nadirlab.errors import ConfigError
from nadirlab.evaluation.complexity import compute_complexity
from nadirlab.losses import ciou
from nadirlab.models.heads import DistanceHead
from nadirlab.structures import NmsConfig
from nadirlab.training.fingerprint import compute_config_fingerprint

ANCHOR_FREE_MODELS = ["yolov8n", "yolo26n", "yolov9t", "yolo11n"]
OWN_ASSIGNER = ["+assigner._target_=own_assigners.NearestCells", "+assigner.top_k=3"]


def compute_loss_terms(*overrides):
    torch.manual_seed(0)
    images, targets = torch.rand(2, 3, 64, 96), make_random_targets([5, 3], 96, 64, 3)
    if "task=obb" in overrides:
        targets = replace(targets, boxes=fit_rectangles(compute_corners(targets.boxes)))
    return {
        name: term.item() for name, term in build_test_detector(*overrides, classes=3).loss(images, targets).items()
    }


@pytest.mark.parametrize(
    ("model", "defaults"),
    [
        ("yolov8n", {"box": 7.5, "class": 0.5, "dfl": 1.5, "angle": 1}),
        ("yolov5n", {"box": 0.05, "class": 0.5, "objectness": 1, "angle": 0.007}),
    ],
)
def test_each_gain_scales_its_term(model, defaults):
    factors = dict(zip(defaults, [2, 3, 0, 5]))
    gains = [f"head.{name}_gain={gain * factors[name]}" for name, gain in defaults.items()]
    stock, scaled = (compute_loss_terms(f"model={model}", "task=obb", *overrides) for overrides in ([], gains))
    assert all(stock.values())
    assert scaled == pytest.approx({name: factors[name] * term for name, term in stock.items()}, rel=1e-5)


def test_null_gain_leaves_the_fingerprint_of_a_config_without_the_key():
    absent, null, changed = (
        compute_config_fingerprint(compose_spec(*overrides).config)
        for overrides in (["~head.box_gain", "~head.grouped"], [], ["head.box_gain=0.1"])
    )
    assert absent == null != changed


@pytest.mark.parametrize(
    ("model", "task"),
    [
        pytest.param(model, task, marks=[] if index == task_index else [pytest.mark.slow])
        for index, model in enumerate(ANCHOR_FREE_MODELS)
        for task_index, task in enumerate(["obb", "detect"])
    ],
)
def test_shared_head_trains_fuses_and_is_counted(model, task):
    detector = build_test_detector(f"model={model}", f"task={task}", "head=p2_shared", classes=3)
    head = detector.copy_for_inference().head
    assert sum(isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3) for layer in head.modules()) == 2
    assert compute_complexity(detector, 64).uncounted == []
    assert_trains_and_fuses(detector)


def test_one_to_one_head_starts_as_a_copy_and_does_not_train_the_neck():
    torch.manual_seed(0)
    detector = build_test_detector("model=yolo26n", classes=3).train()
    head = detector.head
    raw = detector.compute_raw_outputs(torch.rand(2, 3, 64, 96))[0]
    torch.testing.assert_close(*raw, rtol=0, atol=0)
    sum(head.one_to_one.loss(raw[1], make_random_targets([5, 3], 96, 64, 3), ciou).values()).backward()
    trained = {name for name, parameter in detector.named_parameters() if parameter.grad is not None}
    assert trained == {f"head.one_to_one.{name}" for name, _ in head.one_to_one.named_parameters()}


@pytest.mark.parametrize("nms", [True, False])
def test_yolo26_predicts_with_the_chosen_head(nms):
    torch.manual_seed(0)
    detector = build_test_detector("model=yolo26n", f"model.nms={nms}", classes=2).eval()
    for label, head in enumerate([detector.head.one_to_one, detector.head.one_to_many]):
        head.scores.p3[2].bias.data[label] = 5
    fused, images = detector.copy_for_inference(), torch.rand(1, 3, 64, 64)
    assert type(fused.head) is DistanceHead
    for model in (detector, fused):
        (detections,) = model.predict(images, NmsConfig(confidence=0.5, iou=0.1))
        # Each of P3's 64 cells predicts a box 2 cells wide.
        assert detections.labels.unique().tolist() == [int(nms)] and (
            len(detections) < 64 if nms else len(detections) == 64
        )


def test_oriented_head_keeps_long_sides_first_under_axis_aligned_weights():
    source, target = build_test_detector().head, build_test_detector("task=obb").head
    assert target.load_state_dict(source.state_dict(), strict=False).unexpected_keys == []
    assert source.anchors[0].tolist() == [[10, 13], [16, 30], [33, 23]]
    assert target.anchors[0].tolist() == [[13, 10], [30, 16], [33, 23]]


def test_task_aligned_option_is_yolov8s_assigner_until_a_key_changes():
    stock, default, changed = (
        compute_loss_terms("model=yolov8n", *overrides.split())
        for overrides in ("", "assigner=task_aligned", "assigner=task_aligned assigner.top_k=3")
    )
    assert stock == default != changed


@pytest.mark.slow
def test_own_assigner_trains_a_run(quick, tmp_path):
    record, _ = train_run(tmp_path, *quick, "model=yolov8n", "imgsz=64", *OWN_ASSIGNER)
    assert record.metrics is not None and "own_assigners.NearestCells" in record.version.definitions


def test_own_assigner_needs_no_change_for_anchors_or_oriented_boxes():
    assert compute_loss_terms("task=obb", *OWN_ASSIGNER) != compute_loss_terms("task=obb")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task=obb loss=wiou", "WiseIoU compares axis-aligned boxes"),
        ("loss=kld", "kld compares oriented boxes"),
        ("head.angle_gain=1", "head.angle_gain=1 has no effect on task=detect"),
        ("head.dfl_gain=1", "head.dfl_gain=1 has no effect on YOLOv5; set head.dfl_gain=null"),
        ("model=yolov8n head.objectness_gain=1", "no effect on YOLOv8"),
        ("model=yolov8n head.grouped=false", "no effect on YOLOv8"),
        ("head.box_gain=-1", "head.box_gain=-1: expected a number of at least 0"),
        ("head=shared", "does not apply to YOLOv5"),
        ("assigner=atss assigner.top_k=0", "assigner.top_k=0: expected an integer"),
        ("assigner=simota assigner.radius=0", "assigner.radius=0: expected a number above 0"),
        ("assigner=atss assigner.prior_scale=4", "no effect on a head with anchors"),
        ("+assigner._target_=nadirlab.losses.ciou", "must be a subclass of torch.nn.Module"),
        ("+assigner._target_=own_assigners.MaskOnly", "MaskOnly must return nadirlab.losses.Assignment"),
    ],
)
def test_invalid_head_config_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        compute_loss_terms(*overrides.split())
