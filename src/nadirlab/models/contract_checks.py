"""A trial step before training, which names the component that violates its contract."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nadirlab.boxes.geometry import compute_corners, fit_rectangles
from nadirlab.errors import ConfigError
from nadirlab.losses.box_loss_calls import call_on_trial_pairs
from nadirlab.models.detector import Detector, Yolo
from nadirlab.models.slots import TRIAL_HEIGHT, TRIAL_WIDTH
from nadirlab.structures import BoxLoss, Targets, get_stride

BOXES = torch.tensor([[10.0, 12, 30, 40], [20, 8, 110, 90], [70, 50, 78, 56]])


def verify_detector(detector: Detector, class_count: int, bands: int = 3) -> None:
    """Check shapes and gradients. This updates the batch norm statistics, so train another instance."""
    if not isinstance(detector, Yolo):
        if not type(detector).__module__.startswith("nadirlab."):
            _run_trial_step(detector, class_count, bands)
        return
    _check_box_loss(detector.box_loss, _get_trial_boxes(detector))
    with ExitStack() as hooks:
        for name, module in detector.named_modules():
            if name in ("backbone", "neck", "tower") and hasattr(module, "channels"):
                hooks.enter_context(module.register_forward_hook(partial(_check_levels, name)))
            elif name.startswith("neck.top_down.") and name.endswith(".attention"):
                hooks.enter_context(module.register_forward_hook(partial(_check_output_shape, name)))
        _run_trial_step(detector, class_count, bands)


def _get_trial_boxes(detector: Detector) -> Tensor:
    return fit_rectangles(compute_corners(BOXES)) if detector.task == "obb" else BOXES


def _run_trial_step(detector: Detector, class_count: int, bands: int) -> None:
    images = torch.rand(2, bands, TRIAL_HEIGHT, TRIAL_WIDTH).contiguous(memory_format=torch.channels_last)
    detector.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    true_boxes = _get_trial_boxes(detector)
    targets = Targets(true_boxes, torch.zeros(3, dtype=torch.long), torch.tensor([0, 0, 1]))
    _compute_checked_loss(detector.train(), images, targets).backward()
    _check_gradients(detector, lambda grad: grad is None, "no gradient", "use it in forward, or remove it")
    _check_gradients(
        detector, lambda grad: not grad.isfinite().all(), "a gradient of NaN or infinity", "check divisions"
    )

    detector.zero_grad()
    with torch.no_grad():
        if not isinstance(detector, Yolo):
            no_targets = Targets(true_boxes[:0], targets.labels[:0], targets.images[:0])
            if not _compute_checked_loss(detector, images, no_targets).isfinite():
                raise ConfigError(f"{type(detector).__name__}.loss is not finite for a batch without objects")
        if type(detector).predict is Detector.predict:
            _check_outputs(detector, detector.eval()(images), true_boxes.shape[1], class_count)


def _compute_checked_loss(detector: Detector, images: Tensor, targets: Targets) -> Tensor:
    terms = detector.loss(images, targets)
    values = list(terms.values()) if isinstance(terms, dict) else []
    if not values or not all(isinstance(value, Tensor) and value.ndim == 0 for value in values):
        subject = "the head's loss" if isinstance(detector, Yolo) else f"{type(detector).__name__}.loss"
        raise ConfigError(f"{subject} must return a dict of scalar tensors, such as {{'box': …, 'class': …}}")
    return torch.stack(values).sum()


def _check_outputs(detector: Detector, outputs: Any, column_count: int, class_count: int) -> None:
    subject = "the head's decode" if isinstance(detector, Yolo) else f"{type(detector).__name__}.forward"
    shapes = [tuple(getattr(x, "shape", ())) for x in (outputs if isinstance(outputs, tuple | list) else [outputs])]
    box_count = shapes[0][1:2] if shapes else ()
    if shapes != [(2, *box_count, column_count), (2, *box_count, class_count)]:
        raise ConfigError(
            f"{subject} must return boxes (B, N, {column_count}) and scores (B, N, {class_count}), "
            f"not {' and '.join(map(str, shapes))}"
        )
    if ((outputs[1] < 0) | (outputs[1] > 1)).any():
        raise ConfigError(f"{subject} must return scores from 0 to 1, not logits")


def _check_box_loss(box_loss: BoxLoss, boxes: Tensor) -> None:
    values = call_on_trial_pairs(box_loss, (boxes + 1).requires_grad_(), boxes)
    if not isinstance(values, Tensor) or values.shape != (len(boxes),):
        raise ConfigError("the box loss must return one value for each pair, shape (N,); do not average or sum it")
    if not values.requires_grad:
        raise ConfigError("the box loss gives the predicted boxes no gradient; keep it in torch, without detach")


def _check_levels(name: str, module: Any, inputs: Any, features: Any) -> None:
    for level, width in module.channels.items():
        expected = (2, width, TRIAL_HEIGHT // get_stride(level), TRIAL_WIDTH // get_stride(level))
        actual = tuple(features[level].shape) if isinstance(features, dict) and level in features else "nothing"
        if actual != expected:
            raise ConfigError(
                f"the {name} declares {level} as {expected} for {TRIAL_HEIGHT}×{TRIAL_WIDTH} px, but returns {actual}"
            )


def _check_output_shape(name: str, module: nn.Module, inputs: tuple[Tensor], output: Any) -> None:
    expected = tuple(inputs[0].shape)
    actual = tuple(getattr(output, "shape", ()))
    if actual != expected:
        raise ConfigError(f"{name} ({type(module).__name__}) must keep the shape {expected}, but returns {actual}")


def _check_gradients(detector: Detector, is_invalid: Callable[[Any], bool], problem: str, remedy: str) -> None:
    if names := [name for name, p in detector.named_parameters() if p.requires_grad and is_invalid(p.grad)]:
        subject = f" and {len(names) - 1} more parameters get" if len(names) > 1 else " gets"
        raise ConfigError(f"{names[-1]}{subject} {problem}; {remedy}")
