"""ONNX and OpenVINO exports against PyTorch."""

import copy
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import ROOT, RectangleDetector, build_test_detector, read_records, run_cli
from test_predict import CONFIG

from nadirlab.config.composition import CONFIG_DIRECTORY
from nadirlab.data.annotations.reader import read_dataset
from nadirlab.errors import ConfigError, DataError
from nadirlab.inference import export
from nadirlab.inference.export_parity import TOLERANCE, build_test_images, check_export
from nadirlab.inference.runtimes import ExportedDetector
from nadirlab.models.detector import to_network_input
from nadirlab.workflows.latency import measure_row_latencies
from nadirlab.workflows.loader import load

# The loss and the assigner are not in the inference graph.
GROUPS = ("backbone", "neck", "head", "attention", "block", "downsample", "upsample", "fusion", "spp", "activation")
CHOICES = [
    "model=yolov5n backbone=sac neck=se_adaptive head=p2_dyhead attention=ema",
    "model=yolov8n backbone=c3 neck=se head=p3_dyhead attention=cbam",
    "model=yolov8n backbone=timm backbone.name=resnet10t backbone.pretrained=false neck=adaptive head=p2 attention=eca",
    "model=yolov9t backbone=stock neck=none head=p3 attention=coord",
    "model=yolov7 attention=simam",
    "model=yolov3_tiny attention=se",
    "model=yolov5n attention=none task=obb head=p2_no_p5",
    "model=yolov8n task=obb head=p2_shared",
    "model=yolov8n head=shared",
    "model=yolo11n head=no_p5",
    "model=yolo26n task=obb model.nms=false",
    "model=dfine_n imgsz=128",
    "model=yolov8n block=stock downsample=stock upsample=stock fusion=stock spp=stock activation=stock",
    "model=yolo11n block=pconv downsample=spd upsample=dysample fusion=bifpn spp=aspp activation=relu",
    "model=yolo26n block=ghost downsample=adown upsample=carafe fusion=asff spp=sppcspc activation=hardswish",
    "model=yolov5n block=gsconv downsample=conv upsample=bilinear fusion=adaptive spp=none activation=gelu",
    "model=yolov9t block=rfaconv spp=sppf activation=mish",
    "model=yolov8n block=lsk activation=leaky_relu",
    "model=yolov3_tiny block=c2f",
    "model=yolov7 block=c3",
    "model=yolov5n block=c3k2",
    "model=yolov8n block=gelan",
]


def test_choices_cover_every_option():
    options = {f"{group}={path.stem}" for group in GROUPS for path in (CONFIG_DIRECTORY / group).glob("*.yaml")}
    assert set() < options <= set(" ".join(CHOICES).split())


def build_input_dependent_detector(*overrides):
    """At initialization the outputs are nearly constant, so even a wrong graph would match them."""
    torch.manual_seed(0)
    detector = build_test_detector(*overrides, classes=3).train()
    with torch.no_grad():
        for parameter in detector.parameters():
            if not parameter.any():
                parameter += 0.02 * torch.randn_like(parameter)
        for module in detector.modules():
            module.momentum = 1
        detector.run_training_graph(to_network_input(torch.from_numpy(build_test_images(3)[0])))
        for name, buffer in detector.named_buffers():
            if name.endswith("running_var"):
                buffer *= 1.2  # at unit gain, a deep random network is ill-conditioned
    return detector.copy_for_inference()


@pytest.fixture(scope="module")
def predictor(learned):
    return load(learned[1])


@pytest.mark.slow
@pytest.mark.parametrize("choices", CHOICES)
def test_every_option_exports(tmp_path, choices):
    detector = build_input_dependent_detector(*choices.split())
    batches = build_test_images(3)
    _, scores = detector(to_network_input(torch.from_numpy(batches[0])))
    assert scores.std(1).min() > 1e-5
    config = replace(CONFIG, task=detector.task, uses_nms=detector.uses_nms)
    onnx_model = export.convert_to_onnx(detector, 3)
    for name, model in (("model.onnx", onnx_model), ("model.xml", export.convert_to_openvino(onnx_model))):
        export.save_export(model, tmp_path / name, config)
        exported = ExportedDetector(tmp_path / name)
        assert check_export(exported, detector, batches) < TOLERANCE
        assert exported.task == ("obb" if "task=obb" in choices else "detect")
        assert exported.uses_nms == ("dfine" not in choices and "nms=false" not in choices)


@pytest.fixture(scope="module")
def onnx_model(predictor):
    return export.convert_to_onnx(predictor.detector, 3)


@pytest.fixture
def run_directory(learned, onnx_model, tmp_path, monkeypatch):
    """A copy of the run. Its graph is traced once for all tests."""
    monkeypatch.setattr(export, "convert_to_onnx", lambda *arguments: copy.deepcopy(onnx_model))
    return shutil.copytree(learned[1].parents[1], tmp_path / "study") / "runs" / learned[1].name


