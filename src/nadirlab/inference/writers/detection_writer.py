"""Validates an output path of `predict` and dispatches to its format."""

from collections.abc import Sequence
from pathlib import Path

from nadirlab.errors import ConfigError, DataError
from nadirlab.evaluation.prediction_io import check_prediction_output, get_prediction_writer
from nadirlab.inference.preview import draw_preview, save_preview
from nadirlab.inference.runtimes import require_packages
from nadirlab.inference.sources import Scene
from nadirlab.inference.writers.maps import write_geojson, write_geopackage
from nadirlab.inference.writers.tables import write_csv
from nadirlab.outputs import OutputGuard
from nadirlab.structures import Instances

FILE_WRITERS = {".geojson": write_geojson, ".gpkg": write_geopackage, ".csv": write_csv}
MAP_SUFFIXES = (".geojson", ".gpkg")
PREVIEW_SUFFIXES = (".png", ".jpg", ".jpeg")


class DetectionWriter:
    """The constructor validates the path, so that a command can fail before it runs the detector."""

    def __init__(self, path: Path, classes: Sequence[str], guard: OutputGuard, image_count: int, task: str) -> None:
        self.task = task
        self.classes = classes
        self.guard = guard
        self.suffix = path.suffix.lower()
        # Several images get one preview each.
        self.has_preview_directory = self.suffix in PREVIEW_SUFFIXES and image_count > 1
        self.path = path.with_name(f"{path.stem}-previews") if self.has_preview_directory else path
        self._preview_suffix = path.suffix

        _check_parent_directories(self.path)
        if self.suffix in FILE_WRITERS or self.suffix in PREVIEW_SUFFIXES:
            if not self.has_preview_directory:
                guard.check_path(path)
        elif self.suffix in ("", ".json") or path.is_dir():
            check_prediction_output(path, classes, guard, task)
        else:
            suffixes = ", ".join([*FILE_WRITERS, ".json", *PREVIEW_SUFFIXES])
            raise ConfigError(f"{path}: expected one of the extensions {suffixes}, or a directory for DOTA's files")
        if self.suffix == ".gpkg":
            require_packages("pyogrio")

    def check_scene_name(self, name: str) -> None:
        if self.has_preview_directory:
            _check_parent_directories(self._get_preview_path(name))
            self.guard.check_path(self._get_preview_path(name))

    def check_scene(self, scene: Scene) -> None:
        if self.suffix in MAP_SUFFIXES and scene.georeference is None:
            raise DataError(
                f"{scene.sample.path} has no georeference (a CRS and a transform), which {self.path.name} requires; "
                ".csv and .json use pixel coordinates"
            )

    def write_detections(self, scenes: Sequence[Scene], detections: Sequence[Instances]) -> None:
        for scene in scenes:
            self.check_scene_name(scene.name)
            self.check_scene(scene)
        if self.suffix in FILE_WRITERS:
            with self.guard.write_file(self.path) as temporary_path:
                FILE_WRITERS[self.suffix](temporary_path, self.classes, scenes, detections)
        elif self.suffix in PREVIEW_SUFFIXES:
            for scene, instances in zip(scenes, detections):
                with self.guard.write_file(self._get_preview_path(scene.name)) as temporary_path:
                    save_preview(temporary_path, draw_preview(scene, instances, self.classes))
        else:
            write_predictions = get_prediction_writer(self.path, self.guard, self.task)
            write_predictions(self.path, self.classes, {}, [scene.name for scene in scenes], detections)

    def _get_preview_path(self, scene_name: str) -> Path:
        return self.path / f"{scene_name}{self._preview_suffix}" if self.has_preview_directory else self.path


def _check_parent_directories(path: Path) -> None:
    for parent in path.parents:
        if parent.is_file():
            raise DataError(f"{path} cannot be written, since {parent} is a file")
