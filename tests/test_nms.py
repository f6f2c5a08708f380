"""Batched NMS, with the CPU's algorithm and the GPU's, both on the CPU."""

import pytest
import torch
from nms_reference import NMS_CONFIGS, assert_equal_to_reference, make_dense_outputs

from nadirlab.boxes import nms, sweep
from nadirlab.structures import NmsConfig


@pytest.fixture(autouse=True, params=["find_kept_by_group", "find_kept_in_parallel"])
def select_algorithm(request, monkeypatch):
    monkeypatch.setattr(nms, "find_kept_by_group", getattr(nms, request.param))
    monkeypatch.setattr(sweep, "PAIRS_PER_CHUNK", 10_007)


@pytest.mark.parametrize("offset", [0, 8000])
@pytest.mark.parametrize("config", NMS_CONFIGS)
def test_batched_nms_matches_per_class_reference(config, offset):
    boxes, scores = make_dense_outputs(offset)
    assert_equal_to_reference(nms.apply_batched_nms(boxes, scores, config), boxes, scores, config)


def test_overlap_chain_keeps_every_second_box():
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(301.0)[:, None] * torch.tensor([2, 0, 2, 0])
    (detections,) = nms.apply_batched_nms(boxes[None], torch.linspace(0.9, 0.1, 301)[None, :, None], NmsConfig())
    assert torch.equal(detections.boxes, boxes[::2])


def test_non_finite_boxes_suppress_nothing():
    boxes = torch.tensor([[torch.nan] * 4, [-torch.inf, 0, torch.inf, 9], [0, 0, 9, 9], [0, 0, 9, 9]])
    (detections,) = nms.apply_batched_nms(boxes[None], torch.tensor([[[0.9], [0.8], [0.7], [0.6]]]), NmsConfig())
    assert detections.scores.tolist() == pytest.approx([0.9, 0.8, 0.7])


def test_gradients_propagate_to_kept_scores():
    scores = torch.tensor([[[0.5], [0.9]]], requires_grad=True)
    (detections,) = nms.apply_batched_nms(torch.tensor([[[0.0, 0, 9, 9]] * 2]), scores, NmsConfig())
    detections.scores.sum().backward()
    assert scores.grad.flatten().tolist() == [0, 1]
