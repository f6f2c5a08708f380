"""Converts a detector to ONNX or OpenVINO."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nadirlab.errors import ConfigError
from nadirlab.evaluation.provenance import DataProvenance
from nadirlab.inference.inference_config import InferenceConfig
from nadirlab.inference.runtimes import CONFIG_KEY, EXPORT_SUFFIXES, PRECISION_KEY, PROVENANCE_KEY
from nadirlab.models.detector import Detector, to_network_input
from nadirlab.serialization import to_builtins
from nadirlab.structures import MAX_STRIDE, PADDING_VALUE

OPSET = 20


class ExportWrapper(nn.Module):
    """uint8 (B, H, W, bands) of any size → boxes (B, N, 4 or 5) in pixels, and scores (B, N, classes)."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        bottom, right = ((side + MAX_STRIDE - 1) // MAX_STRIDE * MAX_STRIDE - side for side in pixels.shape[1:3])
        return self.detector(to_network_input(F.pad(pixels, [0, 0, 0, right, 0, bottom], value=PADDING_VALUE)))


def convert_to_onnx(detector: Detector, band_count: int) -> Any:
    """Returns a ModelProto. `detector` is from `copy_for_inference`, and on the CPU."""
    if type(detector).predict is not Detector.predict:
        raise ConfigError(
            f"{type(detector).__name__} cannot be exported, since it overrides `predict`; use the run directory"
        )
    example = torch.zeros(2, 150, 200, band_count, dtype=torch.uint8)
    for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program: Any = torch.onnx.export(
                ExportWrapper(detector).eval(),
                (example,),
                input_names=["pixels"],
                output_names=["boxes", "scores"],
                dynamic_shapes=(dict.fromkeys(range(3), torch.export.Dim.DYNAMIC),),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ConfigError(f"torch cannot export this detector with dynamic image sizes: {cause}") from error
    program.rename_axes(dict(zip(program.model.graph.inputs[0].shape, ("batch", "height", "width"))))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the exporting machine
    return program.model_proto


def convert_to_openvino(onnx_model: Any) -> Any:
    import openvino

    return openvino.Core().read_model(onnx_model.SerializeToString(), b"")


def save_export(
    model: Any,
    path: Path,
    config: InferenceConfig,
    provenance: DataProvenance | None = None,
    precision: str = "float32",
) -> None:
    """`model` is an ONNX model for an .onnx `path`, and an OpenVINO model for an .xml `path`."""
    metadata = {CONFIG_KEY: config.to_json(), PRECISION_KEY: precision, "names": json.dumps(list(config.classes))}
    if provenance:
        metadata[PROVENANCE_KEY] = json.dumps(to_builtins(provenance))
    if path.suffix == EXPORT_SUFFIXES["onnx"]:
        import onnx

        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, path)
    else:
        import openvino

        for key, text in metadata.items():
            model.set_rt_info(text, key)
        openvino.save_model(model, path, compress_to_fp16=False)
