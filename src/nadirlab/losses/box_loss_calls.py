"""How the criteria call a box loss, built in or a user's own, and what they check before training."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from nadirlab.boxes.geometry import get_centers, get_sizes
from nadirlab.errors import ConfigError
from nadirlab.losses import box, oriented, rotated_iou
from nadirlab.structures import BoxLoss


def apply_box_loss(
    box_loss: BoxLoss, predicted: Tensor, true: Tensor, valid: Tensor, strides: Tensor, image_size: tuple[int, int]
) -> Tensor:
    """Each of the last three arguments goes to a loss that has a parameter of its name.

    `valid` (N,) is false for padded pairs. `strides` (N,), those of the predicting cells, and `image_size`, width and
    height, are in input pixels.
    """
    optional = {"valid": valid, "strides": strides, "image_size": image_size}
    names = _get_parameter_names(box_loss)
    return box_loss(predicted, true, **{name: value for name, value in optional.items() if name in names})


def call_on_trial_pairs(box_loss: BoxLoss, predicted: Tensor, true: Tensor) -> Tensor:
    """The loss of pairs that no head predicted, as if they were valid, and from P3 of a 256 px image."""
    valid, strides = torch.ones(len(true), dtype=torch.bool), torch.full((len(true),), 8.0)
    return apply_box_loss(box_loss, predicted, true, valid, strides, (256, 256))


@torch.no_grad()
def supports_padding(box_loss: BoxLoss, task: str = "detect") -> bool:
    """Whether padded pairs leave the other pairs' values unchanged: the loss is masked, or stateless and pairwise."""
    if "valid" in _get_parameter_names(box_loss):
        return True
    probe = copy.deepcopy(box_loss)
    if isinstance(probe, nn.Module):
        probe.cpu()
    true = torch.tensor([[10.0, 12, 30, 40], [20, 8, 110, 90], [70, 50, 78, 56], [0, 0, 200, 9]])
    if task == "obb":
        true = torch.cat([get_centers(true), get_sizes(true), torch.linspace(-1, 1, 4)[:, None]], 1)
    predicted = true + torch.tensor([[1.0], [9], [3], [-2]])
    complete, partial = (call_on_trial_pairs(probe, predicted[:count], true[:count]) for count in (4, 2))
    return torch.allclose(complete[:2], partial, rtol=1e-6, atol=0)


def check_box_loss_task(box_loss: Any, task: str) -> None:
    """Refuse a built-in loss, given as its function or class, that is for the other kind of box."""
    module_name = getattr(box_loss, "__module__", None)
    if task == "obb" and module_name == box.__name__:
        raise ConfigError(
            f"the loss {box_loss.__name__} compares axis-aligned boxes, so it cannot train the angles of task=obb; "
            "choose loss=riou, probiou, gwd, kld or kfiou"
        )
    if task != "obb" and module_name in (oriented.__name__, rotated_iou.__name__):
        raise ConfigError(
            f"the loss {box_loss.__name__} compares oriented boxes, and task={task} has no angles; "
            "set task=obb, or choose an axis-aligned loss such as loss=ciou"
        )


def _get_parameter_names(box_loss: BoxLoss) -> set[str]:
    return set(inspect.signature(getattr(box_loss, "forward", box_loss)).parameters)
