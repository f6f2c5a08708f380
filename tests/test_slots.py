"""The slot groups: where an option applies, what it leaves alone, and every built-in option on every family."""

from functools import cache

import pytest
import torch
from detector_checks import assert_trains_and_fuses
from slot_modules import Block, ChannelPReLU, Upsampler
from support import ROOT, build_test_detector, compose_spec
from torch import nn

from nadirlab.blocks import SE
from nadirlab.errors import ConfigError
from nadirlab.evaluation.complexity import compute_complexity
from nadirlab.inference.graph_tracer import trace_graph
from nadirlab.report.figures.diagram_layout import merge_edge_modules
from nadirlab.training.fingerprint import compute_config_fingerprint

FAMILIES = ["yolov5n", "yolov8n", "yolov9t", "yolo11n", "yolo26n", "yolov9c", "yolov7", "yolov3_tiny"]
SMALL_FAMILY_COUNT = 5
OPTIONS = [
    f"{group}={path.stem}"
    for group in ("block", "downsample", "upsample", "fusion", "spp", "activation")
    for path in sorted((ROOT / "conf" / group).glob("*.yaml"))
    if path.stem != "stock"
]
OWN_BLOCK = "+block._target_=slot_modules.Block"


def list_paths(detector, module_type):
    return [path for path, module in detector.named_modules() if type(module) is module_type]


def list_family_cases(values):
    """Each value on each family. The quick suite rotates through the small families."""
    return [
        pytest.param(model, value, marks=[] if index % SMALL_FAMILY_COUNT == family_index else [pytest.mark.slow])
        for index, value in enumerate(values)
        for family_index, model in enumerate(FAMILIES)
    ]


@cache
def build_baseline_state(model):
    return build_test_detector(f"model={model}", classes=3).state_dict()


@pytest.mark.parametrize(("model", "option"), list_family_cases(OPTIONS))
def test_option_trains_fuses_is_counted_and_keeps_the_shared_weights(model, option):
    detector = build_test_detector(f"model={model}", option, classes=3)
    baseline, state = build_baseline_state(model), detector.state_dict()
    common = [name for name in baseline if name in state and baseline[name].shape == state[name].shape]
    assert common and all(torch.equal(baseline[name], state[name]) for name in common)
    assert compute_complexity(detector, 64).uncounted == []
    assert_trains_and_fuses(detector)


@pytest.mark.parametrize(
    ("model", "levels"), list_family_cases(["p2,p3,p4", "p4,p5", "p3,p4", "p2,p3", "p3", "p5", "p2", "p4"])
)
def test_any_consecutive_levels_train_without_the_later_stages(model, levels):
    overrides = [f"model={model}", f"head.levels=[{levels}]"]
    if model == "yolov7" or (model == "yolov3_tiny" and levels != "p4,p5"):
        with pytest.raises(ConfigError, match="detects on"):
            build_test_detector(*overrides)
        return
    detector = build_test_detector(*overrides, classes=3)
    assert list(detector.backbone.stages)[-1] == levels[-2:]
    assert list(detector.neck.channels) == levels.split(",")
    assert_trains_and_fuses(detector)


@pytest.mark.parametrize("name", ["resnet10t", "test_efficientnet"])
def test_timm_backbone_loses_its_last_stage_with_p5(name):
    overrides = ["backbone=timm", f"backbone.name={name}", "backbone.pretrained=false", "head.levels=[p3,p4]"]
    assert_trains_and_fuses(build_test_detector(*overrides, classes=3))


@pytest.mark.parametrize(
    ("overrides", "module_type", "expected"),
    [
        (f"{OWN_BLOCK} block.levels=[p3]", Block, "backbone.stages.p3.block neck.top_down.p3.block"),
        (f"{OWN_BLOCK} block.parts=backbone block.levels=[p2]", Block, "backbone.stages.p2.block"),
        (f"{OWN_BLOCK} block.parts=[bottom_up]", Block, "neck.bottom_up.p4.block neck.bottom_up.p5.block"),
        (f"{OWN_BLOCK} block.parts=[context]", Block, "context"),
        ("+upsample._target_=slot_modules.Upsampler", Upsampler, "neck.upsample.p4 neck.upsample.p3"),
        ("attention=se", SE, "attention"),
        (
            "attention=se attention.parts=[backbone,neck] attention.levels=[p4]",
            SE,
            "backbone.stages.p4.attention neck.top_down.p4.attention neck.bottom_up.p4.attention",
        ),
        ("activation=relu activation.parts=[spp]", nn.ReLU, "spp.enter.act spp.merge.act"),
    ],
)
def test_parts_and_levels_select_the_sites(overrides, module_type, expected):
    assert list_paths(build_test_detector("model=yolov8n", *overrides.split()), module_type) == expected.split()


