"""The detector interface that training, evaluation and inference use, and its YOLO implementation."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from nadirlab.blocks.conv import fuse_modules
from nadirlab.boxes.nms import apply_batched_nms
from nadirlab.config.schema import DEFAULT_OPTIONS
from nadirlab.losses.box_loss_calls import supports_padding
from nadirlab.structures import BoxLoss, CandidateCounter, Features, Instances, NmsConfig, Targets

AUXILIARY_WEIGHT = 0.25


class EagerOnlyError(Exception):
    """A detector's loss cannot take padded targets. The message names the component."""


class Detector(nn.Module, ABC):
    """Images are (B, bands, H, W), floats in 0–1, with sides that are multiples of 32. `forward` stops before NMS."""

    name: str  # of the model family, for messages
    runtime = f"PyTorch {torch.__version__.partition('+')[0]}"
    task = "detect"  # or "obb": boxes have five columns
    uses_nms = True  # false if the detector is trained to give each object one box
    fixed_groups = tuple(DEFAULT_OPTIONS)  # as a `model` option, it refuses changes to these

    @abstractmethod
    def loss(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Named scalars whose sum is the loss per image."""

    def build_candidate_counter(self) -> CandidateCounter:
        """The function that bounds the assigner's candidate count, which sizes the padded targets of `loss`."""
        raise EagerOnlyError(f"{type(self).__name__} takes targets of varying length")

    @contextmanager
    def compile_network(self) -> Iterator[None]:
        """Within this context, `loss` may run the network through `torch.compile`."""
        yield

    def get_device(self) -> torch.device:
        """The device of the parameters, or the CPU if there are none, as in an export."""
        return next((parameter.device for parameter in self.parameters()), torch.device("cpu"))

    def prepare_images(self, pixels: Tensor) -> Tensor:
        """uint8 (B, H, W, bands) on any device → the images that this detector takes."""
        return to_network_input(pixels.to(self.get_device()))

    def predict(self, images: Tensor, nms_config: NmsConfig) -> list[Instances]:
        """Each image's detections, in input pixels, most confident first."""
        boxes, scores = self(images)
        return apply_batched_nms(boxes, scores, nms_config if self.uses_nms else replace(nms_config, iou=1.0))

    def run_training_graph(self, images: Tensor) -> Any:
        """Run every layer that training runs."""
        return self(images)

    def fused(self) -> Self:
        return self

    def copy_fused(self) -> Self:
        """A copy in evaluation mode, with norms and parallel branches fused into their convolutions."""
        # Images are channels-last, so each call would otherwise convert the weights.
        return fuse_modules(copy.deepcopy(self).eval()).to(memory_format=torch.channels_last)  # type: ignore[call-overload, return-value]

    def copy_for_inference(self) -> Self:
        """A fused copy without the modules that only training needs."""
        return self.copy_fused()


def to_network_input(pixels: Tensor) -> Tensor:
    """uint8 (B, H, W, bands) → float (B, bands, H, W) in 0–1. The memory stays channels-last."""
    return pixels.permute(0, 3, 1, 2).float().div_(255)


class Yolo(Detector):
    """image → backbone → SPP, context, attention → neck → cross-level fusion → tower → head.

    YOLOv9 also has an auxiliary branch with its own head.
    """

    def __init__(
        self,
        *,
        backbone: nn.Module,
        spp: nn.Module,
        context: nn.Module,
        attention: nn.Module,
        neck: nn.Module,
        cross_level: nn.Module,
        tower: nn.Module,
        head: Any,
        box_loss: BoxLoss,
        auxiliary: nn.Module | None,
        auxiliary_head: Any,
        last_level: str,
        task: str,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.spp = spp
        self.context = context
        self.attention = attention
        self.neck = neck
        self.cross_level = cross_level
        self.tower = tower
        self.head = head
        self.auxiliary = auxiliary
        self.auxiliary_head = auxiliary_head
        self.box_loss = box_loss
        self.last_level = last_level
        self.task = task
        self.uses_nms = getattr(head, "uses_nms", True)

    def _run_lead_branch(self, features: Features) -> Any:
        last_map = self.attention(self.context(self.spp(features[self.last_level])))
        features = self.neck({**features, self.last_level: last_map})
        return self.head(self.tower(self.cross_level(features)))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes (B, N, 4), xyxy, input pixels, and scores (B, N, classes)."""
        raw = self._run_lead_branch(self.backbone(images))
        with _disable_autocast(images):
            return self.head.decode(raw)

    def run_training_graph(self, images: Tensor) -> Any:
        lead, auxiliary = self.compute_raw_outputs(images)
        return self.head.decode(lead), None if auxiliary is None else self.auxiliary_head.decode(auxiliary)

    def compute_raw_outputs(self, images: Tensor) -> tuple[Any, Any]:
        """Raw outputs of the lead head and of the auxiliary one, if there is one."""
        features = self.backbone(images)
        auxiliary = self.auxiliary_head(self.auxiliary(images, features)) if self.auxiliary is not None else None
        return self._run_lead_branch(features), auxiliary

    def loss(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        lead, auxiliary = self.compute_raw_outputs(images)
        with _disable_autocast(images):
            terms = self.head.loss(lead, targets, self.box_loss)
            if auxiliary is not None:
                auxiliary_terms = self.auxiliary_head.loss(auxiliary, targets, self.box_loss)
                terms = {name: term + AUXILIARY_WEIGHT * auxiliary_terms[name] for name, term in terms.items()}
        return terms

    def build_candidate_counter(self) -> CandidateCounter:
        for name in ("loss", "assign_targets"):
            method = getattr(type(self.head), name, None)
            if method and not method.__module__.startswith("nadirlab."):
                raise EagerOnlyError(f"{method.__qualname__} takes targets of varying length")
        if not supports_padding(self.box_loss, self.task):
            raise EagerOnlyError("the box loss has state or uses batch statistics, and has no parameter `valid`")
        counters = [head.build_candidate_counter() for head in (self.head, self.auxiliary_head) if head is not None]
        return lambda *args: torch.stack([count_candidates(*args) for count_candidates in counters]).amax(0)

    @contextmanager
    def compile_network(self) -> Iterator[None]:
        self.compute_raw_outputs = torch.compile(self.compute_raw_outputs, dynamic=False)  # type: ignore[method-assign]
        try:
            # The limit counts the rows and shapes of a whole sweep. What fails to compile runs uncompiled.
            with torch._dynamo.config.patch(recompile_limit=256, suppress_errors=True):
                yield
        finally:
            del self.compute_raw_outputs

    def copy_for_inference(self) -> Self:
        model = self.copy_fused()
        model.auxiliary = model.auxiliary_head = None
        if hasattr(model.head, "get_inference_head"):
            model.head = model.head.get_inference_head()
        del model.box_loss
        return model


def _disable_autocast(images: Tensor) -> torch.autocast:
    # Half precision cannot resolve single pixels of a large image.
    return torch.autocast(images.device.type, enabled=False)
