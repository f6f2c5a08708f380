import itertools
from functools import cache

import pytest
import torch
from detector_checks import assert_trains_and_fuses
from support import build_test_detector
from torch import nn

from nadirlab.errors import ConfigError
from nadirlab.models.contract_checks import verify_detector
from nadirlab.models.factory import import_target

OPTIONS = {
    "backbone": ["c3", "sac", "stock", "timm"],
    "neck": ["adaptive", "none", "se", "se_adaptive"],
    "head": ["p2", "p2_dyhead", "p3", "p3_dyhead"],
    "loss": ["ciou", "diou", "eiou", "giou", "iou", "nwd", "siou", "wiou"],
    "attention": ["cbam", "coord", "eca", "ema", "none", "se", "simam"],
}
SMALL_TIMM = ["backbone.name=test_efficientnet", "backbone.pretrained=false"]


def list_pairwise_combinations():
    """A greedy selection of combinations that covers every pair of options from two groups."""

    def get_option_pairs(combination):
        return set(itertools.combinations(zip(OPTIONS, combination), 2))

    pairs = {combination: get_option_pairs(combination) for combination in itertools.product(*OPTIONS.values())}
    selected, covered = [], set()
    while True:
        best = max(pairs, key=lambda combination: len(pairs[combination] - covered))
        if pairs[best] <= covered:
            return selected
        selected.append(dict(zip(OPTIONS, best)))
        covered |= pairs[best]


def list_assembly_cases():
    """Each combination on each family. The quick suite takes every second one, and rotates through the families."""
    cases = []
    for index, choices in enumerate(list_pairwise_combinations()):
        for family_index, model in enumerate(["yolov5n", "yolov8n", "yolov9t"]):
            marks = [] if index % 6 == 2 * family_index else [pytest.mark.slow]
            cases.append(pytest.param(model, choices, id="-".join([model, *choices.values()]), marks=marks))
    return cases


@pytest.mark.parametrize(
    ("model", "choices"),
    list_assembly_cases(),
)
def test_every_option_pair_trains_and_fuses(model, choices):
    if (model, choices["backbone"]) == ("yolov5n", "c3"):
        choices = choices | {"backbone": "stock"}  # the same graph; the refusal has its own test
    overrides = [f"{group}={option}" for group, option in choices.items()]
    if choices["backbone"] == "timm":
        overrides += SMALL_TIMM
    assert_trains_and_fuses(build_test_detector(f"model={model}", *overrides, classes=3))


@pytest.mark.parametrize(
    "model",
    [
        "yolov5s",
        *(pytest.param(f"yolov{size}", marks=pytest.mark.slow) for size in ("5m", "5l", "8s", "8l", "9s", "9c")),
    ],
)
def test_all_components_train_and_fuse_at_every_model_size(model):
    components = ["backbone=sac", "attention=ema", "neck=se_adaptive", "head=p2_dyhead", "neck.wide=true"]
    assert_trains_and_fuses(build_test_detector(f"model={model}", *components, classes=3))


@pytest.mark.parametrize("model", ["yolov7", "yolov3_tiny"])
def test_comparison_yolos_train_and_fuse(model):
    assert_trains_and_fuses(build_test_detector(f"model={model}", "attention=se", "loss=giou", classes=3))


@cache
def build_baseline_state(model):
    return build_test_detector(f"model={model}").state_dict()


@pytest.mark.parametrize("model", ["yolov5n", "yolov9t"])
@pytest.mark.parametrize("change", ["neck=se", "attention=ema", "head=p2", "loss=giou", "backbone=sac"])
def test_variants_with_one_seed_share_common_tensors(model, change):
    baseline = build_baseline_state(model)
    variant = build_test_detector(f"model={model}", change).state_dict()
    common = [name for name in baseline if name in variant and baseline[name].shape == variant[name].shape]
    assert all(torch.equal(baseline[name], variant[name]) for name in common)
    if change != "backbone=sac":
        assert set(baseline) - set(common) <= {"head.anchors"}


