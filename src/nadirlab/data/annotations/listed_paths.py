"""Resolves the paths that a data.yaml or a list file states.

A path is taken literally. The one exception is a dataset that has moved as a whole: no path in the file exists, and
all of them start with one directory that does not exist either. That prefix is then removed from all of them.
"""

import filecmp
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from nadirlab.data.annotations.file_index import FileIndex, remove_suffix
from nadirlab.data.annotations.formats.common import read_lines
from nadirlab.data.annotations.split_names import infer_split, is_image_directory_name
from nadirlab.data.imagery.image_metadata import IMAGE_SUFFIXES
from nadirlab.errors import DataError


def normalize_separators(entry: str) -> str:
    return entry.replace("\\", "/")


def find_existing_path(entry: str, base: Path) -> Path | None:
    path = os.path.normpath(base / os.path.expanduser(entry))  # noqa: PTH111  (Path raises for an unknown user)
    return Path(path) if os.path.exists(path) else None  # noqa: PTH110  (Path raises for an overlong name)


def find_obsolete_prefix(entries: Sequence[str], base: Path) -> str:
    """The shortest common prefix of `entries` whose removal makes one of them exist under `base`, or ""."""
    columns = zip(*(entry.split("/")[:-1] for entry in entries))
    common_parts = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    first_name = next((part for part in common_parts if part != "."), "..")
    if first_name not in ("", "..") and find_existing_path(first_name, base):
        return ""  # the path does start in this dataset, and a later component is wrong
    for length in range(1, len(common_parts) + 1):
        prefix = "/".join(common_parts[:length]) + "/"
        if any(find_existing_path(entry.removeprefix(prefix), base) for entry in entries):
            is_local_directory = set(common_parts[:length]) - {"", ".", ".."} and find_existing_path(prefix, base)
            return "" if is_local_directory else prefix
    return ""


@dataclass(frozen=True)
class ImageList:
    images: list[Path]
    removed_prefix: str


class ListFileReader:
    """Reads files whose lines are image paths or, as in Pascal VOC, image names without an extension."""

    def __init__(self, index: FileIndex, base: Path) -> None:
        self.index = index
        self.base = base

    def read_list(self, path: Path, split: str) -> ImageList:
        lines = [(number, normalize_separators(line)) for number, line in read_lines(path)]
        entries = [entry for _, entry in lines]
        base, prefix = self._select_base(entries, path)
        images = []
        for number, entry in lines:
            location = f"{path}:{number}"
            image = None
            if _has_image_suffix(entry):
                image = find_existing_path(entry.removeprefix(prefix), base)
            image = image or self._find_by_name(entry, split, location)
            if image is None:
                raise DataError(f"{location}: the image {entry[:200]} does not exist (relative to {base})")
            images.append(image)
        return ImageList(images, prefix)

    def _select_base(self, entries: list[str], path: Path) -> tuple[Path, str]:
        """One base directory and one prefix apply to every line, so a missing image is never found elsewhere."""
        entries = list(filter(_has_image_suffix, entries))
        bases = list(dict.fromkeys([self.base, path.parent]))
        for base in bases:
            if any(find_existing_path(entry, base) for entry in entries):
                return base, ""
        for base in bases:
            if prefix := find_obsolete_prefix(entries, base):
                return base, prefix
        return self.base, ""

    def _find_by_name(self, name: str, split: str, location: str) -> Path | None:
        matches = self._images_by_name.get(name, [])
        # Splits often number their images from 1 each.
        matches = [image for image in matches if split in self._infer_directory_splits(image)] or matches
        if not _are_identical(matches):  # HRSC2016's masks have the names of its images
            matches = [image for image in matches if is_image_directory_name(image.parent.name)] or matches
        if not _are_identical(matches):
            raise DataError(f"{location}: {name} matches both {matches[0]} and {matches[1]}; list the image's path")
        return matches[0] if matches else None

    def _infer_directory_splits(self, image: Path) -> set[str | None]:
        return set(map(infer_split, image.parts[len(self.base.parts) : -1]))

    @cached_property
    def _images_by_name(self) -> dict[str, list[Path]]:
        """Each image under its file name and its path in the image directory, with and without the extension."""
        images_by_name = defaultdict(list)
        for directory in self.index.list_image_directories(self.base) or [self.base]:
            for image in self.index.find_images(directory):
                for name in {image.name, "/".join(image.parts[len(directory.parts) :])}:
                    images_by_name[name].append(image)
                    images_by_name[remove_suffix(name)].append(image)
        return images_by_name


def is_list_file(path: Path) -> bool:
    """Distinguishes a list of images from a label file, whose rows have several numeric fields."""
    first_line = next((line for _, line in read_lines(path)), "")
    fields = first_line.replace(",", " ").split()
    numeric_count = sum(field.lstrip("-").replace(".", "", 1).isdecimal() for field in fields)
    return numeric_count < 4 and not first_line.lower().startswith(("imagesource:", "gsd:"))


def _are_identical(paths: Sequence[Path]) -> bool:
    return all(filecmp.cmp(paths[0], other, shallow=False) for other in paths[1:])


def _has_image_suffix(entry: str) -> bool:
    return entry.lower().endswith(IMAGE_SUFFIXES)
