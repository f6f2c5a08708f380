"""The statistics and model artifacts of a report: bootstrap, confusion matrix, TIDE, heatmaps and the graph."""

import numpy as np
import pytest
import torch
from support import RectangleDetector, build_test_detector, make_instances

from nadirlab.errors import ConfigError
from nadirlab.evaluation import analysis, coco
from nadirlab.evaluation.bootstrap import compute_bootstrap_ap, sample_scene_weights
from nadirlab.evaluation.box_table import build_columns, build_ground_truth_columns
from nadirlab.evaluation.metrics import compute_metrics
from nadirlab.file_io import save_arrays
from nadirlab.inference.graph_tracer import trace_graph
from nadirlab.inference.layercam import compute_layercam


def generate_instances(image_count, class_count=3):
    generator = np.random.default_rng(0)
    ground_truth, predictions = [], []
    for _ in range(image_count):
        box_count = generator.integers(0, 12)
        corners = generator.uniform(0, 200, (box_count, 2))
        boxes = np.c_[corners, corners + generator.uniform(10, 40, (box_count, 2))]
        labels = generator.integers(class_count, size=box_count)
        ground_truth.append(make_instances(boxes, labels, ignore=generator.choice(3, box_count, p=[0.8, 0.1, 0.1])))
        indices = generator.integers(box_count, size=2 * box_count) if box_count else []
        noisy_boxes = np.r_[boxes[indices] + generator.normal(0, 2, (2 * box_count, 4)), [[0, 0, 9, 9]]]
        predictions.append(make_instances(noisy_boxes, np.r_[labels[indices], 0], generator.random(len(noisy_boxes))))
    return ground_truth, predictions


@pytest.mark.parametrize("protocol", ["coco", "yolo", "dota"])
def test_bootstrap_ap_equals_ap_with_repeated_scenes(protocol):
    ground_truth, predictions = generate_instances(12)
    image_scenes = np.arange(12) // 2
    weights = np.r_[np.ones((1, 6), int), sample_scene_weights(6, 8)]
    columns = build_ground_truth_columns(ground_truth), build_columns(predictions)
    outcomes = analysis.match_detections(*columns, protocol)
    bootstrap_ap = compute_bootstrap_ap(*columns, outcomes, image_scenes, weights, protocol)
    assert (weights.sum(1) == 6).all() and len(np.unique(bootstrap_ap.mean(1))) > 5
    for ap, counts in zip(bootstrap_ap, weights):
        indices = np.repeat(np.arange(12), counts[image_scenes])
        resampled_truth = [ground_truth[index] for index in indices]
        resampled_predictions = [predictions[index] for index in indices]
        expected = compute_metrics(resampled_truth, resampled_predictions, "abc", protocol, "pycocotools")
        assert (ap[0], ap.mean()) == pytest.approx((expected.map50, expected.map), abs=1e-6)


def test_tiles_of_a_scene_are_resampled_together(tmp_path):
    ground_truth, predictions = generate_instances(5)
    names = ["P1__1024__0___0.png", "P1__1024__824___0.png", "P2__1024__0___0.png", "1.png", "1.png"]
    arrays = {f"truth_{key}": column for key, column in build_columns(ground_truth).items()}
    arrays |= build_columns(predictions) | {"names": np.array(names), "sizes": np.full((5, 2), 1024)}
    save_arrays(tmp_path / "predictions.npz", arrays)
    scene_names = analysis.load_predictions(tmp_path).scene_names
    assert scene_names[0] == scene_names[1] and len(set(scene_names)) == 4


def make_squares(*left_edges):
    return [[left, 0, left + 10, 10] for left in left_edges]


def test_confusion_matrix_and_precision_curves_match_known_values():
    ground_truth = build_columns([make_instances(make_squares(0, 20, 40, 60), [0, 0, 0, 1], ignore=[0, 0, 0, 1])])
    detections = build_columns([make_instances(make_squares(80, 0, 20, 60), [0, 0, 1, 1], [0.9, 0.8, 0.7, 0.6])])
    assert analysis.compute_confusion_matrix(ground_truth, detections, 2).tolist() == [[1, 1, 1], [0, 0, 0], [1, 0, 0]]
    outcomes = analysis.match_detections(ground_truth, detections, "coco")[0]
    curves = analysis.compute_precision_curves(ground_truth, detections, outcomes, 2)
    assert curves[0].tolist() == [0.5] * 67 + [0] * 134 and np.isnan(curves[1]).all()


