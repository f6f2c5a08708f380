"""Parameter counts, FLOPs and latency. Reference counts are for 15 classes and 640 px."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import RectangleDetector, build_test_detector, run_cli
from torch import nn
from torchvision.ops import deform_conv2d

from nadirlab.blocks.deform import deform_conv
from nadirlab.evaluation.complexity import compute_complexity, count_flops, count_parameters
from nadirlab.evaluation.latency import LatencyTarget, measure_latencies
from nadirlab.models import DflHead

DFL_PARAMS = 16  # upstream stores the DFL bin values of each head as parameters


@pytest.mark.parametrize(
    ("model", "params", "gflops", "train_params", "train_gflops"),
    [
        ("yolov5n", 1_779_460, 4.189, None, None),
        ("yolov5s", 7_050_580, 15.874, None, None),
        ("yolov5m", 20_909_508, 48.034, None, None),
        ("yolov5l", 46_183_668, 107.876, None, None),
        ("yolov9t", 1_881_549 - DFL_PARAMS, 7.096, 2_622_410 - 2 * DFL_PARAMS, 10.720),
        ("yolov9s", 7_080_733 - DFL_PARAMS, 26.240, 9_608_858 - 2 * DFL_PARAMS, 38.769),
        ("yolov9c", 25_238_653 - DFL_PARAMS, 101.858, 50_730_618 - 2 * DFL_PARAMS, 236.794),
        ("yolov8n", 3_008_573 - DFL_PARAMS, 8.098, None, None),
        ("yolov8s", 11_131_389 - DFL_PARAMS, 28.463, None, None),
        ("yolov8m", 25_848_445 - DFL_PARAMS, 78.727, None, None),
        ("yolov8l", 43_618_173 - DFL_PARAMS, 164.869, None, None),
        ("yolov7", 36_555_316, 103.393, None, None),
        ("yolov3_tiny", 8_699_032, 12.932, None, None),
        ("yolov5s head=p2", 7_196_496, 18.745, None, None),
        ("yolov8s head=p2 head.width_from=finest", 10_630_348 - DFL_PARAMS, 36.681, None, None),
    ],
)
def test_counts_equal_upstream(model, params, gflops, train_params, train_gflops):
    cost = compute_complexity(build_test_detector(*f"model={model}".split()), 640)
    assert (cost.params, cost.train_params) == (params, train_params or params)
    assert round(cost.gflops, 3) == gflops
    assert round(cost.train_gflops, 3) == (train_gflops or gflops)
    assert cost.uncounted == []


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


P2 = "head=p2 head.width_from=finest"


@pytest.mark.parametrize(
    ("model", "unfused_params", "params", "gflops", "coco_params", "coco_gflops"),
    [
        ("yolo11n", 2_592_765, 2_585_077, 6.386, 2_624_080, 6.541),
        mark_slow("yolo11s", 9_433_597, 9_418_605, 21.449, 9_458_752, 21.589),
        mark_slow("yolo11m", 20_064_573, 20_041_597, 67.824, 20_114_688, 68.103),
        mark_slow("yolo11l", 25_322_045, 25_290_877, 86.875, 25_372_160, 87.155),
        ("yolo26n", 2_509_650, 2_377_761, 5.325, 2_572_280, 5.480),
        mark_slow("yolo26n model.nms=false", 2_509_650, 2_377_761, 5.325, 2_572_280, 5.480),
        mark_slow("yolo26s", 9_959_474, 9_470_985, 20.793, 10_009_784, 20.933),
        mark_slow("yolo26m", 21_796_018, 20_361_017, 68.146, 21_896_248, 68.426),
        mark_slow("yolo26l", 26_199_474, 24_757_305, 86.516, 26_299_704, 86.796),
        mark_slow(f"yolo26n {P2}", 2_519_672, 2_403_508, 6.583, 2_662_400, 7.527),
        mark_slow(f"yolo26s {P2}", 9_670_744, 9_409_436, 24.376, 9_765_856, 25.011),
    ],
)
def test_yolo11_and_yolo26_counts_equal_upstream(model, unfused_params, params, gflops, coco_params, coco_gflops):
    constants = DFL_PARAMS if model.startswith("yolo11") else 0
    overrides = f"model={model}".split()
    assert measure_counts(overrides, 15, 640) == (unfused_params - constants, params - constants, gflops)
    assert measure_counts(overrides, 80, 640)[::2] == (coco_params - constants, coco_gflops)


@pytest.mark.parametrize(
    ("model", "unfused_params", "params", "gflops"),
    [
        ("yolov8n", 3_085_440 - DFL_PARAMS, 3_080_144 - DFL_PARAMS, 21.356),
        ("yolo11n", 2_664_432 - DFL_PARAMS, 2_656_648 - DFL_PARAMS, 17.222),
        ("yolo26n", 2_652_984, 2_449_332, 14.751),
    ],
)
def test_oriented_counts_equal_upstream_at_1024_px(model, unfused_params, params, gflops):
    assert measure_counts([f"model={model}", "task=obb"], 15, 1024) == (unfused_params, params, gflops)


def measure_counts(overrides, class_count, imgsz):
    """The parameters before and after fusion, and the GFLOPs up to the head's logits, as the references count them."""
    detector = build_test_detector(*overrides, classes=class_count)
    cost = compute_complexity(detector, imgsz)
    assert cost.uncounted == []
    cell_count = sum((imgsz // stride) ** 2 for stride in (8, 16, 32))
    decoding_flops = 2 * 4 * DFL_PARAMS * cell_count if isinstance(detector.head, DflHead) else 0
    return count_parameters(detector), cost.params, round(cost.gflops - decoding_flops / 1e9, 3)


def test_plan_reports_the_counts_of_both_papers(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = [
        (50_730_618 - 2 * DFL_PARAMS, "236.794"),
        (49_848_314 - 2 * DFL_PARAMS, "262.956"),
        (39_937_688 - 2 * DFL_PARAMS, "303.980"),
        (39_937_688 - 2 * DFL_PARAMS, "303.980"),
        (39_978_648 - 2 * DFL_PARAMS, "303.98"),
        (7_050_580, "15.874"),
        (7_152_599, "17.29"),
        (7_053_204, "15.93"),  # 15.874 + 0.0605: two convolutions and two products
        (7_116_125, "16.08"),
        (7_966_056, "36.66"),
        (8_070_712, "38.14"),
    ]
    names = [f"improved_yolov9-{row}" for row in ("baseline", "c3", "p2", "giou", "se")]
    names += [f"sed_yolo-{row}" for row in ("baseline", "sac", "ema", "adaptive", "dyhead", "full")]
    plan = run_cli(capsys, "plan", "--json", f"experiment={','.join(names)}")
    for planned, (params, gflops) in zip(plan, expected, strict=True):
        assert planned["cost"]["train_params"] == params
        assert f"{planned['cost']['train_gflops']:.{len(gflops.split('.')[1])}f}" == gflops
    assert plan[2]["cost"] == plan[3]["cost"]
    assert (plan[4]["choices"]["neck"], plan[4]["choices"]["head"]) == ("se", "p2")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "class_count", "expected_params"),
    [("ssd", 90, 35_641_826), ("fasterrcnn", 90, 41_755_286), ("retinanet", 90, 34_014_999)],
)
def test_torchvision_models_have_their_published_parameter_count(model, class_count, expected_params):
    detector = build_test_detector(f"model={model}", classes=class_count)
    # The published ResNets have frozen batch norms, which have no parameters.
    norm_params = sum(count_parameters(module) for module in detector.modules() if isinstance(module, nn.BatchNorm2d))
    assert count_parameters(detector) - norm_params == expected_params
    assert count_parameters(detector.copy_for_inference()) == expected_params + norm_params // 2


def test_convolution_flops_are_independent_of_the_api():
    weight = torch.zeros(256, 256, 3, 3)
    offsets = torch.zeros(1, 18, 20, 20)
    masks = torch.ones(1, 9, 20, 20)
    for call in (
        nn.Conv2d(256, 256, 3, padding=1),
        lambda x: F.conv2d(x, weight, padding=1),
        lambda x: deform_conv2d(x, offsets, weight, padding=1, mask=masks),
        lambda x: deform_conv(x, offsets, masks, weight),
    ):
        assert count_flops(call, torch.zeros(1, 256, 20, 20)) == (2 * 9 * 256 * 256 * 400, set())


def test_attention_products_are_counted():
    token_count, width = 50, 32
    layer = nn.MultiheadAttention(width, 4, batch_first=True).eval()
    x = torch.zeros(1, token_count, width)
    products = 4 * token_count**2 * width
    assert count_flops(lambda x: F.scaled_dot_product_attention(*[x[None]] * 3), x) == (products, set())
    assert count_flops(lambda x: layer(x, x, x, need_weights=False), x) == (
        products + 8 * token_count * width**2,
        set(),
    )
    assert torch.backends.mha.get_fastpath_enabled()


def test_uncounted_operator_is_reported():
    assert count_flops(lambda x: torch.fft.rfft2(x).abs(), torch.zeros(1, 4, 8, 8)) == (0, {"aten._fft_r2c"})


def test_identical_graphs_have_equal_latency_under_clock_drift():
    overrides = ("loss=ciou", "loss=wiou", "head=p2")
    detectors = [build_test_detector(override).copy_for_inference() for override in overrides]
    assert str(detectors[0]) == str(detectors[1])
    now, call_count = 0.0, 0

    def advance_clock(module, inputs, output):
        """Time is proportional to the output size, and the cost per element grows by 0.1% with each call."""
        nonlocal now, call_count
        call_count += 1
        now += output.numel() * 1e-6 * (1 + call_count / 1000)

    for layer in nn.ModuleList(detectors).modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_hook(advance_clock)
    ciou, wiou, p2 = measure_latencies(
        [LatencyTarget(model, torch.rand(1, 3, 64, 64), 0.6) for model in detectors], clock=lambda: now
    )
    assert abs(ciou.latency_ms - wiou.latency_ms) < ciou.latency_iqr_ms / 4
    assert p2.latency_ms > 1.1 * ciou.latency_ms
    assert ciou.fps == pytest.approx(1000 / ciou.latency_ms)


def test_noisy_timings_increase_the_round_count():
    model = RectangleDetector()
    model.forward = lambda images: images

    def measure_with_jitter(spread):
        durations = np.random.default_rng(0).uniform(0.04 - spread, 0.04 + spread, 10_000)
        clock = iter(np.cumsum(durations)).__next__
        return measure_latencies([LatencyTarget(model, torch.zeros(1, 3, 8, 8), 0.6)] * 2, clock=clock)

    assert [latency.speed_protocol.rounds for latency in measure_with_jitter(0.001)] == [15, 15]
    for latency in measure_with_jitter(0.02):
        assert latency.speed_protocol.rounds == 120
        assert latency.latency_ms == pytest.approx(40, rel=0.1)


def test_training_counts_include_both_heads_of_yolo26():
    detector = build_test_detector("model=yolo26n")
    cost = compute_complexity(detector, 64)
    head_parameters = sum(parameter.numel() for parameter in detector.copy_for_inference().head.parameters())
    assert cost.train_params == cost.params + head_parameters and cost.train_gflops > cost.gflops
