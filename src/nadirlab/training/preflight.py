"""Turns run specs into jobs. Every check that can refuse a spec runs here, before any training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nadirlab.boxes.geometry import get_sizes
from nadirlab.config.baseline import matches_baseline
from nadirlab.config.composition import RunSpec
from nadirlab.config.schema import DEFAULT_OPTIONS, Config, DataConfig
from nadirlab.data.array_geometry import call_with_arrays
from nadirlab.data.dataset import Dataset
from nadirlab.data.datasets.tile_dataset import TileDataset, build_validation_tiles
from nadirlab.data.datasets.tiling import Tiling
from nadirlab.data.imagery.preprocessing import ImagePreprocessor
from nadirlab.data.loading import get_data_name, load_data
from nadirlab.errors import ConfigError
from nadirlab.models.contract_checks import verify_detector
from nadirlab.models.weights.weight_import import load_weights
from nadirlab.runs.storage import load_study
from nadirlab.serialization import compute_digest
from nadirlab.training.data_module import get_training_batches
from nadirlab.training.fingerprint import build_run_name, compute_fingerprints, hash_detector_code
from nadirlab.training.hardware import choose_hardware
from nadirlab.training.job import Job
from nadirlab.training.placement import ProcessPlacement
from nadirlab.training.plugins import build_callbacks, build_loggers
from nadirlab.training.spec_checks import build_checked_detector, map_run_specs
from nadirlab.training.unused_keys import refuse_keys_unused_by_data, refuse_keys_unused_by_detector


@dataclass(frozen=True)
class CheckedDetector:
    code_versions: dict[str, str]  # of the definitions that it is built from
    max_box_side: float  # that it can predict, in input pixels
    uses_nms: bool


class Preflight:
    """Reads each dataset and checks each detector once, however many specs share it."""

    def __init__(self) -> None:
        self.is_verbose = False
        self.datasets: dict[str, tuple[Dataset, ImagePreprocessor, Tiling | None]] = {}
        self.tiles: dict[str, tuple[TileDataset, TileDataset]] = {}
        self.detectors: dict[str, CheckedDetector] = {}
        self.checked_box_limits: set[tuple[TileDataset, float]] = set()
        self.batch_pixels: dict[str, int] = {}

    def prepare_jobs(self, specs: Sequence[RunSpec], checks_devices: bool = True) -> list[Job]:
        """Check a whole sweep, and describe its data. `checks_devices` is false if another machine trains it."""

        def check_spec(spec: RunSpec) -> Job:
            if checks_devices:
                choose_hardware(
                    spec.config.device, spec.config.precision, 0, ProcessPlacement(rank_count=spec.config.devices)
                )
            job = self.prepare_job(spec)
            build_callbacks(spec.config)
            build_loggers(spec.config, job.run_directory)
            step_count = get_training_batches(spec.config, job.train).count_steps(0)
            refuse_keys_unused_by_data(spec, job.dataset, job.train.preprocessor, job.train.tiling, step_count)
            return job

        self.is_verbose = True
        jobs = map_run_specs(specs, check_spec)
        for job in jobs:
            _check_baseline(job, jobs)
        return jobs

    def prepare_job(self, spec: RunSpec) -> Job:
        config = spec.config
        dataset, preprocessor, tiling = self._load_dataset(config.data, config.task)
        detector = self._check_detector(spec, len(dataset.classes), len(preprocessor.bands))
        refuse_keys_unused_by_detector(spec, detector.uses_nms)
        train, val = self._load_tiles(config, dataset, preprocessor, tiling)
        batch_pixels = self._check_batches(config, train)
        self._warn_of_long_boxes(train, detector.max_box_side)
        fingerprints, definitions = compute_fingerprints(config, dataset, detector.code_versions)
        study_directory = Path(config.results_dir).expanduser() / (config.study or get_data_name(config.data))
        run_directory = study_directory / "runs" / build_run_name(spec, fingerprints)
        return Job(spec, dataset, train, val, fingerprints, definitions, run_directory, batch_pixels)

    def _check_batches(self, config: Config, tiles: TileDataset) -> int:
        """Returns the pixel count of a batch."""
        key = compute_digest([getattr(config, name) for name in ("data", "task", "imgsz", "recipe", "epochs", "batch")])
        if key not in self.batch_pixels:
            batches = get_training_batches(config, tiles)
            pixels, targets = batches.load_batch(0, 0)
            if transforms := batches.transforms:  # all of them, however rarely they are active
                boxes, labels = targets.boxes[:0].numpy(), targets.labels[:0].numpy()
                transforms.apply_transforms(pixels[0].numpy(), boxes, labels, transforms.probabilities > 0, 0)
            self.batch_pixels[key] = batches.count_batch_pixels(0)
        return self.batch_pixels[key]

    def _load_dataset(self, data: DataConfig, task: str) -> tuple[Dataset, ImagePreprocessor, Tiling | None]:
        key = compute_digest(data, task)
        if key not in self.datasets:
            dataset, _, _ = self.datasets[key] = load_data(data, task)
            counts = [
                f"{split.images} {name} images ({split.boxes} boxes)"
                for name, split in dataset.summarize_splits().items()
            ]
            name = "demo (synthetic)" if data.name == "demo" else get_data_name(data)
            noun = "class" if len(dataset.classes) == 1 else "classes"
            title = f"Data: {name}, {len(dataset.classes)} {noun}, {', '.join(counts)}"
            self._print_message("\n  ".join([title, *dataset.list_warnings()]))
        return self.datasets[key]

    def _load_tiles(
        self, config: Config, dataset: Dataset, preprocessor: ImagePreprocessor, tiling: Tiling | None
    ) -> tuple[TileDataset, TileDataset]:
        limit, uses_crops = config.data.cache_gb, config.recipe.crop != 0
        key = compute_digest([config.data, config.task, config.imgsz, uses_crops])
        if key not in self.tiles:
            train = TileDataset(dataset.train, config.imgsz, preprocessor, tiling)
            val = build_validation_tiles(train, dataset.val, config.data.overlap)
            if tiling:
                self._print_message(f"  cut into {len(train)} train and {len(val)} val tiles of {tiling.tile} px")
            # Each patch of a crop would otherwise decode a whole image.
            self.tiles[key] = train.cache_pixels(math.inf if uses_crops else limit), val.cache_pixels(limit)
        return self.tiles[key]

    def _check_detector(self, spec: RunSpec, class_count: int, bands: int) -> CheckedDetector:
        key = compute_digest(
            [
                class_count,
                bands,
                *(getattr(spec.config, group) for group in ("model", "task", "weights", "callbacks", *DEFAULT_OPTIONS)),
            ]
        )
        if key not in self.detectors:
            detector = build_checked_detector(spec, class_count, bands)
            if spec.config.weights:
                load_weights(detector, spec.config.weights)
            verify_detector(detector, class_count, bands)
            max_box_side = min(getattr(module, "max_box_side", None) or math.inf for module in detector.modules())
            self.detectors[key] = CheckedDetector(
                hash_detector_code(spec.config, detector), max_box_side, detector.uses_nms
            )
        return self.detectors[key]

    def _warn_of_long_boxes(self, tiles: TileDataset, max_box_side: float) -> None:
        if (tiles, max_box_side) in self.checked_box_limits:
            return
        self.checked_box_limits.add((tiles, max_box_side))
        long_sides = call_with_arrays(get_sizes, tiles.resized_boxes[tiles.ignore == 0]).max(1)
        if count := (long_sides > max_box_side).sum():
            self._print_message(
                f"  warning: the head's DFL ends at {max_box_side:g} px, so it cannot fit {count} of the "
                f"{len(long_sides)} training boxes (up to {long_sides.max():.0f} px at imgsz={tiles.imgsz}); "
                "lower imgsz"
            )

    def _print_message(self, message: str) -> None:
        if self.is_verbose:
            print(message, flush=True)


def _check_baseline(job: Job, jobs: Sequence[Job]) -> None:
    baseline = job.spec.config.baseline
    if baseline is None or any(matches_baseline(baseline, other.spec.choices, other.spec.config) for other in jobs):
        return
    if not any(
        matches_baseline(baseline, record.choices, record.config) for record in load_study(job.study_directory)[0]
    ):
        raise ConfigError(
            f"baseline={baseline} names no row of this study; give an experiment's row, or baseline={{neck:se}}"
        )
