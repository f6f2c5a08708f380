"""Locates the images that a COCO file lists."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from nadirlab.data.annotations.file_index import FileIndex, make_absolute
from nadirlab.data.annotations.split_names import SPLIT_NAMES, infer_split, is_label_directory_name


@dataclass(frozen=True)
class SearchPath:
    """The candidate image directories under one ancestor of a COCO file."""

    directories: list[Path] = field(default_factory=list)  # most specific first: splits can number their images alike
    split_directories: list[Path] = field(default_factory=list)  # for a file that covers several splits


class CocoImageLocator:
    def __init__(self, index: FileIndex, coco_file: Path, split: str) -> None:
        """`split` is the one that the file's name implies."""
        self.index = index
        self.coco_file = coco_file
        self.split = split
        self._files_by_name: dict[tuple[Path, tuple[str, ...]], dict[str, Path]] = {}

    def locate_images(self, file_names: Sequence[Path]) -> list[Path]:
        """The path of each `file_name`. A missing image gets a path that does not exist.

        Leading directories are dropped only if no image exists with them, and then from every name alike.
        """
        directory = make_absolute(self.coco_file.parent)
        ancestors = [self.coco_file.parent, directory.parent]
        if is_label_directory_name(directory.parent.name):  # annotations/train/instances.json
            ancestors.append(directory.parent.parent)
        names = [file_name.parts for file_name in file_names]
        for start in [*range(max(map(len, names), default=0)), -1]:
            shortened_names = [parts[start:] for parts in names]
            if len(set(shortened_names)) < len(set(names)):
                continue
            for search_path in map(self._build_search_path, ancestors):
                images = [self._find_image(search_path, parts) for parts in shortened_names]
                if any(images):
                    return [image or self.coco_file.parent / name for image, name in zip(images, file_names)]
        return [self.coco_file.parent / name for name in file_names]

    def _build_search_path(self, ancestor: Path) -> SearchPath:
        search_path = SearchPath()
        stem = self.coco_file.stem
        other_splits = SPLIT_NAMES.keys() - {self.split} if self.split in SPLIT_NAMES else set()
        containers = self.index.list_image_directories(ancestor)
        containers = [container for container in containers if infer_split(container.name) not in other_splits]
        for parent in (*containers, ancestor / "data", ancestor):
            # `train_night.json` goes with `train_night` before `train_day`.
            children = sorted(self.index.list_subdirectories(parent), key=lambda child: not stem.endswith(child.name))
            for child in children:
                child_split = infer_split(child.name)
                if child_split == self.split or child.name in (stem, *stem.split("_")):
                    search_path.directories.extend([*self.index.list_image_directories(child), child])
                elif child_split and child_split not in other_splits:
                    search_path.split_directories.extend([*self.index.list_image_directories(child), child])
            search_path.directories.append(parent)
        return search_path

    def _find_image(self, search_path: SearchPath, parts: tuple[str, ...]) -> Path | None:
        if not parts:
            return None
        for directory in search_path.directories:
            if image := self._find_in_directory(directory, parts):
                return image
        images = {self._find_in_directory(directory, parts) for directory in search_path.split_directories} - {None}
        return images.pop() if len(images) == 1 else None

    def _find_in_directory(self, directory: Path, parts: tuple[str, ...]) -> Path | None:
        key = directory, parts[:-1]
        if key not in self._files_by_name:
            parent = Path(os.path.normpath(directory.joinpath(*parts[:-1])))
            names = self.index.list_directory(parent).file_names
            # An exact match takes precedence over one that differs in letter case.
            aliases = dict(chain(zip(map(str.lower, names), names), zip(names, names)))
            self._files_by_name[key] = {alias: parent / name for alias, name in aliases.items()}
        files = self._files_by_name[key]
        return files.get(parts[-1]) or files.get(parts[-1].lower())
