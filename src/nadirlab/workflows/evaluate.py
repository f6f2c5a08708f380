"""`nadirlab.evaluate`: the metrics of a run, an export, or another tool's predictions on a dataset."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nadirlab.config.schema import PROTOCOLS
from nadirlab.config.validation import check_scorer
from nadirlab.data.annotations.reader import ReaderConfig, list_annotation_files, read_dataset, read_evaluation_split
from nadirlab.data.annotations.split_names import UNSPLIT
from nadirlab.data.dataset import Dataset, Sample
from nadirlab.errors import ConfigError, DataError
from nadirlab.evaluation import prediction_io
from nadirlab.evaluation.metrics import compute_metrics
from nadirlab.evaluation.predictions import get_ground_truth
from nadirlab.evaluation.provenance import DataProvenance, build_provenance
from nadirlab.outputs import OutputGuard
from nadirlab.report.writer import write_tables
from nadirlab.runs.measurements import Metrics
from nadirlab.runs.records import ExternalResult, RunRecord
from nadirlab.runs.storage import load_study, save_external_result
from nadirlab.structures import Instances

PathArgument = str | os.PathLike[str]
OPTION_CHOICES: dict[str, Collection[object]] = {
    "split": (None, "train", "val", "test"),
    "task": (None, "detect", "obb"),
    "protocol": (None, *PROTOCOLS),
    "scorer": ("hotcoco", "pycocotools"),
    "first_id": (None, 0, 1),
    "crowd": (None, "ignore", "object"),
}


@dataclass(frozen=True, kw_only=True)
class EvaluationResult:
    task: str
    split: str
    metrics: Metrics | None  # None if the split has no ground truth
    classes: Sequence[str]  # the dataset's, then any that only the run has
    image_paths: Sequence[Path] = field(repr=False)  # the evaluated images
    predictions: Sequence[Instances] = field(repr=False)  # for each of `image_paths`, in image pixels
    excluded_image_paths: Sequence[Path] = field(repr=False)  # the run's training images in the split
    warnings: Sequence[str]


def evaluate(
    data: PathArgument,
    run: PathArgument | None = None,
    predictions: PathArgument | None = None,
    *,
    task: str | None = None,
    split: str | None = None,
    protocol: str | None = None,
    scorer: str = "hotcoco",
    format: str | None = None,
    classes: Sequence[str] | None = None,
    crowd: str | None = None,
    first_id: int | None = None,
    include_training_images: bool = False,
    device: str = "auto",
    config_dir: str | None = None,
    output: PathArgument | None = None,
    overwrite: bool = False,
    study: PathArgument | None = None,
    name: str | None = None,
) -> EvaluationResult:
    """Evaluates either `run` (a run directory or an export) or `predictions` (a file or directory) on `data`.

    Each parameter is the flag of `nadirlab evaluate` with the same name; see docs/evaluate.md.
    """
    _validate_choices(task=task, split=split, protocol=protocol, scorer=scorer, first_id=first_id, crowd=crowd)
    if (run is None) == (predictions is None):
        raise ConfigError("give exactly one of --run and --predictions")
    if run and (study or first_id is not None):
        raise ConfigError("--study and --first-id apply to --predictions, not to --run")
    if predictions and (include_training_images or device != "auto" or config_dir):
        raise ConfigError("--include-training-images, --device and --config-dir apply to --run, not to --predictions")
    if name and not study:
        raise ConfigError("--name is the name of a row in a study's table; add --study STUDY_DIR")
    data_path = _expand_path(data)
    source_path = _expand_path(run or predictions or "")
    output_path = _expand_path(output) if output else None
    study_records = _load_study_records(_expand_path(study)) if study else []

    evaluated_run = None
    if run:
        from nadirlab.workflows.evaluated_run import load_evaluated_run  # imports the model code, which is slow

        evaluated_run = load_evaluated_run(source_path, device, config_dir)
        provenance = evaluated_run.provenance
        input_paths = list(evaluated_run.input_paths)
    else:
        provenance = build_provenance(study_records[-1]) if study_records else None
        input_paths = prediction_io.find_prediction_files(source_path)
    protocol = protocol or (provenance.protocol if provenance else "coco")
    source_task = evaluated_run.task if evaluated_run else provenance.task if provenance else None
    task = task or source_task or "detect"
    if run and (source_task, task) == ("detect", "obb"):
        raise ConfigError(f"--task obb needs oriented boxes, and {source_path} was trained with task=detect")
    check_scorer(scorer, task)

    reader_config = ReaderConfig(classes, format, crowd)
    if provenance and (study or (evaluated_run and evaluated_run.needs_reader_config(data_path))):
        given_settings = {key: value for key, value in vars(reader_config).items() if value}
        reader_config = replace(provenance.reader_config, **given_settings)
    leaked_samples: list[Sample] = []
    if study and provenance and split is None:
        dataset, split, leaked_samples = _read_study_split(data_path, reader_config, provenance, task)
    else:
        default_split = provenance.split if provenance else "val"
        dataset, split = read_evaluation_split(data_path, reader_config, split, bool(run), default_split, task)
    samples = [*dataset.splits[split], *leaked_samples]
    images_label = "images" if split == UNSPLIT else f"{split} images"
    has_ground_truth = _has_ground_truth(samples)
    if not has_ground_truth and (study or not output_path):
        raise DataError(f"the {images_label} of {data_path} have no boxes to evaluate; -o writes only the detections")

    warnings = dataset.list_warnings()
    if run and task != source_task:
        warnings.append(prediction_io.BOUNDS_WARNING)
    training_hashes: Collection[str] = {sample.metadata.digest for sample in leaked_samples}
    if evaluated_run and has_ground_truth and not include_training_images:
        training_hashes = evaluated_run.find_training_hashes(data_path, dataset.fingerprints[split])
    excluded_paths = [sample.path for sample in samples if sample.metadata.digest in training_hashes]
    evaluated_samples = [sample for sample in samples if sample.metadata.digest not in training_hashes]
    if excluded_paths:
        summary = f"{len(excluded_paths)} of the {len(samples)} {images_label}, such as {excluded_paths[0]}"
        if not _has_ground_truth(evaluated_samples):
            raise DataError(
                f"the run trained on {summary}, which leaves no boxes to evaluate; choose another --split, or add "
                "--include-training-images"
            )
        warnings.append(f"excluded from the metrics because the run trained on them: {summary}")

    all_classes = evaluated_run.extend_classes(dataset.classes) if evaluated_run else list(dataset.classes)
    if output_path:
        input_paths += list_annotation_files(data_path, reader_config, split, task)
        output_paths = prediction_io.list_output_paths(output_path, all_classes, task)
        guard = _build_guard(output_paths, data_path, input_paths, overwrite)
        write_predictions = prediction_io.get_prediction_writer(output_path, guard, task)
        prediction_io.check_prediction_output(output_path, all_classes, guard, task)
    elif evaluated_run:
        samples = evaluated_samples  # only an output file needs detections on the excluded images
    if evaluated_run:
        detections = evaluated_run.predict_samples(samples, dataset.classes, protocol, task)
    else:
        detections, reader_warnings = prediction_io.read_predictions(source_path, dataset, samples, first_id)
        warnings += reader_warnings
    if output_path:
        write_predictions(
            output_path, all_classes, dataset.category_ids, _list_image_ids(samples, output_path), detections
        )
    detections = [item for item, sample in zip(detections, samples) if sample.metadata.digest not in training_hashes]

    metrics = None
    if has_ground_truth:
        metrics = compute_metrics(get_ground_truth(evaluated_samples), detections, all_classes, protocol, scorer)
        if undetected := _find_undetected_classes(metrics, detections):
            hint = (
                "the run may not have these classes"
                if run
                else "check the file names or the class numbering (--first-id)"
            )
            warnings.append(f"no detections of {', '.join(undetected)}, so their AP is 0; {hint}")
        if study:
            row_name = name or source_path.resolve().stem
            result = ExternalResult(row_name, str(source_path), dataset.fingerprints[split], metrics)
            _add_study_row(_expand_path(study), study_records, result, overwrite)
    return EvaluationResult(
        task=task,
        split=split,
        metrics=metrics,
        classes=all_classes,
        image_paths=[sample.path for sample in evaluated_samples],
        predictions=detections,
        excluded_image_paths=excluded_paths,
        warnings=warnings,
    )


def _validate_choices(**options: object) -> None:
    for key, value in options.items():
        if value not in OPTION_CHOICES[key]:
            raise ConfigError(f"{key}={value!r}: expected one of {', '.join(map(repr, OPTION_CHOICES[key]))}")


def _expand_path(path: PathArgument) -> Path:
    return Path(path).expanduser()


def _has_ground_truth(samples: Sequence[Sample]) -> bool:
    return any((sample.ignore == 0).any() for sample in samples)


def _read_study_split(
    data_path: Path, config: ReaderConfig, provenance: DataProvenance, task: str
) -> tuple[Dataset, str, list[Sample]]:
    """The dataset, its evaluated split, and the samples that the study dropped from it as training images."""
    dataset, split = read_evaluation_split(data_path, config, None, False, provenance.split, task)
    if dataset.fingerprints[split] == provenance.evaluated_fingerprint:
        return dataset, split, []
    # Training holds out scenes of a dataset without splits, and drops validation images that are also in train.
    study_dataset = read_dataset(data_path, config, provenance.split, task)
    training_hashes = {sample.metadata.digest for sample in study_dataset.train}
    leaked_samples = [sample for sample in dataset.splits[split] if sample.metadata.digest in training_hashes]
    return study_dataset, "val", leaked_samples


def _build_guard(
    output_paths: Sequence[Path], data_path: Path, input_paths: Sequence[Path], overwrite: bool
) -> OutputGuard:
    """Any file in the dataset's directory also counts as an input, unless it is an earlier output."""
    data_directory = (data_path.parent if data_path.suffix.lower() in (".yaml", ".yml") else data_path).resolve()
    inputs = [data_path, *input_paths]
    for path in output_paths:
        if path.resolve().is_relative_to(data_directory) and not OutputGuard().is_unmodified_output(path):
            inputs.append(path)
    return OutputGuard(overwrite, [path for path in inputs if path.is_file()])


