"""Loads a finished run's detector and dataset, and raises if either has changed since training."""

import json
from functools import lru_cache
from pathlib import Path

from nadirlab.config.schema import DataConfig
from nadirlab.data.annotations.reader import read_dataset
from nadirlab.data.dataset import Dataset
from nadirlab.data.datasets.tile_dataset import TileDataset, build_recorded_tiles
from nadirlab.data.loading import build_reader_config, is_synthetic
from nadirlab.data.synthetic import get_demo_root
from nadirlab.errors import DataError
from nadirlab.runs.layout import CHECKPOINT_FILE
from nadirlab.runs.records import FinishedRun, RunRecord
from nadirlab.runs.storage import load_finished_run
from nadirlab.serialization import compute_digest, from_builtins, to_builtins
from nadirlab.training.checkpoint import LoadedCheckpoint, load_checkpoint
from nadirlab.training.fingerprint import is_detector_code_unchanged

_tile_cache: dict[str, TileDataset] = {}


def load_unchanged_run(run_directory: Path) -> tuple[FinishedRun, LoadedCheckpoint]:
    record = load_finished_run(run_directory)
    checkpoint = load_checkpoint(run_directory / CHECKPOINT_FILE)
    if not is_detector_code_unchanged(record, checkpoint.detector):
        raise DataError("the code of the run's modules has changed since training")
    return record, checkpoint


def load_run_dataset(record: RunRecord) -> Dataset:
    """Reads it from `record.data.root`, which each sweep that includes the run updates."""
    dataset = _read_dataset_cached(json.dumps(to_builtins(record.config.data)), record.data.root, record.config.task)
    if dataset.fingerprints["val"] != record.data.scored:
        raise DataError(f"the evaluated images or labels in {record.data.root} have changed since training")
    return dataset


def load_validation_tiles(record: RunRecord, imgsz: int) -> TileDataset:
    overlap = record.config.data.overlap
    key = compute_digest(imgsz, record.data, overlap)
    if key not in _tile_cache:
        _tile_cache[key] = build_recorded_tiles(record.data, load_run_dataset(record).val, imgsz, overlap)
    return _tile_cache[key]


@lru_cache(1)
def _read_dataset_cached(config_json: str, root: str, task: str) -> Dataset:
    """Takes the `DataConfig` as JSON, which is hashable."""
    data = from_builtins(json.loads(config_json), DataConfig)
    path = get_demo_root(task) if is_synthetic(data) else Path(root)
    if not path.exists():
        raise DataError(
            f"the run's dataset is no longer at {root}; repeat its sweep with the new data.root, which trains nothing"
        )
    return read_dataset(path, build_reader_config(data), data.split, task)
