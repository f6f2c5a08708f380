import copy
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support import build_module, build_test_detector, compose_spec, load_state_dict, make_instances, train_run
from torch import nn

from nadirlab.data.annotations.reader import read_dataset
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.evaluation import detection_metric
from nadirlab.evaluation.metrics import compute_metrics
from nadirlab.evaluation.predictions import build_nms_config
from nadirlab.evaluation.tile_batches import predict_tiles
from nadirlab.file_io import atomic_write
from nadirlab.structures import Targets
from nadirlab.training.checkpoint import load_checkpoint
from nadirlab.training.ema import ModelEma
from nadirlab.training.optimizers import SGD, AdamW, Hyperparameters, Muon, orthogonalize_matrices
from nadirlab.training.schedule import Schedule
from nadirlab.training.step import TrainingStep
from nadirlab.training.trainer import fit_module


def build_schedule(*overrides, batch_size=16, step_counts=(10,) * 5):
    return Schedule(compose_spec(*overrides).config.recipe, batch_size, step_counts)


def test_paper_schedule_matches_manual_calculation():
    schedule = build_schedule("recipe=yolov9", batch_size=4, step_counts=[1000] * 300)
    model = build_test_detector("backbone=sac", "neck=adaptive")
    optimizer = schedule.build_optimizer(model, torch.float32)
    assert len(optimizer.flat.weights) == sum(parameter.numel() for parameter in model.parameters())
    assert optimizer.weight_decay == 0.0005

    def get_values(epoch, step):
        return pytest.approx(
            (schedule.get_accumulation(epoch, step), *schedule.compute_hyperparameters(epoch, step)[:3])
        )

    second_lr = 0.01 * (0.01 + 0.99 * 299 / 300)
    assert get_values(0, 0) == (1, 0, 0.1, 0.8)
    assert get_values(1, 200) == (7, 0.4 * second_lr, 0.06 + 0.4 * second_lr, 0.8548)
    assert get_values(150, 7) == (16, 0.00505, 0.00505, 0.937)


def test_default_learning_rate_is_constant_and_then_decays():
    schedule = build_schedule(step_counts=[100] * 4)
    rates = [schedule.compute_hyperparameters(epoch, step).lr for epoch, step in ((0, 15), (1, 0), (2, 0), (3, 0))]
    assert rates == pytest.approx([0.004, 0.008, 0.008, 0.008 * 0.51])


@pytest.mark.parametrize("recipe", ["default", "yolov5", "yolov8"])
@pytest.mark.parametrize("model", ["yolov5n", "retinanet"])
def test_a_learning_rate_is_used_as_set(recipe, model):
    overrides = "recipe.lr=0.0123", "recipe.warmup_steps=0", "recipe.warmup_epochs=0"
    values = build_schedule(f"recipe={recipe}", f"model={model}", *overrides).compute_hyperparameters(0, 0)
    assert (values.lr, values.bias_lr) == pytest.approx((0.0123, 0.0123))


def test_gradients_accumulate_and_final_partial_update_is_applied(tiny):
    overrides = ["recipe=yolov5", "batch=2", "recipe.momentum=0", "recipe.weight_decay=0", "recipe.clip=1e9"]
    overrides += ["recipe.warmup_steps=0", "recipe.warmup_epochs=0", "recipe.warmup_momentum=null"]
    module = build_module(tiny, "imgsz=96", "epochs=1", "precision=32-true", *overrides)
    reference = copy.deepcopy(module.detector)
    fit_module(module)

    for pixels, targets in (module.data.batches.load_batch(0, step) for step in range(3)):
        (2 * sum(reference.loss(pixels.permute(0, 3, 1, 2) / 255, targets).values())).backward()
    for trained, start in zip(module.detector.parameters(), reference.parameters()):
        torch.testing.assert_close(trained, start - 0.01 * start.grad)


