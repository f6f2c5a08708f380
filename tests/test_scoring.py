"""AP, precision and recall under each protocol, against pycocotools and hand-computed values."""

import itertools
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import RectangleDetector, make_instances, make_random_targets
from torchvision.ops import batched_nms

from nadirlab.boxes.nms import apply_batched_nms
from nadirlab.data.annotations.reader import read_dataset
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.evaluation import coco
from nadirlab.evaluation.box_table import build_columns, build_ground_truth_columns
from nadirlab.evaluation.metrics import compute_metrics
from nadirlab.evaluation.predictions import build_nms_config
from nadirlab.evaluation.tile_batches import predict_tiles
from nadirlab.runs.measurements import ClassMetrics
from nadirlab.structures import ANY_CLASS, DIFFICULT, REGION, NmsConfig

BOX_A = [0, 0, 10, 10]
BOX_B = [20, 20, 30, 30]
BACKGROUND_BOX = [50, 50, 60, 60]
parametrize_scorer = pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])


def generate_dense_instances(seed, box_counts=(180, 40, 0, 130), class_count=3):
    torch.manual_seed(seed)
    ground_truth, predictions = [], []
    for box_count in box_counts:
        targets = make_random_targets([box_count], 900, 900, class_count, (4, 150))
        background = make_random_targets([60], 900, 900, class_count, (4, 150))
        boxes = targets.boxes.repeat(2, 1)
        boxes += torch.randn_like(boxes) * 0.07 * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        labels = torch.cat([targets.labels, targets.labels, background.labels])
        scores = torch.rand(len(labels)).round(decimals=2)  # rounded to produce ties
        ground_truth.append(make_instances(targets.boxes, targets.labels))
        predictions.append(make_instances(torch.cat([boxes, background.boxes]), labels, scores))
    return ground_truth, predictions


def iterate_coco_entries(per_image):
    for image_id, instances in enumerate(per_image, 1):
        for index, (x1, y1, x2, y2) in enumerate(instances.boxes.tolist()):
            entry = {"image_id": image_id, "category_id": int(instances.labels[index]) + 1}
            entry["bbox"] = [x1, y1, x2 - x1, y2 - y1]
            if instances.scores is None:
                yield entry | {"area": (x2 - x1) * (y2 - y1)}
            else:
                yield entry | {"score": float(instances.scores[index])}


def run_pycocotools(ground_truth, predictions, class_count):
    entries = enumerate(iterate_coco_entries(ground_truth), 1)
    reference = COCO()
    reference.dataset = {
        "info": {},
        "images": [{"id": index + 1} for index in range(len(ground_truth))],
        "categories": [{"id": label + 1} for label in range(class_count)],
        "annotations": [entry | {"id": number, "iscrowd": 0} for number, entry in entries],
    }
    reference.createIndex()
    evaluator = COCOeval(reference, reference.loadRes(list(iterate_coco_entries(predictions))), "bbox")
    evaluator.params.maxDets = [10_000]
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator


def get_precision(evaluator):
    """(IoU thresholds, recall points, classes, area ranges)"""
    return np.ma.masked_less(evaluator.eval["precision"][..., 0], 0)


def evaluate_image(true_boxes, detected_boxes, scores, protocol="coco", scorer="hotcoco"):
    predictions = [make_instances(detected_boxes, scores=scores)]
    return compute_metrics([make_instances(true_boxes)], predictions, ["a"], protocol, scorer)


@pytest.mark.parametrize("seed", range(3))
def test_metrics_and_matches_equal_pycocotools_on_dense_images(seed):
    ground_truth, predictions = generate_dense_instances(seed)
    classes = ["a", "b", "c", "absent"]
    evaluator = run_pycocotools(ground_truth, predictions, len(classes))
    precision = get_precision(evaluator)
    metrics = compute_metrics(ground_truth, predictions, classes)
    expected = {"map": precision[..., 0], "map50": precision[0, ..., 0], "map75": precision[5, ..., 0]}
    expected |= {f"map_{size}": precision[..., index] for index, size in enumerate(("small", "medium", "large"), 1)}
    assert 0.2 < metrics.map50 < 0.9
    for key, values in expected.items():
        assert getattr(metrics, key) == pytest.approx(values.mean(), abs=1e-6)
    for label, name in enumerate(classes[:3]):
        assert metrics.per_class[name].map == pytest.approx(precision[:, :, label, 0].mean(), abs=1e-6)

    expected_indices = []
    for entry in evaluator.evalImgs:
        if entry and entry["aRng"] == [0, 1e10]:
            expected_indices += [number - 1 for number, match in zip(entry["dtIds"], entry["dtMatches"][0]) if match]
    (outcomes,), _ = coco.match_coco(build_ground_truth_columns(ground_truth), build_columns(predictions), [0.5])
    assert np.flatnonzero(outcomes).tolist() == sorted(expected_indices)


