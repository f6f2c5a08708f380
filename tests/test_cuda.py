"""The GPU against the CPU."""

import copy
import json

import numpy as np
import pytest
import torch
from renderer_comparison import assert_renderers_agree
from support import (
    NADIRLAB,
    ROOT,
    TRAIN,
    build_module,
    build_test_detector,
    load_state_dict,
    make_random_targets,
    read_records,
    run_cli,
    run_command,
    train_run,
)

import nadirlab as package
from nadirlab.training import resume
from nadirlab.training.concurrency import use_new_stream
from nadirlab.training.resume import ResumeCheckpoint
from nadirlab.training.trainer import fit_module

pytestmark = pytest.mark.cuda
CHOICES = [
    "model=yolov5n backbone=sac attention=ema neck=se_adaptive head=p2_dyhead",
    "model=yolov9t backbone=c3 head=p2 loss=giou attention=cbam",
    "model=yolov8n loss=wiou attention=coord",
    "model=yolov8n loss=nwd attention=eca head=p3_dyhead",
    "model=yolov7 loss=siou attention=simam",
    "model=yolov9c loss=eiou",
    "model=yolov3_tiny",
]


@pytest.fixture(autouse=True)
def exact_float32():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False


def compute_relative_error(actual, expected):
    actual, expected = (torch.cat([x.detach().flatten().double().cpu() for x in side]) for side in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def compute_loss_and_gradients(loss, images, targets):
    terms = list(loss(images, targets).values())
    sum(terms).backward()
    return [term.detach() for term in terms]


def get_gradients(network):
    return [parameter.grad for parameter in network.parameters()]


@pytest.mark.parametrize("choices", CHOICES)
def test_loss_and_gradient_matches_cpu(choices):
    # The reference is channels-first, in which the CPU's float32 gradients are closest to its float64 ones.
    on_cpu = build_test_detector(*choices.split())
    on_gpu = copy.deepcopy(on_cpu).to("cuda", memory_format=torch.channels_last)
    images, targets = torch.rand(4, 3, 128, 160), make_random_targets([6] * 4, 160, 128, 15)
    actual = compute_loss_and_gradients(
        on_gpu.loss, images.to("cuda", memory_format=torch.channels_last), targets.to("cuda")
    )
    assert compute_relative_error(actual, compute_loss_and_gradients(on_cpu.loss, images, targets)) < 1e-3
    assert compute_relative_error(get_gradients(on_gpu), get_gradients(on_cpu)) < 2e-2


def test_device_renderer_matches_cpu():
    assert_renderers_agree(torch.device("cuda"))


@pytest.mark.parametrize(
    "choices", ["model=yolov8n neck=se", "model=yolov5n recipe=yolov5", "model=yolov9t recipe=yolov8"]
)
def test_graph_training_matches_cpu(tiny, choices):
    """The same pixels on both devices, so the difference is that of the step."""
    overrides = ["imgsz=128", "batch=2", "epochs=1", "precision=32-true", "recipe.warmup_steps=0", "recipe.lr=1e-5"]
    overrides += ["recipe.warmup_epochs=0", "recipe.nominal_batch=4", *choices.split()]
    modules = [build_module(tiny, *overrides, f"device={device}") for device in ("cuda", "cpu")]
    initial, changes = modules[1].step.flat.weights.clone(), []
    for module in modules:
        module.data.renderer = None
        with use_new_stream(module.hardware.device):
            fit_module(module)
        changes.append([module.step.ema.weights.cpu() - initial])
    assert modules[0].uses_graphs
    assert modules[0].step.read_losses()[0] == pytest.approx(modules[1].step.read_losses()[0], rel=0.01)
    assert compute_relative_error(*changes) < 0.15


@pytest.mark.parametrize("choices", CHOICES)
def test_builtin_options_train_from_graphs(quick, tmp_path, choices):
    record, _ = train_run(tmp_path, *quick, *choices.split())
    assert record.training.cuda_graphs


def test_module_that_reads_a_value_on_the_host_trains_eagerly(quick, tmp_path, capsys):
    record, _ = train_run(tmp_path, *quick, "+attention._target_=own_modules.Thresholded")
    assert not record.training.cuda_graphs and "Thresholded.forward" in capsys.readouterr().out


def test_concurrent_runs_with_dropout_match_runs_trained_alone(quick, tmp_path):
    options = ["-m", "-cd", ROOT / "tests", *quick, "+attention._target_=own_modules.Noisy", "seed=0,1,2", "epochs=3"]
    options += ["precision=32-true", "recipe.lr=1e-5", "wandb.mode=disabled"]
    losses = []
    for concurrency in (1, 3):
        run_command(TRAIN, *options, f"concurrent_runs={concurrency}", f"results_dir={concurrency}", cwd=tmp_path)
        assert [run["training"]["cuda_graphs"] for run in read_records(tmp_path / f"{concurrency}/tiny")] == [True] * 3
        curves = sorted(tmp_path.glob(f"{concurrency}/tiny/runs/*/curves.csv"))
        losses.append([np.loadtxt(path, delimiter=",", skiprows=1, usecols=(2, 3, 4)) for path in curves])
    np.testing.assert_allclose(*losses, rtol=2e-3)


@pytest.mark.parametrize("recipe", ["default", "yolov5"])
def test_resumed_run_matches_uninterrupted_run(quick, tmp_path, monkeypatch, recipe):
    overrides = [*quick, f"recipe={recipe}", "epochs=2", "precision=32-true", "recipe.select=last", "workers=0"]
    overrides += ["recipe.warmup_steps=0", "recipe.warmup_epochs=0", "recipe.lr=1e-4"]
    monkeypatch.setattr(resume, "MIN_GPU_INTERVAL_SECONDS", 0)
    save = ResumeCheckpoint.on_train_epoch_end
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ResumeCheckpoint, "on_train_epoch_end", lambda *arguments: (save(*arguments), 1 / 0))
        train_run(tmp_path / "resumed", *overrides)
    _, resumed = train_run(tmp_path / "resumed", *overrides)
    _, plain = train_run(tmp_path / "plain", *overrides)
    start = dict(build_test_detector(classes=6).named_parameters())
    moves = ([load_state_dict(run)[name] - start[name] for name in start] for run in (resumed, plain))
    assert compute_relative_error(*moves) < 0.1


