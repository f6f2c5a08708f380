"""Assigns image files to splits: from a data.yaml, else from list files, else from directory names."""

import filecmp
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import chain, combinations
from pathlib import Path

from nadirlab.data.annotations.class_names import read_class_file
from nadirlab.data.annotations.data_yaml import DataYaml, build_ambiguity_error, find_data_yaml, read_data_yaml
from nadirlab.data.annotations.file_index import FileIndex, remove_suffix
from nadirlab.data.annotations.formats.common import read_lines
from nadirlab.data.annotations.label_directories import has_label_files
from nadirlab.data.annotations.listed_paths import ListFileReader, is_list_file
from nadirlab.data.annotations.split_names import (
    SPLIT_NAMES,
    TRAINVAL,
    UNSPLIT,
    SplitName,
    are_split_names_certain,
    drop_union_splits,
    ends_with_split_word,
    infer_split,
    is_image_directory_name,
    is_label_directory_name,
    parse_split_name,
)
from nadirlab.data.imagery.image_metadata import IMAGE_SUFFIXES
from nadirlab.errors import DataError

_CVAT_PREFIX = "data/"  # CVAT adds it to every line of a list file
_FOREIGN_OUTPUT_DIRECTORIES = ("runs", "wandb")  # Ultralytics and W&B write plots there

SplitEntries = dict[str, list[Path]]
"""Split → directories, list files or COCO files, as in a data.yaml."""


@dataclass(frozen=True)
class Layout:
    base: Path
    entries: SplitEntries
    classes: list[str] | None = None  # the names of YOLO's class indices
    data_yaml: DataYaml | None = None
    images: dict[str, list[Path]] = field(default_factory=dict)  # sorted, so that file order cannot affect a run
    errors: dict[str, str] = field(default_factory=dict)  # split → message, raised only if the split is needed
    notes: list[str] = field(default_factory=list)


def resolve_layout(index: FileIndex, root: Path) -> Layout:
    """`root` is a dataset's directory or its data.yaml."""
    yaml_path = root if root.is_file() else find_data_yaml(index, root)
    if yaml_path:
        data_yaml = read_data_yaml(yaml_path)
        classes = data_yaml.classes or read_class_file(index, data_yaml.base)
        layout = Layout(
            data_yaml.base, data_yaml.entries, classes, data_yaml, errors=data_yaml.errors, notes=data_yaml.notes
        )
    else:
        layout = Layout(root, _infer_entries(index, root), read_class_file(index, root))
    _collect_images(index, layout)
    return layout


