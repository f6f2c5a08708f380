"""Finds a dataset's directory and its annotation sources, and selects the source to read."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from nadirlab.data.annotations.coco_files import find_coco_sources
from nadirlab.data.annotations.data_yaml import build_ambiguity_error, find_data_yaml
from nadirlab.data.annotations.file_index import FileIndex
from nadirlab.data.annotations.label_directories import has_label_files
from nadirlab.data.annotations.layouts import find_list_files, find_split_directories
from nadirlab.data.annotations.sources import AnnotationSource
from nadirlab.data.annotations.split_names import (
    UNSPLIT,
    drop_union_splits,
    infer_split,
    is_label_directory_name,
    strip_split_word,
)
from nadirlab.data.imagery.image_metadata import IMAGE_SUFFIXES
from nadirlab.errors import DataError

# Without a data.yaml, formats with class names and ignore flags take precedence.
FORMATS = ("dota", "visdrone", "voc", "coco", "yolo", "cvat")
MAX_WRAPPER_DEPTH = 3


def find_dataset_root(index: FileIndex, root: Path, depth: int = MAX_WRAPPER_DEPTH) -> Path:
    """Descends through directories that only wrap the dataset, as after unzipping."""
    if not depth or not root.is_dir() or index.list_image_directories(root) or find_data_yaml(index, root):
        return root
    children = index.list_subdirectories(root)
    split_directories = find_split_directories(index, root)
    if len({infer_split(directory.name) for directory in split_directories}) > 1:
        return root
    for directory in split_directories:
        if not _has_several_splits(index, find_dataset_root(index, directory, depth - 1)):
            return root  # `directory` is a split, and not a wrapper such as `cars-training-data`
    if any(path.parent == root for path in chain(*find_list_files(index, root).values())):
        return root
    if len(children) == 1 and not index.list_files(root, *IMAGE_SUFFIXES, ".json"):
        return find_dataset_root(index, children[0], depth - 1)
    if any(is_label_directory_name(child.name) for child in children):
        return root

    inner_roots = [find_dataset_root(index, child, depth - 1) for child in children]
    datasets = [path for path in inner_roots if _defines_splits(index, path) and _has_annotations(index, path)]
    if len(datasets) > 1:
        raise _build_several_datasets_error(index, root, datasets)
    return datasets[0] if datasets else root


def select_source(
    sources: Sequence[AnnotationSource], requested_format: str | None, has_data_yaml: bool, root: Path
) -> tuple[AnnotationSource, list[str]]:
    """Returns the source to read, and a note if there are alternatives. `requested_format` is `data.format`."""
    max_file_count = max(source.count_label_files() or 0 for source in sources)

    def rank_source(source: AnnotationSource) -> tuple[bool, int, bool, int, str]:
        """A few stray files, or one split's labels in another format, rank below a complete source."""
        file_count = source.count_label_files()
        is_partial = file_count is not None and 2 * file_count < max_file_count
        missing_split_count = len({"train", "val"} - set(source.splits))
        is_preferred = has_data_yaml and source.format == "yolo"
        return is_partial, missing_split_count, not is_preferred, FORMATS.index(source.format), source.name.lower()

    sources = sorted(sources, key=rank_source)
    if requested_format is None and len(sources) > 1 and sources[0].task == "obb":
        oriented_source = next((source for source in sources if source.has_rotated_objects()), None)
        sources.sort(key=lambda source: source is not oriented_source)
    format_counts = Counter(source.format for source in sources)
    options = [source.format if format_counts[source.format] == 1 else source.name for source in sources]
    if requested_format is None:
        default = sources[0]
        alternatives = " or ".join(options[1:])
        note = f"read as {default.format} from `{default.name}`; data.format (--format) can be {alternatives}"
        return default, [note] if alternatives else []
    for name in (requested_format, strip_split_word(requested_format)):
        for source in sources:
            if name in (source.format, source.name, *source.name.split("/")):
                return source, []
    raise DataError(f"{root} has no labels of data.format={requested_format}; it has {', '.join(options)}")


def _build_several_datasets_error(index: FileIndex, root: Path, datasets: list[Path]) -> DataError:
    problem = f"{root} contains several datasets; select one of {', '.join(map(str, datasets[:5]))}"
    entries = defaultdict(list)
    for dataset in datasets:
        directories = find_split_directories(index, dataset)
        if not directories:
            return DataError(problem)
        for directory in directories:
            entries[str(infer_split(directory.name))].append(directory)
    return build_ambiguity_error(f"{problem}, or combine them", root, drop_union_splits(entries))


def _has_several_splits(index: FileIndex, directory: Path) -> bool:
    if find_data_yaml(index, directory):
        return True
    inner_splits = {infer_split(child.name) for child in find_split_directories(index, directory)}
    inner_splits.update(find_list_files(index, directory))
    for source in find_coco_sources(index, directory, crowds_are_objects=False):
        inner_splits.update(source.splits)
    return len(inner_splits - {UNSPLIT}) > 1


def _defines_splits(index: FileIndex, directory: Path) -> bool:
    if not index.contains_images(directory):
        return False
    return bool(
        _has_several_splits(index, directory)
        or find_split_directories(index, directory)
        or find_list_files(index, directory)
    )


def _has_annotations(index: FileIndex, directory: Path) -> bool:
    return has_label_files(index, directory) or bool(find_coco_sources(index, directory, crowds_are_objects=False))
