"""Initial weights from a file: a nadirlab checkpoint or an upstream YOLO checkpoint."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nadirlab.errors import DataError
from nadirlab.models.detector import Detector
from nadirlab.models.weights.module_types import find_replaced_modules
from nadirlab.models.weights.restricted_pickle import read_weights
from nadirlab.models.weights.weight_conversion import convert_state_dict
from nadirlab.runs.layout import CHECKPOINT_FILE
from nadirlab.runs.records import WeightSummary
from nadirlab.structures import LEVELS

MAX_LISTED_MODULES = 6
# Suffixes of tensor names.
STEM_KERNELS = ("stem.conv.weight", "stem.0.conv.weight", "stem1.convolution.weight")
PER_LEVEL_TENSORS = ("head.anchors", ".sides.scales")  # a row for each of the head's levels


@dataclass(frozen=True)
class WeightImport:
    """Tensor names by outcome. A tensor that the detector has is listed under the detector's name."""

    matched: list[str]
    adapted: list[str]  # loaded in part, or adapted to another band count
    new: list[str]  # in the detector, and left as initialized
    skipped: list[str]  # in the file, and not loaded
    share: float  # of the detector's parameter values

    def describe(self) -> str:
        counts = ", ".join(f"{len(getattr(self, kind))} {kind}" for kind in ("matched", "adapted", "new", "skipped"))
        text = f"weights: {self.share:.1%} of the parameters loaded (tensors: {counts})"
        modules = list(dict.fromkeys(".".join(name.split(".")[:-1][:3]) for name in self.new))
        if len(modules) > MAX_LISTED_MODULES:
            modules[MAX_LISTED_MODULES:] = ["..."]
        return f"{text}; new: {', '.join(modules)}" if modules else text

    def summarize(self) -> WeightSummary:
        return WeightSummary(
            matched=len(self.matched), adapted=self.adapted, new=self.new, skipped=self.skipped, share=self.share
        )


def load_weights(detector: Detector, source: str | Path) -> WeightImport:
    """Load every tensor that the file and the detector share. `source` may be a run directory."""
    path = resolve_weights_path(source)
    weights = read_weights(path)
    stored = weights.tensors
    if weights.module_types is None and any(re.match(r"model\.\d+\.", name) for name in stored):
        stored = convert_state_dict(stored, detector, path)
    replaced_prefixes = tuple(f"{name}." for name in find_replaced_modules(detector, weights.module_types or {}))
    state_dict = {
        name: tensor for name, tensor in detector.state_dict().items() if not name.endswith("num_batches_tracked")
    }

    stored_levels, levels = _list_head_levels(stored), _list_head_levels(state_dict)
    matched: list[str] = []
    adapted: list[str] = []
    updates = {}
    for name, target in state_dict.items():
        if name not in stored or name.startswith(replaced_prefixes):
            continue
        if name.endswith(PER_LEVEL_TENSORS) and stored_levels != levels:
            value = _adapt_level_rows(stored[name], stored_levels, target, levels)
        elif stored[name].shape == target.shape:
            value = stored[name]
        else:
            value = _adapt_stem(name, stored[name], target)
        if value is not None:
            updates[name] = value
            (matched if value is stored[name] else adapted).append(name)
    detector.load_state_dict(detector.state_dict() | updates)
    loaded_names = {*matched, *adapted}
    sizes = {name: parameter.numel() for name, parameter in detector.named_parameters()}
    share = sum(size for name, size in sizes.items() if name in loaded_names) / sum(sizes.values())
    if not any(name in loaded_names and state_dict[name].ndim > 1 for name in sizes):
        raise DataError(f"no layer in {path} fits this model; choose the model that it was trained as")
    skipped = [name for name in stored if name not in loaded_names and not name.endswith("num_batches_tracked")]
    return WeightImport(matched, adapted, [name for name in state_dict if name not in loaded_names], skipped, share)


def resolve_weights_path(source: str | Path) -> Path:
    path = Path(source).expanduser()
    path = path / CHECKPOINT_FILE if path.is_dir() else path
    if not path.is_file():
        raise DataError(f"weights={source}: {path} does not exist. Nothing is downloaded; give the path of a file")
    return path


def _list_head_levels(tensor_names: Iterable[str]) -> list[str]:
    parts = {part for name in tensor_names if name.startswith("head.") for part in name.split(".")}
    return [level for level in LEVELS if level in parts]


def _adapt_level_rows(stored: Tensor, stored_levels: list[str], target: Tensor, levels: list[str]) -> Tensor | None:
    """`target`, with the rows of the levels that `stored` has too."""
    is_aligned = (len(stored), len(target), stored.shape[1:]) == (len(stored_levels), len(levels), target.shape[1:])
    if not is_aligned or not set(stored_levels) & set(levels):
        return None
    rows = dict(zip(levels, target)) | dict(zip(stored_levels, stored.to(target.dtype)))
    return torch.stack([rows[level] for level in levels])


def _adapt_stem(name: str, stored: Tensor, target: Tensor) -> Tensor | None:
    is_stem = name.endswith(STEM_KERNELS)
    if is_stem and stored.ndim == 4 and (len(stored), stored.shape[2:]) == (len(target), target.shape[2:]):
        return adapt_input_conv(stored, target.shape[1])
    return None


def adapt_input_conv(kernel: Tensor, bands: int) -> Tensor:
    """A stem kernel (out, old bands, k, k) for `bands` inputs, with the same response to a gray image."""
    old_bands = kernel.shape[1]
    weights = (torch.arange(max(old_bands, bands))[:, None] % old_bands == torch.arange(old_bands)).float()
    weights = weights / weights.sum(0)
    mixing_matrix = torch.zeros(bands, old_bands).index_add_(0, torch.arange(len(weights)) % bands, weights)
    return torch.einsum("no,cohw->cnhw", mixing_matrix, kernel.float())
