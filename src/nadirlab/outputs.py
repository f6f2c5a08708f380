"""The rule for every file that a command writes for a user.

An existing file is replaced only if it is, byte for byte, what nadirlab wrote at that path, or with `overwrite`.
An input is never replaced.
"""

import hashlib
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nadirlab.errors import OutputExistsError
from nadirlab.file_io import atomic_write, get_cache_directory, write_text
from nadirlab.serialization import compute_digest

HASH_DIRECTORY = ".outputs"


@dataclass(frozen=True)
class OutputGuard:
    overwrite: bool = False
    inputs: Collection[Path] = ()  # files
    # With a root, such as a study directory, the hashes are stored in it and move with it. Otherwise, in the cache.
    root: Path | None = None

    def check_path(self, path: Path) -> None:
        """Raises `OutputExistsError` if `path` may not be written. Call it before any long computation."""
        if not path.exists():
            return
        if path.is_dir():
            raise OutputExistsError(f"the output file {path} is a directory; choose another path")
        if _get_file_identity(path) in self._input_identities:
            raise OutputExistsError(f"the output {path} is also an input of this command; choose another path")
        if not self.overwrite and not self.is_unmodified_output(path):
            raise OutputExistsError(
                f"{path} exists, and nadirlab did not write its current content; choose another path or add --overwrite"
            )

    def is_unmodified_output(self, path: Path) -> bool:
        hash_path = self._get_hash_path(path)
        return path.is_file() and hash_path.exists() and _hash_file(path) in hash_path.read_text().split()

    @contextmanager
    def write_file(self, path: Path) -> Iterator[Path]:
        """Yields a temporary path, which replaces `path` if the block succeeds."""
        self.check_path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as temporary_path:
            yield temporary_path
            # The old hash stays valid too, in case the process is killed before the rename.
            versions = [temporary_path, path] if self.is_unmodified_output(path) else [temporary_path]
            hash_path = self._get_hash_path(path)
            hash_path.parent.mkdir(exist_ok=True)
            write_text(hash_path, "\n".join(map(_hash_file, versions)))

    def write_text(self, path: Path, text: str) -> None:
        with self.write_file(path) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8", newline="\n")

    @cached_property
    def _input_identities(self) -> set[tuple[int, int]]:
        return {_get_file_identity(path) for path in self.inputs if path.exists()}

    def _get_hash_path(self, path: Path) -> Path:
        if self.root is None:
            return get_cache_directory("outputs") / compute_digest(str(path.parent.resolve() / path.name))
        return self.root / HASH_DIRECTORY / compute_digest(Path(os.path.relpath(path, self.root)).as_posix())


def _get_file_identity(path: Path) -> tuple[int, int]:
    """Equal for all links to one file."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
