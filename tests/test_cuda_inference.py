"""NMS, scene prediction and timing on a GPU, against the CPU or eager execution."""

import numpy as np
import pytest
import torch
from nms_reference import NMS_CONFIGS, assert_equal_to_reference, make_dense_outputs
from support import build_test_detector

from nadirlab.boxes.nms import apply_batched_nms
from nadirlab.data.imagery.preprocessing import ImagePreprocessor
from nadirlab.data.imagery.resolution import TrainingScale
from nadirlab.evaluation.latency import LatencyTarget, capture_forward, describe_precision, measure_latencies
from nadirlab.evaluation.predictions import detect_objects
from nadirlab.inference.inference_config import InferenceConfig
from nadirlab.inference.predictor import Predictor
from nadirlab.models.detector import Detector
from nadirlab.structures import NmsConfig

pytestmark = pytest.mark.cuda


class BrightCells(Detector):
    """Detects each cell of 8 × 8 px with its mean brightness as the score."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))

    def loss(self, images, targets):
        raise NotImplementedError

    def forward(self, images):
        scores = torch.nn.functional.avg_pool2d(images[:, :1], 8) * self.gain
        rows, columns = (8.0 * torch.arange(count, device=images.device) for count in scores.shape[2:])
        corners = torch.cartesian_prod(rows, columns).flip(1)
        return torch.cat([corners, corners + 8], 1).expand(len(images), -1, -1), scores.flatten(2).mT


def build_latency_target(*overrides):
    model = build_test_detector(*overrides).copy_for_inference().cuda()
    return LatencyTarget(model, model.prepare_images(torch.randint(256, (1, 128, 128, 3), dtype=torch.uint8)), 0.6)


@pytest.mark.parametrize("settings", NMS_CONFIGS)
def test_nms_equals_torchvisions_on_the_cpu(settings):
    boxes, scores = make_dense_outputs()
    assert_equal_to_reference(apply_batched_nms(boxes.cuda(), scores.cuda(), settings), boxes, scores, settings)


def test_a_scene_in_batches_on_a_side_stream_equals_the_cpus(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    cells = (np.random.default_rng(0).random((64, 64)) < 0.05).astype(np.uint8) * 255
    placement = "EPSG:32631", rasterio.Affine(1, 0, 500_000, 0, -1, 0)
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 512, 512, 3, *placement, "uint8", 1, tiled=True) as file:
        file.write(np.stack([cells.repeat(8, 0).repeat(8, 1)] * 3))
    viewing = InferenceConfig(["cell"], 128, ImagePreprocessor(), None, TrainingScale([128] * 3), 0.25, False, 0.5, 0.6)
    expected = Predictor(BrightCells(), viewing).predict(tmp_path / "a.tif")
    with torch.cuda.stream(torch.cuda.Stream()):
        actual = Predictor(BrightCells().cuda(), viewing).predict(tmp_path / "a.tif")
    assert len(expected) == np.count_nonzero(cells)
    np.testing.assert_array_equal(actual.boxes, expected.boxes)


@pytest.mark.parametrize("choice", ["model=yolov8n", "model=yolov5n backbone=sac attention=ema head=p3_dyhead"])
def test_float16_scores_are_close_to_float32(choice):
    model = build_latency_target(*choice.split()).detector
    images = list(np.random.default_rng(0).integers(256, size=(2, 120, 128, 3), dtype=np.uint8))
    arguments = model, images, (128, 128), NmsConfig(0.0, 1.0, 50), [False] * 2
    for actual, expected in zip(detect_objects(*arguments, torch.float16), detect_objects(*arguments), strict=True):
        assert len(actual) == 50
        torch.testing.assert_close(actual.scores, expected.scores, rtol=0.05, atol=0)


@pytest.mark.parametrize("choice", ["model=yolov8n", "model=yolov5n backbone=sac attention=ema head=p3_dyhead"])
def test_a_replay_equals_the_eager_forward_pass(choice):
    target = build_latency_target(*choice.split())
    capture = capture_forward(target)
    target.image.uniform_()
    capture.replay()
    with torch.inference_mode():
        torch.testing.assert_close(capture.outputs, target.detector(target.image), rtol=1e-3, atol=1e-4)


def test_only_a_detector_that_synchronizes_is_timed_eagerly():
    synchronizing, plain = build_latency_target("+attention._target_=own_modules.Thresholded"), build_latency_target()
    speeds = measure_latencies([synchronizing, plain])
    assert [speed["latency_method"] for speed in speeds] == ["eager", "cuda_graph"]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_the_precision_names_tf32_only_when_it_is_enabled(monkeypatch):
    device = torch.device("cuda")
    for enabled in (True, False):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", enabled)
        assert ("TF32" in describe_precision(device)) == (enabled and torch.cuda.is_tf32_supported())
