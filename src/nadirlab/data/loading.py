"""Loads the dataset that the `data` config group describes."""

from pathlib import Path

from nadirlab.config.schema import DataConfig
from nadirlab.data.annotations.reader import ReaderConfig, read_dataset
from nadirlab.data.dataset import Dataset
from nadirlab.data.datasets.tiling import Tiling, choose_tiling
from nadirlab.data.imagery.preprocessing import ImagePreprocessor, fit_preprocessor
from nadirlab.data.synthetic import get_demo_root
from nadirlab.errors import ConfigError


def is_synthetic(data: DataConfig) -> bool:
    return data.name == "demo"


def get_data_name(data: DataConfig) -> str:
    """A custom dataset is named after its directory."""
    if data.name != "custom":
        return data.name
    root = get_data_root(data).resolve()
    return (root.parent if root.is_file() else root).name


def build_reader_config(data: DataConfig) -> ReaderConfig:
    return ReaderConfig(data.classes, data.format, data.crowd)


def load_data(data: DataConfig, task: str = "detect") -> tuple[Dataset, ImagePreprocessor, Tiling | None]:
    dataset = read_dataset(get_data_root(data, task), build_reader_config(data), data.split, task=task)
    tiling = choose_tiling(dataset, data.tile, data.overlap, data.scales)
    return dataset, fit_preprocessor(dataset.train, data.bands, data.nodata), tiling


def count_classes_and_bands(data: DataConfig, task: str = "detect") -> tuple[int, int]:
    """Reads no files if `data.classes` is set and `data.root` is not."""
    if data.root is None and data.classes:
        return len(data.classes), len(data.bands or "RGB")
    dataset, preprocessor, _ = load_data(data, task)
    return len(dataset.classes), len(preprocessor.bands)


def get_data_root(data: DataConfig, task: str = "detect") -> Path:
    if is_synthetic(data):
        if data.root is not None:
            raise ConfigError("data.root is set, but data=demo generates its own images; add data=custom")
        return get_demo_root(task)
    if data.root is None:
        raise ConfigError(f"data={data.name} needs data.root=PATH, the dataset's directory")
    return Path(data.root).expanduser()
