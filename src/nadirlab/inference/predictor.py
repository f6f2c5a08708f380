"""Runs a detector on whole scenes, window by window, with the scale, bands and stretch of its training."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from functools import partial
from itertools import batched, groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from nadirlab.boxes.geometry import compute_bounds, compute_corners, get_sizes, transform_boxes
from nadirlab.boxes.tile_merge import merge_tiles
from nadirlab.data.dataset import Sample
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.imagery.georeference import read_georeference
from nadirlab.data.imagery.image_ops import round_up_to_stride
from nadirlab.data.imagery.preprocessing import ImagePreprocessor, get_stored_band_count, has_alpha_band
from nadirlab.data.imagery.resolution import MAX_ENLARGEMENT, convert_gsd_to_resolution
from nadirlab.errors import ConfigError, DataError
from nadirlab.evaluation.predictions import (
    build_nms_config,
    choose_batch_size,
    detect_objects,
    merge_tile_predictions,
    unpack_detections,
)
from nadirlab.evaluation.tile_batches import predict_tiles
from nadirlab.inference.detections import Detections
from nadirlab.inference.inference_config import InferenceConfig
from nadirlab.inference.predict_options import PredictOptions
from nadirlab.inference.sources import (
    Scene,
    Source,
    build_array_sample,
    build_file_sample,
    find_image_files,
    read_label_gsd,
)
from nadirlab.models.detector import Detector, Yolo
from nadirlab.models.precision import choose_default_precision
from nadirlab.structures import Instances, NmsConfig

MIN_PIXELS_PER_DETECTION = 128  # limits the detections in a window; denser than any parking lot
MAX_SATURATED_FRACTION = 0.99
MAX_READER_THREADS = 8
PREFETCH_BATCHES = 3
EVALUATION_BATCH_PIXELS = 8 * 640**2
AUTOCAST_DTYPES = {"float32": None, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Predictor:
    """A detector and its inference settings. `nadirlab.load` creates one from a run or an export."""

    def __init__(self, detector: Detector, config: InferenceConfig) -> None:
        self.detector = detector
        self.config = config

    def predict(self, source: Source, **options: Any) -> Detections:
        """`source` is an image file, a directory, a PIL image, or an array with its bands in the files' order.

        Options: confidence, bands, nodata, resolution, trained_at, window and precision.
        """
        option_names = [field.name for field in fields(PredictOptions)]
        if unknown_names := options.keys() - option_names:
            raise ConfigError(f"unknown option {unknown_names.pop()}; predict accepts {', '.join(option_names)}")
        predict_options = PredictOptions(**options)
        if isinstance(source, str | os.PathLike):
            detections = self.predict_files(find_image_files(Path(source).expanduser()), predict_options)
        else:
            detections = self._create_detections(predict_options, [])
            sample = build_array_sample(source, self.config.imagery.file_bands)
            scene = Scene("array", sample, self._adapt_preprocessor(sample, predict_options), None)
            with _create_progress() as progress:
                self._predict_scene(
                    scene, predict_options, detections, partial(progress.advance, progress.add_task("array", total=1))
                )
        for message in detections.skipped:
            warnings.warn(f"skipped: {message}", stacklevel=2)
        return detections

    def predict_files(
        self, files: Mapping[str, Path], options: PredictOptions, checks: Sequence[Callable[[Scene], None]] = ()
    ) -> Detections:
        """`files` is keyed by scene name. One of several files is skipped if it, or any of `checks`, fails."""
        detections = self._create_detections(options, list(files.values()))
        with _create_progress() as progress:
            task = progress.add_task("", total=len(files))
            for index, (name, path) in enumerate(files.items()):
                progress.update(task, description=name, completed=index)
                try:
                    sample = build_file_sample(path)
                    scene = Scene(name, sample, self._adapt_preprocessor(sample, options), read_georeference(sample))
                    for check in checks:
                        check(scene)
                    self._predict_scene(scene, options, detections, partial(progress.advance, task))
                except (DataError, OSError) as error:
                    if len(files) == 1:
                        raise
                    detections.skipped.append(str(error))
        if not detections.scenes:
            raise DataError(f"prediction failed for all {len(files)} images. The first error: {detections.skipped[0]}")
        return detections

    def build_tiles(self, samples: Sequence[Sample]) -> TileDataset:
        """`samples` as the run's validation would scale and tile them."""
        config = self.config
        return TileDataset(samples, config.imgsz, config.imagery, config.tiling, config.scale, config.overlap)

    def predict_samples(
        self, samples: Sequence[Sample], protocol: str, batch_size: int | None = None, merge: bool = True
    ) -> list[Instances]:
        """The detections that validation under `protocol` would give for each sample, or without `merge` each tile."""
        tiles = self.build_tiles(samples).cache_pixels(0)
        batch_size = batch_size or max(EVALUATION_BATCH_PIXELS // self.config.imgsz**2, 1)
        nms_config = build_nms_config(tiles, protocol, self.config.nms_iou)
        predictions = predict_tiles(self.detector, tiles, batch_size, protocol, nms_config)
        return merge_tile_predictions(tiles, predictions) if merge else predictions

    def choose_precision(self, requested: str = "auto") -> str:
        """The key of AUTOCAST_DTYPES for the option `precision`."""
        # An export's precision is fixed, and torchvision would decode boxes in half precision.
        if not isinstance(self.detector, Yolo):
            if requested not in ("auto", "float32"):
                raise ConfigError(f"precision={requested} requires a YOLO run, not an export or another detector")
            return "float32"
        return choose_default_precision(self.detector.get_device()) if requested == "auto" else requested

    def _create_detections(self, options: PredictOptions, input_paths: Sequence[Path]) -> Detections:
        confidence = self.config.confidence if options.confidence is None else options.confidence
        return Detections(self.config.classes, confidence, input_paths, self.config.task)

    def _adapt_preprocessor(self, sample: Sample, options: PredictOptions) -> ImagePreprocessor:
        """The training's preprocessor, with the options `bands` and `nodata` applied."""
        preprocessor = self.config.imagery
        band_count, input_band_count = sample.metadata.bands, len(preprocessor.bands)
        if options.bands is not None:
            max_band = max(band_count, get_stored_band_count(sample))
            if len(options.bands) != input_band_count or not all(1 <= band <= max_band for band in options.bands):
                raise DataError(
                    f"bands={list(options.bands)}: the detector takes {input_band_count} bands, and those of "
                    f"{sample.path} are numbered 1 to {max_band}"
                )
            # Selecting the alpha band makes it data.
            file_bands = max_band if max(options.bands) > band_count else band_count
            preprocessor = replace(preprocessor, file_bands=file_bands, bands=list(options.bands))
        elif not preprocessor.matches_band_count(sample):
            example = ",".join(str(min(band, band_count)) for band in range(1, input_band_count + 1))
            raise DataError(
                f"{sample.path} has {band_count} bands, and the training images had {preprocessor.file_bands}; "
                f"select {input_band_count}, as in --bands {example}"
            )
        preprocessor.check_samples([sample])
        return preprocessor if options.nodata is None else replace(preprocessor, nodata=options.nodata)

    def _predict_scene(
        self, scene: Scene, options: PredictOptions, detections: Detections, advance: Callable[[float], None]
    ) -> None:
        """Adds the scene to `detections`. `advance` receives the completed fractions of the scene."""
        if has_alpha_band(scene.sample) and scene.preprocessor.uses_stored_bands(scene.sample):
            detections.add_note(f"band {scene.preprocessor.file_bands} is tagged as alpha, but is read as data")
        span, note = self._compute_span(scene, options)
        if note:
            detections.add_note(note)
        layout = self.config.build_window_layout(options.window)
        windows, sizes = layout.generate_windows(scene.size.tolist(), span.tolist())
        max_detections = max(int(sizes.prod(1).max()) // MIN_PIXELS_PER_DETECTION, NmsConfig.max_detections)
        # The best F1 includes the detection whose score equals the threshold.
        nms_config = NmsConfig(detections.confidence * (1 - 1e-6), self.config.nms_iou, max_detections)
        autocast_dtype = AUTOCAST_DTYPES[self.choose_precision(options.precision)]
        # Boxes stay in the network's aspect ratio until they are merged, since unequal scales shear an oriented box.
        pixel_shape = span / span.max() if self.config.task == "obb" else np.ones(2)
        frames = windows / np.tile(pixel_shape, 2)
        outputs = self._predict_windows(scene, windows, frames, sizes, nms_config, autocast_dtype, advance)
        detections.add_scene(scene, _convert_to_scene_pixels(merge_tiles(outputs, frames), pixel_shape, scene.size))

    def _compute_span(self, scene: Scene, options: PredictOptions) -> tuple[np.ndarray, str | None]:
        """The scene pixels (x, y) that are resized to `imgsz`, and a note about resampling."""
        scale = self.config.scale
        if options.trained_at:
            scale = replace(scale, metres=[[scale.spans[1] * options.trained_at] * 2] * 3)
        if options.resolution and scale.metres is None:
            raise ConfigError("--resolution has no effect, since the training resolution is unknown; add --trained-at")
        resolution = None
        if options.resolution:
            resolution = np.full(2, options.resolution)
        elif scene.georeference:
            resolution = scene.georeference.compute_resolution(*scene.size)
        elif scale.metres and scene.sample.values is None:
            resolution = convert_gsd_to_resolution(read_label_gsd(scene.sample.path))
        if options.trained_at and resolution is None:
            raise DataError(f"{scene.sample.path} has no georeference, which --trained-at requires; add --resolution")

        long_side = scene.sample.metadata.long_side
        span = scale.compute_span(long_side, resolution)
        if resolution is None:
            return span, None
        description = f"{resolution.max():.3g} m per pixel"
        if scale.metres is None:
            return span, f"{description}, not resampled: the training resolution is unknown (set --trained-at)"
        enlargement = (scale.compute_span(long_side, None) / span).max()
        if enlargement >= MAX_ENLARGEMENT:
            raise DataError(
                f"{scene.sample.path} is too coarse: at {description}, it would be enlarged {MAX_ENLARGEMENT} times or "
                "more to match the training resolution; if its resolution is wrong, set --resolution"
            )
        if enlargement == 1:
            return span, None
        return span, f"{description}, resampled to {resolution.max() / enlargement:.3g} m to match the training images"

    def _predict_windows(
        self,
        scene: Scene,
        windows: np.ndarray,
        frames: np.ndarray,
        sizes: np.ndarray,
        nms_config: NmsConfig,
        autocast_dtype: torch.dtype | None,
        advance: Callable[[float], None],
    ) -> list[Instances]:
        """The detections of each window (xyxy), mapped to its row of `frames`. `sizes` are the sizes after resizing."""
        device = self.detector.get_device()
        is_masked = scene.preprocessor.is_masked(scene.sample)
        batch_size = choose_batch_size(device, sizes.max(0).tolist())
        histogram = np.zeros(256, np.int64)

        def skip_empty_windows(images: Iterable[np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
            for index, image in enumerate(images):
                subsample = image[::8, ::8]
                if scene.preprocessor.stretch:
                    histogram[:] += np.bincount(subsample.ravel(), minlength=256)
                # The subsample decides for most windows, without a pass over all pixels.
                if not is_masked or subsample.any() or image.any():
                    yield index, image
                advance(1 / len(windows))

        def get_padded_size(item: tuple[int, np.ndarray]) -> tuple[int, ...]:
            return tuple(map(round_up_to_stride, sizes[item[0]]))

        # One buffer for all detections: small tensors that outlive each window's activations fragment the heap.
        buffer = bytearray()
        counts = np.zeros(len(windows), np.int64)
        thread_count = min(choose_reader_thread_count(device), len(windows) - 1)
        prefetch_count = PREFETCH_BATCHES * batch_size
        with closing(
            scene.preprocessor.read_windows(scene.sample, windows, sizes, thread_count, prefetch_count)
        ) as reader:
            for size, group in groupby(skip_empty_windows(reader), get_padded_size):
                for batch in batched(group, batch_size):
                    indices, images = zip(*batch)
                    masks = [is_masked] * len(batch)
                    outputs = detect_objects(self.detector, images, size, nms_config, masks, autocast_dtype)
                    for index, output in zip(indices, outputs):
                        buffer += _pack_in_frame(output, frames[index], sizes[index])
                        counts[index] = len(output)
        _check_saturation(scene, histogram)
        column_count = 7 if self.config.task == "obb" else 6
        tables = np.split(np.frombuffer(buffer, np.float32).reshape(-1, column_count), counts.cumsum()[:-1])
        return list(map(unpack_detections, tables))


def choose_reader_thread_count(device: torch.device) -> int:
    """0 on a CPU, where the network occupies the cores and reading is a small share of the time."""
    return min(os.cpu_count() or 1, MAX_READER_THREADS) if device.type == "cuda" else 0


def _create_progress() -> Progress:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _pack_in_frame(detections: Instances, frame: np.ndarray, size: np.ndarray) -> bytes:
    """Maps the detections in an image of `size` to `frame` (xyxy), as the rows that `unpack_detections` takes."""
    scales, origin = torch.from_numpy((frame[2:] - frame[:2]) / size), torch.from_numpy(frame[:2])
    boxes = transform_boxes(detections.boxes.double(), scales, origin).numpy()
    assert detections.scores is not None
    return np.c_[boxes, detections.labels.numpy(), detections.scores.numpy()].astype(np.float32).tobytes()


def _convert_to_scene_pixels(detections: Instances, pixel_shape: np.ndarray, scene_size: np.ndarray) -> Instances:
    """Scales by `pixel_shape` (x, y), and drops the boxes that have no area or lie outside the scene.

    Where that shears the boxes, `polygons` keeps their exact corners.
    """
    if (pixel_shape != 1).any():
        boxes, scales = detections.boxes.double(), torch.from_numpy(pixel_shape)
        fitted_boxes = transform_boxes(boxes, scales, torch.zeros(2)).float()
        detections = replace(detections, boxes=fitted_boxes, polygons=compute_corners(boxes) * scales)
    bounds = compute_bounds(detections.boxes)
    is_visible = (bounds[:, 2:] > 0) & (bounds[:, :2] < torch.from_numpy(scene_size))
    return detections[(is_visible & (get_sizes(detections.boxes) > 0)).all(1)]


def _check_saturation(scene: Scene, histogram: np.ndarray) -> None:
    """`histogram` counts the stretched values, of which 0 is no-data."""
    stretch = scene.preprocessor.stretch
    if stretch and max(histogram[1], histogram[255]) > MAX_SATURATED_FRACTION * histogram[1:].sum():
        low, high = stretch[0]
        raise DataError(
            f"nearly all values of {scene.sample.path} are outside the training range ({low:.5g} to {high:.5g} in the "
            "first band); convert it to the same units, or set its no-data value with --nodata"
        )
