"""Annotation sources whose files list many images (COCO and CVAT), and the assignment of those files to splits."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, combinations
from pathlib import Path

from nadirlab.data.annotations.coco_images import CocoImageLocator
from nadirlab.data.annotations.data_yaml import build_ambiguity_error
from nadirlab.data.annotations.file_index import FileIndex, make_absolute
from nadirlab.data.annotations.formats import coco, cvat
from nadirlab.data.annotations.formats.common import RawAnnotations, is_region
from nadirlab.data.annotations.sources import AnnotationSource
from nadirlab.data.annotations.split_names import (
    TRAINVAL,
    UNION,
    UNSPLIT,
    SplitName,
    are_split_names_certain,
    drop_union_splits,
    infer_split,
    is_label_directory_name,
    parse_split_name,
)
from nadirlab.data.dataset import Repairs
from nadirlab.outputs import OutputGuard


class CocoSource(AnnotationSource):
    format = "coco"

    def __init__(
        self, index: FileIndex, name: str, root: Path, files: dict[str, list[Path]], crowds_are_objects: bool
    ) -> None:
        """`files` maps each split to its COCO files. `root` is where a data.yaml would be."""
        self.index = index
        self.name = name
        self.root = root
        self.files = files
        self.crowds_are_objects = crowds_are_objects
        self.splits = list(files)
        self.category_ids: dict[str, int] = {}
        self.unassigned_files: list[Path] = []  # siblings whose names have no split word
        self._image_splits: dict[str, set[Path]] = {}
        self._contents: dict[Path, tuple[list[RawAnnotations], dict[str, int]]] = {}

    def partition_images(self, images: Mapping[str, list[Path]]) -> None:
        """Divides a source that defines no splits by the splits of the image files, if it has images in them."""
        listed_images = set(map(make_absolute, self.list_images(UNSPLIT)))
        image_splits = {split: listed_images.intersection(map(make_absolute, images[split])) for split in images}
        self._image_splits = {split: paths for split, paths in image_splits.items() if paths}
        if self._image_splits:
            self.files = dict.fromkeys(self._image_splits, self.files[UNSPLIT])
            self.splits = list(self.files)

    def apply_data_yaml(self, entries: Mapping[str, list[Path]]) -> None:
        """With `val: images/test` in a data.yaml, val takes the COCO file that is named test."""
        files = dict(self.files)
        for split, paths in entries.items():
            names = [infer_split(path.name) or infer_split(path.parent.name) for path in paths]
            if all(name in self.files for name in names):
                files[split] = list(chain.from_iterable(self.files[str(name)] for name in dict.fromkeys(names)))
        self.files = files
        self.splits = list(files)

    def has_trainval_file(self) -> bool:
        names = map(_parse_file_split, self.files.get("train", []))
        return any(name and name.split == TRAINVAL for name in names)

    def check_split_names(self) -> None:
        """Rejects `train_station.json` beside `harbor.json`."""
        files = list(chain.from_iterable(self.files.values()))
        if self.unassigned_files and not are_split_names_certain(list(filter(None, map(_parse_file_split, files)))):
            problem = f"{_join_names(files)} could name a split or a site, beside {_join_names(self.unassigned_files)}"
            raise build_ambiguity_error(problem, self.root, {"train": [*files, *self.unassigned_files]})

    def read_split(self, split: str, repairs: Repairs) -> list[RawAnnotations]:
        for file in self.list_annotation_files(split):
            self.category_ids |= self._read_file(file)[1]
        self.classes = [name for name in self.category_ids if not is_region(name)]
        return sorted(self._list_entries(split), key=lambda entry: entry.image.as_posix())

    def list_images(self, split: str) -> list[Path]:
        return [entry.image for entry in self._list_entries(split)]

    def list_annotation_files(self, split: str) -> list[Path]:
        """Files with disjoint images are parts of the split. Files with common images are versions of it."""
        files = self.files[split]
        if len(files) == 1:
            return files
        images = {file: {make_absolute(entry.image) for entry in self._read_file(file)[0]} for file in files}
        for file in files:
            # SSDD has test_inshore.json and test_offshore.json beside test.json.
            name = _parse_file_split(file)
            if name and name.is_plain and all(images[other] < images[file] for other in files if other != file):
                return [file]
        for first, second in combinations(files, 2):
            if images[first] & images[second]:
                problem = f"{_join_names(files)} annotate the same images, so they could be alternative versions"
                entries = {"train" if name == UNSPLIT else name: paths[-1:] for name, paths in self.files.items()}
                raise build_ambiguity_error(problem, self.root, entries)
        return files

    def _list_entries(self, split: str) -> list[RawAnnotations]:
        entries = chain.from_iterable(self._read_file(file)[0] for file in self.list_annotation_files(split))
        if not self._image_splits:
            return list(entries)
        # A missing image stays in every split, so that it is reported.
        members = self._image_splits[split]
        return [entry for entry in entries if make_absolute(entry.image) in members or not entry.image.exists()]

    def _read_file(self, file: Path) -> tuple[list[RawAnnotations], dict[str, int]]:
        if file not in self._contents:
            entries, category_ids = self._parse_file(file)
            name = _parse_file_split(file)
            locator = CocoImageLocator(self.index, file, name.split if name else UNSPLIT)
            for entry, image in zip(entries, locator.locate_images([entry.image for entry in entries])):
                entry.image = image
            self._contents[file] = entries, category_ids
        return self._contents[file]

    def _parse_file(self, file: Path) -> tuple[list[RawAnnotations], dict[str, int]]:
        return coco.read_annotations(file, self.crowds_are_objects, self.task)


class CvatSource(CocoSource):
    format = "cvat"

    def _parse_file(self, file: Path) -> tuple[list[RawAnnotations], dict[str, int]]:
        return cvat.read_annotations(file)


def infer_file_split(file: Path) -> str:
    name = _parse_file_split(file)
    if name is None or name.split == UNION:
        return UNSPLIT
    return "train" if name.split == TRAINVAL else name.split


def find_coco_sources(index: FileIndex, root: Path, crowds_are_objects: bool) -> list[CocoSource]:
    """One source for each directory of COCO files or CVAT files under `root`."""
    groups: dict[tuple[type[CocoSource], str], list[Path]] = defaultdict(list)
    for name, directory in _list_annotation_directories(index, root):
        if files := _list_coco_files(index, directory):
            groups[CocoSource, name] += files
        if cvat.FILE_NAME in index.list_directory(directory).file_names and cvat.is_cvat_file(
            directory / cvat.FILE_NAME
        ):
            groups[CvatSource, name].append(directory / cvat.FILE_NAME)
    sources = []
    for (source_type, name), files in groups.items():
        files_by_split = defaultdict(list)
        for file in files:
            split_name = _parse_file_split(file, root)
            files_by_split[split_name.split if split_name else UNSPLIT].append(file)
        splits = drop_union_splits(files_by_split)
        sources.append(source_type(index, name, root, splits or {UNSPLIT: files}, crowds_are_objects))
        if splits:
            sources[-1].unassigned_files = files_by_split[UNSPLIT]
    return sources


def build_file_source(index: FileIndex, file: Path, crowds_are_objects: bool) -> CocoSource:
    """The source of one COCO file. If its name has a split word, its siblings of the same version add the others."""
    files = {infer_file_split(file): [file]}
    name = parse_split_name(file.stem)
    if name and name.split != UNION:
        sibling_names = {}
        for sibling in _list_coco_files(index, file.parent):
            if sibling.name != file.name and (sibling_name := parse_split_name(sibling.stem)):
                sibling_names[sibling] = sibling_name
        other_versions = {other.qualifiers for other in sibling_names.values() if other.split == name.split}
        candidates = defaultdict(list)
        for sibling, sibling_name in sibling_names.items():
            if not sibling_name.qualifiers or sibling_name.qualifiers not in other_versions:
                candidates[sibling_name.split].append(sibling)
        for split, siblings in drop_union_splits(candidates).items():
            same_version = [path for path in siblings if sibling_names[path].qualifiers == name.qualifiers]
            files.setdefault(split, same_version or siblings)
    return CocoSource(index, file.parent.name, file.parent, files, crowds_are_objects)


def _parse_file_split(file: Path, root: Path | None = None) -> SplitName | None:
    """From the stem, else from the directory, as in `train/_annotations.coco.json` or `train/annotations/a.json`."""
    if name := parse_split_name(file.stem):
        return name
    directory = file.parent
    if is_label_directory_name(directory.name) and not infer_split(directory.name):
        directory = directory.parent
    name = parse_split_name(directory.name)
    # The dataset's directory may be called `cars-training-data`.
    is_root = root is None or root.is_relative_to(directory)
    return None if name and is_root and not name.is_plain else name


def _list_annotation_directories(index: FileIndex, root: Path) -> Iterator[tuple[str, Path]]:
    """Yields (source name, directory). The directories of all splits or sites share one source name."""
    yield root.name, root
    for child in index.list_subdirectories(root):
        is_part = bool(infer_split(child.name)) or index.contains_images(child)
        yield "." if is_part else child.name, child
        for grandchild in index.list_subdirectories(child):
            if is_label_directory_name(child.name) and infer_split(grandchild.name):
                yield child.name, grandchild
            elif infer_split(child.name) or is_label_directory_name(grandchild.name):
                yield grandchild.name, grandchild


def _list_coco_files(index: FileIndex, directory: Path) -> list[Path]:
    files = filter(coco.is_coco_file, index.list_files(directory, ".json"))
    return [file for file in files if not OutputGuard().is_unmodified_output(file)]


def _join_names(files: list[Path]) -> str:
    return ", ".join(f"{file.parent.name}/{file.name}" for file in files)
