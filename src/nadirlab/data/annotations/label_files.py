"""Annotation sources with one label file per image."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from nadirlab.data.annotations.class_names import CLASS_FILES
from nadirlab.data.annotations.file_index import FileIndex, remove_suffix
from nadirlab.data.annotations.formats import dota, visdrone, voc, yolo
from nadirlab.data.annotations.formats.common import RawAnnotations, read_lines
from nadirlab.data.annotations.label_directories import LABEL_SUFFIXES, find_label_directories
from nadirlab.data.annotations.sources import AnnotationSource
from nadirlab.data.annotations.split_names import SPLIT_NAMES, UNSPLIT, infer_split
from nadirlab.data.dataset import Repairs
from nadirlab.data.imagery.output_mark import has_output_mark

UNLABELED = "images with no label file, used as background"
SHARED_LABEL_FILE = "images that share a label file with another image of the same stem"
METADATA_FILES = {"readme.txt", "readme.dataset.txt", "readme.roboflow.txt", "license.txt", *CLASS_FILES}
LIST_FILES = {f"{name}.txt" for name in chain(["trainval"], *SPLIT_NAMES.values())}
NOT_LABELS = METADATA_FILES | LIST_FILES
MAX_PROBED_FILES = 10
_NO_FORMAT = ""  # every file is empty
_RASTER_METADATA = "metadata"


@dataclass(frozen=True)
class LabelListing:
    """The label files of one extension in one directory."""

    directory: Path
    names_by_stem: dict[str, str]


class LabelFileSource(AnnotationSource):
    def __init__(self, index: FileIndex, format: str, name: str, images: dict[str, list[Path]]) -> None:
        self.index = index
        self.format = format
        self.name = name
        self.images = images
        self.splits = list(images)
        self.classes = visdrone.CLASSES if format == "visdrone" else None
        self.keypoint_shape: tuple[int, int] | None = None
        self.listings: dict[Path, LabelListing] = {}  # by image directory
        self._pairs: dict[str, list[tuple[Path, Path | None]]] = {}

    def count_label_files(self) -> int:
        return sum({listing.directory: len(listing.names_by_stem) for listing in self.listings.values()}.values())

    def read_split(self, split: str, repairs: Repairs) -> list[RawAnnotations]:
        pairs = self._pair_split(split)
        use_counts = Counter(str(label_file) for _, label_file in pairs if label_file)
        for image, label_file in pairs:
            if label_file is None:
                repairs.setdefault(UNLABELED, []).append(str(image))
            elif use_counts[str(label_file)] > 1:
                repairs.setdefault(SHARED_LABEL_FILE, []).append(str(image))
        parsers: dict[str, Callable[[Path, Path], RawAnnotations]] = {
            "dota": dota.read_annotations,
            "visdrone": visdrone.read_annotations,
            "voc": partial(voc.read_annotations, task=self.task),
            "yolo": partial(yolo.read_annotations, keypoint_shape=self.keypoint_shape),
        }
        parse_file = parsers[self.format]
        return [parse_file(label_file, image) if label_file else RawAnnotations(image) for image, label_file in pairs]

    def list_images(self, split: str) -> list[Path]:
        return [image for image, _ in self._pair_split(split)]

    def list_annotation_files(self, split: str) -> list[Path]:
        return [label_file for _, label_file in self._pair_split(split) if label_file]

    def list_orphaned_files(self) -> list[Path]:
        # A list file may select only some images of a directory, and image directories may share a label directory.
        image_stems: dict[Path, set[str]] = defaultdict(set)
        for image_directory, listing in self.listings.items():
            image_names = self.index.list_directory(image_directory).image_names
            image_stems[listing.directory].update(remove_suffix(name).lower() for name in image_names)
        orphaned_files = []
        for directory, listing in {listing.directory: listing for listing in self.listings.values()}.items():
            stems = image_stems[directory]
            orphaned_files += [
                directory / name for stem, name in listing.names_by_stem.items() if stem.lower() not in stems
            ]
        return orphaned_files

    def _pair_split(self, split: str) -> list[tuple[Path, Path | None]]:
        """Each image with its label file. An audit sheet or a preview among the images is left out."""
        if split not in self._pairs:
            label_files: dict[str, Path] = {}
            for directory, images in _group_by_directory(self.images[split]).items():
                if directory in self.listings:
                    label_files |= _pair_label_files(images, self.listings[directory])
            pairs = [(image, label_files.get(str(image))) for image in self.images[split]]
            # A preview has no label file, or shares that of its source image.
            use_counts = Counter(file for _, file in pairs)
            self._pairs[split] = [
                (image, file) for image, file in pairs if (file and use_counts[file] == 1) or not has_output_mark(image)
            ]
        return self._pairs[split]


def find_label_file_sources(index: FileIndex, images: dict[str, list[Path]]) -> list[LabelFileSource]:
    """`images` maps each split to its images."""
    images_by_directory = _group_by_directory(chain.from_iterable(images.values()))
    stems_by_directory = {
        directory: {remove_suffix(image.name).lower() for image in members}
        for directory, members in images_by_directory.items()
    }
    stem_counts = Counter(chain.from_iterable(stems_by_directory.values()))
    has_unique_stems = len(stem_counts) == stem_counts.total()

    sources: dict[tuple[str, str], LabelFileSource] = {}
    for directory, stems in stems_by_directory.items():
        for candidate in find_label_directories(index, directory):
            if candidate.spans_splits and not has_unique_stems:
                continue
            for listing in _list_label_files(index, candidate.path, stems):
                if paired_names := [name for stem, name in listing.names_by_stem.items() if stem.lower() in stems]:
                    key = _detect_format(listing.directory, paired_names), candidate.source_name
                    sources.setdefault(key, LabelFileSource(index, *key, images)).listings.setdefault(
                        directory, listing
                    )
    return _merge_sources(sources.values())


def find_sources_without_images(index: FileIndex, root: Path) -> list[LabelFileSource]:
    """Labels alone are sufficient to evaluate predictions that are in pixels."""
    directories = {split: child for child in index.list_subdirectories(root) if (split := infer_split(child.name))}
    sources = []
    for split, directory in (directories or {UNSPLIT: root}).items():
        for candidate in find_label_directories(index, directory):
            for listing in [] if candidate.spans_splits else _list_label_files(index, candidate.path, set()):
                images = {split: [directory / f"{stem}.png" for stem in listing.names_by_stem]}
                format = _detect_format(listing.directory, list(listing.names_by_stem.values()))
                sources.append(LabelFileSource(index, format, candidate.source_name, images))
                sources[-1].listings[directory] = listing
    return _merge_sources(sources)


def _merge_sources(sources: Iterable[LabelFileSource]) -> list[LabelFileSource]:
    """Directories of one format that label different images are one source, whatever their names."""
    merged_sources: list[LabelFileSource] = []
    # A directory of empty files has no format, so it comes last and joins any source.
    for source in sorted(sources, key=lambda source: source.format == _NO_FORMAT):
        if source.format == _RASTER_METADATA:
            continue
        for other in merged_sources:
            if source.format in (other.format, _NO_FORMAT) and other.listings.keys().isdisjoint(source.listings):
                other.listings |= source.listings
                other.images = other.images | source.images
                other.splits = list(other.images)
                break
        else:
            if source.format or not merged_sources:
                source.format = source.format or "yolo"
                merged_sources.append(source)
    return merged_sources


def _group_by_directory(images: Iterable[Path]) -> dict[Path, list[Path]]:
    groups = defaultdict(list)
    for image in images:
        groups[os.path.dirname(image)].append(image)  # noqa: PTH120  (Path.parent is slow)
    return {Path(directory): members for directory, members in groups.items()}


def _list_label_files(index: FileIndex, directory: Path, image_stems: set[str]) -> list[LabelListing]:
    # `test.txt` is a label file if there is a `test.jpg`.
    excluded_names = METADATA_FILES | {name for name in LIST_FILES if remove_suffix(name) not in image_stems}
    names = [name for name in index.list_directory(directory).file_names if name.lower() not in excluded_names]
    listings = []
    for suffix in LABEL_SUFFIXES:
        if names_by_stem := {remove_suffix(name): name for name in names if name.lower().endswith(suffix)}:
            listings.append(LabelListing(directory, names_by_stem))
    return listings


def _detect_format(directory: Path, names: list[str]) -> str:
    if names[0].lower().endswith(".xml"):
        # A GeoTIFF often has its metadata in an XML file of the same stem.
        return (
            "voc"
            if voc.contains_annotations([directory / name for name in names[:MAX_PROBED_FILES]])
            else _RASTER_METADATA
        )
    line = next((lines[0][1] for name in names if (lines := read_lines(directory / name))), None)
    if line is None:
        return _NO_FORMAT
    if dota.is_dota_line(line):
        return "dota"
    return "visdrone" if visdrone.is_visdrone_line(line) else "yolo"


def _pair_label_files(images: list[Path], listing: LabelListing) -> dict[str, Path]:
    """Image path → label file. Letter case matters only where it distinguishes two files."""
    stems = [remove_suffix(image.name) for image in images]
    names_by_stem = listing.names_by_stem
    names_by_lowercase_stem = {stem.lower(): names_by_stem[stem] for stem in sorted(names_by_stem.keys() - stems)}
    label_files = {}
    for image, stem in zip(images, stems):
        if name := names_by_stem.get(stem) or names_by_lowercase_stem.get(stem.lower()):
            label_files[str(image)] = listing.directory / name
    return label_files
