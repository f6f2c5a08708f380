"""Finds the directories that may contain the label files of a directory of images."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nadirlab.data.annotations.file_index import FileIndex, make_absolute, remove_suffix
from nadirlab.data.annotations.split_names import (
    infer_split,
    is_image_directory_name,
    is_label_directory_name,
    strip_split_word,
)

LABEL_SUFFIXES = (".txt", ".xml")
SAME_DIRECTORY = "."


@dataclass(frozen=True)
class LabelDirectory:
    source_name: str  # what `data.format` selects it by; equal across splits
    path: Path
    spans_splits: bool = False  # it is not specific to the images' split, so equal stems would collide


def find_label_directories(index: FileIndex, image_directory: Path) -> list[LabelDirectory]:
    """Candidates: a directory that replaces `images` in the path, a subdirectory, and `image_directory` itself."""
    directory = make_absolute(image_directory)
    candidates: list[LabelDirectory] = []
    for anchor, parent in [*((anchor, anchor.parent) for anchor in _find_anchors(directory)), (directory, directory)]:
        for child in index.list_subdirectories(parent):
            if is_label_directory_name(child.name):
                candidates += _match_label_directory(index, child, anchor, directory)
    return list(dict.fromkeys([*candidates, LabelDirectory(SAME_DIRECTORY, image_directory)]))


def has_label_files(index: FileIndex, directory: Path) -> bool:
    """Whether any image under `directory` has a label file."""
    for image_directory in index.walk_directories(directory):
        stems = {remove_suffix(name).lower() for name in index.list_directory(image_directory).image_names}
        for candidate in find_label_directories(index, image_directory) if stems else ():
            names = map(str.lower, index.list_directory(candidate.path).file_names)
            if any(name.endswith(LABEL_SUFFIXES) and remove_suffix(name) in stems for name in names):
                return True
    return False


def _find_anchors(directory: Path) -> list[Path]:
    """The components of the path that a label directory may replace."""
    lineage = (directory, *directory.parents)
    for depth, path in enumerate(lineage):
        if is_image_directory_name(path.name):
            # DOTA's archives unpack to images/part1/images.
            return [anchor for anchor in lineage[depth : depth + 3] if is_image_directory_name(anchor.name)]
    return [directory] if infer_split(directory.name) else []


def _match_label_directory(index: FileIndex, labels: Path, anchor: Path, directory: Path) -> Iterator[LabelDirectory]:
    """Yields the parts of `labels` that can correspond to `directory`, which is at or below `anchor`."""
    subpath = directory.relative_to(anchor)
    image_split = next(filter(None, map(infer_split, (*subpath.parts, anchor.name))), None)
    label_split = infer_split(labels.name)
    if image_split and label_split not in (None, image_split):
        return
    # `train/labels` is specific to its split by position, and `train_labels` by name.
    is_shared = bool(image_split) and not label_split and labels.parent != directory
    if subpath.parts and (labels / subpath).is_dir():
        yield LabelDirectory(labels.name, labels / subpath)
    yield LabelDirectory(labels.name, labels, is_shared)

    for child in index.list_subdirectories(labels):
        if (anchor / child.name).is_dir():
            continue  # it belongs to the image directory of that name
        child_split = infer_split(child.name)
        if not image_split or not child_split:
            yield LabelDirectory(f"{labels.name}/{strip_split_word(child.name)}", child, is_shared)
        elif child_split == image_split and len(subpath.parts) <= 1:  # such as DOTA's labels/train_original
            variant = strip_split_word(child.name)
            yield LabelDirectory(labels.name if variant == child.name else f"{labels.name}/{variant}", child)