def test_initial_weights_depend_on_seed_and_module_name():
    first, second = (build_test_detector(f"seed={seed}").backbone.stages.p3.block for seed in (0, 1))
    assert not torch.equal(first.enter.conv.weight, second.enter.conv.weight)
    assert not torch.equal(first.enter.conv.weight, first.bypass.conv.weight)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("backbone=c3", "YOLOv5's stock backbone"),
        ("model=ssd loss=giou", "SSD is a comparison detector with a fixed loss, so it refuses loss=giou"),
        ("model=retinanet head.keep_tiny=false", "refuses head.keep_tiny=False"),
        ("model=yolov7 neck=se", "refuses neck=se"),
        ("model=yolov7 head=p2", "YOLOv7 detects on P3, P4 and P5 only"),
        ("model=yolov3_tiny head=p2", "detects on P4 and P5 only"),
        ("head.width_from=finest", "has no effect on YOLOv5"),
        ("head.width_from=p7", "choose p3 or finest"),
        ("head.levels=[p3,p5]", "choose consecutive levels"),
        ("neck.wide=true", "use head=p2"),
        ("neck.skip_levels=[p3]", "choose from p4"),
        ("+neck.attention.reduction=4", "neck.attention.reduction is set, but neck.attention names no module"),
        ("+neck.attention=se", "is not a module"),
        ("+neck.attention_levels=[p3]", "the neck has no attention"),
        ("neck=se +neck.attention.reductoin=4", "neck.attention.reductoin: SE has no such argument"),
        ("attention=ema attention.groups=7", "does not divide"),
        ("+attention._target_=nowhere.Gate", "No module named 'nowhere'"),
        ("backbone=timm backbone.name=resnet19", "not a timm model"),
        ("+neck.family=other", "neck.family has no effect"),
        ("backbone=timm backbone.name=beit_base_patch16_224 backbone.pretrained=false", "for one input size, 224"),
    ],
)
def test_invalid_component_config_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        build_test_detector(*overrides.split())


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "mobilenetv4_conv_small.e2400_r224_in1k"])
def test_timm_backbone_applies_pretrained_weights_and_normalization(name):
    import timm
    from torchvision.transforms.functional import normalize

    model = build_test_detector("backbone=timm", f"backbone.name={name}", "head=p2").eval()
    reference = timm.create_model(name, pretrained=True, features_only=True).eval()
    images = torch.rand(1, 3, 64, 96)
    expected = reference(normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))[1:]
    fused_backbone = model.copy_for_inference().backbone
    for backbone in (model.backbone, fused_backbone):
        torch.testing.assert_close(list(backbone(images).values()), expected, atol=2e-3, rtol=1e-3)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fused_backbone.modules())


@pytest.mark.parametrize("name", ["swin_tiny_patch4_window7_224", "test_vit", "vit_small_patch14_dinov2"])
def test_transformer_backbone_accepts_any_input_size(name):
    model = build_test_detector("backbone=timm", f"backbone.name={name}", "backbone.pretrained=false", "head=p2")
    verify_detector(model, 15)  # 96 × 128: checks each level's stride, and that every parameter gets a gradient
    with torch.no_grad():
        boxes, _ = model.copy_for_inference()(torch.rand(1, 3, 160, 64))
    assert boxes.shape == (1, 3 * sum(160 * 64 // stride**2 for stride in (4, 8, 16, 32)), 4)


@pytest.mark.parametrize("is_package", [False, True])
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import absent_dependency", "ModuleNotFoundError: No module named 'absent_dependency'"),
        ("from torch import absent_name", "ImportError: cannot import name 'absent_name'"),
        ("def broken(:", "SyntaxError"),
        ("int('x')", "ValueError: invalid literal"),
    ],
)
def test_import_error_in_custom_module_reports_its_line(tmp_path, monkeypatch, source, cause, is_package):
    package = tmp_path / f"package_{tmp_path.name}"
    package.mkdir()
    (package / "broken_gate.py").write_text(f"import os\n{source}\n")
    monkeypatch.syspath_prepend(tmp_path if is_package else package)
    with pytest.raises(ConfigError, match=rf"broken_gate\.py:2: {cause}") as raised:
        import_target("attention", f"{package.name}.broken_gate.Gate" if is_package else "broken_gate.Gate")
    assert "working directory" not in str(raised.value)