def _list_image_ids(samples: Sequence[Sample], output_path: Path) -> list[int | str]:
    """COCO results use a COCO dataset's ids. Otherwise an image is identified by its stem."""
    is_coco = output_path.suffix.lower() == ".json"
    path_by_id: dict[int | str, Path] = {}
    for sample in samples:
        image_id = sample.id if is_coco and sample.id is not None else sample.path.stem
        if image_id in path_by_id:
            raise DataError(
                f"-o {output_path}: {path_by_id[image_id]} and {sample.path} would both have the id {image_id!r}; "
                "use nadirlab predict, which includes the directory in an image's name"
            )
        path_by_id[image_id] = sample.path
    return list(path_by_id)


def _find_undetected_classes(metrics: Metrics, detections: Sequence[Instances]) -> list[str]:
    detected_labels: set[int] = set()
    for instances in detections:
        detected_labels.update(instances.labels.unique().tolist())
    per_class = enumerate(metrics.per_class.items())
    return [name for label, (name, class_metrics) in per_class if class_metrics.boxes and label not in detected_labels]


def _load_study_records(study_directory: Path) -> list[RunRecord]:
    records, _ = load_study(study_directory)
    if not records:
        raise DataError(f"{study_directory} is not a study: it has no runs. Studies are in results/NAME")
    return records


def _add_study_row(
    study_directory: Path, records: Sequence[RunRecord], result: ExternalResult, overwrite: bool
) -> None:
    if all(record.evaluation_key != result.evaluation_key for record in records):
        raise DataError(
            f"no run in {study_directory} was evaluated on these whole images and labels with this protocol, so the "
            "metrics would not be comparable; check DATA, --task, --split and --protocol"
        )
    save_external_result(result, study_directory)
    write_tables(study_directory, overwrite=overwrite)
