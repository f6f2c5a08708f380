"""Cached directory listings that omit hidden files and nadirlab's output directories."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nadirlab.data.annotations.split_names import is_image_directory_name
from nadirlab.data.imagery.image_metadata import IMAGE_SUFFIXES
from nadirlab.errors import DataError
from nadirlab.outputs import HASH_DIRECTORY
from nadirlab.runs.layout import CODE_FILE, EXTERNAL_DIRECTORY, RECORD_FILE

_TOOL_DIRECTORIES = ("__MACOSX", "__pycache__", "lost+found")
_DEFAULT_OUTPUT_DIRECTORIES = (("results", "audit"), ("results", "predict"))


@dataclass(frozen=True)
class Listing:
    """The sorted content of one directory."""

    subdirectories: list[Path]
    output_directories: list[Path]
    file_names: list[str]
    image_names: list[str]  # a subset of `file_names`


class FileIndex:
    """Lists each directory at most once, so that every step of one dataset read sees the same files."""

    def __init__(self) -> None:
        self._listings: dict[Path, Listing] = {}

    def list_directory(self, directory: Path) -> Listing:
        """A directory that does not exist is empty."""
        if directory not in self._listings:
            self._listings[directory] = _scan_directory(directory)
        return self._listings[directory]

    def list_subdirectories(self, directory: Path) -> list[Path]:
        return self.list_directory(directory).subdirectories

    def list_image_directories(self, directory: Path) -> list[Path]:
        """The subdirectories with a name such as `images` or `JPEGImages`."""
        return [child for child in self.list_subdirectories(directory) if is_image_directory_name(child.name)]

    def list_files(self, directory: Path, *suffixes: str) -> list[Path]:
        names = self.list_directory(directory).file_names
        return [directory / name for name in names if name.lower().endswith(suffixes)]

    def walk_directories(self, directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
        """Yields `directory` and its descendants. Follows symbolic links, except those that form a cycle."""
        target = directory.resolve()
        if any(ancestor.is_relative_to(target) for ancestor in ancestors):
            return
        yield directory
        for child in self.list_subdirectories(directory):
            yield from self.walk_directories(child, (*ancestors, target))

    def find_images(self, directory: Path) -> list[Path]:
        images: list[Path] = []
        for parent in self.walk_directories(directory):
            images += (parent / name for name in self.list_directory(parent).image_names)
        return images

    def contains_images(self, directory: Path) -> bool:
        return any(self.list_directory(parent).image_names for parent in self.walk_directories(directory))


def make_absolute(path: Path) -> Path:
    """Unlike `Path.resolve`, keeps symbolic links: a linked image's labels are beside the link."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def remove_suffix(file_name: str) -> str:
    return file_name.rpartition(".")[0]


def _scan_directory(directory: Path) -> Listing:
    subdirectories, output_directories, file_names = [], [], []
    # Not Path.is_dir, which raises for an overlong name on Python 3.12.
    if os.path.isdir(directory):  # noqa: PTH112
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            raise DataError(f"cannot list the directory {directory}: {error.strerror}") from error
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _TOOL_DIRECTORIES:
                continue
            if not entry.is_dir():
                file_names.append(entry.name)
            elif _is_output_directory(directory / entry.name):
                output_directories.append(directory / entry.name)
            else:
                subdirectories.append(directory / entry.name)
    image_names = [name for name in file_names if name.lower().endswith(IMAGE_SUFFIXES)]
    return Listing(subdirectories, output_directories, file_names, image_names)


def _is_output_directory(directory: Path) -> bool:
    """Recognizes a study or a run by its content, so that it may have any name and location."""

    def has_entry(*names: str) -> bool:
        return any(os.path.exists(directory / name) for name in names)  # noqa: PTH110  (no PermissionError)

    if make_absolute(directory).parts[-2:] in _DEFAULT_OUTPUT_DIRECTORIES or has_entry(HASH_DIRECTORY, RECORD_FILE):
        return True
    return has_entry(CODE_FILE, "report.json") and has_entry("runs", EXTERNAL_DIRECTORY)
