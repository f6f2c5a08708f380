"""A run that is ready to train."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from nadirlab.config.composition import RunSpec
from nadirlab.data.dataset import Dataset
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.loading import get_data_name, get_data_root, is_synthetic
from nadirlab.runs.data_summary import DataSummary, TilingSummary
from nadirlab.runs.records import Fingerprints, RunRecord


@dataclass(frozen=True)
class Job:
    """A run spec that has passed every check, with its data and its run directory."""

    spec: RunSpec
    dataset: Dataset
    train: TileDataset
    val: TileDataset
    fingerprints: Fingerprints
    definitions: dict[str, str]
    run_directory: Path
    batch_pixels: int  # in one training step

    @property
    def study_directory(self) -> Path:
        return self.run_directory.parents[1]

    def create_record(self) -> RunRecord:
        config, dataset, tiling = self.spec.config, self.dataset, self.train.tiling
        data = DataSummary(
            name=get_data_name(config.data),
            synthetic=is_synthetic(config.data),
            classes=list(dataset.classes),
            root=str(get_data_root(config.data, config.task).resolve()),
            format=dataset.format,
            image_side=max(sample.metadata.long_side for sample in dataset.train),
            scale=self.val.scale,
            splits=dataset.summarize_splits(),
            scored=dataset.fingerprints["val"],
            imagery=self.train.preprocessor,
            tiling=TilingSummary(
                tile=tiling.tile,
                overlap=tiling.overlap,
                scales=list(tiling.scales),
                train=len(self.train),
                val=len(self.val),
            )
            if tiling
            else None,
            repairs={repair: len(locations) for repair, locations in dataset.repairs.items()},
            warnings=dataset.list_warnings(),
        )
        return RunRecord(
            name=self.run_directory.name,
            seed=config.seed,
            choices=self.spec.choices,
            changes=self.spec.changes,
            config=config,
            fingerprints=self.fingerprints,
            definitions=self.definitions,
            data=data,
            started=datetime.now(UTC).isoformat(timespec="microseconds"),
        )
