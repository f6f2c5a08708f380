"""Determines a dataset's class list."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from nadirlab.data.annotations.file_index import FileIndex
from nadirlab.data.annotations.formats import dota
from nadirlab.data.annotations.formats.common import RawAnnotations, is_region, normalize_class_name, read_lines
from nadirlab.errors import DataError

CLASS_FILES = ("classes.txt", "simd-classes.txt", "obj.names")
MAX_CLASSES = 10_000


def read_class_file(index: FileIndex, root: Path) -> list[str] | None:
    for directory in (root, root / "labels"):
        paths = {path.name.lower(): path for path in index.list_files(directory, *CLASS_FILES)}
        for name in CLASS_FILES:
            if name in paths:
                return [clean_class_name(line) for _, line in read_lines(paths[name])]
    return None


def clean_class_name(name: str) -> str:
    """Removes invisible differences: decomposed accents and no-break spaces."""
    return unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ")


def resolve_classes(
    format: str, declared_classes: Sequence[str], annotations: Iterable[RawAnnotations], root: Path
) -> list[str]:
    """`declared_classes`, or else the classes that `annotations` use. They are iterated only if necessary."""
    classes = list(declared_classes)
    if not classes or format == "dota":
        used_classes = {raw_object.label for entry in annotations for raw_object in entry.objects}
        if not classes and format == "dota" and all(dota.is_dota_class(str(name)) for name in used_classes):
            classes = list(dota.CLASSES)
        if classes:
            classes += [name for name in dota.LATER_CLASSES if name in used_classes and name not in classes]
        elif format == "yolo":
            class_count = min(int(max(used_classes, default=0)) + 1, MAX_CLASSES)
            classes = [str(index) for index in range(class_count)]
        else:
            names = [name for name in sorted(map(str, used_classes)) if not is_region(name)]
            spellings = {normalize_class_name(name): name for name in names}
            classes = [spellings[key] for key in sorted(spellings)]
    if len(classes) > MAX_CLASSES:
        raise DataError(f"{root} has {len(classes)} classes; the limit is {MAX_CLASSES}")
    if duplicates := [name for name, count in Counter(classes).items() if count > 1]:
        raise DataError(f"{root} lists the class {duplicates[0]!r} twice; class names must be unique")
    return classes