def test_scorers_agree_on_dense_images():
    ground_truth, predictions = generate_dense_instances(0)
    metrics = compute_metrics(ground_truth, predictions, "abc")
    expected = compute_metrics(ground_truth, predictions, "abc", scorer="pycocotools")
    for key in ("map", "map50", "precision", "recall", "confidence"):
        assert getattr(metrics, key) == pytest.approx(getattr(expected, key), abs=1e-6)


@parametrize_scorer
@pytest.mark.parametrize(("protocol", "expected_ap"), [("coco", 0.8350), ("dota", 0.8485)])
def test_ap_of_tp_fp_tp_sequence(scorer, protocol, expected_ap):
    metrics = evaluate_image([BOX_A, BOX_B], [BOX_A, BACKGROUND_BOX, BOX_B], [0.9, 0.8, 0.7], protocol, scorer)
    assert metrics.map50 == pytest.approx(expected_ap, abs=5e-5)
    # F1 is 2/3 with the first detection alone, and 4/5 with all three.
    assert (metrics.precision, metrics.recall, metrics.confidence) == pytest.approx((2 / 3, 1, 0.7))


@pytest.mark.parametrize("box_count", [150, 1500, 5000])
def test_exact_predictions_on_a_dense_image_have_ap_one(box_count):
    corners = torch.cartesian_prod(torch.arange(71.0), torch.arange(71.0))[:box_count] * 12
    boxes = torch.cat([corners, corners + 10], 1)
    nms_config = build_nms_config(SimpleNamespace(object_starts=[0, box_count]), "coco", 0.6)
    # A detector proposes each object several times.
    scores = torch.linspace(0.9, 0.5, 4 * box_count)[None, :, None]
    (detections,) = apply_batched_nms(boxes.repeat(1, 4, 1), scores, nms_config)
    assert len(detections) == box_count
    assert compute_metrics([make_instances(boxes)], [detections], ["a"]).map == pytest.approx(1)


@parametrize_scorer
def test_ap_is_none_for_a_size_without_ground_truth(scorer):
    metrics = evaluate_image([BOX_A, [100, 100, 300, 300]], BOX_A, [0.9], scorer=scorer)
    assert (metrics.map_small, metrics.map_medium, metrics.map_large) == (pytest.approx(1), None, 0)


@parametrize_scorer
def test_annotated_area_selects_the_size_range(scorer):
    boxes = [[0, 0, 100, 100], [200, 200, 300, 300]]
    ground_truth = replace(make_instances(boxes), areas=torch.tensor([500, torch.nan]))
    metrics = compute_metrics([ground_truth], [make_instances(boxes[0], scores=[0.9])], ["a"], scorer=scorer)
    assert (metrics.map_small, metrics.map_medium, metrics.map_large) == (pytest.approx(1), None, 0)


@parametrize_scorer
@pytest.mark.parametrize("protocol", ["coco", "yolo", "dota"])
def test_metrics_are_zero_without_detections(scorer, protocol):
    metrics = evaluate_image(BOX_A, [], [], protocol, scorer)
    assert (metrics.map50, metrics.map, metrics.precision, metrics.recall) == (0, 0, 0, 0)


@parametrize_scorer
def test_class_without_ground_truth_is_omitted_from_the_mean(scorer):
    predictions = [make_instances([BOX_A, BOX_B], [0, 1], [0.5, 0.9])]
    metrics = compute_metrics([make_instances(BOX_A)], predictions, ["a", "b"], scorer=scorer)
    assert metrics.map == pytest.approx(1)
    assert metrics.per_class["b"] == ClassMetrics(boxes=0, map50=None, map=None, precision=None, recall=None)


