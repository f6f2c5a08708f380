"""The cache directory, atomic writes, and array files."""

import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from nadirlab.errors import DataError


def get_cache_directory(name: str) -> Path:
    """A subdirectory of NADIRLAB_CACHE or of the user's cache directory. It is created if it is missing."""
    directory = Path(os.environ.get("NADIRLAB_CACHE") or platformdirs.user_cache_dir("nadirlab")) / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path in the same directory, which replaces `path` only if the block succeeds."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def find_temporary_files(directory: Path) -> list[Path]:
    """The files that `atomic_write` leaves when its process is killed."""
    return list(directory.glob(f".{'[0-9a-f]' * 8}-*"))


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


def escape_csv_cell(cell: Any) -> Any:
    """Prefixes text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic_write(path) as temporary_path:
        np.savez_compressed(temporary_path, **arrays)


def load_arrays(path: Path, keys: Sequence[str] = ()) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return {key: arrays[key] for key in keys or arrays}
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} is damaged: it is not a readable NPZ file ({error})") from error
