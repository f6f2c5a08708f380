"""Converts a file's values to a detector's uint8 input: band selection, contrast stretch and no-data."""

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from queue import SimpleQueue

import numpy as np

from nadirlab.data.dataset import Sample
from nadirlab.data.imagery.image_metadata import RasterMetadata
from nadirlab.data.imagery.image_ops import resize_image
from nadirlab.data.imagery.window_readers import WindowReader, is_tiled_raster, open_window_reader
from nadirlab.errors import DataError
from nadirlab.runs.data_summary import PreprocessingSettings

MAX_BANDS = 32
# Close to 0 and 100, since the objects are often the brightest pixels of a scene.
STRETCH_PERCENTILES = (0.1, 99.9)
THUMBNAIL_COUNT = 64
THUMBNAIL_SIDE = 256
MAX_OVERSAMPLING = 4  # a raster window is read at up to this multiple of its output size
OPAQUE_VALUES = (1, 255, 32767, 65535)


@dataclass(frozen=True)
class ImagePreprocessor(PreprocessingSettings):
    """It is fitted once to the training split, and stored with the model."""

    def check_samples(self, samples: Sequence[Sample], reference_name: str = "the training set") -> None:
        """Raises DataError for an image whose band count or bit depth differs from the reference's."""
        for sample in samples:
            metadata = sample.metadata
            if not self.matches_band_count(sample):
                raise DataError(f"{sample.path} has {metadata.bands} bands; {reference_name} has {self.file_bands}")
            if self.stretch is None and metadata.dtype != "uint8":
                raise DataError(
                    f"{sample.path} has {metadata.dtype} values; {reference_name} is 8-bit, "
                    "so convert it, for example with gdal_translate -ot Byte -scale"
                )
            if self.stretch is not None and metadata.dtype == "uint8":
                raise DataError(
                    f"{sample.path} has uint8 values; {reference_name} is not 8-bit, so use the sensor's raw values"
                )

    def matches_band_count(self, sample: Sample) -> bool:
        return self.file_bands in (sample.metadata.bands, get_stored_band_count(sample))

    def uses_stored_bands(self, sample: Sample) -> bool:
        """Whether the sample's alpha band is data, and its gray band is not expanded to RGB."""
        return self.file_bands != sample.metadata.bands

    def is_masked(self, sample: Sample) -> bool:
        """Whether a preprocessed pixel that is 0 in every band is no-data."""
        has_alpha_mask = has_alpha_band(sample) and not self.uses_stored_bands(sample)
        return sample.metadata.masked or has_alpha_mask or self.nodata is not None

    def read_windows(
        self, sample: Sample, windows: np.ndarray, sizes: np.ndarray, thread_count: int = 0, prefetch_count: int = 0
    ) -> Generator[np.ndarray, None, None]:
        """Each window (xyxy) resized to its size (width, height): uint8 (H, W, bands), read-only.

        With `thread_count` threads, up to `prefetch_count` windows are read ahead of the one that is awaited.
        """
        with ExitStack() as stack:
            # A rasterio dataset is not thread-safe, so a thread holds one exclusively while it reads. Each has its own
            # cached blocks, so several would decode the same strips of a file that is not tiled.
            readers: SimpleQueue[WindowReader] = SimpleQueue()
            for _ in range(thread_count if thread_count > 1 and is_tiled_raster(sample) else 1):
                readers.put(stack.enter_context(self._open_reader(sample)))

            def preprocess_window(window: Sequence[int], size: Sequence[int]) -> np.ndarray:
                reader = readers.get()
                try:
                    values, valid = reader(window, [MAX_OVERSAMPLING * side for side in size])
                finally:
                    readers.put(reader)
                image = self._convert_to_uint8(sample, values, valid)
                return image if tuple(size) == image.shape[1::-1] else resize_image(image, size)

            if not thread_count:
                yield from map(preprocess_window, windows.tolist(), sizes.tolist())
                return
            pool = ThreadPoolExecutor(thread_count)
            stack.callback(pool.shutdown, cancel_futures=True)
            pending: deque[Future[np.ndarray]] = deque()
            for window, size in zip(windows.tolist(), sizes.tolist()):
                pending.append(pool.submit(preprocess_window, window, size))
                if len(pending) > prefetch_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def sample_valid_pixels(self, samples: Sequence[Sample]) -> np.ndarray:
        """The unstretched values (N, bands) of the valid pixels in thumbnails of evenly spaced samples."""
        pixels = []
        for sample in samples[:: math.ceil(len(samples) / THUMBNAIL_COUNT)]:
            window = (0, 0, sample.metadata.width, sample.metadata.height)
            with self._open_reader(sample) as reader:
                values, valid = reader(window, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            pixels.append(values[valid & np.isfinite(values).all(2)])
        return np.concatenate(pixels)

    def _convert_to_uint8(self, sample: Sample, values: np.ndarray, valid: np.ndarray) -> np.ndarray:
        if self.stretch is not None:
            low, high = np.array(self.stretch, np.float32).T
            levels = 1.5 + 254 * (values.clip(low, high) - low) / (high - low)
            values = np.nan_to_num(levels, copy=False, nan=1).astype(np.uint8)
        return np.maximum(values, 1) * valid[..., None] if self.is_masked(sample) else values

    @contextmanager
    def _open_reader(self, sample: Sample) -> Iterator[WindowReader]:
        with open_window_reader(sample, self.bands, self.uses_stored_bands(sample)) as reader:

            def read_masked_window(window: Sequence[int], max_size: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
                values, valid = reader(window, max_size)
                return values, valid & (values != self.nodata).any(2)

            yield reader if self.nodata is None else read_masked_window


def has_alpha_band(sample: Sample) -> bool:
    return isinstance(sample.metadata, RasterMetadata) and sample.metadata.has_alpha


def get_stored_band_count(sample: Sample) -> int:
    metadata = sample.metadata
    return metadata.stored_band_count if isinstance(metadata, RasterMetadata) else metadata.bands


def fit_preprocessor(
    train: Sequence[Sample], bands: Sequence[int] | None = None, nodata: float | None = None
) -> ImagePreprocessor:
    """8-bit values are used unchanged. Other types get one stretch for all images."""
    first_sample = train[0]
    band_count = get_stored_band_count(first_sample) if _is_alpha_data(train, bands) else first_sample.metadata.bands
    bands = list(bands or range(1, band_count + 1))
    if max(bands) > band_count:
        raise DataError(f"data.bands={bands}, but {first_sample.path} has {band_count} bands")
    if len(bands) > MAX_BANDS:
        raise DataError(
            f"{first_sample.path} has {band_count} bands; select up to {MAX_BANDS}, as in data.bands=[4,3,2]"
        )
    is_8_bit = first_sample.metadata.dtype == "uint8"
    preprocessor = ImagePreprocessor(band_count, bands, None if is_8_bit else [], nodata)
    preprocessor.check_samples(train, str(first_sample.path))
    if is_8_bit:
        return preprocessor

    pixels = preprocessor.sample_valid_pixels(train).astype(np.float64)
    if not len(pixels):
        raise DataError(f"{first_sample.path} and the other training images contain only no-data")
    ranges = np.percentile(pixels, STRETCH_PERCENTILES, 0).T.tolist()
    return replace(preprocessor, stretch=[[low, high if high > low else low + 1] for low, high in ranges])


def _is_alpha_data(train: Sequence[Sample], bands: Sequence[int] | None) -> bool:
    """GDAL tags the fourth 8-bit band as alpha by default, even if it is near infrared.

    The decision is made once for a training set, so that no image is interpreted by its own values.
    """
    band_count = get_stored_band_count(train[0])
    if not has_alpha_band(train[0]) or any(get_stored_band_count(sample) != band_count for sample in train):
        return False
    if (bands and max(bands) > train[0].metadata.bands) or not all(map(has_alpha_band, train)):
        return True
    values = ImagePreprocessor(band_count, [band_count]).sample_valid_pixels(train)
    return bool(2 * np.isin(values, OPAQUE_VALUES).sum() < np.count_nonzero(values))
