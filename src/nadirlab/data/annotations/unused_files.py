"""Lists the image and annotation files under a dataset's root that are in no split, each with the reason."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from nadirlab.data.annotations.coco_files import CocoSource
from nadirlab.data.annotations.file_index import make_absolute, remove_suffix
from nadirlab.data.annotations.label_files import METADATA_FILES
from nadirlab.data.annotations.layouts import is_coco_path
from nadirlab.data.annotations.sources import AnnotationSource
from nadirlab.data.annotations.split_resolution import SplitResolution
from nadirlab.data.dataset import Repairs
from nadirlab.data.imagery.image_metadata import IMAGE_SUFFIXES
from nadirlab.data.imagery.output_mark import has_output_mark
from nadirlab.errors import DataError

UNASSIGNED_IMAGE = "unused images that no split includes (a data.yaml can add them to one)"
UNLISTED_IMAGE = "unused images that no selected COCO file lists"
UNSUPPORTED_IMAGE = "unused images in an unsupported file format"
ORPHANED = "unused label files with no image"
UNASSIGNED_LABEL_FILE = "unused label files of unused images"
OTHER_SOURCE = "unused annotation files of a source that data.format does not select"
OTHER_ANNOTATION_FILE = "unused files that annotate no image of a split, or repeat a split"
OUTPUT = "unused outputs of nadirlab"

# These can mean lost data, so a run reports them too. The audit reports every reason.
TRAINING_REASONS = (UNASSIGNED_IMAGE, UNLISTED_IMAGE, UNSUPPORTED_IMAGE, ORPHANED)

_ANNOTATION_SUFFIXES = (".txt", ".xml", ".json", ".geojson", ".csv")
_UNSUPPORTED_IMAGE_SUFFIXES = (".avif", ".dng", ".gif", ".heic", ".img", ".jfif", ".mpo", ".ntf", ".pgm", ".ppm")


def find_unused_files(resolution: SplitResolution, root: Path) -> Repairs:
    """Reason → paths. `root` is the path that the user passed."""
    source, index = resolution.source, resolution.index
    images = list(_list_images(source))
    list_files = chain.from_iterable(resolution.layout.entries.values())
    annotation_files = list(_list_annotation_files(source))
    defining_files = [path for path in list_files if not is_coco_path(path)]
    used_paths = _convert_to_keys(chain(images, annotation_files, defining_files))

    unused: Repairs = {}
    for path in source.list_orphaned_files():
        if (key := os.path.abspath(path)) not in used_paths:  # noqa: PTH100
            unused.setdefault(ORPHANED, []).append(str(path))
            used_paths.add(key)

    unused_annotation_files = []
    unused_stems = set()
    for directory in _walk_search_root(resolution, root, images):
        listing = index.list_directory(directory)
        prefix = f"{make_absolute(directory)}{os.sep}"
        if listing.output_directories:
            unused.setdefault(OUTPUT, []).extend(map(str, listing.output_directories))
        for name in listing.file_names:
            if prefix + name in used_paths or name.lower() in METADATA_FILES:
                continue
            if name.lower().endswith(_ANNOTATION_SUFFIXES):
                unused_annotation_files.append(directory / name)
            elif reason := _explain_unused_image(directory / name, source):
                unused.setdefault(reason, []).append(str(directory / name))
                unused_stems.add(remove_suffix(name))

    other_files = _convert_to_keys(chain.from_iterable(map(_list_annotation_files, resolution.other_sources)))
    for path in unused_annotation_files:
        if str(make_absolute(path)) in other_files:
            reason = OTHER_SOURCE
        else:
            reason = UNASSIGNED_LABEL_FILE if path.stem in unused_stems else OTHER_ANNOTATION_FILE
        unused.setdefault(reason, []).append(str(path))
    return unused


def _walk_search_root(resolution: SplitResolution, root: Path, images: list[Path]) -> Iterable[Path]:
    """For a file as the root, searches only the directory that contains both it and its images."""
    if root.is_dir():
        return resolution.index.walk_directories(root)
    directory = make_absolute(resolution.layout.base)
    image_directories = {make_absolute(image.parent) for image in images}
    for candidate in (directory, directory.parent) if is_coco_path(root) else (directory,):
        if all(path.is_relative_to(candidate) for path in image_directories):
            return resolution.index.walk_directories(candidate)
    return sorted(image_directories)


def _explain_unused_image(path: Path, source: AnnotationSource) -> str | None:
    """None if `path` is not an image."""
    if path.suffix.lower() in _UNSUPPORTED_IMAGE_SUFFIXES:
        return UNSUPPORTED_IMAGE
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        return None
    if has_output_mark(path):
        return OUTPUT
    return UNLISTED_IMAGE if isinstance(source, CocoSource) else UNASSIGNED_IMAGE


def _list_images(source: AnnotationSource) -> Iterator[Path]:
    for split in source.splits:
        with suppress(DataError):  # a split that was not requested may be unreadable; its files count as unused
            yield from source.list_images(split)


def _list_annotation_files(source: AnnotationSource) -> Iterator[Path]:
    for split in source.splits:
        with suppress(DataError):
            yield from source.list_annotation_files(split)


def _convert_to_keys(paths: Iterable[Path]) -> set[str]:
    return set(map(os.path.abspath, paths))
