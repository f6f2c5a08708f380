import copy

import pytest
import torch
from support import build_test_detector, compose_spec, load_state_dict, run_cli, train_run

from nadirlab.errors import ConfigError
from nadirlab.evaluation.complexity import compute_complexity, count_parameters
from nadirlab.models import dfine
from nadirlab.models.factory import build_detector
from nadirlab.structures import PADDING_VALUE, NmsConfig, Targets

SMALL = ("model=dfine_n", "imgsz=96")
TARGETS = Targets(torch.tensor([[10.0, 12, 30, 40], [20, 8, 90, 60]]), torch.tensor([0, 3]), torch.tensor([0, 0]))


@pytest.fixture(scope="module")
def trained_detector():
    """No layer is still at zero, and the norms' statistics fit the images."""
    detector = build_test_detector(*SMALL)
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, detector.parameters()):
            parameter += 0.02 * torch.randn_like(parameter)
        for module in detector.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1
        detector(make_images(8))
    return detector.eval()


def make_images(count=2, height=96):
    return torch.rand(count, 3, height, 96, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("model", "millions", "gflops"), [("dfine_n", 4, 7), pytest.param("dfine_s", 10, 25, marks=pytest.mark.slow)]
)
def test_counts_are_near_the_papers(model, millions, gflops):
    cost = compute_complexity(build_test_detector(f"model={model}", "imgsz=640", classes=80), 640)
    assert round(cost.params / 1e6) == millions
    assert cost.gflops == pytest.approx(gflops, rel=0.12)  # the paper's counter omits attention's products
    assert cost.uncounted == []


@torch.no_grad()
def test_inference_copy_gives_the_same_outputs(trained_detector):
    fused = trained_detector.copy_for_inference()
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused.modules())
    assert count_parameters(fused) < count_parameters(trained_detector)
    torch.testing.assert_close(fused(make_images()), trained_detector(make_images()), atol=0.01, rtol=1e-3)


@torch.no_grad()
def test_short_image_gives_the_boxes_of_its_padded_square(trained_detector):
    images = make_images(height=64)
    square = torch.full((2, 3, 96, 96), PADDING_VALUE / 255)
    square[:, :, 16:80] = images
    expected = trained_detector(square)[0] - torch.tensor([0, 16, 0, 16])
    torch.testing.assert_close(trained_detector(images)[0], expected)


@torch.no_grad()
def test_prediction_suppresses_nothing(trained_detector):
    (detections,) = trained_detector.predict(make_images(1), NmsConfig(confidence=0, iou=0.01))
    assert len(detections) == (6 * 6 + 3 * 3) * 15


@torch.no_grad()
def test_denoising_depends_only_on_the_step(trained_detector):
    first, second = (copy.deepcopy(trained_detector).train() for _ in range(2))
    torch.manual_seed(1)
    losses = [first.loss(make_images(), TARGETS) for _ in range(2)]
    state = torch.manual_seed(2).get_state()
    assert second.loss(make_images(), TARGETS) == losses[0] != losses[1]
    assert torch.equal(torch.get_rng_state(), state)


@torch.no_grad()
def test_loss_ignores_the_pixels_of_ignored_regions(trained_detector):
    region = Targets(torch.tensor([[0.0, 64, 96, 96]]), torch.tensor([-1]), torch.tensor([1]))
    images, edited_images = make_images(), make_images()
    edited_images[1, :, 64:] = 1
    for ignored, is_equal in ((region, True), (None, False)):
        targets = Targets(TARGETS.boxes, TARGETS.labels, TARGETS.images, ignored)
        first, second = (copy.deepcopy(trained_detector).train().loss(x, targets) for x in (images, edited_images))
        assert (first == second) == is_equal


def test_every_parameter_gets_a_gradient_with_five_bands():
    detector = build_detector(compose_spec(*SMALL).config, 15, bands=5)
    with torch.autocast("cpu"):
        sum(detector.loss(torch.rand(2, 5, 96, 96), TARGETS).values()).backward()
    assert all(parameter.grad is not None for parameter in detector.parameters() if parameter.requires_grad)


def test_pretrained_directory_is_adapted_to_the_bands_and_classes(trained_detector, tmp_path):
    source = type(trained_detector.network)(copy.deepcopy(trained_detector.network.config))
    source.model.load_state_dict(trained_detector.network.model.state_dict())
    source.save_pretrained(tmp_path)
    config = compose_spec(*SMALL, "seed=1", f"model.pretrained={tmp_path}").config
    stored, actual = source.model.state_dict(), build_detector(config, 4, bands=1).network.model.state_dict()
    torch.testing.assert_close(actual[dfine.STEM_KERNEL], stored[dfine.STEM_KERNEL].sum(1, keepdim=True))
    changed = {
        name for name in stored if stored[name].is_floating_point() and not torch.equal(actual[name], stored[name])
    }
    assert changed == {name for name in stored if actual[name].shape != stored[name].shape}
    with pytest.raises(ConfigError, match="another size"):
        build_test_detector(*SMALL, "model.width=64", f"model.pretrained={tmp_path}")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="cannot be loaded"):
        build_detector(config, 4)
    assert build_detector(config, 4, download=False).name == "D-FINE"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task=obb", "D-FINE predicts only axis-aligned boxes"),
        ("block=ghost", "D-FINE .* refuses block=ghost"),
        ("loss=giou", "D-FINE .* refuses loss=giou"),
        ("model.levels=[p3,p4]", "consecutive levels that end at p5"),
    ],
)
def test_unsupported_choice_is_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        build_test_detector(*SMALL, override)


def test_missing_extra_error_names_it(monkeypatch):
    monkeypatch.setattr(dfine, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"nadirlab\[detr\]"):
        build_test_detector(*SMALL)


@pytest.mark.slow
def test_run_is_reproducible_and_exports(quick, tmp_path, capsys):
    overrides = [*(override for override in quick if override != "epochs=1"), "model=dfine_n", "epochs=3"]
    _, first = train_run(tmp_path / "first", *overrides)
    _, second = train_run(tmp_path / "second", *overrides, "val_interval=1")
    torch.testing.assert_close(load_state_dict(first), load_state_dict(second), atol=0, rtol=0)
    run_cli(capsys, "export", first)
    assert (first / "model.onnx").is_file()
