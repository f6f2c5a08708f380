"""The content hashes of the images that a run trained on, which must never count in its metrics."""

from collections.abc import Iterable
from pathlib import Path

from nadirlab.file_io import write_text
from nadirlab.runs.layout import TRAINING_IMAGES_FILE


def save_training_image_hashes(run_directory: Path, hashes: Iterable[str]) -> None:
    write_text(run_directory / TRAINING_IMAGES_FILE, "".join(f"{value}\n" for value in sorted(set(hashes))))


def load_training_image_hashes(run_directory: Path) -> frozenset[str] | None:
    """None for a run of version 0.4.0 or earlier."""
    path = run_directory / TRAINING_IMAGES_FILE
    return frozenset(path.read_text().split()) if path.exists() else None
