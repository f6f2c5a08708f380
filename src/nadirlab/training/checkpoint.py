"""A run's checkpoint: its weights and the config that rebuilds the detector, in plain containers."""

import io
import pickle
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch

from nadirlab.config.schema import Config, DetectorConfig
from nadirlab.data.datasets.tiling import Tiling
from nadirlab.data.imagery.preprocessing import ImagePreprocessor
from nadirlab.errors import DataError
from nadirlab.file_io import atomic_write
from nadirlab.models.detector import Detector
from nadirlab.models.factory import build_detector
from nadirlab.serialization import from_builtins

FORMAT = 1


@dataclass(frozen=True)
class LoadedCheckpoint:
    """A detector and the preprocessing that it expects."""

    detector: Detector
    classes: Sequence[str]
    imgsz: int
    preprocessor: ImagePreprocessor
    tiling: Tiling | None


def save_checkpoint(
    path: Path,
    state_dict: dict[str, torch.Tensor],
    config: Config,
    classes: Sequence[str],
    preprocessor: ImagePreprocessor,
    tiling: Tiling | None,
    module_types: dict[str, str],
) -> None:
    content = {
        "format": FORMAT,
        "state_dict": {name: tensor.cpu() for name, tensor in state_dict.items()},
        "module_types": module_types,
        "config": {field.name: getattr(config, field.name) for field in fields(DetectorConfig)},
        "classes": list(classes),
        "imagery": asdict(preprocessor),
        "tiling": tiling and asdict(tiling),
    }
    save_tensors(path, content)


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    # Through a buffer, because torch reports a full disk as a corrupt archive.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def load_checkpoint(path: Path) -> LoadedCheckpoint:
    """Imports and calls the `_target_` paths in the checkpoint, so it is only for trusted files."""
    try:
        content = torch.load(path, weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise DataError(
            f"{path} is missing or damaged; restore it, or else delete its run's directory and train the row again"
        ) from error
    config = from_builtins(content["config"], DetectorConfig)
    preprocessor = ImagePreprocessor(**content["imagery"])
    tiling = Tiling(**content["tiling"]) if content["tiling"] else None
    detector = build_detector(config, len(content["classes"]), len(preprocessor.bands), download=False)
    try:
        detector.load_state_dict(content["state_dict"])
    except RuntimeError as error:
        details = textwrap.shorten(str(error), 400)
        raise DataError(f"cannot load {path}: its modules were edited after training. {details}") from error
    return LoadedCheckpoint(detector, content["classes"], config.imgsz, preprocessor, tiling)
