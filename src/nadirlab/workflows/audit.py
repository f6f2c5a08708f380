"""`nadirlab.audit`: reads a dataset as training would, and returns its statistics and problems."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from nadirlab.data.annotations.reader import ReaderConfig, add_validation_split, read_splits
from nadirlab.data.audit import Problem, SplitStatistics, compute_split_statistics, draw_contact_sheet, find_problems
from nadirlab.data.datasets.tiling import choose_tiling
from nadirlab.data.imagery.output_mark import build_output_exif
from nadirlab.errors import ConfigError, DataError
from nadirlab.outputs import OutputGuard

MIN_TILE_SIDE = 64
SHEET_DIRECTORY = Path("results/audit")
SHEET_FORMATS = {".jpg": "JPEG", ".png": "PNG"}


@dataclass(frozen=True)
class AuditResult:
    """The fields are the keys of `nadirlab audit --json`."""

    format: str
    task: str
    imgsz: int
    splits: dict[str, SplitStatistics]
    notes: Sequence[str]
    problems: Sequence[Problem]
    tile: int | None  # None if whole images are used
    sheet: str | None  # the contact sheet's path, or None if the images cannot be decoded


def audit(
    data: str | os.PathLike[str],
    *,
    task: str | None = None,
    format: str | None = None,
    classes: Sequence[str] | None = None,
    crowd: str | None = None,
    imgsz: int = 640,
    tile: int | None = None,
    sheet: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> AuditResult:
    """Audits `data`: a dataset's directory, data.yaml or COCO file. The options are the flags of `nadirlab audit`.

    Writes a contact sheet to `sheet`, by default results/audit/NAME.jpg.
    """
    root = Path(data).expanduser()
    name = (root.resolve().parent if root.is_file() else root.resolve()).name
    sheet_path = SHEET_DIRECTORY / f"{name}.jpg" if sheet is None else Path(sheet).expanduser()
    _validate_options(classes, crowd, imgsz, tile, sheet_path)

    dataset = add_validation_split(read_splits(root, ReaderConfig(classes, format, crowd), task=task or "detect"))
    guard = OutputGuard(overwrite, [sample.path for samples in dataset.splits.values() for sample in samples])
    guard.check_path(sheet_path)
    tiling = choose_tiling(dataset, tile, 0, [1])
    statistics = {
        split: compute_split_statistics(samples, dataset.classes, imgsz, tiling)
        for split, samples in dataset.splits.items()
    }
    problems = find_problems(dataset, statistics)
    written_path = None
    try:
        image = draw_contact_sheet(dataset, imgsz, tiling, name)
    except DataError as error:
        problems.append(Problem("images that training refuses", 1, [str(error)]))
    else:
        with guard.write_file(sheet_path) as temporary_path:
            Image.fromarray(image).save(
                temporary_path, SHEET_FORMATS[sheet_path.suffix.lower()], quality=95, exif=build_output_exif()
            )
        written_path = str(sheet_path)
    tile_side = tiling.tile if tiling else None
    return AuditResult(
        dataset.format, dataset.task, imgsz, statistics, dataset.notes, problems, tile_side, written_path
    )


def _validate_options(
    classes: Sequence[str] | None, crowd: str | None, imgsz: int, tile: int | None, sheet_path: Path
) -> None:
    if isinstance(classes, str):
        raise ConfigError(f"classes={classes!r}: it must be a list of names")
    if crowd not in (None, "ignore", "object"):
        raise ConfigError(f"--crowd {crowd}: it must be ignore or object")
    if imgsz < 1:
        raise ConfigError(f"--imgsz {imgsz}: it must be a positive integer")
    if tile and tile < MIN_TILE_SIDE:
        raise ConfigError(f"--tile {tile}: it must be 0, or at least {MIN_TILE_SIDE}")
    if sheet_path.suffix.lower() not in SHEET_FORMATS:
        raise ConfigError(f"--sheet {sheet_path}: it must end in .jpg or .png")
