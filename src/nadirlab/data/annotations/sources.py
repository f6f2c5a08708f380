"""An annotation source is one set of annotations for a dataset's images. A directory can contain several."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from nadirlab.data.annotations.formats.common import RawAnnotations
from nadirlab.data.annotations.formats.polygons import is_axis_aligned
from nadirlab.data.dataset import Repairs


class AnnotationSource(ABC):
    format: str
    name: str  # of the directory that contains the annotations
    splits: Sequence[str]
    classes: Sequence[str] | None = None  # if the format or the files define them
    category_ids: dict[str, int] | None = None
    task: str = "detect"  # selects the shape of an object that has both a box and a polygon

    def count_label_files(self) -> int | None:
        """None unless the format has one file per image."""
        return None

    def has_rotated_objects(self) -> bool:
        """Parses splits until it finds one."""
        entries = (entry for split in self.splits for entry in self.read_split(split, {}))
        return any(not is_axis_aligned(raw_object.polygon) for entry in entries for raw_object in entry.objects)

    @abstractmethod
    def read_split(self, split: str, repairs: Repairs) -> list[RawAnnotations]:
        """Every image of `split`, sorted by path. An image file may be missing."""

    @abstractmethod
    def list_images(self, split: str) -> list[Path]:
        """The images of `split`, without parsing more than necessary."""

    @abstractmethod
    def list_annotation_files(self, split: str) -> list[Path]:
        """The files that `read_split` takes annotations from."""

    def list_orphaned_files(self) -> list[Path]:
        """Annotation files whose image does not exist."""
        return []
