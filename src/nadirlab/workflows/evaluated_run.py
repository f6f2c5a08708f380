"""A run or an export as the subject of `evaluate`: its predictions on a dataset, and its training images."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from nadirlab.boxes.geometry import compute_bounds
from nadirlab.data.annotations.annotation_repair import map_class_names
from nadirlab.data.annotations.reader import read_dataset, read_evaluation_split
from nadirlab.data.dataset import Sample
from nadirlab.errors import DataError
from nadirlab.evaluation.provenance import DataProvenance, build_provenance, recover_training_hashes
from nadirlab.inference.predictor import Predictor
from nadirlab.inference.runtimes import PROVENANCE_KEY, ExportedDetector, list_export_files
from nadirlab.runs.layout import RECORD_FILE
from nadirlab.runs.records import RunRecord
from nadirlab.runs.storage import load_finished_run
from nadirlab.serialization import from_builtins
from nadirlab.structures import Instances
from nadirlab.training.hardware import keep_freed_memory
from nadirlab.workflows.loader import load

MAX_LISTED_CLASSES = 8


@dataclass(frozen=True)
class EvaluatedRun:
    predictor: Predictor
    provenance: DataProvenance | None  # None for an export of version 0.4.0 outside its run directory
    record: RunRecord | None
    input_paths: Sequence[Path]

    @property
    def task(self) -> str:
        return self.predictor.detector.task

    def extend_classes(self, dataset_classes: Sequence[str]) -> list[str]:
        """`dataset_classes`, followed by the detector's other classes."""
        run_classes = self.predictor.config.classes
        labels = map_class_names(run_classes, dataset_classes)
        if (labels < 0).all():
            raise DataError(
                f"none of the run's classes ({', '.join(run_classes[:MAX_LISTED_CLASSES])}) is in the dataset "
                f"({', '.join(dataset_classes[:MAX_LISTED_CLASSES])}); classes are matched by name, and --classes "
                "names numbered ones"
            )
        return [*dataset_classes, *(name for name, label in zip(run_classes, labels) if label < 0)]

    def predict_samples(
        self, samples: Sequence[Sample], dataset_classes: Sequence[str], protocol: str, task: str
    ) -> list[Instances]:
        """Each sample's detections, as their bounds if `task` is detect. Labels index `extend_classes(…)`."""
        labels = map_class_names(self.predictor.config.classes, dataset_classes)
        is_extra = labels < 0
        labels[is_extra] = range(len(dataset_classes), len(dataset_classes) + is_extra.sum())
        # The batch size affects rounding, so validation's reproduces the recorded metrics.
        batch_size = self.record.config.batch // self.record.config.devices if self.record else None
        keep_freed_memory()
        predictions = self.predictor.predict_samples(samples, protocol, batch_size)
        if task == "detect":
            predictions = [replace(detections, boxes=compute_bounds(detections.boxes)) for detections in predictions]
        return [replace(detections, labels=torch.from_numpy(labels)[detections.labels]) for detections in predictions]

    def needs_reader_config(self, data_path: Path) -> bool:
        """Whether the run set `data.classes`, `data.format` or `data.crowd`, and `data_path` holds its dataset."""
        provenance = self.provenance
        if not provenance or not (provenance.classes or provenance.format or provenance.crowd == "object"):
            return False
        if self.record and data_path.resolve() == Path(self.record.data.root):
            return True
        # Another dataset need not be readable with these settings.
        with suppress(DataError):
            dataset, split = read_evaluation_split(
                data_path, provenance.reader_config, None, True, provenance.split, provenance.task
            )
            if dataset.fingerprints[split] == provenance.evaluated_fingerprint:
                return True
            dataset = read_dataset(data_path, provenance.reader_config, provenance.split, provenance.task)
            hashes = set(provenance.training_image_hashes or ())
            has_training_images = any(sample.metadata.digest in hashes for sample in dataset.train)
            return has_training_images or dataset.fingerprints["val"] == provenance.evaluated_fingerprint
        return False

    def find_training_hashes(self, data_path: Path, split_fingerprint: str) -> frozenset[str]:
        """The image hashes to exclude from the split with `split_fingerprint`. Raises if they cannot be determined."""
        if self.provenance:
            roots = [data_path, Path(self.record.data.root)] if self.record else [data_path]
            provenance = recover_training_hashes(self.provenance, roots)
            if provenance.training_image_hashes is not None:
                return frozenset(provenance.training_image_hashes)
            if split_fingerprint == provenance.evaluated_fingerprint and not provenance.evaluated_split_has_leak:
                return frozenset()
        if self.record:
            remedy = f"restore its unchanged dataset at {self.record.data.root}"
        else:
            remedy = "give its run directory, or export the run again while its dataset is in place"
        raise DataError(
            f"this detector is from nadirlab 0.4.0 or earlier and has no hashes of its training images, so they "
            f"cannot be excluded from {data_path}; {remedy}, or add --include-training-images to evaluate all images"
        )


def load_evaluated_run(path: Path, device: str, config_dir: str | None) -> EvaluatedRun:
    """`path` is a run directory, a file in one, or an export."""
    predictor = load(path, device, config_dir)
    directory = path if path.is_dir() else path.parent
    record = load_finished_run(directory) if (directory / RECORD_FILE).exists() else None
    input_paths = [directory / RECORD_FILE]
    stored_provenance = None
    if isinstance(predictor.detector, ExportedDetector):
        input_paths += list_export_files(path)
        stored_provenance = predictor.detector.metadata.get(PROVENANCE_KEY)
        # The confidence is one of the run's own scores, so it identifies an export that was moved into another run.
        if record and record.metrics.confidence != predictor.config.confidence:
            record = None
    if stored_provenance:
        provenance: DataProvenance | None = from_builtins(json.loads(stored_provenance), DataProvenance)
    else:
        provenance = build_provenance(record, directory) if record else None
    return EvaluatedRun(predictor, provenance, record, input_paths)
