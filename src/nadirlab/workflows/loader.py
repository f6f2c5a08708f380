"""Loads a finished run, or an export of one, as a predictor."""

import os
from pathlib import Path

from nadirlab.config.composition import add_module_directories
from nadirlab.data.datasets.tile_dataset import get_recorded_scale
from nadirlab.data.datasets.tiling import compute_overlap_ratio
from nadirlab.errors import ConfigError, DataError
from nadirlab.inference.inference_config import InferenceConfig, is_local
from nadirlab.inference.predictor import Predictor
from nadirlab.inference.runtimes import EXPORT_SUFFIXES, ExportedDetector
from nadirlab.runs.layout import CHECKPOINT_FILE, RECORD_FILE
from nadirlab.runs.records import FinishedRun
from nadirlab.runs.storage import load_finished_run
from nadirlab.training.checkpoint import LoadedCheckpoint, load_checkpoint
from nadirlab.training.hardware import choose_hardware


def load(path: str | os.PathLike, device: str = "auto", config_dir: str | None = None) -> Predictor:
    """`path` is a run directory, or an .onnx or .xml file from `nadirlab export`. `config_dir` has custom modules."""
    path = Path(path).expanduser()
    if is_export(path):
        if device not in ("auto", "cpu"):
            raise ConfigError(f"device={device}: exports run on the CPU; pass the run directory to use a GPU")
        detector = ExportedDetector(path)
        return Predictor(detector, detector.config)
    add_module_directories(config_dir)
    run_directory = _get_run_directory(path)
    record = load_finished_record(run_directory)
    return build_predictor(record, load_checkpoint(run_directory / CHECKPOINT_FILE), device)


def build_predictor(record: FinishedRun, checkpoint: LoadedCheckpoint, device: str) -> Predictor:
    detector = checkpoint.detector.copy_for_inference().to(choose_hardware(device, "auto", 0).device)
    config = InferenceConfig(
        classes=checkpoint.classes,
        imgsz=checkpoint.imgsz,
        imagery=checkpoint.preprocessor,
        tiling=checkpoint.tiling,
        scale=get_recorded_scale(record.data),
        overlap=compute_overlap_ratio(checkpoint.tiling, record.config.data.overlap, record.data.image_side),
        local=is_local(detector),
        confidence=record.metrics.confidence,
        nms_iou=record.config.recipe.nms_iou,
        task=detector.task,
        uses_nms=detector.uses_nms,
    )
    return Predictor(detector, config)


def is_export(path: Path) -> bool:
    return path.suffix.lower() in EXPORT_SUFFIXES.values() and not path.is_dir()


def list_model_files(path: Path) -> list[Path]:
    """The files that `load(path)` may read."""
    if is_export(path):
        return [path, path.with_suffix(".bin")]
    return [_get_run_directory(path) / name for name in (CHECKPOINT_FILE, RECORD_FILE)]


def load_finished_record(run_directory: Path) -> FinishedRun:
    if study_runs := sorted(run_directory.glob("runs/*")):
        raise ConfigError(f"{run_directory} is a study; pass one of its runs, such as {study_runs[0]}")
    if not (run_directory / RECORD_FILE).exists():
        problem = "is neither a run directory nor an export" if run_directory.exists() else "does not exist"
        raise DataError(f"{run_directory} {problem}; runs are in results/STUDY/runs")
    return load_finished_run(run_directory)


def _get_run_directory(path: Path) -> Path:
    return path.parent if path.name in (CHECKPOINT_FILE, RECORD_FILE) else path