def build_layers():
    """Wide, tall and repeated matrices, a narrow kernel, biases and a norm."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(16, 24, 3), nn.Conv2d(16, 48, 1), nn.Conv2d(3, 5, 3), nn.Linear(48, 16), nn.Conv2d(16, 24, 3)]
    return nn.Sequential(*layers, nn.BatchNorm2d(7)).to(memory_format=torch.channels_last)


def run_optimizers(optimizer, model, references, reference_parameters, bias_lr=0.01):
    for update_number in range(1, 5):
        gradients = [torch.randn_like(parameter) for parameter in model.parameters()]
        optimizer.flat.gradients.zero_()
        optimizer.flat.accumulate_gradients(sum((p * g).sum() for p, g in zip(model.parameters(), gradients)))
        with torch.no_grad():
            optimizer.step(Hyperparameters(*torch.tensor([0.01, bias_lr, 0.9, update_number, 0])))
        for parameter, gradient in zip(reference_parameters, gradients):
            parameter.grad = gradient.reshape(parameter.shape)
        for reference in references:
            reference.step()


def test_muon_matches_torch_muon_on_matrices_and_adam_on_the_rest():
    model = build_layers()
    is_matrix = [True, False, True, False, False, False, True, False, True, False, False, False]
    expected = [nn.Parameter(p.detach().clone().flatten(1 if m else 0)) for p, m in zip(model.parameters(), is_matrix)]
    matrices, others = ([p for p, m in zip(expected, is_matrix) if m == kind] for kind in (True, False))
    references = [
        torch.optim.Muon(matrices, 0.01, 0.05, 0.9, ns_steps=3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(others, 0.01, (0.9, 0.99)),
    ]
    run_optimizers(Muon(model, 0.05), model, references, expected)
    for parameter, reference, matrix in zip(model.parameters(), expected, is_matrix):
        tolerance = 5e-4 if matrix else 1e-6  # torch orthogonalizes in bfloat16
        torch.testing.assert_close(parameter.reshape(reference.shape), reference, atol=tolerance, rtol=0)
    singular_values = torch.linalg.svdvals(orthogonalize_matrices(torch.randn(2, 20, 200)))
    low_rank = torch.randn(2, 32, 4) @ torch.randn(2, 4, 288) + 0.01 * torch.randn(2, 32, 288)
    expected = orthogonalize_matrices(low_rank.double()).float()  # which does not iterate on the Gram matrix
    torch.testing.assert_close(orthogonalize_matrices(low_rank), expected, atol=1e-4, rtol=0)
    assert singular_values.min() > 0.6 and singular_values.max() < 1.3


@pytest.mark.parametrize(
    ("optimizer_type", "reference_type"),
    [(SGD, partial(torch.optim.SGD, momentum=0.9, nesterov=True)), (AdamW, torch.optim.AdamW)],
)
def test_flat_optimizer_matches_torch(optimizer_type, reference_type):
    model, expected = build_layers(), dict(build_layers().named_parameters())
    groups = [
        {"params": [p for p in expected.values() if p.ndim > 1], "weight_decay": 0.05},
        {"params": [expected["5.weight"]]},
        {"params": [p for name, p in expected.items() if name.endswith("bias")], "lr": 0.03},
    ]
    reference = reference_type(groups, 0.01, weight_decay=0)
    run_optimizers(optimizer_type(model, 0.05), model, [reference], list(expected.values()), bias_lr=0.03)
    torch.testing.assert_close(dict(model.named_parameters()), expected)


def test_ema_follows_a_short_run_and_a_rebound_buffer():
    model = nn.BatchNorm1d(1)
    ema = ModelEma(model, SGD(model, 0).flat)
    model.running_var = torch.tensor([28.6])
    model.weight.data.fill_(28.6)
    ema.update(torch.tensor(build_schedule("recipe=yolov5").advance_step(0, 0).ema_weight))
    averaged, expected = ema.load_detector(), 28.6 - 27.6 * 0.9999 * (1 - math.exp(-1 / 2000))
    assert [averaged.running_var.item(), averaged.weight.item()] == pytest.approx([expected] * 2)


def test_float16_overflow_skips_the_update_and_halves_the_loss_scale():
    model = build_layers()
    step = TrainingStep(model, Muon(model, 0.05), 10, torch.float16)
    weights, scale = step.flat.weights.clone(), step.loss_scale.item()
    step.flat.gradients.normal_()[3] = torch.inf
    step.apply_update(torch.tensor([0.01, 0.01, 0.9, 1, 0.5]))
    assert torch.equal(step.flat.weights, weights) and step.loss_scale == scale / 2
    step.flat.gradients.normal_()
    step.apply_update(torch.tensor([0.01, 0.01, 0.9, 2, 0.5]))
    assert (step.flat.weights != weights).all() and step.flat.weights.isfinite().all()


@pytest.mark.parametrize("model", ["yolov5n", "yolov9t", "yolov7", "fasterrcnn", "retinanet", "ssd"])
def test_one_image_with_no_boxes_trains(model):
    network = build_test_detector(f"model={model}")
    loss = sum(network.loss(torch.rand(1, 3, 64, 64), Targets.from_instances([make_instances([])])).values())
    loss.backward()
    assert loss.isfinite()
    assert all(p.grad.isfinite().all() for p in network.parameters() if p.grad is not None)


def test_saved_files_reproduce_metrics_of_run_with_last_batch_of_one(quick, tiny, tmp_path):
    record, run_directory = train_run(tmp_path, *quick, "batch=5", "model=yolov9t", "loss=wiou", "epochs=2")
    assert (record.status, record.training.steps) == ("finished", 4)
    dataset, saved = read_dataset(tiny), np.load(run_directory / "predictions.npz")
    nms_config = build_nms_config(TileDataset(dataset.val, 96), "coco", 0.6)
    predictions = predict_tiles(
        load_checkpoint(run_directory / "model.ckpt").detector.copy_for_inference(),
        TileDataset(dataset.val, 96),
        5,
        "coco",
        nms_config,
    )
    assert len(saved["boxes"]) > 0
    np.testing.assert_allclose(torch.cat([detections.scores for detections in predictions]), saved["scores"], atol=1e-6)
    ground_truth = [
        make_instances(*(saved[f"truth_{k}"][saved["truth_images"] == i] for k in ("boxes", "labels")))
        for i in range(3)
    ]
    assert compute_metrics(ground_truth, predictions, dataset.classes).map50 == pytest.approx(
        record.metrics.map50, abs=1e-6
    )


def test_job_is_independent_of_global_state(quick, tmp_path):
    _, first = train_run(tmp_path / "first", *quick)
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(99)
    _, second = train_run(tmp_path / "second", *quick, "workers=2")
    assert not torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
    assert first.name == second.name
    torch.testing.assert_close(load_state_dict(first), load_state_dict(second), atol=0, rtol=0)


@pytest.mark.parametrize("choices", ["model=yolov5n", "model=yolov9t backbone=sac attention=ema head=p2_dyhead"])
def test_mixed_precision_trains(quick, tmp_path, choices):
    record, _ = train_run(tmp_path, *quick, *choices.split(), "precision=bf16-mixed")
    assert record.status == "finished", record.error


def test_bfloat16_gives_a_kernel_larger_than_its_map_the_right_gradient(tiny):
    module = build_module(tiny, "imgsz=96", "precision=bf16-mixed")
    torch.manual_seed(0)
    conv, maps = torch.nn.Conv2d(256, 64, 11, padding=5), torch.randn(4, 256, 4, 4)
    module.detector.loss = lambda images, _: {"sum": conv(images).float().square().sum()}
    (expected,) = torch.autograd.grad(conv(maps).square().sum(), conv.weight)
    for _ in range(2):
        loss = module.step.compute_loss_terms(maps, None)["sum"]
        torch.testing.assert_close(torch.autograd.grad(loss, conv.weight)[0], expected)


@pytest.mark.parametrize(("recipe", "reported", "epochs"), [("default", 6, 6), ("yolov5", 2, 4)])
def test_only_the_papers_recipes_report_the_best_epoch(quick, tmp_path, monkeypatch, recipe, reported, epochs):
    curve = iter([0.1, 0.5, 0.3, 0.2] if recipe == "yolov5" else [0.9, 0.1])
    monkeypatch.setattr(
        detection_metric, "compute_metrics", lambda *arguments: replace(compute_metrics(*arguments), map=next(curve))
    )
    patience = ["recipe.patience=2"] if recipe == "yolov5" else []
    record, _ = train_run(tmp_path, *quick, f"recipe={recipe}", "imgsz=64", "epochs=6", *patience)
    assert (record.training.reported_epoch, record.training.epochs) == (reported, epochs)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    target = tmp_path / "model.ckpt"
    target.write_text("whole")
    with pytest.raises(OSError, match="full"), atomic_write(target) as temporary_path:
        temporary_path.write_text("ha")
        raise OSError("disk full")
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(target, "whole")]
