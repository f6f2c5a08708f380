"""The one step that decides which files form which split.

Invariant: every image and annotation file under the root is in exactly one split, or `unused_files` reports it with
the reason. Where the files allow several assignments, `AmbiguousSplitError` shows a data.yaml that selects one.
"""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from nadirlab.data.annotations.coco_files import CocoSource, build_file_source, find_coco_sources
from nadirlab.data.annotations.discovery import FORMATS, find_dataset_root, select_source
from nadirlab.data.annotations.file_index import FileIndex
from nadirlab.data.annotations.label_files import find_label_file_sources, find_sources_without_images
from nadirlab.data.annotations.layouts import Layout, is_coco_path, resolve_layout
from nadirlab.data.annotations.sources import AnnotationSource
from nadirlab.data.annotations.split_names import UNSPLIT
from nadirlab.errors import DataError


@dataclass(frozen=True)
class SplitResolution:
    index: FileIndex
    layout: Layout
    source: AnnotationSource
    other_sources: list[AnnotationSource]
    errors: dict[str, str]  # split → message, for a split that is declared but cannot be read
    notes: list[str]


def resolve_splits(
    root: Path, requested_format: str | None, crowds_are_objects: bool, task: str = "detect"
) -> SplitResolution:
    """`root` is a directory, a data.yaml or a COCO file."""
    if not root.exists():
        raise DataError(f"{root} does not exist")
    index = FileIndex()
    root = find_dataset_root(index, root)
    sources: list[AnnotationSource]
    if root.is_file() and is_coco_path(root):
        layout = Layout(root.parent, {})
        sources = [build_file_source(index, root, crowds_are_objects)]
    else:
        layout = resolve_layout(index, root)
        sources = _find_sources(index, layout, crowds_are_objects, task)
    for candidate in sources:
        candidate.task = task
    source, notes = select_source(sources, requested_format, layout.data_yaml is not None, root)

    errors = dict(layout.errors)
    if isinstance(source, CocoSource):
        source.check_split_names()
        errors = {split: error for split, error in errors.items() if split not in source.splits}
        if UNSPLIT not in source.splits:
            covered_splits = {*source.splits, UNSPLIT, *(["val"] if source.has_trainval_file() else [])}
            for split in layout.images.keys() - covered_splits:
                directory = layout.entries[split][0]
                errors[split] = f"no COCO file lists the images in {directory}; it is missing, empty or truncated"
    other_sources = [other for other in sources if other is not source]
    return SplitResolution(index, layout, source, other_sources, errors, [*layout.notes, *notes])


def _find_sources(index: FileIndex, layout: Layout, crowds_are_objects: bool, task: str) -> list[AnnotationSource]:
    root = layout.base
    entries = list(chain.from_iterable(layout.entries.values()))
    if layout.data_yaml and any(map(is_coco_path, entries)):
        if not all(map(is_coco_path, entries)):
            raise DataError(f"the data.yaml of {root} mixes COCO files with other paths; use one kind for all splits")
        return [CocoSource(index, entries[0].parent.name, root, layout.entries, crowds_are_objects)]

    coco_sources = find_coco_sources(index, root, crowds_are_objects)
    if not layout.images:
        if layout.errors and not coco_sources:
            raise DataError(next(iter(layout.errors.values())))
        sources = [*coco_sources, *find_sources_without_images(index, root)]
        if not sources:
            raise DataError(f"{root} contains no images, and no labels in a supported format ({', '.join(FORMATS)})")
        return sources

    for coco_source in coco_sources:
        coco_source.task = task  # partitioning parses its files
        if UNSPLIT in coco_source.splits and UNSPLIT not in layout.images:
            coco_source.partition_images(layout.images)
        elif layout.data_yaml:
            coco_source.apply_data_yaml(layout.entries)
    label_sources = find_label_file_sources(index, layout.images)
    for label_source in label_sources:
        label_source.keypoint_shape = layout.data_yaml.keypoint_shape if layout.data_yaml else None
    if not coco_sources and not label_sources:
        image = next(iter(layout.images.values()))[0]
        raise DataError(
            f"no label file pairs with an image: {image} needs {image.stem}.txt or .xml in its directory or in a "
            "directory such as `labels` or `annotations` beside `images`, or a COCO file that lists it"
        )
    return [*coco_sources, *label_sources]
