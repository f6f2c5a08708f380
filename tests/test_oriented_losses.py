"""The oriented box losses, and the oriented criteria on squares, wrapped angles and extreme boxes."""

import math
from functools import cache

import dense_losses
import pytest
import shapely
import torch
from support import build_test_detector
from torch.utils._pytree import tree_leaves, tree_map

from nadirlab import losses
from nadirlab.boxes.geometry import compute_corners
from nadirlab.losses.oriented import GaussianPairs, compute_angle_loss
from nadirlab.structures import Targets, get_stride

LOSSES = [losses.probiou, losses.gwd, losses.kld, losses.kfiou]
MODELS = ["yolov5n", "yolov8n", "yolo26n"]


def make_boxes(*rows):
    """Rows of center, size and the angle in degrees."""
    return torch.tensor([[*row[:4], math.radians(row[4])] for row in rows]).reshape(-1, 5)


@cache
def build_head(model):
    return build_test_detector(f"model={model}", "task=obb", classes=2).head


def compute_loss_and_gradients(model, boxes, box_loss=losses.probiou):
    """Of one 128 px image, with respect to the head's outputs."""
    head, indices = build_head(model), torch.zeros(len(boxes), dtype=torch.long)
    torch.manual_seed(0)
    widths = {"p3": 64, "p4": 128, "p5": 256}
    with torch.no_grad():
        raw = head(
            {
                level: torch.randn(1, width, 128 // get_stride(level), 128 // get_stride(level))
                for level, width in widths.items()
            }
        )
    raw = tree_map(torch.Tensor.requires_grad_, raw)
    terms = head.loss(raw, Targets(boxes, indices, indices), box_loss)
    return terms, torch.autograd.grad(sum(terms.values()), tree_leaves(raw))


def test_distances_equal_the_worked_example():
    predicted, true = make_boxes([4, 3, 90, 24, 20]), make_boxes([0, 0, 100, 20, 0])
    pairs = GaussianPairs(predicted, true, 4)
    assert 1 - losses.probiou(predicted, true).item() == pytest.approx(0.5547, abs=1e-4)
    assert pairs.wasserstein_distance.item() == pytest.approx(16.8024, abs=1e-4)
    assert pairs.kl_divergence.item() == pytest.approx(0.9599, abs=1e-4)
    predicted[:, :2] = 0  # removes the term on the centers, which KFIoU itself does not depend on
    assert 1 - losses.kfiou(predicted, true).item() == pytest.approx(0.2550, abs=1e-4)
    assert losses.kfiou(true, true).item() == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([0, 0, 40, 40, 0], [0, 0, 40, 40, 45], 0.9996),
        ([0, 0, 100, 20, 0], [0, 0, 100, 20, 20], 0.5235),
        ([0, 0, 100, 20, 89], [0, 0, 100, 20, -89], 0.9409),
        ([0, 0, 100, 20, 89], [0, 0, 20, 100, 179], 0.9996),
    ],
)
def test_probiou_of_squares_and_wrapped_angles(first, second, expected):
    assert 1 - losses.probiou(make_boxes(first), make_boxes(second)).item() == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("box_loss", LOSSES)
def test_loss_and_gradient_match_float64_matrices(box_loss):
    torch.manual_seed(0)
    # Aspect ratios reach 1000, at which a float32 determinant has no correct digit.
    true = torch.cat([torch.rand(300, 2) * 100, (torch.rand(300, 2) * 7).exp(), torch.rand(300, 1) * 6], 1)
    predicted = true * (1 + 0.2 * torch.randn(300, 5)).clamp(min=0.3)
    predicted.requires_grad_()
    values = box_loss(predicted, true), dense_losses.compute_oriented_losses(predicted, true)[box_loss.__name__].float()
    torch.testing.assert_close(*values, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), predicted) for x in values), rtol=1e-2, atol=1e-4)


def test_rotated_iou_loss_and_gradient_match_shapely():
    def compute_expected(predicted, true):
        a, b = (shapely.polygons(compute_corners(boxes).numpy()) for boxes in (predicted, true))
        intersection = shapely.area(shapely.intersection(a, b))
        squared_distance = (predicted[:, :2] - true[:, :2]).square().sum(1)
        iou = torch.from_numpy(intersection / (shapely.area(a) + shapely.area(b) - intersection))
        return 1 - iou + squared_distance / (squared_distance + true[:, 2:4].square().sum(1))

    torch.manual_seed(0)
    predicted, true = torch.rand(2, 500, 5).double() * torch.tensor([20, 20, 40, 15, 7]) + 1
    values = losses.riou(predicted.requires_grad_(), true)
    (gradient,), predicted = torch.autograd.grad(values.sum(), predicted), predicted.detach()
    torch.testing.assert_close(values, compute_expected(predicted, true), atol=1e-6, rtol=0)
    differences = [
        compute_expected(predicted + step, true) - compute_expected(predicted - step, true)
        for step in 1e-6 * torch.eye(5).double()
    ]
    torch.testing.assert_close(gradient, torch.stack(differences, 1) / 2e-6, atol=1e-5, rtol=0)


def test_rotated_iou_loss_is_exact_on_collinear_edges():
    predicted = make_boxes([0, 0, 100, 20, 89], [0, 0, 20, 100, 179], [0, 0, 25, 20, 89])
    assert losses.riou(predicted, predicted[[0, 0, 0]]).tolist() == pytest.approx([0, 0, 0.75], abs=1e-5)


@pytest.mark.parametrize("box_loss", [*LOSSES, losses.riou])
def test_extreme_pairs_have_finite_gradients(box_loss):
    boxes = make_boxes(
        [0, 0, 2, 0.5, 30], [0, 0, 1200, 40, 45], [5, 5, 0, 0, 0], [900, 900, 40, 40, 0], [0, 0, -3, 9, 0]
    )
    predicted = boxes.repeat(len(boxes), 1).requires_grad_()
    values = box_loss(predicted, boxes.repeat_interleave(len(boxes), 0))
    assert (values >= 0).all() and values.isfinite().all()
    assert torch.autograd.grad(values.sum(), predicted)[0].isfinite().all()


def test_only_the_angle_term_turns_a_square():
    predicted, true = make_boxes([0, 0, 40, 40, 20]).requires_grad_(), make_boxes([0, 0, 40, 40, 0])
    (angle_gradient,), (box_gradient,) = (
        torch.autograd.grad(f(predicted, true), predicted) for f in (compute_angle_loss, losses.probiou)
    )
    assert angle_gradient[0, 4] == pytest.approx(2 * math.sin(math.radians(80))) and box_gradient[0, 4] == 0


@pytest.mark.parametrize("model", MODELS)
def test_criterion_is_the_same_for_every_notation_of_a_box(model):
    notations = [[61, 67, 50, 20, -70], [61, 67, 50, 20, 110], [61, 67, 20, 50, 20], [61, 67, 20, 50, -160]]
    expected, *others = (compute_loss_and_gradients(model, make_boxes(box)) for box in notations)
    assert expected[0]["angle"] > 0
    for actual in others:
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("box_loss", [*LOSSES, losses.riou])
@pytest.mark.parametrize("model", MODELS)
def test_criterion_is_finite_for_extreme_boxes_and_for_none(model, box_loss):
    for box in ([[64, 64, 2, 0.5, 30]], [[64, 64, 1200, 40, 45]], [[-9, 140, 90, 30, -45]], []):
        terms, gradients = compute_loss_and_gradients(model, make_boxes(*box), box_loss)
        assert all(x.isfinite().all() for x in [*terms.values(), *gradients])
        assert (terms["box"] > 0) == bool(box)