@pytest.mark.parametrize("max_box_count", [1024, 1])
@pytest.mark.parametrize(
    ("error_name", "left_edges", "expected_gain"),
    [("background", [90, 0, 20], 1 / 3), ("badly placed", [6, 0, 20], 1 / 3), ("missed", [0], 50 / 101)],
)
def test_tide_attributes_each_error_type(monkeypatch, max_box_count, error_name, left_edges, expected_gain):
    monkeypatch.setattr(coco, "MAX_UNPARTITIONED_BOXES", max_box_count)
    ground_truth = build_ground_truth_columns([make_instances(make_squares(0, 20))])
    detections = build_columns([make_instances(make_squares(*left_edges), scores=[0.9, 0.8, 0.7][: len(left_edges)])])
    gains = coco.compute_tide_errors(ground_truth, detections, 1)
    assert gains == pytest.approx(dict.fromkeys(gains, 0) | {error_name: expected_gain}, abs=1e-6)


class BrightnessDetector(RectangleDetector):
    """Its only score is the sum of the brightness above 0.5, over cells of 8 px."""

    def __init__(self):
        super().__init__()
        self.neck = torch.nn.Conv2d(3, 1, 8, 8)
        self.neck.weight.data.fill_(1 / 192)
        self.neck.bias.data.fill_(-0.5)

    def predict(self, images, nms_config):
        return [make_instances([[0, 0, 1, 1]], scores=self.neck(images).relu_().sum()[None])]


@pytest.mark.parametrize(("width", "height"), [(200, 75), (70, 130)])
def test_heatmap_is_aligned_with_a_non_square_image(width, height):
    image = np.zeros((height, width, 3), np.uint8)
    image[30:54, 20:44] = 255
    heatmap = compute_layercam(BrightnessDetector(), image)
    center = [(heatmap * grid).sum() / heatmap.sum() for grid in np.indices(heatmap.shape)]
    assert heatmap.shape == (height, width) and center == pytest.approx([41.5, 31.5], abs=3)
    assert not heatmap[62:].any() and not heatmap[:, 52:].any()


@pytest.mark.parametrize(
    ("choices", "layer"),
    [
        ("model=yolov5n backbone=sac attention=ema head=p2_dyhead", None),
        ("model=yolov5n attention=cbam", "attention"),
        ("model=yolov9t neck=se_adaptive", "neck.top_down.p3.attention"),
        ("model=yolov8n", "neck.bottom_up.p5"),
        ("model=yolov3_tiny", None),
        ("model=retinanet", None),
        ("model=fasterrcnn", "network.backbone.fpn"),
    ],
)
def test_heatmap_depends_on_weights_and_traced_graph_is_connected(choices, layer):
    image = np.random.default_rng(0).integers(256, size=(70, 120, 3), dtype=np.uint8)
    models = [build_test_detector(*choices.split(), f"seed={seed}", classes=2) for seed in (0, 1)]
    first, second = (compute_layercam(model, image, layer) for model in models)
    assert (
        first.shape == (70, 120)
        and first.min() >= 0
        and min(first.max(), second.max()) > 0
        and np.isfinite(first).all()
    )
    assert not np.allclose(first / first.max(), second / second.max(), atol=0.01)
    assert all(node.inputs for node in trace_graph(models[0], 3)[1:])


def test_traced_graph_has_the_connections_and_blocks_of_the_neck():
    model = build_test_detector("neck=se_adaptive")
    nodes = {node.name: node for node in trace_graph(model, 3)}
    assert nodes["neck.bottom_up.p4"].inputs == ["backbone.stages.p4", "neck.down.p4", "neck.lateral.p4"]
    assert nodes["neck.top_down.p3"].kinds == ["C3", "SE"]
    assert nodes["neck.top_down.p3"].fusion == "AdaptiveConcat"
    assert (nodes["backbone.stages.p3"].downsampler, nodes["backbone.stages.p3"].fusion) == ("Conv", None)
    assert nodes["neck.top_down.p3"].outputs == [(8, 64)]


def test_unknown_heatmap_layer_error_suggests_a_name():
    model = build_test_detector()
    with pytest.raises(ConfigError, match=r"no layer neck.topdown.p3; it has neck.top_down.p3"):
        compute_layercam(model, np.zeros((64, 64, 3), np.uint8), "neck.topdown.p3")
