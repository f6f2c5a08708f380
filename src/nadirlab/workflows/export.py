"""Exports a run: converts it, checks it against PyTorch and, for int8, calibrates and evaluates it."""

import math
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.imagery.image_ops import pad_image
from nadirlab.errors import ConfigError
from nadirlab.evaluation.metrics import compute_metrics
from nadirlab.evaluation.predictions import get_ground_truth
from nadirlab.evaluation.provenance import DataProvenance, build_provenance, recover_training_hashes
from nadirlab.inference import export
from nadirlab.inference.export_parity import build_test_images, check_export
from nadirlab.inference.predictor import Predictor
from nadirlab.inference.quantization import quantize_model
from nadirlab.inference.runtimes import (
    EXPORT_SUFFIXES,
    RUNTIME_PACKAGES,
    ExportedDetector,
    list_export_files,
    require_packages,
)
from nadirlab.outputs import OutputGuard
from nadirlab.runs.measurements import Metrics
from nadirlab.runs.records import RunRecord
from nadirlab.workflows.integrity import load_run_dataset
from nadirlab.workflows.loader import load, load_finished_record

MAX_CALIBRATION_IMAGES = 128


@dataclass(frozen=True)
class ExportResult:
    path: Path
    runtime: str
    max_error: float  # of the float32 graph against PyTorch
    float_metrics: Metrics | None = None  # only for an int8 export
    int8_metrics: Metrics | None = None


def export_run(
    run_directory: Path,
    output_path: Path | None = None,
    format_name: str | None = None,
    *,
    int8: bool = False,
    overwrite: bool = False,
    config_dir: str | None = None,
) -> ExportResult:
    """`format_name` is a key of EXPORT_SUFFIXES. By default it follows the suffix of `output_path`, or is `onnx`."""
    record = load_finished_record(run_directory)
    if format_name is None:
        format_name = "openvino" if output_path and output_path.suffix == EXPORT_SUFFIXES["openvino"] else "onnx"
    suffix = EXPORT_SUFFIXES[format_name]
    output_path = output_path or run_directory / (f"model-int8{suffix}" if int8 else f"model{suffix}")
    if output_path.suffix != suffix:
        raise ConfigError(f"-o {output_path}: for {format_name}, the file name must end in {suffix}")
    require_packages(*RUNTIME_PACKAGES[format_name], *(["nncf"] if int8 else []))
    output_files = list_export_files(output_path)
    guard = _build_guard(output_files, run_directory, Path(record.data.root), overwrite)
    for path in output_files:
        guard.check_path(path)

    predictor = load(run_directory, "cpu", config_dir)
    provenance = recover_training_hashes(build_provenance(record, run_directory), [Path(record.data.root)])
    with tempfile.TemporaryDirectory() as directory:
        result = write_checked_export(record, predictor, Path(directory) / output_path.name, provenance, int8)
        for source, destination in zip(list_export_files(result.path), output_files):
            with guard.write_file(destination) as temporary_path:
                shutil.copyfile(source, temporary_path)
    return replace(result, path=output_path)


def write_checked_export(
    record: RunRecord, predictor: Predictor, path: Path, provenance: DataProvenance | None = None, int8: bool = False
) -> ExportResult:
    """`path` is a temporary .onnx or .xml file, which remains if the check fails. `predictor` is on the CPU."""
    detector = predictor.detector
    band_count = len(predictor.config.imagery.bands)
    calibration_images = _load_calibration_images(record, predictor) if int8 else []
    model = export.convert_to_onnx(detector, band_count)
    if path.suffix == EXPORT_SUFFIXES["openvino"]:
        model = export.convert_to_openvino(model)
    export.save_export(model, path, predictor.config, provenance)
    exported = ExportedDetector(path)
    max_error = check_export(exported, detector, [*build_test_images(band_count), *calibration_images[:1]])
    if not int8:
        return ExportResult(path, exported.runtime, max_error)
    float_metrics = _evaluate_export(record, exported)
    export.save_export(quantize_model(model, calibration_images), path, predictor.config, provenance, "int8")
    quantized = ExportedDetector(path)
    return ExportResult(path, quantized.runtime, max_error, float_metrics, _evaluate_export(record, quantized))


def _build_guard(output_files: list[Path], run_directory: Path, data_root: Path, overwrite: bool) -> OutputGuard:
    """The hashes of outputs in the run directory move with it. A file of the run's dataset counts as an input."""
    is_in_run = output_files[0].resolve().is_relative_to(run_directory.resolve())
    guard = OutputGuard(overwrite, root=run_directory if is_in_run else None)
    if is_in_run or not output_files[0].resolve().is_relative_to(data_root.resolve()):
        return guard
    return replace(
        guard, inputs=[path for path in output_files if path.is_file() and not guard.is_unmodified_output(path)]
    )


def _load_calibration_images(record: RunRecord, predictor: Predictor) -> list[np.ndarray]:
    """Evenly spaced training tiles that contain objects, as uint8 (1, H, W, bands) of one size."""
    config = predictor.config
    tiles = TileDataset(load_run_dataset(record).train, config.imgsz, config.imagery, config.tiling).cache_pixels(0)
    labeled_indices = np.flatnonzero(np.diff(tiles.object_starts))
    indices = labeled_indices[:: math.ceil(len(labeled_indices) / MAX_CALIBRATION_IMAGES)]
    width, height = tiles.sizes[indices].max(0)
    return [pad_image(tiles.read_pixels(index), width, height)[0][None] for index in indices]


def _evaluate_export(record: RunRecord, exported: ExportedDetector) -> Metrics:
    """As the run's validation did."""
    config = record.config
    predictor = Predictor(exported, exported.config)
    samples = load_run_dataset(record).val
    per_tile = bool(record.evaluation_key.tiling)
    predictions = predictor.predict_samples(samples, config.protocol, config.batch // config.devices, not per_tile)
    if per_tile:
        samples = predictor.build_tiles(samples).to_samples()
    return compute_metrics(get_ground_truth(samples), predictions, record.data.classes, config.protocol, config.scorer)
