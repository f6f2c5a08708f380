"""Reads a dataset in any supported format, with the checks that training, `audit` and `evaluate` share."""

import gc
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from nadirlab.data.annotations.annotation_repair import UNKNOWN_LABEL, build_samples, map_class_names
from nadirlab.data.annotations.class_names import resolve_classes
from nadirlab.data.annotations.coco_files import infer_file_split
from nadirlab.data.annotations.formats import dota
from nadirlab.data.annotations.formats.common import RawAnnotations
from nadirlab.data.annotations.layouts import is_coco_path
from nadirlab.data.annotations.oriented_boxes import require_rotation
from nadirlab.data.annotations.scene_splits import find_leaks, remove_overlap, split_by_scene
from nadirlab.data.annotations.split_names import SPLIT_NAMES, UNSPLIT
from nadirlab.data.annotations.split_resolution import SplitResolution, resolve_splits
from nadirlab.data.annotations.unused_files import TRAINING_REASONS, find_unused_files
from nadirlab.data.dataset import Dataset, ImageMetadata, Repairs, concatenate_field
from nadirlab.data.imagery.image_metadata import read_dataset_metadata
from nadirlab.errors import ConfigError, DataError
from nadirlab.runs.data_summary import NO_TEST_SPLIT
from nadirlab.structures import REGION


@dataclass(frozen=True)
class ReaderConfig:
    """The keys of the `data` group that control how annotations are read."""

    classes: Sequence[str] | None = None  # used unless the dataset names its class indices
    format: str | None = None  # a format, or the name of a label directory
    crowd: str | None = None  # "object" reads iscrowd annotations as objects

    def __post_init__(self) -> None:
        if isinstance(self.classes, str):
            raise ConfigError(f"classes={self.classes!r} must be a list of names, not one string")


def read_dataset(root: Path, config: ReaderConfig | None = None, split: str = "val", task: str = "detect") -> Dataset:
    """Returns train and val, with no image content in common.

    With `split="test"`, they are train + val and test. With `split="holdout"`, they are two parts of train.
    With `task="obb"`, boxes are oriented, and a dataset without orientation is an error.
    """
    if split == "holdout":
        return _hold_out_training_scenes(read_dataset(root, config, task=task), root)
    dataset = add_validation_split(read_splits(root, config, ("train", "val", split), task=task))
    if "test" in dataset.splits:
        train = [*dataset.splits.get("train", []), *dataset.splits.get("val", [])]
        train.sort(key=lambda sample: sample.path.as_posix())
        dataset = replace(dataset, splits={"train": train, "val": dataset.splits["test"]})
    elif split == "test":
        note = f"the dataset has {NO_TEST_SPLIT}, so the validation split is evaluated and not trained on"
        dataset = replace(dataset, notes=[*dataset.notes, note])

    splits, removed_images = remove_overlap(dataset.splits, lambda sample: sample.metadata.digest)
    repairs = dict(dataset.repairs)
    for reason, paths in removed_images.items():
        repairs[reason] = [*repairs.get(reason, []), *paths]
    dataset = replace(dataset, splits=splits, repairs=repairs)
    if removed_images:
        dataset = add_validation_split(dataset)  # in case val was a copy of train
    _validate_training_splits(dataset, root)
    return replace(dataset, repairs=dataset.repairs | find_leaks(dataset.splits))


def _hold_out_training_scenes(dataset: Dataset, root: Path) -> Dataset:
    train, holdout = split_by_scene(dataset.train)
    if not holdout:
        raise DataError(f"the train split of {root} has too few distinct scenes to hold one out for tuning")
    note = "data.split=holdout: 20% of the training scenes are evaluated, and the validation split is not used"
    dataset = replace(dataset, splits={"train": train, "val": holdout}, notes=[*dataset.notes, note])
    _validate_training_splits(dataset, root)
    return dataset