@pytest.mark.parametrize(
    "choices",
    [
        *(f"{choices} precision=16-mixed" for choices in CHOICES[:2]),
        *(f"model={model}" for model in ("ssd", "fasterrcnn", "retinanet")),
        "backbone=timm backbone.name=resnet18 backbone.pretrained=false",
        "model=yolov8n recipe=yolov8",
        "model=yolov7 recipe=yolov9",
    ],
)
def test_a_run_finishes(quick, tmp_path, choices):
    record, _ = train_run(tmp_path, *quick, *choices.split())
    assert (record.status, record.environment.device) == ("finished", torch.cuda.get_device_name())


def test_a_run_learns_and_predicts_what_the_cpu_does(learned, tiny, capsys):
    record, run_directory = learned
    on_gpu, on_cpu = (
        package.load(run_directory, device).predict(tiny / "images/val", precision="float32")
        for device in ("cuda", "cpu")
    )
    assert len(on_gpu) > 0
    np.testing.assert_allclose(np.sort(on_gpu.scores), np.sort(on_cpu.scores), atol=1e-3)
    metrics = run_cli(capsys, "evaluate", tiny, "--run", run_directory, "--json")
    assert metrics["map50"] == pytest.approx(record.metrics.map50, abs=0.01)


def test_a_sweep_shares_the_gpu_and_is_planned_timed_and_drawn(quick, tmp_path):
    sweep = [*quick, "figures=true", "neck=se,none"]
    planned = json.loads(run_command(NADIRLAB, "plan", "--json", *quick, cwd=tmp_path).stdout)
    assert planned[0]["seconds"] > 0
    assert "Skipped" not in run_command(TRAIN, "-m", *sweep, cwd=tmp_path).stderr
    runs = read_records(tmp_path / "results/tiny")
    devices = [name for run in runs for name in (run["environment"]["device"], run["cost"]["speed_protocol"]["device"])]
    assert devices == [torch.cuda.get_device_name()] * 4
    assert (tmp_path / "results/tiny/report.html").exists()
