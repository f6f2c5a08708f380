import math
from functools import partial

import pytest
import torch
from support import make_random_targets
from torchvision import ops

from nadirlab import losses
from nadirlab.errors import ConfigError

BOX_LOSSES = [losses.iou, losses.giou, losses.diou, losses.ciou, losses.eiou, losses.siou, losses.nwd, losses.WiseIoU()]
BOX_LOSSES += [losses.inner_iou, losses.shape_iou, partial(losses.mpdiou, image_size=(64, 32))]


@pytest.mark.parametrize(
    ("box_loss", "reference"),
    [
        (losses.iou, lambda a, b: 1 - ops.box_iou(a, b).diag()),
        (losses.giou, ops.generalized_box_iou_loss),
        (losses.diou, ops.distance_box_iou_loss),
        (losses.ciou, ops.complete_box_iou_loss),
    ],
)
def test_values_and_gradients_equal_torchvision(box_loss, reference):
    torch.manual_seed(0)
    predicted, target = (make_random_targets([300], 90, 90, 1).boxes for _ in range(2))
    values = [loss(predicted.requires_grad_(), target) for loss in (box_loss, reference)]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), predicted) for value in values))


def test_disjoint_boxes_have_giou_gradient_but_no_iou_gradient():
    predicted, target = torch.tensor([[0.0, 0, 1, 1]], requires_grad=True), torch.tensor([[2.0, 0, 3, 1]])
    iou, giou = losses.iou(predicted, target), losses.giou(predicted, target)
    assert (iou.item(), giou.item()) == pytest.approx((1, 4 / 3))
    assert not torch.autograd.grad(iou, predicted)[0].any()
    assert torch.autograd.grad(giou, predicted)[0][0, 2] < 0


def test_eiou_siou_nwd_and_wiou_match_manual_calculation():
    # 4×2 and 4×4, overlapping in 2×1, with centers (2, 2) apart, in an enclosing box of 6×5.
    predicted, target = torch.tensor([[0.0, 0, 4, 2]]), torch.tensor([[2.0, 1, 6, 5]])
    iou_loss = 1 - 2 / 22
    angle = 1 - 2 * math.sin(math.asin(2 / math.sqrt(8)) - math.pi / 4) ** 2
    distance = sum(1 - math.exp(-(2 - angle) * (2 / side) ** 2) for side in (6, 5))
    expected = {
        losses.eiou: iou_loss + 8 / 61 + 4 / 25,
        losses.siou: iou_loss + (distance + (1 - math.exp(-0.5)) ** 4) / 2,
        losses.nwd: 1 - math.exp(-3 / 12.8),
        losses.WiseIoU().eval(): iou_loss / (3 * 1.9 ** (iou_loss - 3)) * math.exp(8 / 61) * iou_loss,
    }
    for loss, value in expected.items():
        assert loss(predicted, target).item() == pytest.approx(value, rel=1e-5)


def test_shape_iou_and_mpdiou_match_manual_calculation():
    # 4×2 and 2×6, overlapping in 1×1, with centers (2, 3) apart, in an enclosing box of 5×7.
    predicted, target = torch.tensor([[0.0, 0, 4, 2]]), torch.tensor([[3.0, 1, 5, 7]])
    iou_loss = 1 - 1 / 19
    for scale, weight_x, weight_y in [(0, 1, 1), (1, 1.5, 0.5), (2, 1.8, 0.2)]:
        shape = (1 - math.exp(-weight_x * 2 / 4)) ** 4 + (1 - math.exp(-weight_y * 4 / 6)) ** 4
        expected = iou_loss + (weight_x * 4 + weight_y * 9) / 74 + shape / 2
        assert losses.shape_iou(predicted, target, scale).item() == pytest.approx(expected, rel=1e-5)
    assert losses.mpdiou(predicted, target, (8, 6)).item() == pytest.approx(iou_loss + (10 + 26) / 100, rel=1e-5)


@pytest.mark.parametrize("ratio", [0.7, 1.3])
def test_inner_iou_replaces_the_iou_with_that_of_scaled_boxes(ratio):
    def scale_boxes(boxes):
        centered = ops.box_convert(boxes, "xyxy", "cxcywh") * torch.tensor([1, 1, ratio, ratio])
        return ops.box_convert(centered, "cxcywh", "xyxy")

    torch.manual_seed(0)
    predicted, target = (make_random_targets([300], 90, 90, 1).boxes for _ in range(2))
    inner = ops.box_iou(scale_boxes(predicted), scale_boxes(target)).diag()
    torch.testing.assert_close(losses.inner_iou(predicted, target, ratio, "iou"), 1 - inner)
    expected = ops.complete_box_iou_loss(predicted, target) + ops.box_iou(predicted, target).diag() - inner
    torch.testing.assert_close(losses.inner_iou(predicted, target, ratio), expected)


@pytest.mark.parametrize(("key", "value"), [("base", "wiou"), ("ratio", 0)])
def test_inner_iou_refuses_invalid_values(key, value):
    with pytest.raises(ConfigError, match=f"loss.{key}={value}"):
        losses.inner_iou(torch.ones(1, 4), torch.ones(1, 4), **{key: value})


@pytest.mark.parametrize("loss", BOX_LOSSES)
def test_loss_is_zero_for_identical_boxes(loss):
    boxes = torch.tensor([[3.0, 4, 20, 9]], requires_grad=True)
    value = loss(boxes, boxes.detach())
    assert value.item() == pytest.approx(0, abs=1e-4)
    assert torch.autograd.grad(value, boxes)[0].isfinite().all()


@pytest.mark.parametrize("loss", BOX_LOSSES)
def test_loss_accepts_empty_input(loss):
    boxes = torch.tensor([[3.0, 4, 20, 9]])
    assert loss(boxes[:0], boxes[:0]).shape == (0,)
    assert loss(boxes + 1, boxes).isfinite()  # an empty batch must not corrupt a running mean
