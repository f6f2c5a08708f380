"""The settings that a trained detector needs at inference time."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self

from torch import nn

from nadirlab.data.datasets.tiling import Tiling, WindowLayout
from nadirlab.data.imagery.preprocessing import ImagePreprocessor
from nadirlab.data.imagery.resolution import TrainingScale
from nadirlab.models import TimmBackbone
from nadirlab.models.detector import Yolo
from nadirlab.serialization import from_builtins

# In network pixels. A larger window wastes less on overlap, but exceeds a CPU's caches.
LOCAL_WINDOW_SIDE = 1280
LOCAL_MODULE_PREFIXES = (
    "nadirlab.models.",
    "nadirlab.blocks.c3k2",
    "nadirlab.blocks.conv",
    "nadirlab.blocks.csp",
    "nadirlab.blocks.elan",
    "nadirlab.blocks.fusion",
    "nadirlab.blocks.lightweight",
    "nadirlab.blocks.lsk",
    "nadirlab.blocks.resampling",
    "nadirlab.blocks.rfa",
    "nadirlab.blocks.weighted_fusion",
)


@dataclass(frozen=True)
class InferenceConfig:
    """An export stores it as JSON, so the field names are public."""

    classes: Sequence[str]
    imgsz: int
    imagery: ImagePreprocessor
    tiling: Tiling | None
    scale: TrainingScale
    overlap: float  # as a fraction of `imgsz`
    local: bool  # the outputs depend only on nearby pixels, and therefore not on the window size
    confidence: float  # the threshold of the best F1
    nms_iou: float
    task: str = "detect"
    uses_nms: bool = True  # false if the detector gives each object one box

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return from_builtins(json.loads(text), cls)

    def build_window_layout(self, max_side: int | None = None) -> WindowLayout:
        """Validation's windows, unless the detector is local or `max_side` differs from `imgsz`."""
        if self.local:
            max_side = max_side or max(LOCAL_WINDOW_SIDE, self.imgsz)
        elif max_side == self.imgsz:
            max_side = None
        return WindowLayout(self.imgsz, self.overlap, self.tiling, max_side)


def is_local(network: nn.Module) -> bool:
    """False for attention, which pools over the whole feature map, and for third-party modules, which might."""
    # An assigner is a module of the head, but runs only in training.
    module_types = {type(module) for name, module in network.named_modules() if "assigner" not in name.split(".")}
    module_types = {module_type for module_type in module_types if not module_type.__module__.startswith("torch.nn.")}
    if Yolo not in module_types or TimmBackbone in module_types:
        return False
    return all(module_type.__module__.startswith(LOCAL_MODULE_PREFIXES) for module_type in module_types)