def read_evaluation_split(
    root: Path,
    config: ReaderConfig,
    split: str | None,
    need_images: bool,
    default_split: str = "val",
    task: str = "detect",
) -> tuple[Dataset, str]:
    """Returns the dataset and the name of the split to evaluate.

    Without `split`, that is a COCO file's split, else `default_split` if it has annotations, else val, else UNSPLIT.
    """
    if root.is_file() and is_coco_path(root):
        default_split = infer_file_split(root)
    elif split is None and default_split != "val":
        source = resolve_splits(root, config.format, config.crowd == "object", task).source
        if default_split not in source.splits or not source.list_annotation_files(default_split):
            default_split = "val"
    requested_split = split or default_split
    dataset = read_splits(root, config, [requested_split], need_images, task)
    if split is None and UNSPLIT in dataset.splits:
        return dataset, UNSPLIT
    if requested_split not in dataset.splits:
        dataset = add_validation_split(dataset)
    if requested_split not in dataset.splits:
        raise DataError(f"{root} has no {requested_split} split")
    return dataset, requested_split


def list_annotation_files(root: Path, config: ReaderConfig, split: str, task: str = "detect") -> list[Path]:
    """The files that the annotations of `split` are read from."""
    source = resolve_splits(root, config.format, config.crowd == "object", task).source
    split_names = [split] if split in source.splits else [name for name in ("train", UNSPLIT) if name in source.splits]
    return list(chain.from_iterable(map(source.list_annotation_files, split_names)))


def add_validation_split(dataset: Dataset) -> Dataset:
    """Holds out scenes as val if the dataset has no validation split."""
    splits = {"train" if name == UNSPLIT else name: samples for name, samples in dataset.splits.items()}
    if "val" in splits or "train" not in splits:
        return dataset
    train, val = split_by_scene(splits["train"])
    if not val:
        return replace(dataset, splits=splits)
    note = "the dataset has no separate validation split, so 20% of its scenes are held out, the same in every run"
    del splits["train"]
    return replace(dataset, splits={"train": train, "val": val} | splits, notes=[*dataset.notes, note])


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Annotation rows have no reference cycles, and scanning them takes nearly as long as parsing them."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_pause_garbage_collection()
def read_splits(
    root: Path,
    config: ReaderConfig | None = None,
    requested_splits: Collection[str] | None = None,
    need_images: bool = True,
    task: str = "detect",
) -> Dataset:
    """Reads the splits as they are on disk. A dataset that defines none has one, UNSPLIT.

    Without `requested_splits`, reads every split and lists every unused file in `repairs`.
    """
    if task not in ("detect", "obb"):
        raise ConfigError(f"task={task!r} must be detect or obb")
    config = config or ReaderConfig()
    resolution = resolve_splits(root, config.format, config.crowd == "object", task)
    source = resolution.source
    repairs: Repairs = {}
    notes = list(resolution.notes)
    split_names = _select_splits(resolution, requested_splits, root)
    if requested_splits is None and "test" in resolution.errors:
        notes.append(f"the test split is skipped: {resolution.errors['test']}")
    annotations = {name: source.read_split(name, repairs) for name in split_names}

    entries = list(chain.from_iterable(annotations.values()))
    images = {str(entry.image): entry.image for entry in entries}
    existing_images = {key: image for key, image in images.items() if os.path.isfile(key)}  # noqa: PTH113
    missing_images = [image for key, image in images.items() if key not in existing_images]
    # YOLO coordinates are normalized, so they cannot be read without the image size.
    _validate_annotations(source.format, entries, missing_images if need_images or source.format == "yolo" else [])

    if source.format == "yolo":
        declared_classes = resolution.layout.classes or config.classes or []
        if not declared_classes:
            notes.append("the dataset has no class names, so indices are used; add them to data.yaml or classes.txt")
    else:
        declared_classes = config.classes or source.classes or []
    # Inferred classes must not depend on the requested split.
    other_splits = [name for name in ("train", "val") if name in source.splits and name not in split_names]
    other_entries = chain.from_iterable(source.read_split(name, {}) for name in other_splits)
    classes = resolve_classes(source.format, declared_classes, chain(entries, other_entries), root)
    if source.format == "dota":
        notes += dota.clear_difficult_flags(entries, classes)

    metadata_by_path = dict(zip(existing_images, read_dataset_metadata(list(existing_images.values()), root)))
    splits = {}
    for name, split_entries in annotations.items():
        metadata = [metadata_by_path.get(str(entry.image)) or _build_placeholder(entry) for entry in split_entries]
        splits[name] = build_samples(split_entries, metadata, classes, source.format == "yolo", repairs, task)
    splits, removed_images = remove_overlap(splits, lambda sample: os.path.abspath(sample.path))  # noqa: PTH100
    repairs |= removed_images
    repairs |= _report_unused_files(resolution, requested_splits, root)

    category_ids = source.category_ids or {}
    labels = map_class_names(list(category_ids), classes).tolist()
    labels_by_id = {
        category_id: label for category_id, label in zip(category_ids.values(), labels) if label != UNKNOWN_LABEL
    }
    return Dataset(classes, splits, source.format, repairs, notes, labels_by_id, task)


