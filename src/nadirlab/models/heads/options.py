"""The keys of the `head` group, with the choices of other groups that a head depends on."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from nadirlab.errors import ConfigError
from nadirlab.structures import Channels, get_p3_width

GAIN_KEYS = ("box_gain", "class_gain", "dfl_gain", "objectness_gain", "angle_gain")
CHOICES = {
    "width_from": ("p3", "finest"),
    "objectness_from": ("level", "position"),
    "keep_tiny": (True, False),
    "grouped": (True, False),
    "shared": (False, True),
}


@dataclass(frozen=True)
class HeadOptions:
    """Upstream derives widths and loss weights from the finest level, so P2 changes them. The defaults do not.

    A gain or `assigner` of None is the family's.
    """

    width_from: str = "p3"
    objectness_from: str = "level"
    keep_tiny: bool = True
    grouped: bool = True
    shared: bool = False
    box_gain: float | None = None
    class_gain: float | None = None
    dfl_gain: float | None = None
    objectness_gain: float | None = None
    angle_gain: float | None = None
    task: str = "detect"
    assigner: Callable[[], nn.Module] | None = None

    def __post_init__(self) -> None:
        for key, values in CHOICES.items():
            if getattr(self, key) not in values:
                raise ConfigError(f"head.{key}={getattr(self, key)}: choose {values[0]} or {values[1]}")
        for key in GAIN_KEYS:
            gain = getattr(self, key)
            if gain is not None and (type(gain) not in (int, float) or not 0 <= gain < math.inf):
                raise ConfigError(f"head.{key}={gain}: expected a number of at least 0, or null for the model's own")
        if not self.is_oriented:
            self.require_default("angle_gain", f"task={self.task}")

    @property
    def is_oriented(self) -> bool:
        return self.task == "obb"

    def require_default(self, key: str, subject: str) -> None:
        value, default = getattr(self, key), getattr(HeadOptions, key)
        if value != default:
            replacement = "null" if default is None else default
            raise ConfigError(f"head.{key}={value} has no effect on {subject}; set head.{key}={replacement}")

    def get_gain(self, key: str, default: float) -> float:
        gain = getattr(self, key)
        return default if gain is None else gain

    def get_base_width(self, channels: Channels) -> int:
        return get_p3_width(channels) if self.width_from == "p3" else next(iter(channels.values()))

    def build_assigner(self, has_anchors: bool = False) -> nn.Module | None:
        if self.assigner is None:
            return None
        assigner_class = getattr(self.assigner, "func", self.assigner)
        if not (inspect.isclass(assigner_class) and issubclass(assigner_class, nn.Module)):
            raise ConfigError("assigner._target_ must be a subclass of torch.nn.Module, with forward(candidates)")
        assigner = self.assigner()
        for name in getattr(assigner, "anchor_free_arguments", ()) if has_anchors else ():
            value, default = getattr(assigner, name), inspect.signature(assigner_class).parameters[name].default
            if value != default:
                raise ConfigError(
                    f"assigner.{name}={value} has no effect on a head with anchors; set assigner.{name}={default}"
                )
        return assigner