def test_own_modules_in_all_slots_train_together_and_appear_in_the_diagram():
    detector = build_test_detector(
        "model=yolov9t",
        OWN_BLOCK,
        "block.levels=[p3]",
        "+upsample._target_=slot_modules.Upsampler",
        "+fusion._target_=slot_modules.FirstInputs",
        "fusion.skip=true",
        "+activation._target_=slot_modules.ChannelPReLU",
        classes=3,
    )
    assert not list_paths(detector, nn.SiLU) and list_paths(detector, ChannelPReLU)
    assert detector.neck.bottom_up.p4.block.enter.conv.in_channels == 3 * 7
    nodes = {node.name: node for node in merge_edge_modules(trace_graph(detector.copy_for_inference(), 3))}
    node = nodes["neck.top_down.p3"]
    assert (node.kinds, node.fusion, node.upsampler) == (["Block"], "FirstInputs", "Upsampler")
    assert node.inputs == ["backbone.stages.p3", "neck.top_down.p4"]
    assert_trains_and_fuses(detector)


def test_own_module_starts_the_same_wherever_else_it_applies():
    first, second, other_seed = (
        build_test_detector(OWN_BLOCK, override).neck.top_down.p3.block[0].conv.weight
        for override in ("block.parts=[neck]", "block.levels=[p3]", "seed=1")
    )
    assert torch.equal(first, second) and not torch.equal(first, other_seed)


def test_constructor_keeps_an_argument_named_like_a_placement_key():
    detector = build_test_detector("+attention._target_=slot_modules.SplitGate", "+attention.parts=4")
    assert detector.attention.gate.groups == 4


def test_placement_is_part_of_a_row_unless_it_is_null():
    default, null, neck = (
        compute_config_fingerprint(compose_spec("attention=se", *overrides).config)
        for overrides in ([], ["attention.parts=null"], ["attention.parts=[neck]"])
    )
    assert default == null != neck


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("block.parts=[neck]", "block.parts is set, but no option is chosen"),
        ("block=pconv block.parts=[]", "must be null or a list that is not empty"),
        ("block=pconv block.parts=[neck,hed]", "block.parts=hed selects nothing.* backbone p2 p3 p4 p5; context p5"),
        ("upsample=dysample upsample.levels=[p5]", "upsample.levels=p5 selects nothing .* top_down p3 p4$"),
        ("upsample=dysample head.levels=[p3]", "the upsample option selects nothing .* none"),
        ("attention=se attention.levels=[p3]", r"selects nothing in the default attention.parts=\[spp\]"),
        ("+block._target_=slot_modules.KernelThird", "KernelThird: its parameter k would receive the depth"),
        ("+block._target_=slot_modules.Upsampler", r"Upsampler: too many .* \(in_channels, out_channels, depth\)"),
        ("+fusion._target_=slot_modules.TwoInputs", "TwoInputs.forward: missing .* a list of maps"),
        ("model=yolo11n model.nms=false", "only model=yolo26l, yolo26m, yolo26n, yolo26s"),
        ("fusion=bifpn neck=adaptive", "neck.fusion and the fusion option both apply"),
        ("neck=se attention=ema attention.parts=[neck]", "neck.attention and the attention option both apply"),
        ("model=yolov8n backbone=c3 block=pconv", "backbone=c3 has no effect"),
        ("backbone=sac block=pconv block.levels=[p3]", "choose from p2, p4, p5, since"),
        ("model=ssd block=pconv", "refuses block=pconv"),
        ("model=ssd task=obb", "SSD predicts only axis-aligned boxes"),
        ("+block._target_=slot_modules.Unchanged", r"block \(Unchanged\) at top_down.p4 must return the shape"),
        ("+upsample._target_=slot_modules.Unchanged", r"\(2, 128, 6, 8\) for the input \(2, 128, 3, 4\)"),
        ("+downsample._target_=slot_modules.Unchanged", "at backbone.p2 must return"),
        ("+fusion._target_=slot_modules.Unchanged", "but returns list"),
    ],
)
def test_invalid_slot_config_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        build_test_detector(*overrides.split())
