"""The result of `predict`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from nadirlab.errors import ConfigError
from nadirlab.evaluation.box_table import build_columns
from nadirlab.inference.measurements import get_pixel_corners
from nadirlab.inference.preview import draw_preview
from nadirlab.inference.sources import Scene
from nadirlab.inference.writers import DetectionWriter
from nadirlab.inference.writers.tables import build_table_columns, concatenate_columns
from nadirlab.outputs import OutputGuard
from nadirlab.structures import Instances

if TYPE_CHECKING:
    import pandas as pd


@dataclass(repr=False)
class Detections:
    """One row per object, ordered by scene and then by descending score."""

    classes: Sequence[str]
    confidence: float  # the score threshold
    input_paths: Sequence[Path] = ()  # all image files of the source, including skipped ones
    task: str = "detect"
    scenes: list[Scene] = field(default_factory=list)
    by_scene: list[Instances] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # the error message of each skipped file
    notes: list[str] = field(default_factory=list)

    def add_scene(self, scene: Scene, instances: Instances) -> None:
        self.scenes.append(scene)
        self.by_scene.append(instances)

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def __len__(self) -> int:
        return sum(map(len, self.by_scene))

    def __repr__(self) -> str:
        source = self.scenes[0].name if len(self.scenes) == 1 else f"{len(self.scenes):,} images"
        summary = f"{len(self):,} {'detection' if len(self) == 1 else 'detections'} in {source}"
        summary += f" at confidence {self.confidence:.3g}"
        class_counts = [f"{name} {count:,}" for name, count in zip(self.classes, np.bincount(self.labels)) if count]
        return (
            f"{summary}: {', '.join(class_counts)}"
            if class_counts
            else f"{summary}; --confidence lowers that threshold"
        )

    @property
    def boxes(self) -> np.ndarray:
        """In scene pixels: (N, 4), xyxy; or for task=obb (N, 5), center, length, width and clockwise radians."""
        return build_columns(self.by_scene)["boxes"]

    @property
    def polygons(self) -> np.ndarray:
        """(N, 4, 2): the corners in scene pixels, clockwise on screen."""
        return np.concatenate(list(map(get_pixel_corners, self.by_scene)))

    @property
    def scores(self) -> np.ndarray:
        return build_columns(self.by_scene)["scores"]

    @property
    def labels(self) -> np.ndarray:
        """Indices into `classes`."""
        return build_columns(self.by_scene)["labels"]

    @property
    def names(self) -> list[str]:
        """The class name of each object."""
        return [self.classes[label] for label in self.labels.tolist()]

    @property
    def images(self) -> list[str]:
        """The scene name of each object."""
        return np.repeat([scene.name for scene in self.scenes], list(map(len, self.by_scene))).tolist()

    def to_dataframe(self) -> "pd.DataFrame":
        """The columns of the CSV output, unrounded. Those that need a georeference are NaN without one."""
        import pandas as pd

        tables = [build_table_columns(self.classes, *item) for item in zip(self.scenes, self.by_scene)]
        return pd.DataFrame(concatenate_columns(tables)).astype({"image": "string", "class": "string"})

    def plot(self, image: int | str = 0) -> Image.Image:
        """The preview of one scene, selected by index or name. A notebook displays it inline."""
        names = [scene.name for scene in self.scenes]
        if image not in (names if isinstance(image, str) else range(-len(names), len(names))):
            raise ConfigError(f"image={image!r}: expected an index below {len(names)} or a name such as {names[0]!r}")
        index = names.index(image) if isinstance(image, str) else image
        return draw_preview(self.scenes[index], self.by_scene[index], self.classes)

    def save(self, path: str | os.PathLike, overwrite: bool = False) -> None:
        """By extension: .geojson, .gpkg, .csv, .json (COCO results), .png or .jpg; a directory for DOTA's files.

        Without `overwrite`, only an unmodified output of nadirlab is replaced. An input image never is.
        """
        guard = OutputGuard(overwrite, self.input_paths)
        writer = DetectionWriter(Path(path).expanduser(), self.classes, guard, len(self.input_paths), self.task)
        writer.write_detections(self.scenes, self.by_scene)
