"""Reads a data.yaml, and writes the one that an error message suggests."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from nadirlab.data.annotations.class_names import MAX_CLASSES, clean_class_name
from nadirlab.data.annotations.file_index import FileIndex
from nadirlab.data.annotations.listed_paths import find_existing_path, find_obsolete_prefix, normalize_separators
from nadirlab.data.annotations.split_names import SPLIT_NAMES
from nadirlab.errors import DataError

# Roboflow writes these for directories that are beside the file, and for splits that the export does not contain.
_ROBOFLOW_ENTRY = re.compile(r"\.\./(train|valid|test)/images/?")
_EMPTY_VALUES: tuple[object, ...] = ("", "null", "Null", "NULL", "~", [])


@dataclass(frozen=True)
class DataYaml:
    base: Path  # the directory that relative paths start from
    classes: list[str] | None
    keypoint_shape: tuple[int, int] | None  # `kpt_shape`: keypoints per object, and values per keypoint
    entries: dict[str, list[Path]] = field(default_factory=dict)  # split → directories, list files or COCO files
    errors: dict[str, str] = field(default_factory=dict)  # split → why it cannot be read
    notes: list[str] = field(default_factory=list)


class AmbiguousSplitError(DataError):
    """The files allow several assignments to splits."""


def build_ambiguity_error(problem: str, root: Path, entries: Mapping[str, Sequence[Path]]) -> AmbiguousSplitError:
    """`entries` is one possible assignment, which the message shows as a data.yaml."""
    lines = [f"{problem}. Define the splits in {root / 'data.yaml'}, for example:", ""]
    for split in SPLIT_NAMES:
        if paths := entries.get(split):
            relative_paths = [Path(os.path.relpath(path, root)).as_posix() for path in paths]
            lines.append(f"{split}: {json.dumps(relative_paths, ensure_ascii=False)}")
    return AmbiguousSplitError("\n".join(lines))


def find_data_yaml(index: FileIndex, directory: Path) -> Path | None:
    paths = index.list_files(directory, ".yaml", ".yml")
    matches = [path for path in paths if path.stem.lower() == "data"]
    matches = matches or [path for path in paths if _has_split_paths(_load_yaml(path))]
    if len(matches) > 1:
        names = ", ".join(path.name for path in matches)
        raise DataError(f"{directory} has several dataset files ({names}); select one, as in data.root={matches[0]}")
    return matches[0] if matches else None


def read_data_yaml(path: Path) -> DataYaml:
    content = _load_yaml(path)
    stated_entries = _parse_entries(content, path)
    if not stated_entries:
        raise DataError(f"{path} has no `train` key; pass a dataset's directory, its data.yaml or its COCO file")
    base, notes = _select_base(content, path)
    all_entries = list(chain.from_iterable(stated_entries.values()))
    roboflow_entries = _select_roboflow_entries(all_entries, base)
    # Exporters often leave a stale `test` entry, so it does not decide whether the dataset has moved.
    main_entries = [*stated_entries.get("train", []), *stated_entries.get("val", [])] or all_entries
    main_entries = [entry for entry in main_entries if entry not in roboflow_entries]
    prefix = ""
    if not any(find_existing_path(entry, base) for entry in main_entries):
        prefix = find_obsolete_prefix(main_entries, base)
    if prefix:
        notes.append(f"the paths in {path.name} do not exist, so they are read without their prefix {prefix}")

    data_yaml = DataYaml(base, _parse_names(content, path), _parse_keypoint_shape(content, path), notes=notes)
    for split, entries in stated_entries.items():
        paths = []
        for entry in entries:
            is_roboflow = entry in roboflow_entries
            if entry_path := find_existing_path(entry.removeprefix("../" if is_roboflow else prefix), base):
                paths.append(entry_path)
            elif split == "train" or not is_roboflow:
                data_yaml.errors[split] = f"{path}, key `{split}`: {entry[:200]} does not exist (relative to {base})"
        if paths and split not in data_yaml.errors:
            data_yaml.entries[split] = paths
    return data_yaml


def _select_base(content: dict[str, Any], path: Path) -> tuple[Path, list[str]]:
    """Returns the directory that entries are relative to, and a note if that is not the stated one."""
    stated_base = content.get("path", "")
    if stated_base in _EMPTY_VALUES:
        return path.parent, []
    if base := find_existing_path(normalize_separators(str(stated_base)), path.parent):
        return base, []
    # It is usually a directory on the exporter's machine.
    return path.parent, [f"`path: {stated_base}` in {path.name} does not exist, so paths are relative to the file"]


def _select_roboflow_entries(entries: list[str], base: Path) -> list[str]:
    """The entries whose leading `../` is Roboflow's convention. It is literal if only that reading exists."""
    matches = list(filter(_ROBOFLOW_ENTRY.fullmatch, entries))
    exists_beside_file = any(find_existing_path(entry.removeprefix("../"), base) for entry in matches)
    exists_literally = any(find_existing_path(entry, base) for entry in matches)
    return [] if exists_literally and not exists_beside_file else matches


def _load_yaml(path: Path) -> dict[str, Any]:
    try:
        # BaseLoader keeps every scalar a string: other loaders read the class `no` as False and `010` as 8.
        content = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise DataError(f"{path} is not valid YAML: {error}") from error
    # CVAT capitalizes its subset names.
    return {key.strip().lower(): value for key, value in content.items()} if isinstance(content, dict) else {}


def _has_split_paths(content: dict[str, Any]) -> bool:
    return any(isinstance(content.get(key), str | list) for key in ("train", *(["val"] if "names" in content else [])))


def _parse_entries(content: dict[str, Any], path: Path) -> dict[str, list[str]]:
    entries = {}
    for split, aliases in SPLIT_NAMES.items():
        keys = [key for key in aliases if content.get(key, "") not in _EMPTY_VALUES]
        if not keys:
            continue
        value = content[keys[0]]
        if any(content[key] != value for key in keys):
            raise DataError(f"{path}: the keys {' and '.join(keys)} both define the {split} split; remove one")
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(entry, str) and entry for entry in values):
            raise DataError(f"{path}: `{keys[0]}` must be a path or a list of paths")
        entries[split] = list(map(normalize_separators, values))
    return entries


def _parse_names(content: dict[str, Any], path: Path) -> list[str] | None:
    names = content.get("names")
    class_count = str(content.get("nc", ""))
    if isinstance(names, dict):
        if set(names) != {str(index) for index in range(len(names))}:
            raise DataError(f"{path}: the keys of `names` must run from 0 to {len(names) - 1}")
        names = [names[str(index)] for index in range(len(names))]
    if not names:
        is_valid_count = class_count.isdecimal() and int(class_count) <= MAX_CLASSES
        return [str(index) for index in range(int(class_count))] if is_valid_count else None
    if not isinstance(names, list) or not all(isinstance(name, str) and name.strip() for name in names):
        raise DataError(f"{path}: `names` must be a list of nonempty class names")
    if class_count and class_count != str(len(names)):
        raise DataError(f"{path}: `nc` is {class_count}, but `names` lists {len(names)} classes")
    return list(map(clean_class_name, names))


def _parse_keypoint_shape(content: dict[str, Any], path: Path) -> tuple[int, int] | None:
    match content.get("kpt_shape"):
        case None:
            return None
        case [str(count), "2" | "3" as dimensions] if count.isdecimal():
            return int(count), int(dimensions)
    raise DataError(f"{path}: `kpt_shape` must be [keypoint count, 2 or 3], not {content['kpt_shape']}")
