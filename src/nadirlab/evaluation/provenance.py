"""What a detector was trained and evaluated on, so that a later evaluation can exclude its training images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nadirlab.data.annotations.reader import ReaderConfig, read_dataset
from nadirlab.errors import DataError
from nadirlab.runs.data_summary import SplitCounts
from nadirlab.runs.records import RunRecord
from nadirlab.runs.training_images import load_training_image_hashes

# The key in `data.repairs` by which versions up to 0.4.0 recorded that they evaluated training images.
LEAK_WARNING = "scored images that are also training images"


@dataclass(frozen=True, kw_only=True)
class DataProvenance:
    """An export stores this as JSON, so it contains no paths."""

    protocol: str
    task: str = "detect"
    # The run's `data` keys.
    split: str
    classes: Sequence[str] | None
    format: str | None
    crowd: str
    evaluated_fingerprint: str
    evaluated_split_has_leak: bool
    training_counts: SplitCounts
    training_image_hashes: Sequence[str] | None  # None for a run of version 0.4.0 or earlier

    @property
    def reader_config(self) -> ReaderConfig:
        return ReaderConfig(self.classes, self.format, self.crowd)


def build_provenance(record: RunRecord, run_directory: Path | None = None) -> DataProvenance:
    data = record.config.data
    hashes = load_training_image_hashes(run_directory) if run_directory else None
    return DataProvenance(
        protocol=record.config.protocol,
        task=record.config.task,
        split=data.split,
        classes=data.classes,
        format=data.format,
        crowd=data.crowd,
        evaluated_fingerprint=record.data.scored,
        evaluated_split_has_leak=LEAK_WARNING in record.data.repairs,
        training_counts=record.data.splits["train"],
        training_image_hashes=None if hashes is None else sorted(hashes),
    )


def recover_training_hashes(provenance: DataProvenance, roots: Iterable[Path]) -> DataProvenance:
    """Fills in missing hashes from the first of `roots` that is the run's dataset, if any is.

    A dataset is identified by the fingerprint of its evaluated split and the counts of its training split.
    """
    if provenance.training_image_hashes is not None:
        return provenance
    for root in roots:
        try:
            dataset = read_dataset(root, provenance.reader_config, provenance.split, provenance.task)
        except DataError:
            continue
        has_same_counts = dataset.summarize_splits()["train"] == provenance.training_counts
        if has_same_counts and dataset.fingerprints["val"] == provenance.evaluated_fingerprint:
            hashes = sorted({sample.metadata.digest for sample in dataset.train})
            return replace(provenance, training_image_hashes=hashes)
    return provenance
