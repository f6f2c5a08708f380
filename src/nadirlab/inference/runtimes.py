"""Runs an exported detector on the CPU with ONNX Runtime or OpenVINO, using torch's thread count."""

from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from nadirlab.errors import ConfigError, DataError
from nadirlab.inference.inference_config import InferenceConfig
from nadirlab.models.detector import Detector
from nadirlab.structures import Targets

EXPORT_SUFFIXES = {"onnx": ".onnx", "openvino": ".xml"}
RUNTIME_PACKAGES = {"onnx": ("onnx", "onnxscript", "onnxruntime"), "openvino": ("onnx", "onnxscript", "openvino")}
# The keys of an export's metadata.
CONFIG_KEY = "nadirlab"
PRECISION_KEY = "precision"
PROVENANCE_KEY = "provenance"  # absent up to version 0.4.0

InferenceFunction = Callable[[np.ndarray], Any]


def require_packages(*packages: str) -> None:
    if missing := [name for name in packages if not find_spec(name)]:
        raise ConfigError(f"this command requires {' and '.join(missing)}: pip install {' '.join(missing)}")


def list_export_files(path: Path) -> list[Path]:
    """The files of the export at `path`. OpenVINO's weights come before its graph."""
    return [path.with_suffix(".bin"), path] if path.suffix.lower() == EXPORT_SUFFIXES["openvino"] else [path]


class ExportedDetector(Detector):
    """Unlike other detectors, it takes uint8 (B, H, W, bands) of any size."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        if path.suffix.lower() == EXPORT_SUFFIXES["onnx"]:
            package, runtime_name, load_model = "onnxruntime", "ONNX Runtime", _load_onnx_model
        else:
            package, runtime_name, load_model = "openvino", "OpenVINO", _load_openvino_model
        require_packages(package)
        try:
            self.run_graph, self.metadata = load_model(path)
        except Exception as error:  # ONNX Runtime's errors have no other common base class
            file_names = " or ".join(map(str, list_export_files(path)))
            raise DataError(f"{file_names} is missing or damaged; export the run again") from error
        if CONFIG_KEY not in self.metadata:
            raise DataError(f"{path} was not written by nadirlab export, so its classes and scale are unknown")
        self.config = InferenceConfig.from_json(self.metadata[CONFIG_KEY])
        self.task, self.uses_nms = self.config.task, self.config.uses_nms
        self.runtime = f"{runtime_name} {version(package)}"
        if self.metadata[PRECISION_KEY] == "int8":
            self.runtime += ", int8"

    def prepare_images(self, pixels: Tensor) -> Tensor:
        return pixels

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.run_graph(np.ascontiguousarray(pixels.numpy()))
        return torch.from_numpy(outputs[0]), torch.from_numpy(outputs[1])

    def copy_for_inference(self) -> Self:
        return self

    def loss(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        raise ConfigError("an export cannot be trained")


def _load_onnx_model(path: Path) -> tuple[InferenceFunction, dict[str, str]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3  # errors only
    # Its idle threads would spin while torch's threads run NMS.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
    return (lambda pixels: session.run(None, {"pixels": pixels})), session.get_modelmeta().custom_metadata_map


def _load_openvino_model(path: Path) -> tuple[InferenceFunction, dict[str, str]]:
    import openvino

    core = openvino.Core()
    model = core.read_model(path.read_bytes(), path.with_suffix(".bin").read_bytes())
    keys = filter(model.has_rt_info, (CONFIG_KEY, PRECISION_KEY, PROVENANCE_KEY))
    metadata = {key: model.get_rt_info(key).astype(str) for key in keys}
    options = {
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where the CPU supports it
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
    }
    return core.compile_model(model, "CPU", options), metadata