@pytest.mark.parametrize(
    ("format_name", "file_name", "runtime"), [("onnx", "model.onnx", "ONNX"), ("openvino", "model.xml", "OpenVINO")]
)
def test_export_works_without_its_run(
    tiny, learned, predictor, run_directory, tmp_path, capsys, format_name, file_name, runtime
):
    run_cli(capsys, "export", run_directory, "--format", format_name)
    for file in run_directory.glob("model.[obx]*"):
        content = file.read_bytes()
        assert bytes(ROOT) not in content and bytes(tiny) not in content
        file.rename(tmp_path / file.name)
    path = tmp_path / file_name
    metrics = run_cli(capsys, "evaluate", tiny, "--run", path, "--json")
    assert metrics["map50"] == pytest.approx(learned[0].metrics.map50, abs=1e-3)
    with pytest.raises(SystemExit, match="trained on 6 of the 6 train images"):
        run_cli(capsys, "evaluate", tiny, "--run", path, "--split", "train")

    image = read_dataset(tiny).val[0].path
    detections = load(path).predict(image, confidence=0.05)
    expected = predictor.predict(image, confidence=0.05, precision="float32")
    assert detections.names == expected.names != []
    np.testing.assert_allclose(detections.boxes, expected.boxes, atol=0.01)
    assert runtime in run_cli(capsys, "predict", path, image, "-o", tmp_path / "detections.csv")

    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(DataError, match="missing or damaged"):
        load(path)


def test_wrong_graph_is_not_written(run_directory, capsys):
    content = torch.load(run_directory / "model.ckpt")
    content["state_dict"]["head.scores.p3.2.bias"] += 0.5
    torch.save(content, run_directory / "model.ckpt")
    expected_files = sorted(run_directory.iterdir())
    with pytest.raises(SystemExit, match="differs from PyTorch"):
        run_cli(capsys, "export", run_directory)
    assert sorted(run_directory.iterdir()) == expected_files


class IllConditionedDetector(torch.nn.Module):
    """The first class's score amplifies rounding errors by cancellation; the second is well-conditioned."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.tensor([1e5, 1e5 - 0.5, 0.5]))

    def forward(self, images):
        pixels = images[:, 0].flatten(1)
        terms = pixels[..., None] * self.weights
        scores = torch.stack([terms[..., 0] - terms[..., 1], terms[..., 2]], -1)
        return torch.ones(*pixels.shape, 4), scores


@pytest.mark.parametrize(("bias", "is_accepted"), [(0, True), (0.003, False), (torch.nan, False)])
def test_tolerance_admits_rounding_errors_but_not_a_smaller_bias(bias, is_accepted):
    detector = IllConditionedDetector()
    reference = export.ExportWrapper(copy.deepcopy(detector).double())

    def run_export(pixels):
        boxes, scores = reference(pixels)
        return boxes, scores.float() + bias

    batches = build_test_images(3)[1:]
    if is_accepted:
        assert check_export(run_export, detector, batches) > 0.003
    else:
        with pytest.raises(DataError, match="differs from PyTorch"):
            check_export(run_export, detector, batches)


def test_export_replaces_only_its_unmodified_files(run_directory, capsys):
    weights_path = run_directory / "model.bin"
    weights_path.write_text("user data")
    arguments = ["export", run_directory, "--format", "openvino"]
    with pytest.raises(SystemExit, match="add --overwrite"):
        run_cli(capsys, *arguments)
    assert weights_path.read_text() == "user data" and not (run_directory / "model.xml").exists()
    run_cli(capsys, *arguments, "--overwrite")
    run_cli(capsys, *arguments)
    assert weights_path.stat().st_size > 10_000


@pytest.mark.parametrize("file_name", ["small.xml", pytest.param("small.onnx", marks=pytest.mark.slow)])
def test_int8_export_has_the_printed_map(tiny, learned, run_directory, capsys, file_name):
    path = run_directory / file_name
    printed = run_cli(capsys, "export", run_directory, "--int8", "-o", path)
    float_map = learned[0].metrics.map50
    int8_map = run_cli(capsys, "evaluate", tiny, "--run", path, "--json")["map50"]
    assert f"mAP50 {100 * float_map:.1f} in float, {100 * int8_map:.1f} in int8" in printed
    assert int8_map > float_map / 2
    assert any(operator in path.read_bytes() for operator in (b"FakeQuantize", b"QuantizeLinear"))


def test_table_names_the_measured_runtime(run_directory, capsys):
    assert measure_row_latencies([(run_directory,)], "auto", "openvino") == 1
    assert "OpenVINO" in run_cli(capsys, "report", "--tables", run_directory.parents[1])
    assert read_records(run_directory.parents[1])[0]["cost"]["fps"] > 0


def test_detector_with_its_own_postprocessing_is_rejected():
    with pytest.raises(ConfigError, match="RectangleDetector cannot be exported, since it overrides `predict`"):
        export.convert_to_onnx(RectangleDetector(), 3)