def is_coco_path(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def find_list_files(index: FileIndex, root: Path, plain_only: bool = True) -> SplitEntries:
    """All candidates for each split, such as `train.txt` and `ImageSets/Main/val.txt`."""
    directories = [root, root / "ImageSets" / "Main"]
    for child in index.list_subdirectories(root):
        # Elsewhere, `train_1.txt` is more likely to be a label file.
        if plain_only or not (is_label_directory_name(child.name) or infer_split(child.name)):
            directories.append(child)
        if child.name.lower() in ("splits", "folds", "lists"):
            directories += index.list_subdirectories(child)
    candidates = defaultdict(list)
    for directory in directories:
        listing = index.list_directory(directory)
        image_stems = set(map(remove_suffix, listing.image_names))
        for name in listing.file_names:
            stem = remove_suffix(name)
            if not name.lower().endswith(".txt") or stem in image_stems:
                continue
            if plain_only and stem.lower() not in (TRAINVAL, *chain(*SPLIT_NAMES.values())):
                continue
            split = infer_split(stem)
            path = directory / name
            is_empty_label_file = is_label_directory_name(directory.name) and not path.stat().st_size
            if split and not is_empty_label_file and is_list_file(path):
                candidates[split].append(path)
    return drop_union_splits(candidates)


def find_split_directories(index: FileIndex, root: Path) -> list[Path]:
    """The directories with images and a split word in their name, in `root` or in its image directories."""
    directories = _list_image_parents(index, root)
    if len(directories) == 1:
        name = parse_split_name(directories[0].name)
        if name and not name.is_plain and not ends_with_split_word(directories[0].name):
            return []  # a single site, such as `drone-test-2024`
    return [directory for directory in directories if infer_split(directory.name)]


def _list_image_parents(index: FileIndex, root: Path) -> list[Path]:
    containers = [child for child in index.list_image_directories(root) if not infer_split(child.name)]
    children = chain.from_iterable(map(index.list_subdirectories, [*containers, root]))
    return [child for child in children if child not in containers and index.contains_images(child)]


def _infer_entries(index: FileIndex, root: Path) -> SplitEntries:
    list_entries = _select_list_files(root, find_list_files(index, root))
    directory_entries = _select_split_directories(index, root, skipped_splits=list_entries)
    if not list_entries and not any(has_label_files(index, path) for path in directory_entries.get("val", [])):
        # Names such as `autosplit_train.txt` count only as a set that defines several splits.
        candidates = find_list_files(index, root, plain_only=False)
        if "train" in candidates and len(candidates) > 1 and has_label_files(index, root):
            return _select_list_files(root, candidates)
    if list_entries or directory_entries:
        return directory_entries | list_entries
    directories = _select_directories(index, root, UNSPLIT, index.list_image_directories(root) or [root], {})
    _check_nested_splits(index, root, {UNSPLIT: directories})
    return {UNSPLIT: directories}


def _select_list_files(root: Path, candidates: SplitEntries) -> SplitEntries:
    entries = {split: paths[:1] for split, paths in candidates.items()}
    for split, paths in candidates.items():
        if len(paths) > 1 and len({frozenset(line for _, line in read_lines(path)) for path in paths}) > 1:
            problem = f"several different lists could define the {split} split: {_join_paths(paths, root)}"
            raise build_ambiguity_error(problem, root, entries)
    return entries


def _select_split_directories(index: FileIndex, root: Path, skipped_splits: Collection[str]) -> SplitEntries:
    split_directories = find_split_directories(index, root)
    names = {directory: name for directory in split_directories if (name := parse_split_name(directory.name))}
    groups = defaultdict(list)
    for directory, name in names.items():
        groups[name.split].append(directory)
    if names and not skipped_splits:
        others = [path for path in _list_image_parents(index, root) if path not in names]
        _check_split_names(index, root, names, drop_union_splits(groups), others)

    candidates = {split: paths for split, paths in drop_union_splits(groups).items() if split not in skipped_splits}
    entries = {}
    for split, paths in candidates.items():
        selected = _select_directories(index, root, split, paths, candidates)
        entries[split] = list(chain.from_iterable(index.list_image_directories(path) or [path] for path in selected))
    _check_nested_splits(index, root, entries)
    return entries


def _check_split_names(
    index: FileIndex, root: Path, names: dict[Path, SplitName], entries: SplitEntries, other_directories: list[Path]
) -> None:
    """Rejects names that could be sites, and labeled siblings such as `eval` that could be a missing split."""
    is_certain = are_split_names_certain(names.values())
    if is_certain and {"train", "val"} <= entries.keys():
        return
    labeled = [path for path in other_directories if has_label_files(index, path)]
    problem = f"{_join_paths(names, root)} could name splits or sites"
    if labeled:
        example = dict(entries) if is_certain else {"train": list(names)}
        missing_split = "val" if is_certain and "train" in entries else "train"
        example[missing_split] = [*example.get(missing_split, []), *labeled]
        problem += f", and the labeled images in {_join_paths(labeled, root)} would be in no split"
        raise build_ambiguity_error(problem, root, example)
    is_site_like = not is_certain and not any(ends_with_split_word(path.name) for path in names)
    if is_site_like and len(entries) > 1 and has_label_files(index, root):
        raise build_ambiguity_error(problem, root, entries)


def _select_directories(
    index: FileIndex, root: Path, split: str, directories: list[Path], candidates: SplitEntries
) -> list[Path]:
    """Decides whether several directories are parts of one split, copies of it, or alternatives."""
    if len(directories) == 1:
        return directories
    # Unlabeled siblings are masks, previews or a withheld test set.
    labeled = [directory for directory in directories if has_label_files(index, directory)]
    if len(labeled) < 2:
        return labeled or [min(directories, key=lambda directory: len(directory.name))]

    images = [{image.name: image for image in index.find_images(directory)} for directory in labeled]
    if all(_are_copies(images[0], other) for other in images[1:]):
        return [min(labeled, key=lambda directory: len(directory.name))] if split != UNSPLIT else labeled[:1]
    names = [parse_split_name(directory.name) for directory in labeled]
    # `train_day` and `train_night` are parts. `train` and `train_old`, or equal file names, suggest versions.
    has_unqualified_name = any(name and not name.qualifiers for name in names)
    stems = [set(map(remove_suffix, files)) for files in images]
    if has_unqualified_name or any(a & b for a, b in combinations(stems, 2)):
        subject = "the dataset" if split == UNSPLIT else f"the {split} split"
        problem = f"{_join_paths(labeled, root)} could be parts of {subject} or alternative versions of it"
        raise build_ambiguity_error(problem, root, candidates or {"train": labeled})
    return labeled


def _are_copies(images: dict[str, Path], other_images: dict[str, Path]) -> bool:
    if images.keys() != other_images.keys():
        return False
    return all(filecmp.cmp(image, other_images[name], shallow=False) for name, image in images.items())


def _check_nested_splits(index: FileIndex, root: Path, entries: SplitEntries) -> None:
    """Rejects a layout such as images/SITE/val, in which one split would contain another's directory."""
    nested: SplitEntries = defaultdict(list)
    has_conflict = False
    for split, directories in entries.items():
        for directory in chain.from_iterable(map(index.walk_directories, directories)):
            name = parse_split_name(directory.name)
            if directory == root or not name or name.qualifiers or name.split not in SPLIT_NAMES:
                continue
            if has_label_files(index, directory):
                nested[name.split].append(directory)
                has_conflict |= name.split != ("train" if split == UNSPLIT else split)
    if has_conflict:
        parents = set(chain.from_iterable(path.parents for path in chain(*nested.values())))
        example = {
            split: [path for path in paths if path not in parents] for split, paths in (entries | nested).items()
        }
        problem = f"the nested directories {_join_paths(chain(*nested.values()), root)} could define splits"
        raise build_ambiguity_error(problem, root, example)


def _collect_images(index: FileIndex, layout: Layout) -> None:
    """Fills `layout.images`, and `layout.errors` for a split that cannot be read."""
    list_reader = ListFileReader(index, layout.base)
    removed_prefixes: dict[tuple[str, Path], str] = {}
    for split, entries in layout.entries.items():
        if all(map(is_coco_path, entries)):
            continue
        images: list[Path] = []
        try:
            for entry in entries:
                if entry.is_dir():
                    images += index.find_images(entry) if layout.data_yaml else _find_dataset_images(index, entry)
                else:
                    image_list = list_reader.read_list(entry, split)
                    images += image_list.images
                    removed_prefixes[split, entry] = image_list.removed_prefix
        except DataError as error:
            layout.errors[split] = str(error)
            continue
        if images:
            images_by_path = {image.as_posix(): image for image in images}
            layout.images[split] = [images_by_path[path] for path in sorted(images_by_path)]
        elif split != UNSPLIT:
            layout.errors[split] = f"{entries[0]} contains no images ({', '.join(IMAGE_SUFFIXES)})"

    for (split, path), prefix in removed_prefixes.items():
        if prefix in ("", _CVAT_PREFIX):
            continue
        if all(removed_prefixes.values()):
            layout.notes.append(
                f"the paths in {path.name} do not exist, so they are read without their prefix {prefix}"
            )
        else:  # another list is valid as it is, so the dataset has not moved
            layout.errors[split] = f"{path}: the directory {prefix} does not exist (relative to {layout.base})"
            layout.images.pop(split, None)


def _find_dataset_images(index: FileIndex, directory: Path) -> list[Path]:
    """The images under `directory`, except unlabeled siblings of an image directory, such as SITE/masks."""
    images: list[Path] = []
    excluded: set[Path] = set()
    for parent in index.walk_directories(directory):
        children = index.list_subdirectories(parent)
        if parent in excluded:
            excluded.update(children)
            continue
        images += (parent / name for name in index.list_directory(parent).image_names)
        if index.list_image_directories(parent) and not is_image_directory_name(directory.name):
            siblings = (child for child in children if not is_image_directory_name(child.name))
        else:
            siblings = (child for child in children if child.name in _FOREIGN_OUTPUT_DIRECTORIES)
        excluded.update(child for child in siblings if not has_label_files(index, child))
    return images


def _join_paths(paths: Iterable[Path], root: Path) -> str:
    return ", ".join(path.relative_to(root).as_posix() for path in paths)
