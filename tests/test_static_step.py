"""What a CUDA graph needs from a training step, checked on the CPU."""

import copy
import itertools
import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import ROOT, build_module, build_test_detector
from torch.utils._pytree import tree_leaves

from nadirlab.data.datasets.batch_dataset import BlockRequest
from nadirlab.data.synthetic import write_demo
from nadirlab.errors import ConfigError
from nadirlab.models.detector import EagerOnlyError, to_network_input
from nadirlab.models.static_check import find_static_violation
from nadirlab.structures import ANY_CLASS
from nadirlab.training import static_batches
from nadirlab.training.cuda_graph import CaptureError, capture_checked
from nadirlab.training.graph_runner import GraphRunner
from nadirlab.training.static_batches import Capacity, StaticBatches
from nadirlab.training.trainer import fit_module

SMALL = ["model.widths=[8,16,32,32,32]", "model.depths=[1,1,1,1]"]
HEAD_KEYS = ["~head.objectness_from", "~head.width_from", "~head.keep_tiny"]
OPTIONS = ["imgsz=64", "batch=2", "precision=32-true"]
# Every built-in option, in as few rows as possible. The other models only scale these.
ROWS = [
    "model=yolov5n backbone=sac attention=ema neck=se_adaptive head=p2_dyhead loss=wiou recipe=yolov5",
    "model=yolov9t backbone=c3 head=p2 loss=giou attention=cbam neck=adaptive recipe=yolov9",
    "model=yolov8n loss=nwd attention=coord neck=se block=c3k2 recipe=yolov8 precision=bf16-mixed",
    "loss=diou attention=eca head=p3_dyhead backbone=timm backbone.name=resnet10t backbone.pretrained=false",
    "model=yolov7 loss=siou attention=simam recipe=yolov5",
    "model=yolov9c loss=eiou attention=se recipe=yolov5",
    "model=yolov3_tiny loss=iou recipe=yolov5",
    "model=yolov5n backbone=stock neck=none head=p3 loss=ciou attention=none recipe=default",
]
NARROW_ROWS = [
    "model=yolov8n task=obb loss=probiou head=no_p5 block=pconv downsample=spd upsample=dysample fusion=bifpn",
    "model=yolo26n task=obb loss=gwd assigner=atss head=no_p5 block=ghost spp=aspp activation=relu",
    "model=yolov5n task=obb loss=kld assigner=simota head=no_p5 block=gsconv upsample=carafe activation=gelu",
    "model=yolo11n task=obb loss=kfiou assigner=nwd head=shared block=c2f spp=none activation=mish",
    "model=yolov8n loss=mpdiou head=p2_shared head.levels=[p2,p3] block=rfaconv fusion=asff activation=hardswish",
    "model=yolov5n loss=inner_iou assigner=task_aligned head=p2_no_p5 block=c3 downsample=conv spp=sppf",
    "model=yolov8n task=detect loss=shape_iou head=no_p5 block=lsk downsample=adown upsample=bilinear fusion=adaptive",
    "model=yolov8n task=obb loss=riou head.levels=[p2] block=gelan spp=sppcspc activation=leaky_relu",
]
ROWS += [f"{row} model.widths=[8,16,16,16,16] model.depths=[1,1,1,1]" for row in NARROW_ROWS]
CRITERION_GROUPS = ("head", "loss", "assigner")
SLOT_GROUPS = ("block", "downsample", "upsample", "fusion", "spp", "activation")
QUICK_PADDING_CASES = ["yolo26n obb atss", "yolov5n obb simota"]
MODELS = ["yolov3_tiny", "yolov5n", "yolov7", "yolov8n", "yolov9t", "yolo11n", "yolo26n"]


def list_options(*groups):
    paths = [path for group in groups for path in sorted((ROOT / "conf" / group).glob("*.yaml"))]
    return [f"{path.parent.name}={path.stem}" for path in paths if path.stem != "stock"]


@pytest.fixture(scope="module")
def build_row_module(tiny, tmp_path_factory):
    """Builds a module on the data for its task."""
    oriented_root = tmp_path_factory.mktemp("oriented")
    write_demo(oriented_root, {"train": 6, "val": 1}, task="obb")
    return lambda *overrides: build_module(oriented_root if "task=obb" in overrides else tiny, *overrides)


class UncapturedGraphs:
    """Stands in for the CUDA capture: a replay calls the function again."""

    def __init__(self, replay_count=1):
        self.capture_count, self.replay_count = 0, replay_count

    def capture_function(self, function):
        self.capture_count += 1
        return lambda: [function() for _ in range(self.replay_count)]


