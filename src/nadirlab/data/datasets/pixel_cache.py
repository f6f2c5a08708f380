"""The disk cache of preprocessed pixels, which all jobs share. Its size is limited by least-recently-used eviction.

pixels/SETTINGS/KEY       the uint8 tiles of one image, concatenated
pixel_leases/ID.json      the files that a running job needs, and their sizes
pixel_leases/ID.lock      locked by that job; the operating system releases it if the job is killed
"""

import json
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import track

from nadirlab.errors import ConfigError, DataError
from nadirlab.file_io import atomic_write, find_temporary_files, get_cache_directory, write_text

SIZE_LIMIT_VARIABLE = "NADIRLAB_CACHE_GB"
DEFAULT_SIZE_LIMIT_GB = 64
LOCK_FILE = "lock"


class PixelCache:
    """A set of cache files, which no process evicts while this object or an unpickled copy of it exists."""

    def __init__(self, directory: Path, byte_counts: Mapping[str, int]) -> None:
        self.directory = directory
        self.byte_counts = byte_counts  # by key
        self._root = directory.parent
        self._lease_directory = self._root.with_name("pixel_leases")
        self._lease_directory.mkdir(parents=True, exist_ok=True)
        # Serializes the creation of leases and eviction.
        self._root_lock_path = self._root / LOCK_FILE
        lease_path = self._lease_directory / f"{uuid.uuid4().hex}.json"
        self._lease_lock = FileLock(lease_path.with_suffix(".lock"), thread_local=False)
        with FileLock(self._root_lock_path):
            self._lease_lock.acquire()
            write_text(lease_path, json.dumps({f"{directory.name}/{key}": size for key, size in byte_counts.items()}))

    def __reduce__(self) -> tuple[type, tuple[Path, Mapping[str, int]]]:
        return PixelCache, (self.directory, self.byte_counts)

    def fill_entries(self, load_tiles: Callable[[str], Iterable[np.ndarray]]) -> None:
        """Writes each missing file from `load_tiles(key)`, and marks the others as recently used."""
        with FileLock(self.directory / LOCK_FILE):
            for path in find_temporary_files(self.directory):
                path.unlink(missing_ok=True)
            missing_keys = [key for key in self.byte_counts if not self._touch_entry(key)]
            self._evict_entries(sum(self.byte_counts[key] for key in missing_keys))

            def write_entry(key: str) -> None:
                with atomic_write(self.directory / key) as temporary_path, temporary_path.open("wb") as file:
                    file.writelines(tile.tobytes() for tile in load_tiles(key))

            console = Console(stderr=True)
            is_hidden = not (missing_keys and console.is_terminal)
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                results = pool.map(write_entry, missing_keys)
                list(track(results, "Caching", len(missing_keys), console=console, disable=is_hidden))

    def read_into(self, key: str, offset: int, array: np.ndarray) -> None:
        with open(f"{self.directory}/{key}", "rb") as file:  # noqa: PTH123  (three times as fast as Path.open)
            file.seek(offset)
            if file.readinto(array.data) != array.nbytes:
                raise DataError(f"{file.name} was truncated while in use; repeat the command to cache it again")

    def _touch_entry(self, key: str) -> bool:
        """Updates the file's modification time. Returns whether the file is complete."""
        path = self.directory / key
        if not path.exists() or path.stat().st_size != self.byte_counts[key]:
            return False
        with suppress(PermissionError):  # it belongs to another user of a shared cache
            os.utime(path)
        return True

    def _evict_entries(self, required_bytes: int) -> None:
        """Deletes unleased files until the cache is within its limit and the disk has `required_bytes` free."""
        with FileLock(self._root_lock_path):
            leased_sizes = _read_active_leases(self._lease_directory)
            candidates = _list_evictable_files(self._root, leased_sizes)
            evictable_bytes = sum(size for _, size, _ in candidates)
            disk_deficit = required_bytes - shutil.disk_usage(self._root).free
            if disk_deficit > evictable_bytes:
                raise DataError(
                    f"the resized images need {required_bytes / 2**30:.1f} GB, more than is free in "
                    f"{self._root.parent}; set NADIRLAB_CACHE to a directory on a larger disk, or lower imgsz"
                )
            excess_bytes = max(sum(leased_sizes.values()) + evictable_bytes - _get_size_limit(), disk_deficit)
            for _, size, path in sorted(candidates):
                if excess_bytes <= 0:
                    break
                with suppress(PermissionError, FileNotFoundError):
                    Path(path).unlink()
                    excess_bytes -= size


def open_pixel_cache(settings_digest: str, byte_counts: Mapping[str, int]) -> PixelCache:
    return PixelCache(get_cache_directory(f"pixels/{settings_digest}"), byte_counts)


def _get_size_limit() -> float:
    """In bytes."""
    text = os.environ.get(SIZE_LIMIT_VARIABLE) or DEFAULT_SIZE_LIMIT_GB
    limit_gb = math.nan
    with suppress(ValueError):
        limit_gb = float(text)
    if not limit_gb >= 0:
        raise ConfigError(f"{SIZE_LIMIT_VARIABLE}={text}: expected a non-negative number of gigabytes")
    return limit_gb * 2**30


def _read_active_leases(lease_directory: Path) -> dict[str, int]:
    """The size of each leased file, by its path relative to the cache root. Deletes the leases that have ended."""
    leased_sizes: dict[str, int] = {}
    for lease_path in lease_directory.glob("[!.]*.json"):
        lock_path = lease_path.with_suffix(".lock")
        try:
            with FileLock(lock_path, blocking=False):
                lease_path.unlink()
            lock_path.unlink(missing_ok=True)
        except (Timeout, PermissionError):
            leased_sizes |= json.loads(lease_path.read_bytes())
    return leased_sizes


def _list_evictable_files(root: Path, leased_sizes: Mapping[str, int]) -> list[tuple[int, int, str]]:
    """The time of last use, the size and the path of each file that no running job needs."""
    leased_directories = {name.partition("/")[0] for name in leased_sizes}
    files = []
    for directory in filter(Path.is_dir, root.iterdir()):
        for entry in os.scandir(directory):
            may_be_in_progress = entry.name.startswith(".") and directory.name in leased_directories
            if entry.name == LOCK_FILE or may_be_in_progress or f"{directory.name}/{entry.name}" in leased_sizes:
                continue
            stat = entry.stat()
            files.append((stat.st_mtime_ns, stat.st_size, entry.path))
    return files