def _select_splits(resolution: SplitResolution, requested_splits: Collection[str] | None, root: Path) -> list[str]:
    """The splits to read. Raises if a required split is declared but unreadable."""
    available_splits = resolution.source.splits
    required_splits = list(("train", "val") if requested_splits is None else requested_splits)
    if "val" in required_splits and "val" not in available_splits:
        required_splits.append("train")  # val is held out from it
    for name in required_splits:
        if name in resolution.errors:
            raise DataError(resolution.errors[name])
    selected_splits = [name for name in (*SPLIT_NAMES, UNSPLIT) if name in available_splits]
    if requested_splits is not None:
        selected_splits = [name for name in selected_splits if name in (*required_splits, UNSPLIT)]
    if not selected_splits:
        names = " or ".join(dict.fromkeys(required_splits if requested_splits is None else requested_splits))
        raise DataError(f"{root} has no {names} split, only {', '.join(available_splits)}")
    return selected_splits


def _report_unused_files(resolution: SplitResolution, requested_splits: Collection[str] | None, root: Path) -> Repairs:
    if requested_splits is None:
        return find_unused_files(resolution, root)
    if "train" not in requested_splits:
        return {}  # evaluating one split must not parse the annotations of the others
    unused_files = find_unused_files(resolution, root)
    return {reason: paths for reason, paths in unused_files.items() if reason in TRAINING_REASONS}


def _build_placeholder(entry: RawAnnotations) -> ImageMetadata:
    """The metadata of a missing image. Its size is 0 unless the annotations state it."""
    return ImageMetadata(entry.image.stem, *(entry.size or (0, 0)))


def _validate_annotations(format: str, entries: Sequence[RawAnnotations], missing_images: Sequence[Path]) -> None:
    problems = []
    if missing_images:
        example = missing_images[0].name if format in ("coco", "cvat") else missing_images[0].stem
        problems.append(
            f"{len(missing_images)} of the {len(entries)} images that the labels name are absent, such as {example}; "
            f"put them in {missing_images[0].parent}, or in a directory `images` there"
        )
    if format == "coco" and {raw_object.ignore for entry in entries for raw_object in entry.objects} == {REGION}:
        problems.append(
            "every object has iscrowd=1 or ignore=1, which marks an ignored region, so there is nothing to train on or "
            "evaluate; CVAT exports masks that way, and data.crowd=object (--crowd object) reads them as objects"
        )
    if problems:
        raise DataError("\nAlso, ".join(problems))


def _validate_training_splits(dataset: Dataset, root: Path) -> None:
    if "train" not in dataset.splits:
        raise DataError(f"{root} has no train split: pass the directory of the whole dataset")
    if "val" not in dataset.splits:
        raise DataError(f"{root} has no val split, and too few distinct scenes to hold one out")
    for role, samples in (("training", dataset.train), ("evaluation", dataset.val)):
        if not (concatenate_field(samples, "ignore") == 0).any():
            raise DataError(f"the {role} images of {root}, such as {samples[0].path}, have no label files or no boxes")
    if dataset.task == "obb":
        require_rotation(concatenate_field([*dataset.train, *dataset.val], "boxes"), str(root))