def enable_graph_runner(module, capturer):
    runner = GraphRunner(module.step, module.detector.build_candidate_counter(), has_ignored=True, compiles=False)
    module.graph_runner, module.uses_graphs, runner.capturer = runner, True, capturer
    module.close = lambda: None
    return module


def load_static_batches(module, margin=1):
    """The first block, with every fourth box turned into an ignored region."""
    (group, *_) = module.data.batches[BlockRequest(0, 0)].groups
    table = group.boxes
    group = replace(group, boxes=replace(table, labels=np.where(np.arange(len(table)) % 4, table.labels, ANY_CLASS)))
    required = Capacity.measure_group(group, module.detector.build_candidate_counter())
    capacity = Capacity(*(margin * count for count in vars(required).values()))
    pixels = group.render_pixels(module.device)
    batches = StaticBatches(len(group), pixels.shape[1:], capacity, module.device, table.boxes.shape[1])
    batches.load_group(group, pixels)
    return group, batches


def test_compiled_network_is_one_graph_with_the_eager_loss(tiny, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    module = build_module(tiny, *OPTIONS, *SMALL, "model=yolov8n")
    pixels, targets = module.data.batches.load_batch(0, 0)
    with module.detector.compile_network():
        terms = module.step.compute_loss_terms(to_network_input(pixels), targets)
    torch.testing.assert_close(terms, module.step.compute_loss_terms(to_network_input(pixels), targets))
    assert len(graphs) == 1 and "compute_raw_outputs" not in vars(module.detector)


def test_rows_cover_every_builtin_option():
    choices = {choice for choices in ROWS for choice in choices.split()}
    assert (
        set(list_options("backbone", "neck", "attention", "recipe", "task", *CRITERION_GROUPS, *SLOT_GROUPS)) <= choices
    )


@pytest.mark.parametrize("choices", ROWS)
def test_step_is_static(build_row_module, choices):
    assert_static_step(build_row_module(*OPTIONS, *choices.split()))


@pytest.mark.slow
@pytest.mark.parametrize("option", list_options(*CRITERION_GROUPS, *SLOT_GROUPS))
@pytest.mark.parametrize("task", ["detect", "obb"])
@pytest.mark.parametrize("model", MODELS)
def test_every_option_is_static_on_every_family_or_refused(build_row_module, model, task, option):
    overrides = [*OPTIONS, f"model={model}", f"task={task}", option]
    try:
        module = build_row_module(*overrides)
    except ConfigError as error:
        assert re.search("compares .* boxes|detects on|does not apply|selects nothing", str(error))
    else:
        assert_static_step(module)


def assert_static_step(module):
    _, batches = load_static_batches(module)
    hyperparameters = iter(torch.tensor([module.schedule.compute_hyperparameters(0, n, n + 1) for n in range(3)]))

    def run_step():
        module.step.accumulate_gradients(*batches.pop_batch(), 2)
        module.step.apply_update(next(hyperparameters))

    assert find_static_violation(module.detector, run_step) is None
    # Some backward formulas avoid their synchronization while a dispatch mode is active.
    batches.rewind()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        module.step.accumulate_gradients(*batches.pop_batch(), 2)
    operators = {event.name() for event in profile.profiler.kineto_results.events()}
    assert "aten::convolution_backward" in operators and not operators & {"aten::item", "aten::nonzero"}


@pytest.mark.parametrize(
    ("run_step", "message"),
    [
        (lambda x: x[x > 0], "boolean mask"),
        (lambda x: x.unique(), "unique"),
        (lambda x: x.requires_grad_().prod(), "backward pass"),
        (lambda x: x.new_tensor([1, 2]), "Python data"),
        (lambda x, counter=itertools.count(): x * next(counter), "runs differently"),  # noqa: B008
    ],
)
def test_static_check_detects_violation(run_step, message):
    assert message in find_static_violation(torch.nn.Identity(), lambda: run_step(torch.ones(3)))


@pytest.mark.parametrize("margin", [1, 3])
@pytest.mark.parametrize("choices", ["model=yolov5n head=p2 loss=wiou", "model=yolov9t loss=wiou", "model=yolov7"])
def test_padding_changes_no_loss_term_or_gradient(build_row_module, choices, margin):
    assert_padding_has_no_effect(build_row_module("imgsz=128", "batch=3", *choices.split()), margin)


@pytest.mark.parametrize(
    ("model", "task", "assigner"),
    [
        pytest.param(*case, marks=[] if " ".join(case) in QUICK_PADDING_CASES else [pytest.mark.slow])
        for case in itertools.product(["yolov5n", "yolo26n"], ["detect", "obb"], ["stock", "atss", "simota", "nwd"])
    ],
)
def test_padding_changes_no_assignment(build_row_module, model, task, assigner):
    module = build_row_module("imgsz=128", "batch=3", *SMALL, f"model={model}", f"task={task}", f"assigner={assigner}")
    for margin in (1, 3):
        assert_padding_has_no_effect(module, margin)


def assert_padding_has_no_effect(module, margin):
    group, batches = load_static_batches(module, margin)
    pixels, padded = batches.pop_batch()
    raw, results = module.detector.compute_raw_outputs(to_network_input(pixels))[0], []
    for targets in (padded, group.get_targets(0)):
        box_loss = copy.deepcopy(module.detector.box_loss)
        terms = module.detector.head.loss(raw, targets, box_loss)
        results.append(
            (terms, torch.autograd.grad(sum(terms.values()), tree_leaves(raw)), getattr(box_loss, "mean", 0))
        )
    assert padded.valid.sum() > 10 and padded.ignored.valid.any()
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("recipe", ["default", "yolov5"])
def test_graph_runner_grows_its_buffers_and_matches_eager_training(tiny, recipe, monkeypatch):
    monkeypatch.setattr(static_batches, "CAPACITY_MARGIN", 1)
    monkeypatch.setattr(static_batches, "MIN_CAPACITY", 1)
    overrides = [*OPTIONS, *SMALL, "batch=4", "epochs=4", f"recipe={recipe}", "loss=wiou", "recipe.nominal_batch=12"]
    overrides += [
        "recipe.warmup_steps=0",
        "recipe.warmup_epochs=0",
        "recipe.lr=1e-4",
    ]
    eager, capturer = build_module(tiny, *overrides), UncapturedGraphs()
    static, initial = enable_graph_runner(build_module(tiny, *overrides), capturer), eager.step.flat.weights.clone()
    for module in (eager, static):
        fit_module(module)
    assert static.uses_graphs and capturer.capture_count > 1 + len(static.graph_runner.shape_graphs)
    error = (static.step.ema.weights - eager.step.ema.weights).norm()
    assert error < 0.02 * (eager.step.ema.weights - initial).norm()
    assert static.step.read_losses()[0] == pytest.approx(eager.step.read_losses()[0], rel=1e-3)


@pytest.mark.parametrize(
    ("overrides", "replay_count", "message"),
    [
        (["+attention._target_=own_modules.Thresholded"], 1, "Thresholded.forward (own_modules.py, line"),
        (["+attention._target_=own_modules.Annealed"], 1, "Annealed.step_count changes on the host"),
        (["+attention._target_=own_modules.StochasticDepth"], 1, "the state of Python's random changes"),
        ([], 2, "a replay and an eager step give different values"),
    ],
)
def test_run_falls_back_to_eager_mode_with_one_line(tiny, capsys, overrides, replay_count, message):
    module = build_module(tiny, *OPTIONS, *SMALL, "epochs=2", *overrides)
    fit_module(enable_graph_runner(module, UncapturedGraphs(replay_count)))
    (line,) = capsys.readouterr().out.splitlines()
    assert "without CUDA graphs" in line and message in line
    assert not module.uses_graphs and module.step.read_losses()[1] == module.schedule.step_counts[1]


@pytest.mark.parametrize(("index", "value", "name"), [(0, torch.nan, "gradients"), (-1, -0.5, "gradients of bias")])
def test_replay_check_detects_nan_and_an_error_in_a_small_parameter(index, value, name):
    gradients = torch.zeros(10_000)
    state = {"gradients": gradients, "gradients of bias": gradients[-1:]}

    def replay():
        gradients.fill_(1)[index] = value

    with pytest.raises(CaptureError, match=f"values for {name}$"):
        capture_checked(SimpleNamespace(capture_function=lambda _: replay), lambda: gradients.fill_(1), state)
    assert not gradients.any()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+head._target_=own_modules.OneBox", *HEAD_KEYS], "OneBox.loss"),
        (["loss._target_=own_modules.compute_normalized_l1"], "batch statistics"),
        (["model=retinanet"], "RetinaNet"),
    ],
)
def test_loss_that_padding_would_change_gets_exact_targets(overrides, message):
    with pytest.raises(EagerOnlyError, match=message):
        build_test_detector(*overrides).build_candidate_counter()
    assert (
        build_test_detector("loss._target_=own_modules.L1").build_candidate_counter()(
            torch.tensor([[0.0, 0, 9, 9]]), 64, 64
        )
        > 0
    )
