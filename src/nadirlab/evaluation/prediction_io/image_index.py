"""Resolves the image references of a prediction file."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from nadirlab.data.dataset import Sample
from nadirlab.errors import DataError


class ImageIndex:
    """Maps a name or a COCO id to an index into `samples`. `location` is the file and line for error messages."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = samples
        self._index_by_id = {sample.id: index for index, sample in enumerate(samples) if sample.id is not None}
        self._indices_by_name: dict[str | int, list[int]] = defaultdict(list)
        for index, sample in enumerate(samples):
            stem = _normalize_path(sample.path.stem)
            for key in {stem, _normalize_path(sample.path.name), int(stem) if stem.isdecimal() else stem}:
                self._indices_by_name[key].append(index)

    def find_by_name(self, name: str, location: str) -> int:
        """The extension is optional. Directories in `name` only distinguish images that have the same file name."""
        return self._select_unique(self._find_candidates(name), name, location)

    def find_by_id(self, image_id: int | str, location: str) -> int:
        """A dataset without ids is searched by name, where a number matches a numeric name with any leading zeros."""
        if image_id in self._index_by_id:
            return self._index_by_id[image_id]
        if isinstance(image_id, str):
            return self.find_by_name(image_id, location)
        candidates = [] if self._index_by_id else self._indices_by_name.get(image_id, [])
        return self._select_unique(candidates, image_id, location)

    def find_by_file_name(self, file_name: str, image_id: int | str | None, location: str) -> int:
        """`image_id` only breaks ties: tools that write `file_name` often derive the id from it."""
        candidates = self._find_candidates(file_name)
        if len(candidates) > 1:
            candidates = [index for index in candidates if self.samples[index].id == image_id] or candidates
        return self._select_unique(candidates, file_name, location)

    def _find_candidates(self, name: str) -> list[int]:
        *directories, file_name = _normalize_path(name).split("/")
        candidates = self._indices_by_name.get(file_name, [])
        for depth, directory in enumerate(reversed(directories), 1):
            if len(candidates) < 2:
                break
            candidates = [index for index in candidates if self._get_ancestor_name(index, depth) == directory]
        return candidates

    def _get_ancestor_name(self, index: int, depth: int) -> str:
        parts = self.samples[index].path.parts
        return _normalize_path(parts[-1 - depth]) if depth < len(parts) else ""

    def _select_unique(self, candidates: Sequence[int], reference: int | str, location: str) -> int:
        if not candidates:
            raise DataError(
                f"{location}: {reference!r} is not one of the evaluated images, such as {self.samples[0].path.stem}; "
                "check DATA and --split"
            )
        if len(candidates) > 1:
            first, second = (self.samples[index].path for index in candidates[:2])
            raise DataError(
                f"{location}: {reference!r} matches both {first} and {second}; "
                "use COCO results with a file_name that includes the directory and the extension"
            )
        return candidates[0]


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/").lower()