@parametrize_scorer
def test_detection_on_an_image_without_ground_truth_is_a_false_positive(scorer):
    predictions = [make_instances(BOX_A, scores=[0.5]), make_instances(BOX_A, scores=[0.9])]
    metrics = compute_metrics([make_instances(BOX_A), make_instances([])], predictions, ["a"], scorer=scorer)
    assert metrics.map == pytest.approx(0.5)


def test_yolo_protocol_interpolates_to_recall_one():
    assert evaluate_image(BOX_A, BOX_A, [0.9], "yolo").map == pytest.approx(0.995)
    assert evaluate_image([BOX_A, BOX_B], BOX_A, [0.9], "yolo").map50 == pytest.approx(0.75)
    assert evaluate_image([BOX_A, BOX_B], BOX_A, [0.9], "coco").map50 == pytest.approx(51 / 101)


@pytest.mark.parametrize(("protocol", "expected_recall"), [("coco", 1), ("yolo", 0.5)])
def test_only_coco_matches_a_detection_to_its_second_best_box(protocol, expected_recall):
    metrics = evaluate_image([BOX_A, [2, 0, 12, 10]], [BOX_A, [0.5, 0, 10.5, 10]], [0.9, 0.8], protocol)
    assert metrics.recall == expected_recall


def test_nms_equals_torchvision_and_has_no_timeout(monkeypatch):
    timestamps = itertools.count(step=3600)
    for clock in ("time", "perf_counter", "monotonic"):
        monkeypatch.setattr(time, clock, lambda: next(timestamps))
    torch.manual_seed(0)
    boxes = make_random_targets([1500], 300, 300, 1).boxes
    scores = torch.rand(1500, 3)
    (detections,) = apply_batched_nms(boxes[None], scores[None], NmsConfig(confidence=0.3, iou=0.5))
    monkeypatch.undo()
    cells, labels = (scores > 0.3).nonzero(as_tuple=True)
    kept = batched_nms(boxes[cells], scores[cells, labels], labels, 0.5)
    assert torch.equal(detections.boxes, boxes[cells[kept]])
    assert torch.equal(detections.labels, labels[kept])


@pytest.mark.parametrize("protocol", ["coco", "yolo"])
def test_predictions_are_in_image_pixels(marked, protocol):
    samples = read_dataset(marked).val
    predictions = predict_tiles(RectangleDetector(), TileDataset(samples, 256), 2, protocol, NmsConfig())
    for sample, detections in zip(samples, predictions, strict=True):
        np.testing.assert_allclose(detections.boxes, sample.boxes, atol=2)


@parametrize_scorer
@pytest.mark.parametrize(("protocol", "perfect_ap"), [("coco", 1), ("dota", 1), ("yolo", 0.995)])
def test_detections_of_difficult_objects_and_in_regions_are_ignored(scorer, protocol, perfect_ap):
    outer = [100, 100, 200, 200]
    inner = [110, 110, 120, 120]

    def compute_map(label, flag, *boxes):
        ground_truth = make_instances([BOX_A, outer], [0, label], ignore=[0, flag])
        detections = make_instances([*boxes, BOX_A], scores=[0.9] * len(boxes) + [0.5])
        metrics = compute_metrics([ground_truth], [detections], ["a", "b"], protocol, scorer)
        assert (metrics.per_class["a"].boxes, metrics.recall, metrics.map_large) == (1, 1, None)
        return metrics.map

    assert compute_map(0, DIFFICULT) == compute_map(0, DIFFICULT, outer) == pytest.approx(perfect_ap)
    assert compute_map(0, DIFFICULT, inner) == compute_map(1, REGION, inner) == pytest.approx(0.5, abs=0.01)
    assert compute_map(0, REGION, inner, inner) == compute_map(ANY_CLASS, REGION, inner) == pytest.approx(perfect_ap)


def test_partitioned_images_have_the_map_of_pycocotools(monkeypatch):
    monkeypatch.setattr(coco, "PARTITION_SIZE", 8)
    monkeypatch.setattr(coco, "MAX_UNPARTITIONED_BOXES", 32)
    ground_truth, predictions = generate_dense_instances(0)
    # Partitioning changes the order of the images, which breaks ties between scores.
    predictions = [replace(detections, scores=torch.rand(len(detections))) for detections in predictions]
    expected = get_precision(run_pycocotools(ground_truth, predictions, 3))[..., 0].mean()
    assert compute_metrics(ground_truth, predictions, "abc").map == pytest.approx(expected, abs=1e-6)
